"""Ways to propose settings. A proposal depends on the seed, the trial's number and the results so far, only."""

import random
from collections.abc import Callable
from typing import Any

from orchestration.config.space import Space, applicable, grid

Params = dict[str, Any]
IsNew = Callable[[Params], bool]

_MOST_DRAWS = 1000


class Exhausted(Exception):
    """The searcher has nothing more to propose."""


class Searcher:
    """The base class of searchers. By itself it serves `run`, whose one trial has no searched values."""

    is_adaptive = False

    def propose(self, number: int, is_new: IsNew) -> Params | None:
        """Values for which `is_new` is true. None if it has to see more results first. May raise Exhausted."""
        return {}

    def accept(self, number: int, params: Params) -> None:
        """Takes in a trial that it didn't propose: a starting point, or one from before a resume.

        Those of an earlier sweep have negative numbers.
        """

    def observe(self, number: int, result: dict[str, Any]) -> None:
        """Takes in one validation of a trial that is still running."""

    def learn(self, number: int, costs: list[float]) -> None:
        """Takes in a trial's result, for each objective."""


class Grid(Searcher):
    def __init__(self, space: Space) -> None:
        self.points = grid(space)

    def propose(self, number: int, is_new: IsNew) -> Params:
        if (point := next(filter(is_new, self.points), None)) is None:
            raise Exhausted
        return point


class Random(Searcher):
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.seed = space, seed

    def propose(self, number: int, is_new: IsNew) -> Params:
        for attempt in range(_MOST_DRAWS):
            if is_new(params := self.draw(number, attempt)):
                return params
        if any(values.values is None for values in self.space.values()):
            raise Exhausted
        return Grid(self.space).propose(number, is_new)  # few points are left

    def draw(self, number: int, attempt: int = 0, given: Params | None = None) -> Params:
        streams = {key: random.Random(f"{self.seed} {number} {key}{'+' * attempt}") for key in self.space}
        drawn = {key: self.space[key].draw(stream) for key, stream in streams.items()}
        return applicable(self.space, drawn | (given or {}))
