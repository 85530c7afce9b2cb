"""A trial is one configuration. It has one run for each replicate, with its own seed or fold."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from orchestration.trial.messages import Row, RunId

ENDINGS = ("finished", "pruned", "failed")


def mean_metrics(each: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric that all of them have."""
    if len(each) < 2:
        return dict(*each)
    shared = (name for name in each[0] if all(name in metrics for metrics in each))
    return {name: sum(metrics[name] for metrics in each) / len(each) for name in shared}


class Validation(NamedTuple):
    number: int  # counted from 1; 0 for the best of the run that this one continues
    step: int
    metrics: dict[str, float]
    checkpoint: str  # empty if it has none


class WorkerSpan(NamedTuple):
    """The time that a run has spent on one worker, without a break."""

    worker: str
    start: float
    end: float


class Clone(NamedTuple):
    """From `step` on, a trial has its donor's state, and these settings."""

    step: int
    donor: int
    params: dict[str, Any]


class Added(NamedTuple):
    """A trial from `orchestrate add`."""

    donor: int | None  # the trial whose weights it starts from
    weights: list[str]  # its own copy of them, for each replicate


@dataclass
class RunRecord:
    """All that the journal says about one run."""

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
    logged: dict[str, dict[str, str]] = field(default_factory=dict)  # its own MLflow "params" and "tags"
    test: Row | None = None
    baseline: dict[str, float] | None = None  # the scores of a model that ignores its input, on this run's rows
    error: str | None = None
    diverged: bool = False
    shared_steps: int = 0  # that another trial trained for it
    halvings: int = 0  # of its micro-batches, after running out of memory
    worker_spans: list[WorkerSpan] = field(default_factory=list)
    is_on_worker: bool = False

    @property
    def has_ended(self) -> bool:
        return self.state in ENDINGS

    @property
    def share_done(self) -> float:
        return 1.0 if self.has_ended else self.step / self.facts.get("total_steps", math.inf)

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

    def validation_at(self, number: int) -> Validation:
        """The latest up to that number, since a run may have skipped it or ended sooner."""
        return self.validations[bisect_right(self.validations, number, key=lambda found: found.number) - 1]

    @property
    def validated_rows(self) -> dict[int, Row]:
        """The row of each validation, by the validation's number. An evaluator may skip some numbers."""
        numbers = {0: 0} | {validation.step: validation.number for validation in self.validations}
        return {numbers[row.step]: row for row in self.rows if row.step in numbers}

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, *([self.test] if self.test else [])]


@dataclass
class Trial:
    number: int
    first_params: dict[str, Any]
    replicates: list[RunRecord]
    confirmations: list[RunRecord] = field(default_factory=list)  # on fresh seeds, after the search
    refit: RunRecord | None = None  # on training and validation data, after the search
    clones: list[Clone] = field(default_factory=list)
    origin: str | None = None  # the earlier sweep that trained it
    added: Added | None = None
    was_stopped: bool = False  # by `orchestrate stop`; it then counts as pruned
    decision: str = "continue"  # or paused, or pruned
    last_rung: int = 0  # the last validation that the scheduler has seen
    # Kept up to date by the ledger, since ranking reads them often.
    state: str = "waiting"  # running, paused, or one of ENDINGS
    cost: float | None = None  # the mean over replicates of their best validations, once each has one
    lead: RunRecord = field(init=False)  # the replicate with the best validation

    def __post_init__(self) -> None:
        self.lead = self.replicates[0]

    @property
    def runs(self) -> list[RunRecord]:
        return self.replicates + self.runs_after_search

    @property
    def runs_after_search(self) -> list[RunRecord]:
        return [*self.confirmations, self.refit] if self.refit else self.confirmations

    @property
    def first_weights(self) -> list[str]:
        return self.added.weights if self.added else []

    @property
    def by_hand(self) -> str:
        """What the user has done to it."""
        donor = f" from {self.added.donor}" if self.added and self.added.donor is not None else ""
        return ", ".join([*([f"added{donor}"] if self.added else []), *(["stopped"] if self.was_stopped else [])])

    @property
    def finished_refit(self) -> RunRecord | None:
        return self.refit if self.refit and self.refit.state == "finished" else None

    @property
    def params(self) -> dict[str, Any]:
        """The searched values that it trains under now."""
        return self.clones[-1].params if self.clones else self.first_params

    def params_at(self, step: int) -> dict[str, Any]:
        return next((clone.params for clone in reversed(self.clones) if clone.step < step), self.first_params)

    @property
    def best_params(self) -> dict[str, Any]:
        return self.params_at(self.lead.best.step) if self.lead.best else self.params

    @property
    def best_share(self) -> float:
        """The share of its steps after which it was at its best, on average over the replicates."""
        return fmean(run.best.step / run.facts.get("total_steps", run.step) for run in self.replicates if run.best)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDINGS

    @property
    def step(self) -> int:
        return max(replicate.step for replicate in self.replicates)

    @property
    def seconds(self) -> float:
        """How long its replicates have trained, on average."""
        return fmean(sum(span.end - span.start for span in run.worker_spans) for run in self.replicates)

    @property
    def ignores_its_seeds(self) -> bool:
        first, *others = ([validation.metrics for validation in run.validations] for run in self.replicates)
        return bool(first and others) and all(other == first for other in others)

    @property
    def slowest(self) -> RunRecord:
        """The replicate that the trial's next result waits for. Once all have ended, the one that got furthest."""
        return min(self.replicates, key=lambda run: (run.has_ended, -run.validated if run.has_ended else run.validated))

    @property
    def validated(self) -> int:
        """The last validation that the trial as a whole has a result for."""
        return self.slowest.validated if all(run.validations for run in self.replicates) else 0

    def validations_after(self, number: int) -> list[int]:
        validations = self.slowest.validations if self.validated else []
        return [later.number for later in validations[bisect_right(validations, number, key=lambda v: v.number) :]]

    def row_at(self, number: int) -> Row | None:
        """A validation's metrics, as means over the replicates. One that ended sooner counts with its last."""
        steps = [(run.rows, run.validation_at(number).step) for run in self.replicates if run.validations]
        found = [rows[bisect_right(rows, step, key=lambda row: row.step) - 1] for rows, step in steps if rows]
        furthest = max(found, key=lambda row: row.step, default=None)
        return furthest and furthest._replace(metrics=mean_metrics([row.metrics for row in found]))

    def checkpoint_at(self, number: int) -> str | None:
        """A checkpoint of that validation, if it is the slowest run's latest. Older ones may have been deleted."""
        run = self.slowest
        return run.validations[-1].checkpoint or None if run.validations and run.validated == number else None

    @property
    def share_done(self) -> float:
        return 1.0 if self.has_ended else fmean(replicate.share_done for replicate in self.replicates)

    @property
    def error(self) -> str | None:
        return next((replicate.error for replicate in self.replicates if replicate.error), None)

    @property
    def started(self) -> float | None:
        return min(
            (replicate.worker_spans[0].start for replicate in self.replicates if replicate.worker_spans), default=None
        )

    @property
    def updated(self) -> float | None:
        return max(
            (replicate.worker_spans[-1].end for replicate in self.replicates if replicate.worker_spans), default=None
        )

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
        shared = (
            [by_number[number] for by_number in each]
            for number in each[0]
            if all(number in by_number for by_number in each)
        )
        return [
            rows[0]._replace(time=max(row.time for row in rows), metrics=mean_metrics([row.metrics for row in rows]))
            for rows in shared
        ]
