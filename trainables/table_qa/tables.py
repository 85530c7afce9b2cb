"""Tables as typed columns. A set of rows is an int with a bit for each row, and so is a set of columns."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, Literal

from orchestration import InputError
from trainables.table_qa.answers import Value
from trainables.table_qa.text import UNKNOWN, Date, dates_in, numbers_in, with_decimal_points, words_of, year_of

Kind = Literal["string", "number", "date"]

MOST_ROWS, MOST_COLUMNS = 10_000, 64
MOST_TYPED_COLUMNS = 3 * MOST_COLUMNS
_LONGEST_CELL = 10_000
_WORDS_OF_PROSE = 10
_LEAST_FILLED = 0.2
_TOTAL = re.compile(r"(?i)(?:\w+ )?totals?\b(?::| ?\(.*\))?")
_SUM = re.compile(r"(?i)(?:sum|summe|gesamt|all|overall):?")


def members(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits).bit_length() - 1
        bits ^= lowest


def union(sets: Any) -> int:
    return reduce(operator.or_, sets, 0)


def kind_of(value: Value) -> Kind:
    return "string" if isinstance(value, str) else "date" if isinstance(value, Date) else "number"


class Column:
    """One reading of a column of the source: its text, its first or second numbers, or its dates."""

    def __init__(self, name: str, suffix: str, source: int, cells: Sequence[Sequence[Any]]) -> None:
        self.name, self.suffix, self.source, self.cells = name, suffix, source, cells
        self.kind: Kind = "string" if suffix == "string" else "date" if suffix == "date" else "number"
        self.name_words = words_of(name)
        self.rows_of: dict[Any, int] = {}
        for row, cell in enumerate(cells):
            for value in cell:
                self.rows_of[value] = self.rows_of.get(value, 0) | 1 << row
        self.filled = union(self.rows_of.values())

    @cached_property
    def ascending(self) -> list[tuple[Any, int]]:
        return sorted(self.rows_of.items())

    @cached_property
    def phrases(self) -> list[tuple[str, int]]:
        """Each text's words with a space around each, and its rows."""
        return [(f" {' '.join(words_of(text))} ", rows) for text, rows in self.rows_of.items()]

    @cached_property
    def text(self) -> str:
        return "\n".join(phrase for phrase, _ in self.phrases)

    def matching(self, value: Any) -> int:
        """Text is looked for as whole words, and only failing that inside words."""
        if self.kind == "number":
            return self.rows_of.get(value, 0)
        if self.kind == "date":
            return self.comparing(operator.eq, value)
        if not (wanted := " ".join(words_of(value))) or wanted not in self.text:
            return 0
        wanted = f" {wanted} " if f" {wanted} " in self.text else wanted
        return union(rows for phrase, rows in self.phrases if wanted in phrase)

    def comparing(self, holds: Callable[[Any, Any], bool], value: Any) -> int:
        if self.kind == "number":
            return union(rows for cell_value, rows in self.rows_of.items() if holds(cell_value, value))
        gaps = ((cell_value.compare(value), rows) for cell_value, rows in self.rows_of.items())
        return union(rows for gap, rows in gaps if gap is not None and holds(gap, 0))


class Operand:
    """Values that a filter looks for, and where a table has them."""

    def __init__(self, table: Table, values: tuple[Value, ...]) -> None:
        self.values, self.kind = values, kind_of(values[0])
        found = ((place, table.columns[place]) for place in members(table.of_kind[self.kind]))
        self.matches = {place: rows for place, column in found if (rows := union(map(column.matching, values)))}
        self.anywhere = union(self.matches.values())


