"""Which samples each step trains on, stage by stage. A run without a curriculum has one stage."""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from orchestration.config.curriculum import PLAIN, Stage
from orchestration.config.experiment import Experiment
from orchestration.config.values import Span
from orchestration.data.mixtures import Mixture
from orchestration.data.order import ENDLESS, Draw, Order, derive_seed
from orchestration.errors import SettingError
from orchestration.training.loading.workload import Workload
from orchestration.training.timeline import StageSteps, Timeline


class SampleOrder(Protocol):
    """Which rows each step trains on."""

    @property
    def batch_size(self) -> int: ...

    @property
    def samples(self) -> int: ...

    @property
    def steps_per_epoch(self) -> int: ...

    def samples_by(self, step: int, /) -> int: ...

    def draws(self, start: int, stop: int, /) -> Iterator[Draw]: ...


class PlannedStage(NamedTuple):
    """A stage, with the steps that it covers."""

    settings: Stage
    start: int
    end: int
    order: SampleOrder
    sources: dict[str, Workload]
    first_row: int  # of its one source, among all
    tokens_per_sample: int | None


class StagePlan:
    def __init__(self, experiment: Experiment, workload: Workload, has_batch_norm: bool) -> None:
        self.experiment, self.workload, self.has_batch_norm = experiment, workload, has_batch_norm
        self.planned = self._plan()
        self.ends = [stage.end for stage in self.planned]
        self.timeline = Timeline.of(experiment, self._stage_steps())

    def at(self, step: int) -> PlannedStage:
        """The stage that a step, counted from 1, belongs to."""
        return self.planned[min(len(self.planned) - 1, bisect.bisect_left(self.ends, step))]

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        for stage in self.planned:
            first, last = max(start, stage.start) - stage.start, min(stop, stage.end) - stage.start
            for draw in stage.order.draws(first, last) if first < last else ():
                yield Draw(draw.rows + stage.first_row, draw.seed) if stage.first_row else draw

    def tokens_by(self, step: int) -> int | None:
        begun = [stage for stage in self.planned if stage.start < step]
        counts = [
            stage.order.samples_by(min(step, stage.end) - stage.start) * (stage.tokens_per_sample or 0)
            for stage in begun
        ]
        return sum(counts) if self.planned[0].tokens_per_sample else None

    def _plan(self) -> list[PlannedStage]:
        planned: list[PlannedStage] = []
        for index, stage in enumerate(self.experiment.curriculum or [self._only_stage()]):
            planned.append(self._place(index, stage, planned[-1].end if planned else 0))
        return planned

    def _stage_steps(self) -> list[StageSteps]:
        return [StageSteps(stage.start, stage.end, stage.order.steps_per_epoch) for stage in self.planned]

    def _only_stage(self) -> Stage:
        trainer = self.experiment.trainer
        if len(self.workload.splits.train) == ENDLESS and not trainer.steps:
            raise SettingError("trainer.steps", "is needed, since iterable data has no epochs.")
        order = self._order(self.workload, trainer.batch_size, 0)
        steps = trainer.steps if order.samples == ENDLESS else trainer.total_steps(order.steps_per_epoch)
        return Stage.model_construct(duration=Span(steps or 0, "steps"))

    def _place(self, index: int, stage: Stage, start: int) -> PlannedStage:
        batch_size = stage.batch_size or self.experiment.trainer.batch_size
        seed = derive_seed("stage", self.experiment.seed, index) if index else self.experiment.seed
        every_part = self.workload.parts or {(PLAIN, None): self.workload}
        sources = {name: every_part[name, stage.sequence_length] for name in stage.weights}
        parts = [list(every_part).index((name, stage.sequence_length)) for name in sources]
        order: SampleOrder = self._order(next(iter(sources.values())), batch_size, seed)
        if len(sources) > 1:
            orders = [
                self._order(source, batch_size, derive_seed(seed, place))
                for place, source in enumerate(sources.values())
            ]
            order, parts = Mixture(orders, parts, list(stage.weights.values()), batch_size, seed), [0]
        lengths = {source.splits.tokens_per_sample for source in sources.values()}
        if len(lengths) > 1:
            raise SettingError(
                f"curriculum.{index}.data", "mixes sequences of several lengths. Set its sequence_length."
            )
        tokens = lengths.pop()
        end = stage.cut_at or start + _steps(f"curriculum.{index}.duration", stage.duration, order, tokens)
        return PlannedStage(stage, start, end, order, sources, parts[0] * ENDLESS, tokens)

    def _order(self, source: Workload, batch_size: int, seed: int) -> Order:
        trainer, samples = self.experiment.trainer, len(source.splits.train)
        return Order(
            samples, batch_size, seed, trainer.shuffle, trainer.drop_last, self.has_batch_norm, source.shuffler
        )


def _steps(key: str, duration: Span, order: SampleOrder, tokens_per_sample: int | None) -> int:
    if duration.unit == "epochs" and order.samples == ENDLESS:
        raise SettingError(key, "is in epochs, and iterable data has none.")
    if duration.unit in ("steps", "epochs"):
        return duration.in_steps(order.steps_per_epoch)
    if duration.unit == "tokens" and not tokens_per_sample:
        raise SettingError(key, "is in tokens, and the trainable's data has no Splits.tokens_per_sample.")
    samples = math.ceil(duration.amount / (tokens_per_sample or 1 if duration.unit == "tokens" else 1))
    return bisect.bisect_left(range(samples + 1), samples, key=order.samples_by)
