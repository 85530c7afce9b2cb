"""Which task has its turn at each step. It follows from the seed, so every rank takes the same."""

import math
from collections.abc import Iterator

import numpy as np

from orchestration.config.experiment import Experiment, Objective
from orchestration.config.values import Span
from orchestration.data.order import ENDLESS, Draw, Order, derive_seed
from orchestration.errors import SettingError
from orchestration.training.timeline import StageSteps


class TaskOrder:
    """A task's data goes on from where its last turn left off."""

    def __init__(self, experiment: Experiment, orders: dict[str, Order]) -> None:
        settings, trainer = experiment.tasks, experiment.trainer
        self.names, self.orders = list(orders), list(orders.values())
        self.batch_size, self.samples = trainer.batch_size, sum(order.samples for order in self.orders)
        self.steps_per_epoch = sum(order.steps_per_epoch for order in self.orders)
        self.is_continual = settings.order == "sequence"
        turn = settings.turn or Span(1, "epochs" if self.is_continual else "steps")
        lengths = np.array([turn.in_steps(order.steps_per_epoch) for order in self.orders])
        if self.samples >= ENDLESS:
            raise SettingError("trainable", "has a task with iterable data. Tasks need a length, as streams have.")
        if self.is_continual and trainer.epochs:
            raise SettingError("trainer.epochs", "can't go with tasks in sequence: tasks.turn is each one's length.")

        self.total = int(lengths.sum()) if self.is_continual else trainer.total_steps(self.steps_per_epoch)
        most_turns = len(lengths) if self.is_continual else math.ceil(self.total / lengths.min())
        self.tasks = np.arange(most_turns) % len(lengths)
        if settings.order not in ("rotation", "sequence"):
            power = {"uniform": 0, "size": 1, "temperature": 1 / settings.temperature}[settings.order]
            sizes = np.array([order.samples for order in self.orders])
            bounds = ((sizes / sizes.max()) ** power).cumsum()
            drawn = np.random.RandomState(derive_seed("tasks", experiment.seed)).random_sample(most_turns)
            self.tasks = np.searchsorted(bounds, drawn * bounds[-1], "right")
        self.bounds = np.concatenate([[0], lengths[self.tasks].cumsum()])

    @property
    def stage_steps(self) -> list[StageSteps]:
        """In sequence, each task is a stage with its own epochs."""
        if not self.is_continual:
            return [StageSteps(0, self.total, self.steps_per_epoch)]
        return [
            StageSteps(int(self.bounds[n]), int(self.bounds[n + 1]), order.steps_per_epoch)
            for n, order in enumerate(self.orders)
        ]

    def turn(self, step: int) -> tuple[str, int]:
        """The task that trains after so many steps, and the step at which its turn ends."""
        index = min(len(self.tasks) - 1, int(self.bounds.searchsorted(step, "right")) - 1)
        return self.names[self.tasks[index]], int(self.bounds[index + 1])

    def steps_of_each(self, step: int) -> list[int]:
        taken = np.diff(np.minimum(self.bounds, step))
        return np.bincount(self.tasks, taken, len(self.names)).astype(int).tolist()

    def samples_by(self, step: int) -> int:
        return sum(order.samples_by(steps) for order, steps in zip(self.orders, self.steps_of_each(step), strict=True))

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        per_task = zip(self.names, self.orders, self.steps_of_each(start), strict=True)
        feeds = {
            name: (place * ENDLESS, order.draws(done, ENDLESS)) for place, (name, order, done) in enumerate(per_task)
        }
        while start < stop:
            name, end = self.turn(start)
            first_row, draws = feeds[name]
            for _ in range(start, start := min(end, stop)):
                draw = next(draws)
                yield Draw(draw.rows + first_row, draw.seed)


def forgetting(
    task_order: TaskOrder, objective: Objective, step: int, metrics: dict[str, float], peaks: dict[str, float]
) -> dict[str, float]:
    """How far earlier tasks have fallen from their best since their turn ended, on average. Updates `peaks`."""
    split, _, metric = (goal := objective.of_each(task_order.names)).metric.partition("/")
    ended = (name for name, end in zip(task_order.names, task_order.bounds[1:], strict=True) if end <= step)
    costs = {name: goal.cost(metrics[key]) for name in ended if (key := f"{split}/{name}/{metric}") in metrics}
    falls = [costs[name] - peak for name, peak in peaks.items()]
    peaks |= {name: min(cost, peaks.get(name, cost)) for name, cost in costs.items()}
    return {f"{split}/forgetting": sum(falls) / len(falls) if falls else 0.0}
