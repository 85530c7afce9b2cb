"""Seeded splits of rows into training, validation and test."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestration.config.values import DataSettings
from orchestration.errors import SettingError

Indices = NDArray[np.int64]


class SplitRows(NamedTuple):
    train: Indices
    val: Indices
    test: Indices


def split_rows(count: int, settings: DataSettings, classes: NDArray[Any] | None = None) -> SplitRows:
    """Holds out the shares in `settings.val` and `settings.test`; a split given as a file stays empty.

    With a class for each row, the splits are stratified. The test rows don't depend on the validation share.
    """
    rows = np.arange(count)
    held_out = {"val": rows[:0], "test": rows[:0]}
    for name in ("test", "val"):
        share = getattr(settings, name)
        if isinstance(share, float) and share:
            size = max(1, round(share * count))
            if size >= len(rows):
                raise SettingError(f"data.{name}", f"leaves none of the {count} rows to train on.")
            held_out[name] = _draw(rows, size, settings.split_seed % 2**32, classes)
            rows = np.setdiff1d(rows, held_out[name], assume_unique=True)
    return SplitRows(rows, **held_out)


def _draw(rows: Indices, size: int, seed: int, classes: NDArray[Any] | None) -> Indices:
    if classes is not None:
        _, codes, counts = np.unique(classes[rows], return_inverse=True, return_counts=True)
        shared = counts[codes] > 1  # a class of one row stays in training
        if (counts > 1).sum() <= min(size, shared.sum() - size) and shared.any():
            from sklearn.model_selection import train_test_split  # slow to import

            drawn = train_test_split(rows[shared], test_size=size, random_state=seed, stratify=codes[shared])
            return np.sort(drawn[1])
    return np.sort(np.random.RandomState(seed).permutation(rows)[:size])
