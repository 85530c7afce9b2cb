"""Tables from CSV, TSV, Parquet, Arrow and JSON Lines files, as people and spreadsheets save them."""

import csv
import io
import os
from collections import Counter
from collections.abc import Collection
from pathlib import PurePath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from orchestration.data import files
from orchestration.errors import InputError, suggest

MISSING = ["", "?", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null"]
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 2**20
_COMMA_NUMBER = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{0,2}%s\d{3}$"  # 1,234 may be a thousand or one


def read_table(location: str | os.PathLike[str], text: Collection[str] = ()) -> pa.Table:
    """Reads a table by its file's ending. In CSV and TSV, the columns named in `text` stay text.

    Names and cells lose their surrounding spaces, empty rows are dropped, and the usual marks of a missing
    value become nulls. A column becomes numeric only if all of its cells are numbers, and
    timestamps if all are ISO dates.
    """
    location = os.fspath(location)
    shown = files.without_credentials(location)
    name = PurePath(files.name_of(location).lower())
    compression = _COMPRESSIONS.get(name.suffix)
    ending = PurePath(name.stem).suffix if compression else name.suffix
    filesystem, path = files.locate(location)
    try:
        if ending in (".parquet", ".pq"):
            table = pa.parquet.read_table(path, filesystem=filesystem)
        elif ending in (".arrow", ".feather", ".ipc"):
            with filesystem.open_input_file(path) as file:
                is_file_format = file.read_at(6, 0) == b"ARROW1"
                table = (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file).read_all()
        elif ending in (".jsonl", ".ndjson", ".json"):
            table = pa.json.read_json(filesystem.open_input_stream(path, compression))
        elif ending in (".csv", ".tsv", ".tab", ".txt"):
            table = _read_delimited(filesystem.open_input_stream(path, compression).read(), shown, text)
        else:
            raise InputError(f"{shown}: should end in .csv, .tsv, .parquet, .arrow or .jsonl.")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{shown}, line {line}: is not UTF-8 text. Save the file as UTF-8.") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"{shown}: can't be read as {ending[1:]}: {error}") from None
    table = table.rename_columns([column.strip() for column in table.column_names])
    if repeated := [column for column, count in Counter(table.column_names).items() if count > 1]:
        raise InputError(f"{shown}: has two columns named '{repeated[0]}'. Rename one.")
    if not table.num_rows:
        raise InputError(f"{shown}: has no rows.")
    return table.drop_columns([column for column in table.column_names if column.startswith("__index_level_")])


def find_column(table: pa.Table, name: str) -> str:
    """The table's own spelling of a column's name. Raises LookupError with a suggestion."""
    exact = [column for column in table.column_names if column == name]
    found = exact or [column for column in table.column_names if column.casefold() == name.strip().casefold()]
    if len(found) != 1:
        raise LookupError(f"has no column '{name}'. {suggest(name, table.column_names)}")
    return found[0]


def _read_delimited(content: bytes, shown: str, text: Collection[str]) -> pa.Table:
    sample = content.decode("utf-8-sig")[:_SAMPLE_BYTES]
    separator, lines_above, header = _layout(sample, shown)
    names = [name.strip() for name in header]
    misfits: list[pa.csv.InvalidRow] = []

    def skip_blank(row: pa.csv.InvalidRow) -> str:
        if row.text.strip(_SEPARATORS + ' "'):
            misfits.append(row)
        return "error" if misfits else "skip"

    try:
        cells = pa.csv.read_csv(
            pa.BufferReader(content),
            pa.csv.ReadOptions(skip_rows=lines_above, column_names=names, use_threads=False, block_size=2**24),
            pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_blank),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        if not misfits:
            raise
        row = misfits[0]
        raise InputError(
            f"{shown}, line {row.number}: has {row.actual_columns} cells where the header has "
            f"{row.expected_columns}: {row.text!r:.80}. Complete or remove the line, and quote any cell "
            f"that holds {separator!r}."
        ) from None

    as_text = {name.strip().casefold() for name in text}
    kept_names, columns = [], []
    filled = pa.repeat(False, cells.num_rows)
    for index, (name, column) in enumerate(zip(names, cells.columns, strict=True)):
        column = pc.utf8_trim_whitespace(column)
        # Quotes after a space are not quotes to a CSV parser, though people type them so.
        if pc.any(pc.starts_with(column, '"')).as_py():
            column = pc.replace_substring_regex(column, '^"([^"]*)"$', r"\1")
        filled = pc.or_(filled, pc.not_equal(column, ""))
        is_text = name.casefold() in as_text
        column = pc.if_else(pc.is_in(column, pa.array([""] if is_text else MISSING)), None, column)
        if name:
            kept_names.append(name)
            columns.append(column if is_text else _typed(column, separator, f"{shown}, column '{name}'"))
        elif index and column.null_count < len(column):  # a nameless first column is a row index
            raise InputError(f"{shown}: column {index + 1} has values but no name in the header.")
    return pa.table(columns, names=kept_names).filter(filled)


def _layout(sample: str, shown: str) -> tuple[str, int, list[str]]:
    """The separator, the number of lines up to and including the header, and the header."""
    layouts = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=True)
        rows = []
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    rows.append((reader.line_num, row))
                if len(rows) == 50:
                    break
        except csv.Error:
            continue
        if not rows:
            raise InputError(f"{shown}: is empty.")
        width = Counter(len(row) for _, row in rows).most_common(1)[0][0]
        # A title above the header fills one or two cells, however many a spreadsheet pads it to.
        named = [(line, row, sum(bool(cell.strip()) for cell in row)) for line, row in rows]
        fullest = max(count for _, _, count in named)
        line, header, _ = next(entry for entry in named if 2 * entry[2] > min(width, fullest))
        fitting = sum(len(row) == len(header) for _, row in rows)
        layouts.append(((len(header) > 1, fitting, len(header)), separator, line, header))
    if not layouts:
        raise InputError(f"{shown}: has a quote that is never closed, or a cell of over 131,072 characters.")
    _, separator, line, header = max(layouts, key=lambda layout: layout[0])
    return separator, line, header


def _typed(cells: pa.ChunkedArray, separator: str, where: str) -> pa.ChunkedArray:
    def every(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())

    def refuse_if_grouped(mark: str) -> None:
        marked = cells.filter(pc.match_substring(cells, mark))
        grouped = pc.match_substring_regex(marked, _GROUPED % f"[{mark}]")
        short_whole_numbers = every(rf"^[+-]?\d{{1,3}}$|[{mark}]")
        if pc.all(grouped).as_py() and short_whole_numbers:
            raise InputError(
                f"{where}: '{marked[0]}' may have a decimal mark or a thousands separator. "
                "Save the file with commas between cells, decimal points, and no thousands separators."
            )

    try:
        numbers = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        if every(r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?$"):
            return pc.cast(cells, pa.timestamp("s"))
        if not every(rf"{_COMMA_NUMBER}|^[+-]?\d+([eE][+-]?\d+)?$"):
            return cells
        refuse_if_grouped(",")
        return pc.cast(pc.replace_substring(cells, ",", "."), pa.float64())
    if every(r"^-?\d{1,18}$"):
        return pc.cast(cells, pa.int64())
    if separator == ";":
        refuse_if_grouped(".")
    return numbers
