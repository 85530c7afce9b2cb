"""Tasks for replaying a search: each gives a learning curve for any settings, with no training."""

import functools
import math
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.ensemble import ExtraTreesRegressor


class Task:
    """`space` is in the experiment file's form. `scores` has the best score of each of many random trainings."""

    def regret(self, score):
        """0 at the best known score, and 1 at the median training's."""
        best = np.min(self.scores)
        return (score - best) / (np.median(self.scores) - best)

    def curves(self, values, noise):
        """The scores that a search sees, and those that it is judged by."""
        curve = self.curve(values)
        return curve, curve


class Recorded(Task):
    """Real curves. Between continuous settings, 16 extra trees interpolate; on a grid, the nearest row stands in."""

    def __init__(self, path):
        table = pq.read_table(path)
        names = [name for name in table.column_names if name != "curve"]
        self.points = np.column_stack([table[name] for name in names])
        self.rows = [np.array(curve, float) for curve in table["curve"].to_pylist()]
        self.scores = [np.nanmin(curve) for curve in self.rows if np.isfinite(curve).any()]
        self.length = np.mean(list(map(len, self.rows)))
        levels = [sorted(set(column.tolist())) for column in self.points.T]
        self.is_grid = max(map(len, levels)) < 10
        ranges = [{"choice": values} if self.is_grid else {"uniform": [0, 1]} for values in levels]
        self.space = dict(zip(names, ranges, strict=True))
        if not self.is_grid:
            curves = np.array(self.rows)
            has_diverged = ~np.isfinite(curves)
            worst = np.quantile(curves[~has_diverged], 0.95)  # or one exploding loss would spoil all its neighbours
            targets = np.hstack([np.where(has_diverged, worst, np.minimum(curves, worst)), has_diverged * 1e-3])
            self.trees = ExtraTreesRegressor(16, random_state=0).fit(self.points, targets).estimators_

    def curve(self, values):
        if self.is_grid:
            return self.rows[np.square(self.points - values).sum(1).argmin()]
        point = np.array([values], np.float32)
        curve, diverged = np.mean([tree.tree_.predict(point).ravel() for tree in self.trees], 0).reshape(2, -1)
        return np.where(np.maximum.accumulate(diverged) > 0.5e-3, math.nan, curve)


class Noisy(Task):
    """Another task, with noise of a fifth of the regret's unit on each score."""

    def __init__(self, task):
        self.task, self.space, self.scores, self.length = task, task.space, task.scores, task.length

    def curves(self, values, noise):
        curve = self.task.curve(values)
        return curve + noise.normal(0, (np.median(self.scores) - np.min(self.scores)) / 5, len(curve)), curve


class LateBloomers(Task):
    """The better that settings end, the more slowly they start. So the early ranking is the wrong way round."""

    length = 50

    def __init__(self, seed):
        self.space = {f"x{index}": {"uniform": [0, 1]} for index in range(5)}
        generator = np.random.default_rng(seed)
        self.optimum, self.weights = generator.uniform(0.15, 0.85, 5), generator.dirichlet([2] * 5)
        self.scores = [self.curve(values).min() for values in generator.random((2000, 5))]

    def curve(self, values):
        distance = min(1, 2 * math.sqrt(self.weights @ np.square(values - self.optimum)))
        final, half_way = 0.1 + 0.5 * distance, 2 + 22 * (1 - distance)
        return final + (1 - final) / (1 + (np.arange(1, 51) / half_way) ** 4)


def halves(folder):
    """The names of the tasks to tune on, and of those to report on: every other one of each family."""
    names = sorted(path.stem for path in Path(folder).glob("*.parquet"))
    tuning, reported = names[::2], names[1::2]
    return [*tuning, "late-0", f"noisy-{tuning[0]}"], [*reported, "late-1", f"noisy-{reported[0]}"]


@functools.cache
def load(folder, name):
    family, _, rest = name.partition("-")
    if family == "late":
        return LateBloomers(int(rest))
    return Noisy(load(folder, rest)) if family == "noisy" else Recorded(Path(folder, f"{name}.parquet"))
