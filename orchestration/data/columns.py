"""Data sets that give a whole batch at once, with no Python for each row."""

import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Subset, TensorDataset

from orchestration.data.splits import Indices
from orchestration.errors import InputError


class Batched(ABC):
    @abstractmethod
    def take(self, rows: torch.Tensor) -> Any:
        """The batch of these rows, as a list or a dict of columns."""


class Columns(Batched):
    """Whole columns in memory. A batch is one index operation on each, with no Python per row."""

    def __init__(self, columns: list[Any], names: list[str] | None = None, is_bare: bool = False) -> None:
        self.columns = columns  # tensors, or pyarrow arrays of what a tensor can't hold
        self.names = names
        self.is_bare = is_bare  # a sample is one tensor, and not a tuple of one

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: int) -> Any:
        return self._shaped([c[row] if torch.is_tensor(c) else c[row].as_py() for c in self.columns], tuple)

    def take(self, rows: torch.Tensor) -> Any:
        return self._shaped(
            [
                column.index_select(0, rows.to(column.device))
                if isinstance(column, torch.Tensor)
                else column.take(rows.numpy()).to_pylist()
                for column in self.columns
            ],
            list,
        )

    def subset(self, rows: Indices) -> Columns:
        return Columns([c[rows] if torch.is_tensor(c) else c.take(rows) for c in self.columns], self.names)

    def between(self, first: int, last: int) -> Columns:
        """A range of rows. A small range is copied, so that it doesn't keep all rows in memory."""
        if 2 * (last - first) < len(self):
            return self.subset(np.arange(first, last))
        return Columns([column[first:last] for column in self.columns], self.names)

    def to(self, device: torch.device) -> Columns:
        return Columns([c.to(device) if torch.is_tensor(c) else c for c in self.columns], self.names, self.is_bare)

    def lives_on(self, device: torch.device) -> bool:
        return all(torch.is_tensor(column) and column.device == device for column in self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the columns as NumPy arrays, which all workers on a node can read from shared memory."""
        return _from_arrays, ([c.numpy() if torch.is_tensor(c) else c for c in self.columns], self.names)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """The attribute that a TensorDataset has, since this class may replace one."""
        return tuple(self.columns)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def _shaped(self, values: list[Any], sequence: type) -> Any:
        if self.is_bare:
            return values[0]
        return dict(zip(self.names, values, strict=True)) if self.names else sequence(values)


def _from_arrays(columns: list[Any], names: list[str] | None) -> Columns:
    with warnings.catch_warnings(action="ignore"):  # they are read-only, and batches are copies
        return Columns([torch.from_numpy(c) if isinstance(c, np.ndarray) else c for c in columns], names)


def gathered(rows: torch.Tensor, owners: torch.Tensor, take: Callable[[int, torch.Tensor], Any]) -> Any:
    """Builds one batch from rows that lie in several parts, and keeps the order of `rows`."""
    owners, order = owners.sort(stable=True)
    distinct, counts = owners.unique_consecutive(return_counts=True)
    batches = list(map(take, distinct.tolist(), rows[order].split(counts.tolist())))
    if len(batches) == 1:
        return batches[0]
    places = order.argsort()

    def column(key: Any) -> Any:
        parts = [batch[key] for batch in batches]
        if torch.is_tensor(parts[0]):
            return torch.cat(parts)[places]
        return list(map(list(itertools.chain(*parts)).__getitem__, places.tolist()))

    first = batches[0]
    return {key: column(key) for key in first} if isinstance(first, dict) else list(map(column, range(len(first))))


def as_columns(data: Any) -> Columns | None:
    if type(data).__name__ == "DataFrame":
        try:
            data = pa.table(data)
        except pa.ArrowException as error:
            raise InputError(f"A DataFrame's columns should each hold one plain type: {error.args[-1]}.") from None
    if isinstance(data, pa.Table):
        return Columns([_as_column(column) for column in data.columns], data.column_names)
    if type(data) is TensorDataset and not any(tensor.is_sparse for tensor in data.tensors):
        return Columns(list(data.tensors))
    if type(data) is Subset and (whole := as_columns(data.dataset)) is not None:
        return whole.subset(np.asarray(data.indices, np.int64).copy())
    return data if isinstance(data, Columns) else None


def _as_column(column: pa.ChunkedArray) -> Any:
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and column.null_count):
        return torch.tensor(column.to_numpy(), dtype=torch.float32)
    if pa.types.is_unsigned_integer(column.type) and column.type.bit_width > 8:  # torch can't index these
        return torch.tensor(column.to_numpy().astype(np.int64))
    if pa.types.is_integer(column.type) or (pa.types.is_boolean(column.type) and not column.null_count):
        return torch.tensor(column.to_numpy())
    return column.combine_chunks()
