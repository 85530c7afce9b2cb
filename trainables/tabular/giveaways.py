"""What would let a model know a validation row's answer without learning anything."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FEWEST_ROWS = 20
_NAMED_ID = re.compile(r"(^|[^a-zA-Z])(?i:id)$|[a-z]I[dD]$")
_HARMLESS_SHARE = 0.01
_BEYOND_CHANCE = 10
_MOST_ROWS_TO_COMPARE = 5000
_LEAST_ERROR_BY_CHANCE = 10  # rows; with fewer, any column may be right by luck
_SHARE_OF_ERROR_LEFT = {"classes": 0.04, "numbers": 0.01}
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def is_identifier(name: str, column: pa.ChunkedArray) -> bool:
    """Whole numbers that count the rows, or are all different and named as an id. Files are often sorted by label."""
    if not pa.types.is_integer(column.type) or len(column) < _FEWEST_ROWS or column.null_count:
        return False
    counts_rows = pc.max(column).as_py() - pc.min(column).as_py() + 1 == len(column)
    return bool(counts_rows or _NAMED_ID.search(name)) and pc.count_distinct(column).as_py() == len(column)


def copies_in(table: pa.Table) -> np.ndarray | None:
    """A number for each row, the same for equal rows. None if few repeat, or as many would by chance."""
    keys, chance = np.zeros(len(table), np.uint64), 1.0
    for done, column in enumerate(table.columns, 1):
        if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
            continue
        codes = pc.dictionary_encode(column.combine_chunks()).indices.fill_null(-1).to_numpy().astype(np.int64) + 1
        keys = keys * _MIXER + codes.astype(np.uint64)
        chance *= np.square(np.bincount(codes) / len(codes)).sum()
        is_checked = done.bit_count() == 1 or done == table.num_columns  # most tables show it in a few columns
        if is_checked and len(pc.unique(keys)) > (1 - _HARMLESS_SHARE) * len(keys):
            return None
    _, copies, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return copies if (counts * (counts - 1)).sum() > _BEYOND_CHANCE * chance * len(keys) ** 2 else None


def telling_columns(tensors: Sequence[Any], info: dict[str, Any]) -> Iterator[str]:
    """The columns that alone predict the target almost without error, judged by encoded training rows.

    Each row is predicted by its neighbour in the column's order. That finds a copy of the target on any scale, a
    code for each class, and a cell that is filled in only for one class.
    """
    numeric, categorical, target = tensors
    rows = np.random.RandomState(0).permutation(len(target))[:_MOST_ROWS_TO_COMPARE]
    target, has_classes = np.asarray(target)[rows], "classes" in info
    if not has_classes:  # ranks, so that a few large targets don't decide
        _, places, counts = np.unique(target, return_inverse=True, return_counts=True)
        target = (counts.cumsum() - counts / 2)[places]
    by_chance = 1 - np.square(np.bincount(target) / len(rows)).sum() if has_classes else 2 * target.var()
    if len(rows) < _FEWEST_ROWS or by_chance * len(rows) < _LEAST_ERROR_BY_CHANCE:
        return
    allowed = by_chance * _SHARE_OF_ERROR_LEFT["classes" if has_classes else "numbers"]

    def tells(column: np.ndarray, is_ordered: bool, among: Any = slice(None)) -> bool:
        order = column[among].argsort(kind="stable")
        are_neighbours = is_ordered | (np.diff(column[among][order]) == 0)
        steps = np.diff(target[among][order])[are_neighbours]
        borders = len(np.unique(target)) - 1 if is_ordered else 0
        error = np.count_nonzero(steps) - borders if has_classes else np.square(steps).sum()
        return bool(2 * len(steps) >= len(rows) and error <= allowed * len(steps))

    def gives_away(column: np.ndarray, is_ordered: bool, is_filled: np.ndarray) -> bool:
        """By its values, or by where it has any."""
        return tells(column, is_ordered, is_filled) or (not is_filled.all() and tells(is_filled.astype(int), False))

    numbers = iter(np.asarray(numeric)[rows].T)
    for name, fit in info["numeric"].items():
        column = next(numbers)
        if gives_away(column, True, next(numbers) == 0 if fit["flags_missing"] else np.ones(len(rows), bool)):
            yield name
    for name, codes in zip(info["categorical"], np.asarray(categorical)[rows].T, strict=True):
        if gives_away(codes, False, codes > 0):
            yield name
