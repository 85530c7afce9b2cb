"""A run's length, and the steps at which things happen."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from orchestration.config.experiment import Experiment
from orchestration.config.values import Span


class StageSteps(NamedTuple):
    """The steps of one stage, which begins a new epoch."""

    start: int
    end: int
    per_epoch: int


@dataclass(frozen=True)
class _Ranges:
    parts: tuple[range, ...]

    def __contains__(self, step: object) -> bool:
        return any(step in part for part in self.parts)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(set(itertools.chain(*self.parts))))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class Timeline:
    stage_steps: tuple[StageSteps, ...]
    total: int
    validations: Collection[int]  # besides the last step
    logged: Collection[int]
    saved: Collection[int]
    numbered: Collection[int]
    predictions: Collection[int]
    histograms: Collection[int]

    @classmethod
    def of(cls, experiment: Experiment, stage_steps: list[StageSteps]) -> Timeline:
        trainer, checkpoint, inference = experiment.trainer, experiment.checkpoint, experiment.inference
        total = min(stage_steps[-1].end, trainer.steps or stage_steps[-1].end)
        return cls(
            tuple(stage_steps),
            max(1, round(total * share)) if (share := experiment.refit_share) else total,
            _every(trainer.validate_every, stage_steps, at_ends=True),
            _every(trainer.log_every, stage_steps),
            _every(None if checkpoint.every.unit == "seconds" else checkpoint.every, stage_steps),
            _every(checkpoint.numbered, stage_steps),
            _every(inference.every, stage_steps, inference.start) if inference else range(0),
            _every(trainer.histograms_every, stage_steps),
        )

    @property
    def per_epoch(self) -> int:
        """In the first stage."""
        return self.stage_steps[0].per_epoch

    @property
    def validation_steps(self) -> list[int]:
        return [*itertools.takewhile(lambda step: step < self.total, self.validations), self.total]

    def interval_ends(self, interval: str) -> tuple[Collection[int], float]:
        """The steps at which an interval ("step", "epoch" or "validation") ends, and its length in steps."""
        if interval == "step":
            return range(self.total + 1), 1
        ends = (
            self.validations if interval == "validation" else _every(Span(1, "epochs"), self.stage_steps, at_ends=True)
        )
        return ends, ends.step if isinstance(ends, range) else self.stage_steps[-1].end / len(ends)

    def epoch(self, step: int) -> int:
        """The epoch, counted from 1, in which a step was made."""
        return sum(
            -(-(min(step, end) - start) // per_epoch) for start, end, per_epoch in self.stage_steps if start < step
        )

    def validates(self, step: int) -> bool:
        return step in self.validations or step == self.total

    def logs(self, step: int) -> bool:
        return step in self.logged or self.validates(step)

    def observes(self, step: int) -> bool:
        return step in self.predictions or step in self.histograms

    def saves(self, step: int) -> bool:
        return self.validates(step) or step in self.numbered or step in self.saved


def _every(
    period: Span | None, stage_steps: Collection[StageSteps], first: Span | None = None, at_ends: bool = False
) -> Collection[int]:
    """Steps count from the run's start, and epochs from each stage's."""
    if period is None:
        return range(0)
    (*_, (_, total, _)), per_epoch = stage_steps, next(iter(stage_steps)).per_epoch
    begin = (first or period).in_steps(per_epoch)
    if len(stage_steps) == 1 or period.unit == "steps":
        parts = [range(begin, total + 1, period.in_steps(per_epoch))]
    else:
        per_stage = (range(start + (n := period.in_steps(steps)), end + 1, n) for start, end, steps in stage_steps)
        parts = [steps[max(0, -(-(begin - steps.start) // steps.step)) :] if first else steps for steps in per_stage]
    parts += [range(end, end + 1) for _, end, _ in stage_steps if at_ends and len(stage_steps) > 1]
    return parts[0] if len(parts) == 1 else _Ranges(tuple(parts))
