"""Learning-rate schedules: ours, sized from the run's length, and any of torch's."""

import math
import warnings
from typing import Any

from pydantic import TypeAdapter
from torch.optim import Optimizer, lr_scheduler

from orchestration.config.experiment import Experiment, LrScheduler, known_mode
from orchestration.config.values import Interval
from orchestration.errors import SettingError
from orchestration.training.checkpointing.checkpoints import without_numpy
from orchestration.training.optim.factories import check_arguments, find_class, keywords
from orchestration.training.timeline import Timeline

_KEY = "lr_scheduler"
_STEP_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class Warmup(lr_scheduler.LambdaLR):
    """Rises in a straight line to the optimizer's rate, then stays."""

    default_warmup = 0.05

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float, final: float = 0.0) -> None:
        def factor(step: int) -> float:
            if step < warmup:
                return min(1.0, (step + 1) / warmup)
            return final + (1 - final) * self.decay(min(1.0, (step - warmup) / max(1, total_steps - warmup)))

        super().__init__(optimizer, factor)

    @staticmethod
    def decay(progress: float) -> float:
        return 1.0


class Cosine(Warmup):
    default_warmup = 0.0

    @staticmethod
    def decay(progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class Triangle(Warmup):
    default_warmup = 0.5

    @staticmethod
    def decay(progress: float) -> float:
        return 1 - progress


def scheduler_class(chosen: LrScheduler) -> Any:
    ours = {"warmup": Warmup, "cosine": Cosine, "triangle": Triangle, "plateau": lr_scheduler.ReduceLROnPlateau}
    factory = find_class(_KEY, chosen.name, lr_scheduler, lr_scheduler.LRScheduler, ours)
    if {"lr_lambda", "schedulers"} & set(keywords(factory)) and factory.__module__ == lr_scheduler.__name__:
        fix = "Name a function that makes it from the optimizer, as in my_file.py:make_schedule."
        raise SettingError(_KEY, f"is {factory.__name__}, which takes Python objects. {fix}")
    check_arguments(_KEY, factory, chosen.arguments, ("name", "interval", "metric"))
    return factory


def follows_a_metric(factory: Any) -> bool:
    return _is(factory, lr_scheduler.ReduceLROnPlateau)


class Schedule:
    """One optimizer's scheduler, and when it moves."""

    def __init__(self, experiment: Experiment, optimizer: Optimizer, timeline: Timeline) -> None:
        chosen = experiment.lr_scheduler
        assert chosen
        factory = scheduler_class(chosen)
        self.timeline = timeline
        self.metric = None
        if follows_a_metric(factory):
            self.metric = chosen.metric or experiment.objective.metric
            if chosen.interval not in (None, "validation"):
                raise SettingError(f"{_KEY}.interval", "should be validation, when a plateau's metric is new.")
        elif chosen.metric:
            raise SettingError(f"{_KEY}.metric", "is only for ReduceLROnPlateau.")
        by_default = "validation" if self.metric else "step" if _is(factory, Warmup, *_STEP_BY_STEP) else "epoch"
        self.interval = chosen.interval or by_default
        self.ends, self.period = timeline.interval_ends(self.interval)
        try:
            arguments = self._arguments(factory, chosen, experiment)
            self.scheduler = factory(optimizer, **arguments | _rates_by_group(factory, experiment, optimizer))
        except (ValueError, TypeError) as error:
            raise SettingError(_KEY, f"{factory.__name__} refused {chosen.arguments}: {error}") from None
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau) and not self.metric:
            raise SettingError(_KEY, "makes a ReduceLROnPlateau. Name that class itself, so that it gets its metric.")

    def advance(self, step: int, metrics: dict[str, float] | None) -> None:
        """Called after each step, with the metrics if that step was validated."""
        if self.metric is None and step in self.ends:
            self.scheduler.step()
        elif self.metric is not None and metrics:
            self.move(metrics[self.metric])

    def move(self, score: float) -> None:
        self.scheduler.step(*([score] if self.metric is not None else []))

    def replay(self, steps: int, scores: dict[int, float], only_when_scored: bool = False) -> None:
        """Brings the schedule to a step, as if it had applied from the start.

        `scores` are the validations', by step.
        """
        with warnings.catch_warnings(action="ignore"):  # torch expects optimizer steps between these
            if self.metric or (only_when_scored and self.interval == "validation"):
                for score in scores.values():
                    self.move(score)
            else:
                for step in range(1, steps + 1):
                    self.advance(step, None)

    def state_dict(self) -> dict[str, Any]:
        return dict(without_numpy(self.scheduler.state_dict()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)

    def _arguments(self, factory: Any, chosen: LrScheduler, experiment: Experiment) -> dict[str, Any]:
        given = chosen.arguments
        length = math.ceil(self.timeline.total / self.period - 1e-9)
        sized = {name: length for name in ("total_steps", "T_max") if name in keywords(factory)}
        if "steps_per_epoch" in given:
            sized.pop("total_steps", None)
        if _is(factory, Warmup):
            given["warmup"] = self._warmup_steps(given.get("warmup", factory.default_warmup)) / self.period
        if self.metric and "mode" not in given:
            is_objective = self.metric == experiment.objective.metric
            given["mode"] = experiment.objective.mode if is_objective else known_mode(self.metric)
            if not given["mode"]:
                raise SettingError(_KEY, f"doesn't say whether '{self.metric}' should rise; add mode: max or min.")
        return sized | given

    def _warmup_steps(self, warmup: Any) -> float:
        if isinstance(warmup, int | float) and 0 <= warmup < 1:
            return round(warmup * self.timeline.total)
        try:
            return TypeAdapter(Interval).validate_python(warmup).in_steps(self.timeline.per_epoch)
        except ValueError:
            problem = "should be a share of the run, such as 0.1, or a length, such as 200 steps or 1 epoch."
            raise SettingError(f"{_KEY}.warmup", problem) from None


def _rates_by_group(factory: Any, experiment: Experiment, optimizer: Optimizer) -> dict[str, list[float]]:
    """A rate in the schedule's arguments takes the place of `optimizer.lr`. A group's own rate stays its peak."""
    assert experiment.lr_scheduler
    given, rates = experiment.lr_scheduler.arguments, [group["lr"] for group in optimizer.param_groups]
    every = [experiment.optimizer, *experiment.optimizers.values()]
    other_rates = {chosen.arguments.get("lr") for chosen in every} - {experiment.optimizer.arguments.get("lr")}
    other_rates |= {(group.model_extra or {}).get("lr") for chosen in every for group in chosen.groups}
    if any(rate in other_rates and rate < given.get("eta_min", 0) for rate in rates):
        fix = "Lower it, or use the schedule 'cosine', whose 'final' is a share of each group's rate."
        raise SettingError(f"{_KEY}.eta_min", f"is above a group's own rate, and would raise that. {fix}")
    peak = given.get("max_lr", given.get("swa_lr"))
    if not isinstance(peak, int | float) or not peak:
        return {"max_lr": rates} if peak is None and _is(factory, lr_scheduler.OneCycleLR) else {}
    if not (other_rates & set(rates) and factory.__module__.startswith("torch.")):  # others may not take lists
        return {}
    single = [name for name in ("max_lr", "swa_lr", "base_lr") if isinstance(given.get(name), int | float)]
    return {
        name: [given[name] / peak * rate if rate in other_rates else given[name] for rate in rates] for name in single
    }


def _is(factory: Any, *kinds: type) -> bool:
    return isinstance(factory, type) and issubclass(factory, kinds)
