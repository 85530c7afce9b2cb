"""Tune's OptunaSearch with a TPE sampler, rebuilt from the ledger on a resume."""

import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch

from orchestration.config.space import Range
from orchestration.data.order import derive_seed
from orchestration.records.ledger import Ledger, Trial
from orchestration.search.searchers import Searcher


class _SeededPerTrial(optuna.samplers.BaseSampler):
    """One sampler's random stream would be lost in a resume, so each trial gets a sampler of its own."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.number = 0

    def before_trial(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        with warnings.catch_warnings(action="ignore"):
            seed = derive_seed("tpe", self.seed, self.number)
            self.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)

    def infer_relative_search_space(self, *args: Any) -> Any:
        return self.sampler.infer_relative_search_space(*args)

    def sample_relative(self, *args: Any) -> Any:
        return self.sampler.sample_relative(*args)

    def sample_independent(self, *args: Any) -> Any:
        return self.sampler.sample_independent(*args)


class Tpe(Searcher):
    is_adaptive = True

    def __init__(self, space: dict[str, Range], seed: int, ledger: Ledger) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.ledger = ledger
        # Tune splits keys at slashes, and Optuna takes only simple choices, so both see positions.
        self.axes = {str(position): (key, space[key]) for position, key in enumerate(sorted(space))}
        self.sampler = _SeededPerTrial(seed)
        earlier = [ledger.trials[number] for number in sorted(ledger.trials)]
        self.search = OptunaSearch(
            {name: _distribution(values) for name, (_, values) in self.axes.items()},
            metric="cost",
            mode="min",
            sampler=self.sampler,
            points_to_evaluate=[self._point(trial.params) for trial in earlier],
        )
        for trial in earlier:
            self.suggest(trial.number)
            if trial.has_ended:
                self.learn(trial)

    def suggest(self, number: int) -> dict[str, Any]:
        self.sampler.number = number
        point = self.search.suggest(str(number))
        assert point
        return {
            key: values.choice[point[name]] if values.choice else point[name]
            for name, (key, values) in self.axes.items()
        }

    def learn(self, trial: Trial) -> None:
        # A failure counts as the worst result; ignored, it would make its region look unexplored.
        cost = self.ledger.cost(trial.best) if trial.best and trial.state != "failed" else float("inf")
        self.search.on_trial_complete(str(trial.number), {"cost": cost})

    def _point(self, params: dict[str, Any]) -> dict[str, Any]:
        return {
            name: values.choice.index(params[key]) if values.choice else params[key]
            for name, (key, values) in self.axes.items()
        }


def _distribution(values: Range) -> BaseDistribution:
    if values.choice:
        return CategoricalDistribution(range(len(values.choice)))
    return (FloatDistribution if values.values is None else IntDistribution)(*values.bounds, log=values.is_log)
