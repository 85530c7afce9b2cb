"""The columns that decide a row's split: `data.group` and `data.time`."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestration import InputError, SettingError, find_column
from trainables.common import columns
from trainables.tabular.reading import TableSettings, read_file


def groups_in(table: pa.Table, column: str, source: str, settings: TableSettings) -> pa.ChunkedArray:
    if (groups := columns.as_text(table[column])).null_count:
        raise InputError(
            f"{source}, column '{column}', row {pc.index(groups.is_null(), True).as_py() + 1}: has no group."
        )
    for key, _, held_out in _in_held_out_files(column, settings):
        texts = columns.as_text(held_out)
        if len(both := texts.filter(pc.is_in(texts, groups.unique())).unique()):
            problem = f"shares {len(both):,} values of '{column}' with the training file, such as '{both[0]}'."
            raise SettingError(key, f"{problem} Remove them from one, or take out data.group.")
    return groups


def times_in(table: pa.Table, column: str, source: str, settings: TableSettings) -> np.ndarray:
    times = _as_times(table[column], f"{source}, column '{column}'")
    for key, location, held_out in _in_held_out_files(column, settings):
        if (later := _as_times(held_out, f"{location}, column '{column}'")).min() < times.max():
            first, last = held_out[int(later.argmin())], table[column][int(times.argmax())]
            problem = f"begins at {first}, and the training file goes on until {last}."
            raise SettingError(key, f"{problem} Hold out later rows, or take out data.time.")
    return times


def _as_times(column: pa.ChunkedArray, where: str) -> np.ndarray:
    if not columns.is_numeric(column):
        fix = "data.time needs numbers, or dates written as 2024-01-31 or 2024-01-31 14:30."
        raise InputError(f"{where}: holds text, such as '{columns.as_text(column).drop_null()[0]}'. {fix}")
    if np.isnan(times := columns.as_numbers(column, where)).any():
        raise InputError(f"{where}, row {np.isnan(times).argmax() + 1}: has no time.")
    return times


def _in_held_out_files(column: str, settings: TableSettings) -> Iterator[tuple[str, str, pa.ChunkedArray]]:
    """The key and the location of each such file, and its column. A file without the column can't be checked."""
    for name in ("val", "test"):
        if isinstance(location := getattr(settings, name), str):
            table = read_file(location, settings)
            with contextlib.suppress(LookupError):
                yield f"data.{name}", location, table[find_column(table, column)]
