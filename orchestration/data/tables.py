"""Tables from CSV, TSV, space-separated, Parquet, Arrow, JSON Lines and Excel files."""

import csv
import functools
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import PurePath
from typing import Literal

import pyarrow as pa
import pyarrow.parquet

from orchestration.data import files
from orchestration.data.delimited import read_delimited
from orchestration.data.json_lines import read_json_lines
from orchestration.data.memory_limit import memory_limit
from orchestration.data.spaced import DATA_ENDINGS
from orchestration.data.workbooks import first_sheet_as_csv
from orchestration.errors import InputError, suggest

ENDINGS = ".csv, .tsv, .txt, .data, .dat, .xlsx, .parquet, .arrow or .jsonl"  # for messages
MOST_OF_MEMORY = 0.5
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_PARQUET, _ARROW = (".parquet", ".pq"), (".arrow", ".feather", ".ipc")
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab", ".txt", *DATA_ENDINGS)
_EXCEL = (".xlsx", ".xlsm")
_FROM_A_WORKBOOK = {b"source": b"workbook"}
_UNNAMED = "the table"
_PIECE_ROWS = 2**16
_ROW_NUMBERS = ("__index_level_", "Unnamed: 0")  # what pandas leaves of its index


def read_table(
    location: str | os.PathLike[str] | bytes, text: Collection[str] | Literal[True] = (), header: bool = True
) -> pa.Table:
    """Reads a table by its file's ending. In CSV, TSV and Excel, the columns in `text` (with True, all) stay text.

    Names and cells lose their surrounding spaces, empty rows are dropped, and the usual marks of a missing
    value become nulls. A column becomes numeric only if all of its cells are numbers, and
    likewise for ISO dates and for true and false. Bytes are the contents of a CSV file.
    Without a `header`, the columns are named by their places: 0, 1 and so on.
    """
    as_text = () if text is True else set(map(_folded, text))

    def is_text(name: str) -> bool:
        return text is True or _folded(name) in as_text

    if isinstance(location, bytes):
        pieces = read_delimited(functools.partial(pa.BufferReader, location), _UNNAMED, is_text, True, header, ".csv")
        return next(_checked(pieces, _UNNAMED, ".csv"))
    [table] = _read(os.fspath(location), is_text, True, header)
    return table


def stream_table(location: str, typed: Collection[str] | None = None, header: bool = True) -> Iterator[pa.Table]:
    """Like `read_table`, in pieces. In CSV and TSV, only the columns in `typed` (by default, all) may be numbers."""
    numeric = set(map(_folded, typed or ()))
    return _read(location, lambda name: typed is not None and _folded(name) not in numeric, False, header)


def is_table(location: str) -> bool:
    return _ending(location)[0] in (*_PARQUET, *_ARROW, *_JSON, *_DELIMITED, *_EXCEL)


def find_column(table: pa.Table, name: str) -> str:
    """The table's own spelling of a column's name. Raises LookupError with a suggestion."""
    return find_columns(table, [name])[0]


def find_columns(table: pa.Table, names: Iterable[str]) -> list[str]:
    """`find_column` for each of the names, in time that is linear in their number."""
    schema = table.schema

    @functools.cache
    def spellings() -> dict[str, list[str]]:
        found = defaultdict(list)
        for column in table.column_names:
            found[_folded(column)].append(column)
        return found

    def find(name: str) -> str:
        found = [name] * len(schema.get_all_field_indices(name)) or spellings()[_folded(name)]
        if len(found) > 1:
            raise LookupError(f"has both '{found[0]}' and '{found[1]}', and either could be '{name}'.")
        if not found:
            note = " Only a workbook's first sheet is read." if schema.metadata == _FROM_A_WORKBOOK else ""
            note += _note_on_spaces(_folded(name), list(map(_folded, table.column_names)))
            raise LookupError(f"has no column '{name}'. {suggest(name, table.column_names)}{note}")
        return found[0]

    return list(map(find, names))


def _note_on_spaces(wanted: str, names: list[str]) -> str:
    """Only the name that a caller looks for can show that a file with spaces was meant the other way."""
    if len(names) == 1 and f" {wanted} " in f" {names[0]} ":
        cause = "It was read as one column, since its spaces may be part of the text."
        return f" {cause} If they divide columns, use commas; or quote cells that have spaces, and name the file .dat."
    if wanted == " ".join(names):
        return " If spaces were wrongly taken to divide its columns, put the header in double quotes."
    return ""


