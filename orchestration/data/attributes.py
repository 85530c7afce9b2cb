"""What a data set shows of every row, without any being fetched."""

import math
import os
import zlib
from collections.abc import Iterator, Sized
from numbers import Number
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from orchestration.data.columns import as_columns
from orchestration.data.row_hashes import hash_rows

_MOST_ROWS, _MOST_VALUES = 2_000_000, 2**26


def contents_of(dataset: Any) -> list[Any]:
    """Columns that identify a data set's rows, so that the same rows can be found in another data set."""
    if (whole := as_columns(dataset)) is not None:
        return whole.columns
    if isinstance(dataset, Subset):
        rows = np.asarray(dataset.indices, np.int64).copy()
        return [hash_rows(len(dataset.dataset), columns)[rows]] if (columns := contents_of(dataset.dataset)) else []  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset):
        return [np.concatenate([hash_rows(len(part), contents_of(part)) for part in dataset.datasets])]  # type: ignore[arg-type]
    wrapped = (
        attribute
        for attribute in getattr(dataset, "__dict__", {}).values()
        if isinstance(attribute, Dataset) and attribute is not dataset
    )
    inner = (candidate for candidate in wrapped if isinstance(candidate, Sized) and len(candidate) == len(dataset))
    return [
        *attributes_by_row(dataset, whole=True),
        *(column for inner_dataset in inner for column in contents_of(inner_dataset)),
    ]


def attributes_by_row(dataset: Any, whole: bool) -> Iterator[Any]:
    """The attributes with an entry for each row. Lists of paths or of arrays count only with `whole`."""
    if len(dataset) > _MOST_ROWS:
        return
    for value in [dataset] if isinstance(dataset, list) else getattr(dataset, "__dict__", {}).values():
        is_table = type(value).__name__ in ("DataFrame", "Series")
        if is_table and len(value) == len(dataset):
            value = np.asarray(value)
        if _is_array(value) and value.shape[:1] == (len(dataset),):
            if isinstance(value, np.ndarray) and value.dtype.kind in "OUSTV":
                yield [_cells(row, len(value), whole) for row in value.tolist()]
            elif math.prod(value.shape) <= _MOST_VALUES:
                yield value
        elif isinstance(value, list | tuple) and len(value) == len(dataset):
            yield [_cells(row, len(value), whole) for row in value]


def _cells(row: Any, rows: int, whole: bool) -> list[str]:
    cells = row.values() if isinstance(row, dict) else row if isinstance(row, list | tuple) else [row]
    if not whole:
        return [str(cell) for cell in cells if isinstance(cell, Number) or (isinstance(cell, str) and "/" not in cell)]
    arrays = (cell for cell in cells if _is_array(cell) and rows * math.prod(cell.shape) <= _MOST_VALUES)
    return [*(str(cell) for cell in cells if isinstance(cell, Number | str | os.PathLike)), *map(_checksum, arrays)]


def _is_array(value: Any) -> TypeGuard[np.ndarray | torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_nested or value.is_conj())
    return isinstance(value, np.ndarray)


def _checksum(array: Any) -> str:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return str(zlib.crc32(array.tobytes()))
