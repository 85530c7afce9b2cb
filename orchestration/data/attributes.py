"""What a data set shows of every row, without any being fetched."""

import math
import os
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from orchestration.data.columns import Columns

_MOST_ROWS, _MOST_VALUES = 2_000_000, 2**26


def contents_of(dataset: Any) -> list[Any]:
    """Columns by which its rows can be known in another data set."""
    if isinstance(dataset, Columns):
        return dataset.columns
    if isinstance(dataset, Subset):
        rows = np.asarray(dataset.indices)
        return [
            [own[row] for row in rows] if isinstance(own, list) else own[rows] for own in contents_of(dataset.dataset)
        ]
    return [list(map(repr, own)) if isinstance(own, list) else own for own in attributes_by_row(dataset, paths=True)]


def attributes_by_row(dataset: Any, paths: bool) -> Iterator[Any]:
    """Those with an entry for each row, such as labels: arrays of numbers, or lists of each row's cells as text."""
    if len(dataset) > _MOST_ROWS:
        return
    for value in [dataset] if isinstance(dataset, list) else getattr(dataset, "__dict__", {}).values():
        is_table = type(value).__name__ in ("DataFrame", "Series")
        if is_table and len(value) == len(dataset):
            value = np.asarray(value)
        if isinstance(value, np.ndarray | torch.Tensor) and value.shape[:1] == (len(dataset),):
            if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
                yield [_cells(row, paths) for row in value.tolist()]
            elif math.prod(value.shape) <= _MOST_VALUES:
                yield value
        elif isinstance(value, list | tuple) and len(value) == len(dataset):
            yield [_cells(row, paths) for row in value]


def _cells(row: Any, paths: bool) -> list[str]:
    cells = row.values() if isinstance(row, dict) else row if isinstance(row, list | tuple) else [row]
    if paths:
        return [str(cell) for cell in cells if isinstance(cell, Number | str | os.PathLike)]
    return [str(cell) for cell in cells if isinstance(cell, Number) or (isinstance(cell, str) and "/" not in cell)]
