"""A trial is one configuration. Each of its replicates is one training, with its own seed or fold."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from orchestration.messages import Row, RunId, mean_metrics

ENDINGS = ("finished", "pruned", "failed")


class Validation(NamedTuple):
    number: int  # counted from 1; 0 for the best of the run that this one continues
    step: int
    metrics: dict[str, float]
    checkpoint: str


class Stint(NamedTuple):
    """A stretch of time on one worker."""

    worker: str
    start: float
    end: float


class Clone(NamedTuple):
    """From `step` on, a trial has its donor's state, and these settings."""

    step: int
    donor: int
    params: dict[str, Any]


@dataclass
class Replicate:
    id: RunId
    state: str = "waiting"  # then running, then finished or failed
    step: int = 0
    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    best: Validation | None = None
    checkpoints: dict[int, str] = field(default_factory=dict)  # by step, oldest first
    numbered: set[str] = field(default_factory=set)
    artifacts: list[str] = field(default_factory=list)
    test: Row | None = None
    error: str | None = None
    diverged: bool = False
    shared_steps: int = 0  # that another trial trained for it
    halvings: int = 0  # of its micro-batches, after running out of memory
    stints: list[Stint] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDINGS

    @property
    def share_done(self) -> float:
        return 1.0 if self.has_ended else self.step / self.facts.get("total_steps", 1)

    def turns_left(self, validation: Validation) -> int:
        """In a continual run, the tasks that hadn't been trained at all by then."""
        return sum(validation.step <= end for end in list(self.facts.get("turns", {}).values())[:-1])

    @property
    def is_tested(self) -> bool:
        return bool(self.test and self.best and self.test.step == self.best.step)

    @property
    def last_checkpoint(self) -> str | None:
        return next(reversed(self.checkpoints.values()), None)

    @property
    def validated(self) -> int:
        return self.validations[-1].number if self.validations else 0

    @property
    def validated_rows(self) -> dict[int, Row]:
        """By the validation's number, since an evaluator may skip some."""
        numbers = {0: 0} | {validation.step: validation.number for validation in self.validations}
        return {numbers[row.step]: row for row in self.rows if row.step in numbers}

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, *([self.test] if self.test else [])]


@dataclass
class Trial:
    number: int
    first_params: dict[str, Any]
    replicates: list[Replicate]
    confirmations: list[Replicate] = field(default_factory=list)  # on fresh seeds, after the search
    clones: list[Clone] = field(default_factory=list)
    origin: str | None = None  # the earlier sweep that trained it
    verdict: str = "continue"  # or paused, or pruned
    judged: int = 0  # the last validation that the scheduler has seen
    # Kept up to date by the ledger, since ranking reads them often.
    state: str = "waiting"  # running, paused, or one of ENDINGS
    cost: float | None = None  # the mean over replicates of their best validations, once each has one
    lead: Replicate = field(init=False)  # the replicate with the best validation

    def __post_init__(self) -> None:
        self.lead = self.replicates[0]

    @property
    def trainings(self) -> list[Replicate]:
        return self.replicates + self.confirmations

    @property
    def params(self) -> dict[str, Any]:
        """Those that it trains under now."""
        return self.clones[-1].params if self.clones else self.first_params

    def params_at(self, step: int) -> dict[str, Any]:
        return next((clone.params for clone in reversed(self.clones) if clone.step < step), self.first_params)

    @property
    def best_params(self) -> dict[str, Any]:
        return self.params_at(self.lead.best.step) if self.lead.best else self.params

    @property
    def has_ended(self) -> bool:
        return self.state in ENDINGS

    @property
    def step(self) -> int:
        return max(replicate.step for replicate in self.replicates)

    @property
    def share_done(self) -> float:
        return 1.0 if self.has_ended else fmean(replicate.share_done for replicate in self.replicates)

    @property
    def error(self) -> str | None:
        return next((replicate.error for replicate in self.replicates if replicate.error), None)

    @property
    def started(self) -> float | None:
        return min((replicate.stints[0].start for replicate in self.replicates if replicate.stints), default=None)

    @property
    def updated(self) -> float | None:
        return max((replicate.stints[-1].end for replicate in self.replicates if replicate.stints), default=None)

    @property
    def best_metrics(self) -> dict[str, float]:
        """Means over the replicates' best validations."""
        return mean_metrics([replicate.best.metrics if replicate.best else {} for replicate in self.replicates])

    @property
    def curve(self) -> list[Row]:
        """Each metric's mean over the replicates, at the validations that all have. Folds may differ by a step."""
        if len(self.replicates) == 1:
            return self.lead.rows
        each = [replicate.validated_rows for replicate in self.replicates]
        shared = ([own[number] for own in each] for number in each[0] if all(number in own for own in each))
        return [
            rows[0]._replace(time=max(row.time for row in rows), metrics=mean_metrics([row.metrics for row in rows]))
            for rows in shared
        ]
