"""CSV and its kin, as people and spreadsheets save them."""

import codecs
import csv
import functools
import io
import itertools
import math
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestration.data import rules
from orchestration.data.cells import decimal_marks, typed
from orchestration.data.spaced import find_spaced, spaced_blocks
from orchestration.errors import InputError

_SEPARATORS = ",;\t|"
_SPACES = " "  # as a separator, any run of spaces and tabs
_SAMPLE_BYTES = 2**20
# Much of a block's cost is for each column, so a wide table's blocks grow with it, or the time would be quadratic.
_BLOCK_BYTES, _BLOCK_BYTES_A_COLUMN, _MOST_BLOCK_BYTES = 2**23, 2**14, 2**28
_SUMMARY = r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|average|mean):?"
_NUMBER = r"[-+(]?[\d\s.,']+([eE][-+]?\d+)?\)?"
_PLAIN_NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|(?i:nan)"

Opener = Callable[[], pa.NativeFile]


class Layout(NamedTuple):
    separator: str
    lines_above: int  # with the header
    names: list[str]
    decimal_marks: set[str]


def read_delimited(
    open_stream: Opener, shown: str, is_text: Callable[[str], bool], whole: bool, header: bool, ending: str
) -> Iterator[pa.Table]:
    """One table, or a table for each block of the file."""
    with open_stream() as stream:
        sample = codecs.getincrementaldecoder("utf-8-sig")().decode(head := stream.read(_SAMPLE_BYTES))
    if len(head) == _SAMPLE_BYTES and not re.search(rb"[\r\n]", head):
        raise InputError(f"{shown}: has a header of over {_SAMPLE_BYTES >> 20} MiB. Save it as Parquet.")
    layout, first_rows = _layout(sample, shown, header, ending)
    has_numbers = not all(
        map(is_text, filter(None, layout.names))
    )  # a table that is wanted as text keeps all of its rows
    if has_numbers and header:
        _require_header(layout, first_rows, shown)
    for written, following in itertools.pairwise(itertools.chain(_blocks(open_stream, layout, shown, whole), [None])):
        assert written is not None
        cells = _trimmed(written)
        if following is None and len(cells):
            _require_closed_quote(written, open_stream, shown)
            cells = _without_totals(cells, layout, shown) if has_numbers else cells
        names, columns = [], []
        for index, (name, column) in enumerate(zip(layout.names, cells.columns, strict=True)):
            if name:
                names.append(name)
                where = f"{shown}, column '{name}'"
                columns.append(column if is_text(name) else typed(column, layout.decimal_marks, where))
            elif index and column.null_count < len(column):  # a nameless first column is a row index
                problem = f"column {index + 1} has values but no name in the header, on line {layout.lines_above}"
                raise InputError(f"{shown}: {problem}. Name it, or if that line is a title, remove the line.")
        yield pa.table(columns, names=names)


def _blocks(open_stream: Opener, layout: Layout, shown: str, whole: bool) -> Iterator[pa.Table]:
    if layout.separator == _SPACES:
        with open_stream() as stream:
            blocks = spaced_blocks(stream, layout.lines_above, layout.names, shown)
            yield from [pa.concat_tables(every)] if whole and (every := list(blocks)) else blocks
        return
    misfits: list[pa.csv.InvalidRow] = []

    def skip_blank(row: pa.csv.InvalidRow) -> str:
        if row.text.strip(_SEPARATORS + ' "'):
            misfits.append(row)
        return "error" if misfits else "skip"

    separator, lines_above, names, _ = layout
    block = min(max(_BLOCK_BYTES, len(names) * _BLOCK_BYTES_A_COLUMN), _MOST_BLOCK_BYTES)
    options = (
        pa.csv.ReadOptions(skip_rows=lines_above, column_names=names, use_threads=False, block_size=block),
        pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_blank),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    try:
        with open_stream() as stream:
            yield from (
                [pa.csv.read_csv(stream, *options)] if whole else map(pa.table, pa.csv.open_csv(stream, *options))
            )
    except pa.ArrowInvalid as error:
        causes = {
            "UTF8": "is not UTF-8 text. Save the file as UTF-8.",
            "straddl": f"has a quote that is never closed, or a row of over {block >> 20} MiB.",
            "Could not skip": "has no rows.",
        }
        first = f"the header, on line {lines_above}," if lines_above else "the first row"
        for row in misfits:
            raise InputError(
                f"{shown}, line {row.number}: has {row.actual_columns} cells where {first} "
                f"has {row.expected_columns}: {row.text!r:.80}. Complete or remove the line, and quote any cell "
                f"that holds {separator!r}."
            ) from None
        for sign in filter(str(error).__contains__, causes):
            raise InputError(f"{shown}: {causes[sign]}") from None
        raise


def _trimmed(written: pa.Table) -> pa.Table:
    """The table with nulls for empty cells, and without empty rows."""
    columns = []
    for column in map(pc.utf8_trim_whitespace, written.columns):
        # Quotes after a space are not quotes to a CSV parser, though people type them so.
        if pc.any(pc.starts_with(column, '"')).as_py():
            column = pc.replace_substring_regex(column, '^"([^"]*)"$', r"\1")
        is_empty = pc.equal(column, "")
        columns.append(pc.if_else(is_empty, None, column) if pc.any(is_empty).as_py() else column)
    cells = pa.table(columns, names=written.column_names)
    is_full = any(not column.null_count for column in columns)
    return cells if is_full else cells.filter(functools.reduce(pc.or_, map(pc.is_valid, columns)))


