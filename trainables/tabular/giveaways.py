"""What would let a model know a validation row's answer without learning anything."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FEWEST_ROWS = 20
_NAMED_ID = re.compile(r"(^|[^a-zA-Z])(?i:id)$|[a-z]I[dD]$")
_HARMLESS_SHARE = 0.01
_BEYOND_CHANCE = 10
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
