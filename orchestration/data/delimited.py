"""CSV and its kin, as people and spreadsheets save them."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestration.errors import InputError

MISSING = ["", "?", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null"]
_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 2**20
_COMMA_NUMBER = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{0,2}%s\d{3}$"  # 1,234 may be a thousand or one
_BLOCK_BYTES = 2**23


def read_delimited(
    open_stream: Callable[[], pa.NativeFile], shown: str, is_text: Callable[[str], bool], whole: bool
) -> Iterator[pa.Table]:
    """One table, or a table for each block of the file."""
    with open_stream() as stream:
        sample = codecs.getincrementaldecoder("utf-8-sig")().decode(stream.read(_SAMPLE_BYTES))
    separator, lines_above, header = _layout(sample, shown)
    names = [name.strip() for name in header]
    misfits: list[pa.csv.InvalidRow] = []

    def skip_blank(row: pa.csv.InvalidRow) -> str:
        if row.text.strip(_SEPARATORS + ' "'):
            misfits.append(row)
        return "error" if misfits else "skip"

    options = (
        pa.csv.ReadOptions(skip_rows=lines_above, column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_blank),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    try:
        with open_stream() as stream:
            blocks = [pa.csv.read_csv(stream, *options)] if whole else pa.csv.open_csv(stream, *options)
            for cells in blocks:
                yield _cleaned(pa.table(cells), separator, shown, is_text)
    except pa.ArrowInvalid as error:
        if not misfits:
            raise (
                InputError(f"{shown}: is not UTF-8 text. Save the file as UTF-8.") if "UTF8" in str(error) else error
            ) from None
        row = misfits[0]
        raise InputError(
            f"{shown}, line {row.number}: has {row.actual_columns} cells where the header has "
            f"{row.expected_columns}: {row.text!r:.80}. Complete or remove the line, and quote any cell "
            f"that holds {separator!r}."
        ) from None


def _cleaned(cells: pa.Table, separator: str, shown: str, is_text: Callable[[str], bool]) -> pa.Table:
    kept_names, columns = [], []
    filled = pa.repeat(False, cells.num_rows)
    for index, (name, column) in enumerate(zip(cells.column_names, cells.columns, strict=True)):
        column = pc.utf8_trim_whitespace(column)
        # Quotes after a space are not quotes to a CSV parser, though people type them so.
        if pc.any(pc.starts_with(column, '"')).as_py():
            column = pc.replace_substring_regex(column, '^"([^"]*)"$', r"\1")
        filled = pc.or_(filled, pc.not_equal(column, ""))
        column = pc.if_else(pc.is_in(column, pa.array([""] if is_text(name) else MISSING)), None, column)
        if name:
            kept_names.append(name)
            columns.append(column if is_text(name) else _typed(column, separator, f"{shown}, column '{name}'"))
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