def _folded(name: str) -> str:
    """A name in a form that ignores letter case, and how accents and spaces are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _ending(location: str) -> tuple[str, str | None]:
    """A file's ending, including that of its compression."""
    name = PurePath(files.name_of(location).lower())
    compression = _COMPRESSIONS.get(name.suffix)
    return PurePath(name.stem).suffix if compression else name.suffix, compression


def _read(location: str, is_text: Callable[[str], bool], whole: bool, header: bool) -> Iterator[pa.Table]:
    shown = files.without_credentials(location)
    if not is_table(location):
        raise InputError(f"{shown}: should end in {ENDINGS}.")

    def pieces() -> Iterator[pa.Table | pa.RecordBatch]:
        if whole:
            _require_room(location)
        yield from _pieces(location, is_text, whole, header)

    yield from _checked(pieces(), shown, _ending(location)[0])


def _checked(pieces: Iterator[pa.Table | pa.RecordBatch], shown: str, ending: str) -> Iterator[pa.Table]:
    rows = 0
    try:
        for table in map(pa.table, pieces):
            table = table.rename_columns([column.strip() for column in table.column_names])
            if repeated := [column for column, count in Counter(table.column_names).items() if count > 1]:
                raise InputError(f"{shown}: has two columns named '{repeated[0]}'. Rename one.")
            if ending in _EXCEL:
                table = table.replace_schema_metadata(_FROM_A_WORKBOOK)
            rows += table.num_rows
            if table.num_rows:
                yield table.drop_columns([name for name in table.column_names if name.startswith(_ROW_NUMBERS)])
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{shown}, line {line}: is not UTF-8 text. Save the file as UTF-8.") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"{shown}: can't be read as {ending[1:]}: {error}") from None
    if not rows:
        raise InputError(f"{shown}: has no rows.")


def _pieces(
    location: str, is_text: Callable[[str], bool], whole: bool, header: bool
) -> Iterable[pa.Table | pa.RecordBatch]:
    (ending, compression), (filesystem, path) = _ending(location), files.locate(location)
    open_stream = functools.partial(filesystem.open_input_stream, path, compression)
    if ending in _EXCEL:
        with open_stream() as stream:
            text = first_sheet_as_csv(stream.read(), files.without_credentials(location))
        open_stream = functools.partial(pa.BufferReader, text)
    if ending in (*_DELIMITED, *_EXCEL):
        return read_delimited(open_stream, files.without_credentials(location), is_text, whole, header, ending)
    if ending in _JSON:
        pieces = read_json_lines(open_stream(), files.without_credentials(location))
        return [pa.concat_tables(pieces, promote_options="permissive")] if whole else pieces
    if ending in _PARQUET and whole:
        return [pa.parquet.read_table(path, filesystem=filesystem)]
    file = filesystem.open_input_file(path)
    if ending in _PARQUET:
        return pa.parquet.ParquetFile(file, pre_buffer=False).iter_batches(_PIECE_ROWS)
    if file.read_at(6, 0) != b"ARROW1":
        return [pa.ipc.open_stream(file).read_all()] if whole else pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    return [reader.read_all()] if whole else map(reader.get_batch, range(reader.num_record_batches))


def _require_room(location: str) -> None:
    """Refuses a table that is too large to read whole."""
    (ending, compression), (filesystem, path) = _ending(location), files.locate(location)
    most, size = int(memory_limit() * MOST_OF_MEMORY), files.info(location).size or 0
    if ending in _PARQUET and size:
        metadata = pa.parquet.read_metadata(files.open_file(location))
        size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    elif compression and size <= most:
        with filesystem.open_input_stream(path, compression) as stream:
            size = 0
            while size <= most and (block := stream.read_buffer(2**20)).size:
                size += block.size
    if size > most:
        problem = f"holds over {most / 2**30:.1f} GiB, half of the memory here, and would be read whole"
        raise InputError(f"{files.without_credentials(location)}: {problem}. Use fewer rows, or orchestration.stream.")
