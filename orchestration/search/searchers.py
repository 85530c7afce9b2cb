"""Which settings to try. A trial's settings depend on the seed, its number and the results so far, only."""

import math
import random
from typing import Any

from orchestration.config.experiment import Experiment
from orchestration.config.space import Range
from orchestration.records.ledger import Ledger, Trial


class Searcher:
    """Suggests nothing to vary, as `run` does."""

    is_adaptive = False

    def suggest(self, number: int) -> dict[str, Any]:
        return {}

    def learn(self, trial: Trial) -> None:
        """Takes in a trial that has ended."""


class Grid(Searcher):
    def __init__(self, space: dict[str, Range]) -> None:
        self.axes = {key: space[key].values or () for key in sorted(space)}

    def suggest(self, number: int) -> dict[str, Any]:
        params, points = {}, math.prod(map(len, self.axes.values()))
        for key, values in self.axes.items():
            points //= len(values)
            params[key] = values[number // points % len(values)]
        return params


class Random(Searcher):
    def __init__(self, space: dict[str, Range], seed: int) -> None:
        self.space, self.seed = space, seed

    def suggest(self, number: int) -> dict[str, Any]:
        return {key: values.draw(random.Random(f"{self.seed} {number} {key}")) for key, values in self.space.items()}


def make_searcher(experiment: Experiment, ledger: Ledger) -> Searcher:
    search = experiment.search
    if search is None:
        return Searcher()
    if search.algorithm == "tpe":
        from orchestration.search.tpe import Tpe  # imports Ray and Optuna, which the others don't need

        return Tpe(search.space, experiment.seed, ledger)
    return Grid(search.space) if search.algorithm == "grid" else Random(search.space, experiment.seed)
