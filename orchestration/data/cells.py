"""What a column of written cells holds: numbers in some country's notation, ISO dates, truth values or text."""

import contextlib
import re
from collections.abc import Collection, Iterable
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from orchestration.data import rules
from orchestration.errors import InputError

_MISSING = ["", "?", "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null"]
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_BETWEEN_THOUSANDS = {".": "," + _SPACES, ",": "." + _SPACES}  # by the decimal mark
_MINUS = "\N{MINUS SIGN}"
_NUMBERS = {
    mark: rf"^[-+{_MINUS}]?((\d+|[1-9]\d{{0,2}}([{between}]\d{{3}})+)([{mark}]\d+)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, between in _BETWEEN_THOUSANDS.items()
}
_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?$"
# A month, a quarter or an ISO week: 1950-01, 1950M1, 1950Q1, 1950-W01.
_PERIOD = r"(?i)^(1[5-9]|2[01])\d\d(([-/]|-?M)(0?[1-9]|1[0-2])|[- ]?Q[1-4]|-?W[0-5]\d)$"


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell proves. "0,5" proves a comma, and "1,234" proves nothing."""
    readings = ([mark for mark, pattern in _NUMBERS.items() if re.match(pattern, cell.strip())] for cell in cells)
    return {marks[0] for marks in readings if len(marks) == 1}


def typed(cells: pa.ChunkedArray, trusted: Collection[str], where: str) -> pa.ChunkedArray:
    """Converts a column of text. One like "1,234" throughout is a number only if its mark is `trusted`."""
    cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING)), None, cells)
    if "." in trusted:  # the usual case, and far quicker than matching patterns
        with contextlib.suppress(pa.ArrowInvalid):
            return _plain_numbers(cells)
    if marks := [mark for mark, pattern in _NUMBERS.items() if _all_match(cells, pattern)]:
        if len(marks) > 1 and len(marked := cells.filter(pc.match_substring_regex(cells, "[.,]"))):
            marks = [mark for mark in trusted if pc.all(pc.match_substring(marked, mark)).as_py()]
            if not marks:
                raise InputError(
                    f"{where}: '{marked[0]}' may have a decimal mark or a thousands separator. "
                    "Save the file with commas between cells, decimal points, and no thousands separators."
                )
        bare = pc.replace_substring_regex(cells, f"[{_BETWEEN_THOUSANDS[marks[0]]}]", "")
        return _plain_numbers(pc.replace_substring(pc.replace_substring(bare, ",", "."), _MINUS, "-"))
    if _all_match(cells, "(?i)^(true|false)$"):
        return pc.equal(pc.ascii_lower(cells), "true")
    if (dates := _iso_dates(cells)) is not None:
        return dates
    if _all_match(cells, _PERIOD) and rules.current().apply_latest():
        distinct = pc.unique(cells).drop_null()
        with contextlib.suppress(ValueError):  # a year without a week 53
            return pc.take(
                pa.array(map(_start_of, distinct.to_pylist()), pa.timestamp("us")), pc.index_in(cells, distinct)
            )
    with contextlib.suppress(pa.ArrowInvalid):  # such as inf
        return _plain_numbers(cells)
    return cells


def with_dates(table: pa.Table, keep_text: Collection[str]) -> pa.Table:
    """Converts ISO dates that a typed table holds as text, as a DataFrame from `read_csv` does."""
    for place, field in enumerate(table.schema):
        is_text = field.type in (pa.string(), pa.large_string()) and field.name not in keep_text
        if is_text and (dates := _iso_dates(table[place])) is not None:
            table = table.set_column(place, field.name, dates)
    return table


def _iso_dates(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")) if _all_match(cells, _ISO_DATE) else ():
        with contextlib.suppress(pa.ArrowInvalid):
            return pc.cast(pc.replace_substring_regex(cells, r"(\.\d{6})\d+", r"\1"), kind)
    return None


def _start_of(period: str) -> datetime:
    year, unit, number = re.split(r"[-/ ]?([MQW])|[-/]", period.upper())
    if unit == "W":
        return datetime.fromisocalendar(int(year), int(number), 1)
    return datetime(int(year), 3 * int(number) - 2 if unit == "Q" else int(number), 1)


def _plain_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    numbers = pc.cast(cells, pa.float64())
    return pc.cast(cells, pa.int64()) if _all_match(cells, r"^-?\d{1,18}$") else numbers


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    def match(some: pa.ChunkedArray, least: int) -> bool:
        return bool(pc.all(pc.match_substring_regex(some, pattern), min_count=least).as_py())

    return match(cells[:100], 0) and match(cells, 1)
