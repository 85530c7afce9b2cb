"""Tune's schedulers, made from the settings. They minimise `cost`, and count time in `validation`s."""

import inspect
import random
from typing import Any

from ray.tune import schedulers

from orchestration.config.search import Scheduler
from orchestration.config.source import resolve
from orchestration.config.space import Range, Space, applicable
from orchestration.errors import SettingError
from orchestration.search.plan import SearchPlan
from orchestration.search.promotion import PromotingAsha

_KEY = "search.scheduler"
_ENDLESS = 10**9
_CLASSES = {
    "asha": schedulers.ASHAScheduler,
    "median": schedulers.MedianStoppingRule,
    "hyperband": schedulers.HyperBandScheduler,
    "pbt": schedulers.PopulationBasedTraining,
}
_SET_THE_STEPS = ("epochs", "steps", "batch_size", "drop_last", "validate_every", "duration", "turn")


def rungs_of(chosen: Scheduler) -> range | frozenset[int]:
    """The validations at which the scheduler may act, so that workers have to wait for it."""
    if chosen.name == "asha":
        last = chosen.max_t or _ENDLESS
        rungs = (chosen.grace_period * chosen.reduction_factor**power for power in range(30))
        return frozenset({last, *(rung for rung in rungs if rung < last)})
    if chosen.name == "pbt":
        return range(max(chosen.perturbation_interval, chosen.burn_in_period), _ENDLESS, chosen.perturbation_interval)
    return range(chosen.grace_period if chosen.name == "median" else 1, _ENDLESS)


def needs_whole_population(scheduler: Any) -> bool:
    return isinstance(scheduler, schedulers.HyperBandScheduler | schedulers.PopulationBasedTraining)


def make_scheduler(plan: SearchPlan) -> Any:
    search = plan.experiment.search
    assert search
    chosen = search.scheduler
    if chosen.promote:
        return PromotingAsha(chosen.reduction_factor, chosen.max_t or _ENDLESS)
    factory: Any = _CLASSES.get(chosen.name) or resolve(_KEY, plan.importable[chosen.name])
    if not (isinstance(factory, type) and issubclass(factory, schedulers.TrialScheduler)):
        raise SettingError(_KEY, f"{chosen.name} should be a subclass of ray.tune.schedulers.TrialScheduler.")

    is_hyperband = issubclass(factory, schedulers.HyperBandScheduler)
    defaults = chosen.dump(exclude={"name"}) if chosen.name in _CLASSES else {}
    defaults |= {"time_attr": "validation", "stop_last_trials": not is_hyperband}
    defaults |= {"max_t": plan.runner.validations if is_hyperband else _ENDLESS}
    if not (defaults["max_t"] or chosen.max_t):
        raise SettingError(_KEY, "needs max_t, the number of validations in a whole run.")
    if issubclass(factory, schedulers.PopulationBasedTraining):
        defaults |= _population_arguments(search.space)
    accepted = inspect.signature(factory).parameters
    given = chosen.dump(exclude_unset=True, exclude_none=True, exclude={"name", "promote"})
    given = {name: value for name, value in given.items() if name in accepted or chosen.name not in _CLASSES}
    try:
        scheduler = factory(**{name: defaults[name] for name in accepted if name in defaults} | given)
    except (TypeError, ValueError, AssertionError, RuntimeError, ImportError) as error:
        raise SettingError(_KEY, f"{factory.__name__} can't be used: {error}") from None
    if not scheduler.set_search_properties("cost", "min") or given.keys() & {"synch", "time_attr"}:
        raise SettingError(_KEY, "sets metric, mode, time_attr or synch, which follow from the experiment.")
    if needs_whole_population(scheduler) and search.algorithm != "grid" and not search.trials:
        raise SettingError(_KEY, "needs search.trials, the size of its population.")
    return scheduler


def _population_arguments(space: Space) -> dict[str, Any]:
    setting_steps = [key for key in space if key.rpartition(".")[2] in _SET_THE_STEPS]
    for key in (key for key in setting_steps if key.startswith(("trainer.", "curriculum.", "tasks."))):
        raise SettingError(f"search.space.{key}", "can't be searched with PBT, whose trials have to keep in step.")
    mutable = {key: values for key, values in space.items() if _can_change_midway(key, values)}
    if not mutable:
        raise SettingError("search.space", "has nothing that PBT can change in mid-training, such as optimizer.lr.")

    def within_ranges(config: dict[str, Any]) -> dict[str, Any]:
        bounded = {key: values.nearest(config[key]) for key, values in mutable.items() if not values.choice}
        return applicable(space, config | bounded)

    mutations = {key: values.choice or (lambda values=values: values.draw(random)) for key, values in mutable.items()}
    # In step, so that a donor and its clone are equally far, and the outcome doesn't depend on timing.
    return {"hyperparam_mutations": mutations, "custom_explore_fn": within_ranges, "synch": True, "log_config": False}


def _can_change_midway(key: str, values: Range) -> bool:
    """The rest, such as a layer's width, pass from donor to clone as they are."""
    if key.startswith(("model.", "data.", "curriculum.", "params.")):
        return values.is_fractional and key not in ("data.val", "data.test")
    is_numeric = all(type(value) in (int, float) for value in values.extremes)
    return is_numeric and key.startswith(("optimizer", "lr_scheduler.", "trainer.clip_"))
