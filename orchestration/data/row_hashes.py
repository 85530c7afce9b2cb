"""A number for each row's contents. Folders store these, so they stay the same from release to release."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Hashes = NDArray[np.int64]
_OFTEN_REPEATED = (pa.types.is_string, pa.types.is_large_string, pa.types.is_boolean, pa.types.is_timestamp)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(count: int, columns: Iterable[Any]) -> Hashes:
    """A column is a tensor, a NumPy or pyarrow array, or a list."""
    hashes = np.zeros(count, np.uint64)
    for column in columns if count else ():
        hashes = (hashes + _of_column(count, column)) * _MIXER
        hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


def among(few: Hashes, many: Hashes) -> NDArray[np.bool_]:
    """Scans `many` without sorting it, since it grows with every task."""
    return np.isin(few, pc.filter(many, pc.is_in(many, pa.array(few))).to_numpy())


def _of_column(count: int, column: Any) -> NDArray[np.uint64]:
    if hasattr(column, "detach"):
        import torch

        return _of_bytes(
            column.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().reshape(count, -1)
        )
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufcmM":
        return _of_bytes(np.ascontiguousarray(column).reshape(count, -1).view(np.uint8))
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return _of_cells(column.tolist() if isinstance(column, np.ndarray) else column)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):  # 1 in one file is 1.0 in another
        return _of_column(count, np.asarray(pc.cast(column, pa.float64(), safe=False).fill_null(np.nan)))
    if not any(is_kind(column.type) for is_kind in _OFTEN_REPEATED):
        return _of_cells(column.to_pylist())
    distinct = pc.unique(column)
    return _of_cells(distinct.to_pylist())[np.asarray(pc.index_in(column, distinct))]


def _of_bytes(rows: NDArray[np.uint8]) -> NDArray[np.uint64]:
    words = rows if rows.shape[1] % 4 or not rows.size else rows.view(np.uint32)
    factors = np.random.RandomState(0).randint(2**64, size=words.shape[1], dtype=np.uint64) | np.uint64(1)
    return np.asarray(np.einsum("rw,w->r", words, factors))


def _of_cells(cells: list[Any]) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b(repr(cell).encode(), digest_size=8).digest() for cell in cells)
    return np.frombuffer(b"".join(digests), np.uint64)
