"""`algorithm: gp`. After an even first design, it proposes the settings with the best optimistic prediction."""

import math
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from orchestration.config.search import Search
from orchestration.data.order import derive_seed
from orchestration.search.budget.gaussian_process import GaussianProcess
from orchestration.search.budget.model import ScoreModel
from orchestration.search.searchers import IsNew, Params, Random, Searcher

_OPTIMISM = 3.0  # in standard deviations. Scores from short trainings are cheap, so it pays to explore
_ONE_AT_RANDOM_IN = 4  # trials, since a model that has missed a good region can be sure that there is none
_CANDIDATES = 128  # of each kind: anywhere, near the leaders, and near the best of those
_MOST_PENDING = 64
_MOST_REPEATS = 32


def design_size(search: Search) -> int:
    """How many trials are spread evenly, before the model is asked."""
    return min(12, math.ceil(2 * search.budget if search.budget else (search.trials or 24) / 2))


class ModelSearcher(Searcher):
    is_adaptive = True

    def __init__(self, model: ScoreModel, seed: int, design: int) -> None:
        self.model, self.encoding, self.seed = model, model.encoding, seed
        self.pending: dict[int, np.ndarray] = {}  # suggested, and without a score so far
        # A Latin hypercube: each key's range is covered evenly.
        generator, keys = np.random.default_rng(derive_seed("design", seed)), len(model.encoding.space)
        cells = generator.permuted(np.tile(np.arange(design), (keys, 1)), axis=1).T
        self.design = (cells + generator.random(cells.shape)) / design

    def propose(self, number: int, is_new: IsNew) -> Params:
        generator = np.random.default_rng(derive_seed("gp", self.seed, number))
        with self.model.on_one_thread():
            is_guided = number >= len(self.design) and number % _ONE_AT_RANDOM_IN
            process = self.model.process if is_guided else None
            positions = self._by_promise(process, generator) if process else self._unguided(number, generator)
        params = next(filter(is_new, map(self.encoding.params, positions[:_MOST_REPEATS])), None)
        self.accept(number, params := params or Random(self.encoding.space, self.seed).propose(number, is_new))
        return params

    def accept(self, number: int, params: Params) -> None:
        if number >= 0 and not self.model.curves.best_so_far.get(number):
            self.pending[number] = self.encoding.position(params)

    def observe(self, number: int, result: dict[str, Any]) -> None:
        self.learn(number, [])

    def learn(self, number: int, costs: list[float]) -> None:
        """The model reads the scores from the ledger, and an earlier sweep's too."""
        self.pending.pop(number, None)
        if number >= 0:
            self.model.curves.update(self.model.ledger.trials[number])

    def _unguided(self, number: int, generator: np.random.Generator) -> np.ndarray:
        """An earlier sweep chooses only every other trial, since it may be unrelated."""
        positions = generator.random((_CANDIDATES, len(self.encoding.space)))
        if self.model.ledger.priors and number % 2:
            return np.asarray(positions[self.model.earlier_scores(self.encoding.features(positions)).argsort()])
        return np.concatenate([self.design[number : number + 1], positions])

    def _by_promise(self, process: GaussianProcess, generator: np.random.Generator) -> np.ndarray:
        model = self.model
        known = model.positions(np.unique(process.points.trials).tolist())
        leaders = known[model.optimistic_scores(process, model.at_the_end(known), 0).argsort()[:4]]
        if self.pending:
            process = process.expecting(model.at_the_end(np.array([*self.pending.values()][-_MOST_PENDING:])))

        def near(centres: np.ndarray, distance: float) -> np.ndarray:
            shape = _CANDIDATES, centres.shape[1]
            moves = generator.normal(0, distance, shape) * (generator.random(shape) < 0.6)
            return np.clip(generator.choice(centres, _CANDIDATES) + moves, 0, 1)

        def score(positions: np.ndarray) -> np.ndarray:
            points = model.at_the_end(positions)
            is_tried = cdist(points.features, process.points.features, "sqeuclidean").min(1) < 1e-12
            return np.where(is_tried, np.inf, model.optimistic_scores(process, points, _OPTIMISM))

        coarse = np.concatenate([generator.random((_CANDIDATES, known.shape[1])), near(leaders, 0.25)])
        fine = near(coarse[(scores := score(coarse)).argsort()[:5]], 0.1)
        return np.asarray(np.concatenate([coarse, fine])[np.concatenate([scores, score(fine)]).argsort()])
