"""Tables from CSV, TSV, Parquet, Arrow, JSON Lines and Excel files."""

import csv
import functools
import io
import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import PurePath
from typing import Literal

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from orchestration.data import files
from orchestration.data.delimited import read_delimited
from orchestration.errors import InputError, suggest

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_PARQUET, _ARROW = (".parquet", ".pq"), (".arrow", ".feather", ".ipc")
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab", ".txt")
_EXCEL = (".xlsx", ".xlsm")
_PIECE_ROWS = 2**16


def read_table(location: str | os.PathLike[str], text: Collection[str] | Literal[True] = ()) -> pa.Table:
    """Reads a table by its file's ending. In CSV, TSV and Excel, the columns in `text` (with True, all) stay text.

    Names and cells lose their surrounding spaces, empty rows are dropped, and the usual marks of a missing
    value become nulls. A column becomes numeric only if all of its cells are numbers, and
    timestamps if all are ISO dates.
    """
    as_text = () if text is True else {name.strip().casefold() for name in text}
    [table] = _read(os.fspath(location), lambda name: text is True or name.casefold() in as_text, whole=True)
    return table


def stream_table(location: str, typed: Collection[str] | None = None) -> Iterator[pa.Table]:
    """Like `read_table`, in pieces. In CSV and TSV, only the columns in `typed` (by default, all) may be numbers."""
    numeric = {name.casefold() for name in typed or ()}
    return _read(location, lambda name: typed is not None and name.casefold() not in numeric, whole=False)


def is_table(location: str) -> bool:
    return _ending(location)[0] in (*_PARQUET, *_ARROW, *_JSON, *_DELIMITED, *_EXCEL)


def find_column(table: pa.Table, name: str) -> str:
    """The table's own spelling of a column's name. Raises LookupError with a suggestion."""
    exact = [column for column in table.column_names if column == name]
    found = exact or [column for column in table.column_names if column.casefold() == name.strip().casefold()]
    if len(found) != 1:
        raise LookupError(f"has no column '{name}'. {suggest(name, table.column_names)}")
    return found[0]


def _ending(location: str) -> tuple[str, str | None]:
    """With the compression."""
    name = PurePath(files.name_of(location).lower())
    compression = _COMPRESSIONS.get(name.suffix)
    return PurePath(name.stem).suffix if compression else name.suffix, compression


def _read(location: str, is_text: Callable[[str], bool], whole: bool) -> Iterator[pa.Table]:
    shown, rows = files.without_credentials(location), 0
    if not is_table(location):
        raise InputError(f"{shown}: should end in .csv, .tsv, .parquet, .arrow, .jsonl or .xlsx.")
    try:
        for table in map(pa.table, _pieces(location, is_text, whole)):
            table = table.rename_columns([column.strip() for column in table.column_names])
            if repeated := [column for column, count in Counter(table.column_names).items() if count > 1]:
                raise InputError(f"{shown}: has two columns named '{repeated[0]}'. Rename one.")
            rows += table.num_rows
            if table.num_rows:
                yield table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{shown}, line {line}: is not UTF-8 text. Save the file as UTF-8.") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"{shown}: can't be read as {_ending(location)[0][1:]}: {error}") from None
    if not rows:
        raise InputError(f"{shown}: has no rows.")


def _pieces(location: str, is_text: Callable[[str], bool], whole: bool) -> Iterable[pa.Table | pa.RecordBatch]:
    (ending, compression), (filesystem, path) = _ending(location), files.locate(location)
    open_stream = functools.partial(filesystem.open_input_stream, path, compression)
    if ending in _EXCEL:
        with open_stream() as stream:
            text = _first_sheet_as_csv(stream.read(), files.without_credentials(location))
        open_stream = functools.partial(pa.BufferReader, text)
    if ending in (*_DELIMITED, *_EXCEL):
        return read_delimited(open_stream, files.without_credentials(location), is_text, whole)
    if ending in _JSON:
        blocks = pa.json.ReadOptions(block_size=2**23)
        return [pa.json.read_json(open_stream())] if whole else pa.json.open_json(open_stream(), blocks)
    if ending in _PARQUET and whole:
        return [pa.parquet.read_table(path, filesystem=filesystem)]
    file = filesystem.open_input_file(path)
    if ending in _PARQUET:
        return pa.parquet.ParquetFile(file, pre_buffer=False).iter_batches(_PIECE_ROWS)
    if file.read_at(6, 0) != b"ARROW1":
        return [pa.ipc.open_stream(file).read_all()] if whole else pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    return [reader.read_all()] if whole else map(reader.get_batch, range(reader.num_record_batches))


def _first_sheet_as_csv(workbook: bytes, shown: str) -> bytes:
    """So that a sheet reads as the CSV file saved from it would. A formula gives its last computed value."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"{shown}: Excel files need openpyxl. Run: pip install openpyxl") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other parts that hold no values
            sheet = openpyxl.load_workbook(io.BytesIO(workbook), read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some programs state them wrongly
            rows = list(sheet.values)
    except Exception as error:  # a damaged workbook raises errors of zip, XML and openpyxl's own
        raise InputError(f"{shown}: can't be read as an Excel workbook: {error}") from None
    text, width = io.StringIO(), max(map(len, rows), default=0)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in rows)
    return text.getvalue().encode()
