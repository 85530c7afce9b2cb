"""How sure a mean over replicates is, and whether two such means differ."""

import functools
import math
import re
from collections.abc import Sequence
from statistics import fmean, median_low
from typing import Literal, NamedTuple

from orchestration.config.search import Replicates

Standing = Literal["can't tell", "probably worse", "worse"]

LEVEL = 0.95
_LEADERS = 5
_MOST_ERRORS = 5  # standard errors; with two replicates, Student's t would allow dozens
_ANY = (-math.inf, math.inf)
_BOUNDS = {  # by the last word of a metric's name
    **dict.fromkeys(["accuracy", "acc", "f1", "auroc", "auc", "precision", "recall", "dice", "iou"], (0.0, 1.0)),
    **dict.fromkeys(["mse", "rmse", "mae", "mape", "wer", "hausdorff", "hausdorff95"], (0.0, math.inf)),
    "perplexity": (1.0, math.inf),
    "r2": (-math.inf, 1.0),
    "loss": _ANY,
}


class Sample(NamedTuple):
    """Independent scores: one for each fold, or without folds, one for each seed."""

    scores: list[float]
    are_folds: bool

    @classmethod
    def of(cls, scores: Sequence[float], design: Replicates) -> Sample:
        """From scores in the order of the replicates. Nested folds count once for each test fold."""
        if design.splits == 1:
            return cls(list(scores), False)
        folds: dict[int, list[float]] = {}
        for replicate, score in enumerate(scores):
            fold = design.test_fold(replicate) if design.test_folds > 1 else replicate % design.folds
            folds.setdefault(fold, []).append(score)
        return cls(list(map(fmean, folds.values())), True)

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def squared_error(self) -> float:
        count, mean = len(self.scores), self.mean
        variance = sum((score - mean) ** 2 for score in self.scores) / (count - 1)
        # Folds share training rows, so their scores agree more than independent ones would (Nadeau and Bengio, 2003).
        return variance * (1 / count + self.are_folds / (count - 1))

    @property
    def interval(self) -> tuple[float, float] | None:
        if len(self.scores) < 2 or not all(map(math.isfinite, self.scores)):
            return None
        reach = _quantile((1 + LEVEL) / 2, len(self.scores) - 1) * math.sqrt(self.squared_error)
        return self.mean - reach, self.mean + reach

    def interval_of(self, metric: str) -> tuple[float, float] | None:
        """The mean's 95% interval, cut to the values that the metric can have if its name tells them."""
        if not (interval := self.interval):
            return None
        words = (re.split(r"[^a-z0-9]+", part)[-1] for part in reversed(metric.lower().split("/")))
        low, high = next((_BOUNDS[word] for word in words if word in _BOUNDS), _ANY)
        low = low if low <= min(self.scores) else -math.inf
        high = high if max(self.scores) <= high else math.inf  # a share may be in per cent
        return max(low, interval[0]), min(high, interval[1])

    def is_above(self, other: Sample, comparisons: int, is_paired: bool = True) -> bool:
        """Whether this mean is significantly higher, allowing for `other` being the lowest of that many rivals."""
        freedom: float = len(self.scores) - 1
        if self.are_folds and is_paired:  # the same folds, so their difficulty cancels
            error = Sample([a - b for a, b in zip(self.scores, other.scores, strict=True)], True).squared_error
        elif (error := self.squared_error + other.squared_error) > 1e-100:
            freedom = error**2 / sum(one.squared_error**2 / (len(one.scores) - 1) for one in (self, other))  # Welch
        return self.mean - other.mean > _quantile(1 - (1 - LEVEL) / comparisons, freedom) * math.sqrt(error)


def against_best(best: Sample, rivals: Sequence[Sample], comparisons: int, is_paired: bool = True) -> list[Standing]:
    """For rivals in the order of their costs.

    A test that fails to show a difference doesn't show a tie: a rival with a wide interval would pass for one. So a
    tie also has to be near the best, by the noise of the leaders, and nothing ahead of it may be worse.
    """
    noise = max(best.squared_error, median_low(one.squared_error for one in [best, *rivals[: _LEADERS - 1]]))
    errors = _quantile(1 - (1 - LEVEL) / max(2, comparisons), 2 * (len(best.scores) - 1))
    margin = min(errors, _MOST_ERRORS) * math.sqrt(2 * noise)
    reach = (best.interval or _ANY)[1]
    found: list[Standing] = []
    for rival in rivals:
        is_far, is_apart = rival.mean - best.mean > margin, (rival.interval or _ANY)[0] > reach
        if (is_far and is_apart) or rival.is_above(best, comparisons, is_paired):
            found.append("worse")
        elif is_far or is_apart or (found and found[-1] != "can't tell"):
            found.append("probably worse")
        else:
            found.append("can't tell")
    return found


@functools.lru_cache(1024)
def _quantile(share: float, freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and only replicates need it

    return float(stdtrit(freedom, share))
