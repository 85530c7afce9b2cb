"""Predicts the score at the end of a whole run, from the curves so far and from an earlier sweep's results."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri
from threadpoolctl import ThreadpoolController

from orchestration.records.recorder import Recorder
from orchestration.search.budget.curves import Curves
from orchestration.search.budget.encoding import Encoding
from orchestration.search.budget.gaussian_process import GaussianProcess, Points, fit_settings, usual_settings
from orchestration.search.plan import SearchPlan

_MOST_TRIALS = 160  # in one model, so that its cost stops growing
_MOST_POINTS_IN_A_FIT = 120
_GROWTH_BETWEEN_FITS = 1.3
_EARLIER_WEIGHT = 0.5  # how closely scores follow an earlier sweep's, give or take as much; the scores correct it


class ScoreModel:
    """Its scores are normalised ranks, so that diverged trials and the objective's scale don't distort it."""

    def __init__(self, plan: SearchPlan, recorder: Recorder) -> None:
        self.recorder, self.ledger = recorder, recorder.ledger
        self.encoding = Encoding(plan.space)
        self.curves = Curves(self.ledger, plan.runner.validations)
        self._positions: dict[int, np.ndarray] = {}
        self._fitted: tuple[int, GaussianProcess | None] = (-1, None)
        self._threads = ThreadpoolController()

    def on_one_thread(self) -> AbstractContextManager[Any]:
        """The matrices are small, and the other cores are training."""
        return self._threads.limit(limits=1, user_api="blas")

    def positions(self, numbers: Sequence[int]) -> np.ndarray:
        for number in set(numbers) - self._positions.keys():
            self._positions[number] = self.encoding.position(self.ledger.trials[number].first_params)
        return np.array([self._positions[number] for number in numbers])

    def at_the_end(self, positions: np.ndarray, numbers: Sequence[int] | None = None) -> Points:
        """Without `numbers`, the points are of trials that don't exist yet."""
        trials = np.full(len(positions), -1) if numbers is None else np.array(numbers)
        return self._points(self.encoding.features(positions), np.zeros(len(positions)), trials)

    def optimistic_scores(self, process: GaussianProcess, points: Points, optimism: float) -> np.ndarray:
        """The predicted scores, less so many standard deviations."""
        means, deviations = process.predict(points)
        return np.asarray(means + _expected(points) - optimism * deviations)

    def most_promising(self, numbers: Sequence[int], optimism: float) -> int:
        if len(numbers) == 1:
            return numbers[0]
        with self.on_one_thread():
            if not (process := self.process):
                return numbers[0]
            points = self.at_the_end(self.positions(numbers), numbers)
            return numbers[int(self.optimistic_scores(process, points, optimism).argmin())]

    @property
    def process(self) -> GaussianProcess | None:
        """None until there is a score."""
        if self._fitted[0] != self.curves.changes:
            self._fitted = self.curves.changes, self._fit()
        return self._fitted[1]

    def earlier_scores(self, features: np.ndarray) -> np.ndarray:
        """What `search.start_from` predicts; or zeros."""
        return self._earlier.predict(_alone(features))[0] if self._earlier else np.zeros(len(features))

    @cached_property
    def _earlier(self) -> GaussianProcess | None:
        results = self.ledger.priors or []
        if len(results) < 2:
            return None
        rows = _spread(len(results), _MOST_POINTS_IN_A_FIT)
        features = self.encoding.features(np.array([self.encoding.position(results[row][0]) for row in rows]))
        points = _alone(features)._replace(trials=rows)
        scores = _normalised(np.array([costs[0] for _, costs in results]))[rows]
        return GaussianProcess(points, scores, fit_settings(points, scores, usual_settings(features.shape[1])))

    def _fit(self) -> GaussianProcess | None:
        if not (rows := [(number, *row) for number in self._trials_to_model() for row in self._scores_of(number)]):
            return None
        numbers, shares, costs = map(np.array, zip(*rows, strict=True))
        points = self._points(self.encoding.features(self.positions(numbers.tolist())), np.log10(shares), numbers)
        scores = _normalised(costs) - _expected(points)
        # The kernel's settings are journalled, since each fit starts from the last and a resume should go on alike.
        trials, settings = self.ledger.kernel or (0, usual_settings(points.features.shape[1]))
        if (scored := sum(map(bool, self.curves.best_so_far.values()))) > trials * _GROWTH_BETWEEN_FITS:
            some = _spread(len(scores), _MOST_POINTS_IN_A_FIT)
            settings = fit_settings(points.take(some), scores[some], np.array(settings))
            self.recorder.record("kernel", trials=scored, settings=settings.tolist())
        return GaussianProcess(points, scores, np.array(settings))

    def _trials_to_model(self) -> list[int]:
        """All of them; or the unfinished ones, the best, and an even sample of the rest."""
        curves, trials = self.curves.best_so_far, self.ledger.trials
        numbers = sorted(number for number, curve in curves.items() if curve or trials[number].state == "failed")
        if len(numbers) <= _MOST_TRIALS:
            return numbers
        third = _MOST_TRIALS // 3
        ranked = sorted(numbers, key=lambda number: curves[number][-1:] or [math.inf])
        paused = [number for number in ranked if trials[number].state == "paused"]
        return sorted({*paused[:third], *ranked[:third], *(numbers[row] for row in _spread(len(numbers), third))})

    def _scores_of(self, number: int) -> Iterator[tuple[float, float]]:
        """The trial's best score by now, and by a quarter and a sixteenth of the way, each with its share of a run."""
        trial, curve = self.ledger.trials[number], self.curves.best_so_far[number]
        length = len(curve) if trial.state == "finished" else max(len(curve), self.curves.length(trial))
        if trial.state == "failed":
            yield max(len(curve) / length, 0.1), math.inf
        elif trial.state == "finished" or len(curve) >= self.curves.trusted_from:
            yield len(curve) / length, curve[-1]
        for validation in (len(curve) // 4, len(curve) // 16):
            if validation >= max(self.curves.trusted_from, length / 20):
                yield validation / length, curve[validation - 1]

    def _points(self, features: np.ndarray, times: np.ndarray, trials: np.ndarray) -> Points:
        trends = np.column_stack([np.ones(len(times)), times, _EARLIER_WEIGHT * self.earlier_scores(features)])
        return Points(features, times, trials, trends)


def _expected(points: Points) -> np.ndarray:
    """What the earlier sweep leads us to expect. The process models the difference from it."""
    return points.trends[:, -1]


def _alone(features: np.ndarray) -> Points:
    return Points(features, np.zeros(len(features)), np.full(len(features), -1), np.ones((len(features), 1)))


def _normalised(costs: np.ndarray) -> np.ndarray:
    _, groups, sizes = np.unique(costs, return_inverse=True, return_counts=True)
    scores = ndtri((np.cumsum(sizes) - sizes / 2)[groups] / len(costs))  # equal costs share their middle rank
    return np.asarray((scores - scores.mean()) / (scores.std() or 1))


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
