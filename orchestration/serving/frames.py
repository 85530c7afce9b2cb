"""A caller's DataFrame, with the types that its columns had in training, whichever pandas has given them."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestration.data.cells import typed
from orchestration.errors import InputError


def as_table(frame: Any, schema: pa.Schema) -> pa.Table:
    kinds = dict(zip(schema.names, schema.types, strict=True))
    if isinstance(frame, np.ndarray) and not frame.dtype.names:
        if frame.shape[1:] != (len(kinds),):
            raise InputError(f"The array has shape {frame.shape}, and needs a column for each of {', '.join(kinds)}.")
        frame = dict(zip(kinds, frame.T, strict=True))
    return pa.table({str(name): _as_kind(_column(frame[name]), kinds.get(str(name)), str(name)) for name in frame})


def _column(cells: Any) -> pa.ChunkedArray:
    try:
        column = pa.array(cells, from_pandas=True)
    except pa.ArrowException:  # numbers among words
        column = pa.array([None if cell is None or cell != cell else str(cell) for cell in cells], pa.string())
    if pa.types.is_dictionary(column.type):
        column = pc.cast(column, column.type.value_type)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _as_kind(column: pa.ChunkedArray, kind: pa.DataType | None, name: str) -> pa.ChunkedArray:
    if kind is None or pa.types.is_nested(kind) or pa.types.is_binary(kind):
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), kind)])
    if pa.types.is_large_string(column.type) or pa.types.is_string(column.type):
        column = pc.cast(column, pa.string())
        column = column if pa.types.is_string(kind) else typed(column, {"."}, f"The input, column '{name}'")
    # Nothing is forced: a fraction stays one, and a number doesn't become a date or a truth value.
    if pa.types.is_string(kind) or (_is_numeric(kind) and _is_numeric(column.type)):
        with contextlib.suppress(pa.ArrowException):
            return pc.cast(column, kind)
    return column


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))