class Table:
    """Its cells are parsed on first use, since most processes need few of the tables."""

    def __init__(self, shown: str, height: int, parse: Callable[[], list[Column]]) -> None:
        if not 0 < height <= MOST_ROWS:
            raise InputError(f"{shown}: has {height:,} rows below its header, and should have 1 to {MOST_ROWS:,}.")
        self.height, self.all_rows, self._parse = height, (1 << height) - 1, parse
        self._operands: dict[tuple[Value, ...], Operand] = {}
        self.features: Any = None  # the network's, once it has met this table

    @cached_property
    def columns(self) -> list[Column]:
        return self._parse()

    @cached_property
    def of_kind(self) -> dict[str, int]:
        places = list(enumerate(self.columns))
        kinds = ("string", "number", "date")
        return {kind: union(1 << place for place, column in places if column.kind == kind) for kind in kinds}

    @cached_property
    def _by_filling(self) -> list[tuple[int, int]]:
        found: dict[int, int] = {}
        for place, column in enumerate(self.columns):
            found[column.filled] = found.get(column.filled, 0) | 1 << place
        return list(found.items())

    def present(self, rows: int) -> int:
        """The columns with a value in any of these rows."""
        return sum([columns for filled, columns in self._by_filling if filled & rows])

    def operand(self, values: tuple[Value, ...]) -> Operand:
        if values not in self._operands:
            self._operands[values] = Operand(self, values)
        return self._operands[values]


def table_of_text(shown: str, lines: Sequence[Sequence[str]]) -> Table:
    """The first line is the header. A last line of totals is left out, or it would win every comparison."""
    header, *rows = [[cell.strip() for cell in line] for line in lines] or [[]]
    if len(header) > MOST_COLUMNS:
        raise InputError(f"{shown}: has {len(header)} columns, and the limit is {MOST_COLUMNS}.")
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise InputError(f"{shown}, row {number}: has {len(row)} cells where the header has {len(header)}.")
    if any(len(cell) > _LONGEST_CELL for line in lines for cell in line):
        raise InputError(f"{shown}: has a cell of over {_LONGEST_CELL:,} characters.")
    if len(rows) > 2 and _ends_in_totals(rows):
        rows.pop()

    def parse() -> list[Column]:
        return [
            Column(name, suffix, source, [() if value is None else (value,) for value in values])
            for source, (name, cells) in enumerate(zip(header, zip(*rows, strict=True), strict=True))
            for suffix, values in _readings(cells).items()
        ]

    return Table(shown, len(rows), parse)


def _ends_in_totals(rows: Sequence[Sequence[str]]) -> bool:
    """The last row starts with such a word, or else it has one and adds up."""
    if any(_TOTAL.fullmatch(cell) for row in rows[:-1] for cell in row[:2]):
        return False
    if _TOTAL.fullmatch(next((cell for cell in rows[-1] if any(map(str.isalnum, cell))), "")):
        return True
    is_named = any(_TOTAL.fullmatch(cell) or _SUM.fullmatch(cell) for cell in rows[-1])
    return is_named and any(map(_adds_up, zip(*rows, strict=True)))


def _adds_up(cells: Sequence[str]) -> bool:
    *parts, whole = (sum(numbers_in(cell)[:1]) for cell in with_decimal_points(cells))
    return sum(map(bool, parts)) > 1 and math.isclose(sum(parts), whole, rel_tol=1e-3)


def _readings(cells: Sequence[str]) -> dict[str, Sequence[Value | None]]:
    def is_common(values: Sequence[Any]) -> bool:
        return sum(value is not None for value in values) >= _LEAST_FILLED * len(values)

    words = [cell_words if len(cell_words) < _WORDS_OF_PROSE else [] for cell_words in map(words_of, cells)]
    pairs = zip(with_decimal_points(cells), words, strict=True)
    numbers = [numbers_in(cell) if cell_words and cell != "#DIV/0!" else [] for cell, cell_words in pairs]
    ordered: dict[str, Sequence[Value | None]] = {
        suffix: [in_cell[place] if len(in_cell) > place else None for in_cell in numbers]
        for place, suffix in enumerate(("number", "num2"))
    }
    if is_common(dates := dates_in(cells, words)):
        years = (next(filter(None, map(year_of, cell_words)), None) for cell_words in words)
        dates = [date or (Date(year) if year else None) for date, year in zip(dates, years, strict=True)]
        ordered = {"number": [float(date.year) if date and date.year != UNKNOWN else None for date in dates]}
        ordered["date"] = dates
    common = {suffix: values for suffix, values in ordered.items() if is_common(values)}
    return {"string": [cell or None for cell in cells], **common}
