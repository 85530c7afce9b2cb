"""Any Tune searcher, named by its dotted path."""

import inspect
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune import search

from orchestration.config.source import resolve
from orchestration.config.space import Range, Space, applicable, in_order
from orchestration.config.values import Named
from orchestration.errors import SettingError
from orchestration.ray_internals.tune import minimise_cost
from orchestration.search.searchers import Exhausted, IsNew, Params, Random, Searcher

_KEY = "search.algorithm"
_MOST_REPEATS = 100


class TuneSearcher(Searcher):
    """It minimises `cost`. Its config has our dotted keys, and for a choice of lists or sections, the position."""

    is_adaptive = True

    def __init__(self, chosen: Named, reference: str, space: Space, seed: int, trial_id: Callable[[int], str]) -> None:
        self.factory = resolve(_KEY, reference)
        if not (isinstance(self.factory, type) and issubclass(self.factory, search.Searcher)):
            raise SettingError(_KEY, f"{chosen.name} should be a subclass of ray.tune.search.Searcher.")
        self.arguments, self.space, self.seed, self.trial_id = chosen.arguments, space, seed, trial_id
        self.configs: dict[int, dict[str, Any]] = {}
        self.names: dict[int, str] = {}  # as the searcher knows each trial
        self.results: dict[int, float] = {}
        self.searcher: Any = None
        self._make([])  # so that wrong arguments show at once

    def propose(self, number: int, is_new: IsNew) -> Params | None:
        if self.searcher is None:
            self._catch_up()
        for attempt in range(_MOST_REPEATS):
            name = f"{self.trial_id(number)}_{attempt}" if attempt else self.trial_id(number)
            config = self.searcher.suggest(name)
            if config == search.Searcher.FINISHED:
                break
            if config is None:
                return None
            if is_new(params := self._params(config)):
                self.configs[number], self.names[number] = config, name
                return params
            known = next((n for n in self.results if self._params(self.configs[n]) == params), None)
            self._complete(name, config, None if known is None else self.results[known])
        raise Exhausted

    def accept(self, number: int, params: Params) -> None:
        unconditional = {key: values.model_copy(update={"when": None}) for key, values in self.space.items()}
        whole = Random(unconditional, self.seed).draw(number, given=params)
        self.configs[number] = {
            key: listed.index(value) if (listed := _listed(self.space[key])) else value for key, value in whole.items()
        }

    def observe(self, number: int, result: dict[str, Any]) -> None:
        if number in self.names:
            self.searcher.on_trial_result(self.names[number], result)

    def learn(self, number: int, costs: list[float]) -> None:
        self.results[number] = costs[0]
        if number in self.names:
            self._complete(self.names[number], self.configs[number], costs[0])

    def _catch_up(self) -> None:
        """Tune's searchers take earlier trials as points to suggest first. One that doesn't is asked afresh."""
        self.searcher = self._make(list(self.configs.values()))
        for number in self.configs:
            if isinstance(config := self.searcher.suggest(name := self.trial_id(number)), dict):
                is_same = self._params(config) == self._params(self.configs[number])
                if is_same:
                    self.names[number] = name
                if not is_same or number in self.results:
                    self._complete(name, config, self.results[number] if is_same else None)

    def _make(self, points: list[dict[str, Any]]) -> Any:
        takes_points = points and "points_to_evaluate" in inspect.signature(self.factory).parameters
        try:
            searcher = self.factory(**self.arguments | ({"points_to_evaluate": points} if takes_points else {}))
            if searcher.metric not in (None, "cost") or searcher.mode not in (None, "min"):
                raise SettingError(_KEY, "sets metric or mode, which follow from the objective. Take them out.")
            searcher.set_search_properties(
                "cost", "min", {key: _domain(self.space[key]) for key in in_order(self.space)}
            )
        except (TypeError, ValueError, AssertionError, ImportError) as error:
            raise SettingError(_KEY, f"{self.factory.__name__} can't be used: {error}") from None
        minimise_cost(searcher)
        return searcher

    def _complete(self, name: str, config: dict[str, Any], cost: float | None) -> None:
        failed = cost is None or cost == float("inf")
        result = None if failed else {"cost": cost, "config": config, "training_iteration": 1}
        self.searcher.on_trial_complete(name, result, error=failed)

    def _params(self, config: dict[str, Any]) -> Params:
        plain = {key: config[key].item() if hasattr(config[key], "item") else config[key] for key in self.space}
        values = {key: listed[plain[key]] if (listed := _listed(self.space[key])) else plain[key] for key in plain}
        on_steps = {key: self.space[key].nearest(values[key]) for key in values if self.space[key].step}
        return applicable(self.space, values | on_steps)


def _listed(values: Range) -> list[Any] | None:
    """Choices that Tune would take apart."""
    return values.choice if any(isinstance(value, list | dict) for value in values.choice or ()) else None


def _domain(values: Range) -> Any:
    if values.choice:
        return tune.choice(list(range(len(values.choice))) if _listed(values) else values.choice)
    low, high = values.bounds
    if not values.is_whole:
        return (tune.loguniform if values.is_log else tune.uniform)(low, high)
    return (tune.lograndint if values.is_log else tune.randint)(low, high + 1)
