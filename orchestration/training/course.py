"""Which samples each step trains on, stage by stage. A run without a curriculum has one stage."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestration.config.curriculum import PLAIN, Stage
from orchestration.config.experiment import Experiment
from orchestration.config.values import Span
from orchestration.data.mixtures import Mixture
from orchestration.data.order import ENDLESS, Draw, Order, derive_seed
from orchestration.errors import SettingError
from orchestration.training.rotation import Rotation
from orchestration.training.timeline import Stretch, Timeline
from orchestration.training.workload import Workload


class Leg(NamedTuple):
    """A stage, placed in the run."""

    stage: Stage
    start: int
    end: int
    order: Order | Mixture | Rotation
    sources: dict[str, Workload]
    first_row: int  # of its one source, among all
    tokens_per_sample: int | None


class Course:
    def __init__(self, experiment: Experiment, workload: Workload, has_batch_norm: bool) -> None:
        self.experiment, self.workload, self.has_batch_norm = experiment, workload, has_batch_norm
        self.legs: list[Leg] = []
        self.rotation = self._rotate() if workload.tasks else None
        for index, stage in enumerate([] if self.rotation else experiment.curriculum or [self._only_stage()]):
            self.legs.append(self._place(index, stage, self.legs[-1].end if self.legs else 0))
        self.ends = [leg.end for leg in self.legs]
        stretches = [Stretch(leg.start, leg.end, leg.order.steps_per_epoch) for leg in self.legs]
        self.timeline = Timeline.of(experiment, self.rotation.stretches if self.rotation else stretches)
        self.changes_rate = any(leg.stage.lr for leg in self.legs)

    def leg(self, step: int) -> Leg:
        """The one that a step, counted from 1, belongs to."""
        return self.legs[min(len(self.legs) - 1, bisect.bisect_left(self.ends, step))]

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        for leg in self.legs:
            first, last = max(start, leg.start) - leg.start, min(stop, leg.end) - leg.start
            for draw in leg.order.draws(first, last) if first < last else ():
                yield Draw(draw.rows + leg.first_row, draw.seed) if leg.first_row else draw

    def tokens_by(self, step: int) -> int | None:
        begun = [leg for leg in self.legs if leg.start < step]
        counts = [leg.order.samples_by(min(step, leg.end) - leg.start) * (leg.tokens_per_sample or 0) for leg in begun]
        return sum(counts) if self.legs[0].tokens_per_sample else None

    def _rotate(self) -> Rotation:
        experiment, tasks = self.experiment, self.workload.tasks
        size = experiment.trainer.batch_size
        orders = {
            name: self._order(task, size, derive_seed("task", experiment.seed, name)) for name, task in tasks.items()
        }
        rotation = Rotation(experiment, orders)
        stage = Stage(duration=Span(rotation.total, "steps"), data=dict.fromkeys(tasks, 1))
        lengths = {task.splits.tokens_per_sample for task in tasks.values()}
        self.legs.append(
            Leg(stage, 0, rotation.total, rotation, tasks, 0, lengths.pop() if len(lengths) == 1 else None)
        )
        return rotation

    def _only_stage(self) -> Stage:
        trainer = self.experiment.trainer
        if len(self.workload.splits.train) == ENDLESS and not trainer.steps:
            raise SettingError("trainer.steps", "is needed, since iterable data has no epochs.")
        order = self._order(self.workload, trainer.batch_size, 0)
        steps = trainer.steps if order.samples == ENDLESS else trainer.total_steps(order.steps_per_epoch)
        return Stage.model_construct(duration=Span(steps or 0, "steps"))

    def _place(self, index: int, stage: Stage, start: int) -> Leg:
        batch_size = stage.batch_size or self.experiment.trainer.batch_size
        seed = derive_seed("stage", self.experiment.seed, index) if index else self.experiment.seed
        every_part = self.workload.parts or {(PLAIN, None): self.workload}
        sources = {name: every_part[name, stage.sequence_length] for name in stage.weights}
        parts = [list(every_part).index((name, stage.sequence_length)) for name in sources]
        order: Order | Mixture = self._order(next(iter(sources.values())), batch_size, seed)
        if len(sources) > 1:
            orders = [
                self._order(own, batch_size, derive_seed(seed, place)) for place, own in enumerate(sources.values())
            ]
            order, parts = Mixture(orders, parts, list(stage.weights.values()), batch_size, seed), [0]
        lengths = {source.splits.tokens_per_sample for source in sources.values()}
        if len(lengths) > 1:
            raise SettingError(
                f"curriculum.{index}.data", "mixes sequences of several lengths. Set its sequence_length."
            )
        tokens = lengths.pop()
        end = stage.cut_at or start + _steps(f"curriculum.{index}.duration", stage.duration, order, tokens)
        return Leg(stage, start, end, order, sources, parts[0] * ENDLESS, tokens)

    def _order(self, source: Workload, batch_size: int, seed: int) -> Order:
        trainer, samples = self.experiment.trainer, len(source.splits.train)
        return Order(
            samples, batch_size, seed, trainer.shuffle, trainer.drop_last, self.has_batch_norm, source.shuffler
        )


def _steps(key: str, duration: Span, order: Any, tokens_per_sample: int | None) -> int:
    if duration.unit == "epochs" and order.samples == ENDLESS:
        raise SettingError(key, "is in epochs, and iterable data has none.")
    if duration.unit in ("steps", "epochs"):
        return duration.in_steps(order.steps_per_epoch)
    if duration.unit == "tokens" and not tokens_per_sample:
        raise SettingError(key, "is in tokens, and the trainable's data has no Splits.tokens_per_sample.")
    samples = math.ceil(duration.amount / (tokens_per_sample or 1 if duration.unit == "tokens" else 1))
    return bisect.bisect_left(range(samples + 1), samples, key=order.samples_by)
