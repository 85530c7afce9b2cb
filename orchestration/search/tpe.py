"""Tune's OptunaSearch with a TPE sampler."""

import warnings
from typing import Any

import optuna
from ray.tune.search.optuna import OptunaSearch

from orchestration.config.space import Space, in_order
from orchestration.data.order import derive_seed
from orchestration.search.searchers import IsNew, Params, Random, Searcher


class _SeededPerTrial(optuna.samplers.BaseSampler):
    """One sampler's random stream would be lost in a resume, so each trial gets a sampler of its own."""

    def __init__(self, is_conditional: bool) -> None:
        self.is_conditional = is_conditional
        self.seed = 0
        self.forced: dict[str, Any] = {}

    def before_trial(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        with warnings.catch_warnings(action="ignore"):
            options: dict[str, Any] = {"multivariate": True, "constant_liar": True, "group": self.is_conditional}
            self.sampler = optuna.samplers.TPESampler(seed=self.seed, warn_independent_sampling=False, **options)

    def infer_relative_search_space(self, *args: Any) -> Any:
        return {} if self.forced else self.sampler.infer_relative_search_space(*args)

    def sample_relative(self, *args: Any) -> Any:
        return {} if self.forced else self.sampler.sample_relative(*args)

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        if self.forced:
            return self.forced[param_name]
        return self.sampler.sample_independent(study, trial, param_name, param_distribution)


class Tpe(Searcher):
    is_adaptive = True

    def __init__(self, space: Space, seed: int, objectives: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.space, self.seed = space, seed
        self.accepted: set[int] = set()
        # Tune splits keys at slashes, and Optuna takes only simple choices, so both see positions.
        self.names = {key: str(position) for position, key in enumerate(in_order(space))}
        self.sampler = _SeededPerTrial(any(values.when for values in space.values()))
        self.metrics = [f"cost {index}" for index in range(objectives)]
        goals: tuple[Any, Any] = (self.metrics, ["min"] * objectives) if objectives > 1 else (self.metrics[0], "min")
        self.search = OptunaSearch(self._define, metric=goals[0], mode=goals[1], sampler=self.sampler)

    def propose(self, number: int, is_new: IsNew) -> Params:
        self.sampler.seed, self.sampler.forced = derive_seed("tpe", self.seed, number), {}
        self.search.suggest(str(number))
        if is_new(self.defined):
            return self.defined
        self.search.on_trial_complete(str(number), error=True)  # TPE ignores a failure
        self.accept(number, params := Random(self.space, self.seed).propose(number, is_new))
        return params

    def accept(self, number: int, params: Params) -> None:
        choices = {key: self.space[key].choice for key in params}
        self.sampler.forced = {
            self.names[key]: listed.index(params[key]) if listed else params[key] for key, listed in choices.items()
        }
        self.accepted.add(number)
        self.search.suggest(f"accepted {number}")

    def learn(self, number: int, costs: list[float]) -> None:
        name = f"accepted {number}" if number in self.accepted else str(number)
        self.search.on_trial_complete(name, dict(zip(self.metrics, costs, strict=True)))

    def _define(self, trial: optuna.Trial) -> None:
        params: Params = {}
        for key, name in self.names.items():
            if not (values := self.space[key]).applies(params):
                continue
            if values.choice:
                params[key] = values.choice[trial.suggest_categorical(name, range(len(values.choice)))]
            else:
                suggest: Any = trial.suggest_int if values.is_whole else trial.suggest_float
                step = {"step": int(values.step) if values.is_whole else values.step} if values.step else {}
                params[key] = values.nearest(suggest(name, *values.extremes, log=values.is_log, **step))
        self.defined = params