def _require_closed_quote(last_block: pa.Table, open_stream: Opener, shown: str) -> None:
    """The parser lets a quote in the last column swallow the rest of the file."""
    if len(lines := last_block.columns[-1][-1].as_py().strip().splitlines()) > 1:
        with open_stream() as stream:
            end = b"".join(deque(iter(lambda: stream.read(_SAMPLE_BYTES), b""), maxlen=2))
        if not end.rstrip().endswith(b'"'):
            raise InputError(f"{shown}: the quote before {lines[0]!r:.60} is never closed.")


def _without_totals(cells: pa.Table, layout: Layout, shown: str) -> pa.Table:
    """A last row of totals is left out. Other summaries, and notes, can't be told from data for sure."""
    filled = [(column, cell) for column in cells.columns if (cell := column[-1].as_py())]
    words = [(column, cell) for column, cell in filled if not re.fullmatch(_NUMBER, cell)]
    if len(cells) < 3 or len(words) != 1 or pc.index(words[0][0], label := words[0][1]).as_py() < len(cells) - 1:
        return cells
    is_summary = re.fullmatch(_SUMMARY, label)
    if is_summary and any(_adds_up(column, layout) for column, cell in filled if cell != label):
        _say_once(f"{shown}: its last row, {label!r}, adds up the others, and is left out.")
        return cells[:-1]
    is_note = len(filled) == 1 and " " in label and sum(column.null_count == 1 for column in cells.columns) > 1
    if is_note or (is_summary and label == filled[0][1]):
        problem = f"its last row, {label!r:.60}, looks like a {'note' if is_note else 'summary'}"
        raise InputError(f"{shown}: {problem}. Remove it, or if it is data, move it up.")
    return cells


@functools.cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr)


def _adds_up(column: pa.ChunkedArray, layout: Layout) -> bool:
    numbers = typed(column, layout.decimal_marks | {".", ","}, "")
    if not (pa.types.is_integer(numbers.type) or pa.types.is_floating(numbers.type)):
        return False
    return math.isclose(pc.sum(numbers[:-1]).as_py() or math.nan, numbers[-1].as_py(), rel_tol=1e-3)


def _layout(sample: str, shown: str, has_header: bool, ending: str) -> tuple[Layout, list[list[str]]]:
    """Finds the separator, the header and the decimal mark. Also returns the first rows of data."""
    layouts = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = list(itertools.islice(((reader.line_num, row) for row in reader if "".join(row).strip()), 50))
        except csv.Error:
            continue
        if not rows:
            raise InputError(f"{shown}: is empty.")
        width = Counter(len(row) for _, row in rows).most_common(1)[0][0]
        # A title above the header fills one or two cells, however many a spreadsheet pads it to.
        named = [(line, row, sum(bool(cell.strip()) for cell in row)) for line, row in rows]
        fullest = max(count for _, _, count in named)
        line, header, _ = next(entry for entry in named if not has_header or 2 * entry[2] > min(width, fullest))
        fitting = sum(len(row) == len(header) for _, row in rows)
        # Another separator may fit more lines, from inside quoted cells.
        layouts.append(
            ((len(header) > 1, 1 < fitting == len(rows), fitting, len(header)), separator, line, header, rows)
        )
    likeliest = max(layouts, key=lambda layout: layout[0], default=None)
    spaced = find_spaced(sample, likeliest[1] if likeliest else ",", ending, has_header, shown)
    if spaced and rules.current().apply_latest():
        rows = [(written.number, written.cells) for written in spaced]
        separator, (line, header) = _SPACES, rows[0]
    elif likeliest:
        _, separator, line, header, rows = likeliest
        if not has_header:
            line, header = 0, list(map(str, range(len(header))))
    else:
        raise InputError(f"{shown}: has a quote that is never closed, or a cell of over 131,072 characters.")
    below = [row for place, row in rows if place > line]
    marks = decimal_marks({cell for row in below for cell in row[:200]})
    # Semicolons, and decimal commas anywhere, come from countries where a point may divide thousands.
    is_point_sure = separator != ";" and "," not in marks
    return Layout(separator, line, [name.strip() for name in header], marks | set("." if is_point_sure else "")), below


def _require_header(layout: Layout, rows: list[list[str]], shown: str) -> None:
    """Numbers are names only if they count in even steps, as years or pandas' own names do, or stand beside a name."""
    named = [(place, name) for place, name in enumerate(layout.names) if name]
    words = [(place, name) for place, name in named if not re.fullmatch(_PLAIN_NUMBER, name)]
    numbers = [float(name.replace(",", ".")) for _, name in named if re.fullmatch(_PLAIN_NUMBER, name)]
    steps = {round(later - earlier, 6) for earlier, later in itertools.pairwise(numbers)}
    if layout.names in (["0"], ["0", "1"]) or (len(numbers) > 2 and len(steps) == 1 and steps != {0}):
        return
    # A word that comes again further down its column is a label, and no name.
    repeated = [
        any(row[place].strip() == name for row in rows if len(row) > place and row != layout.names)
        for place, name in words
    ]
    if not words or (len(named) > 2 and all(repeated) and rules.current().apply_latest()):
        problem = f"{'is like the rows below' if words else 'holds only numbers'}, so the file seems to have no header"
        fix = "Put a line with the columns' names above it; or for tabular, set data.header to false."
        raise InputError(f"{shown}, line {layout.lines_above}: {problem}. {fix}")
