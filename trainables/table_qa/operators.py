"""The 23 operators, and the numbers that stand for them and for their arguments in a program."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from trainables.table_qa.answers import Value
from trainables.table_qa.tables import Column, Operand, Table, members, union

Result = int | tuple[Value, ...]  # rows, or values


class Operator(NamedTuple):
    takes: str  # a letter for each argument: rows, values, column
    gives_rows: bool
    run: Callable[..., Result]  # of the table, then the arguments; a column comes as its place


def _hop(table: Table, rows: int, place: int) -> Result:
    cells = table.columns[place].cells
    return tuple(dict.fromkeys(value for row in members(rows) for value in cells[row]))


def _comparison(holds: Callable[[Any, Any], bool]) -> Operator:
    def run(table: Table, rows: int, operand: Operand, place: int) -> int:
        for value in operand.values:
            rows &= table.columns[place].comparing(holds, value)
        return rows

    return Operator("rvc", True, run)


def _extreme(column: Column, rows: int, order: Callable[[Any], Any]) -> tuple[Value, int]:
    return next((value, value_rows & rows) for value, value_rows in order(column.ascending) if value_rows & rows)


def _same(table: Table, row: int, place: int) -> int:
    column = table.columns[place]
    return union(column.rows_of[value] for value in column.cells[row.bit_length() - 1]) & ~row


def _mode(table: Table, rows: int, place: int) -> Result:
    counts = {value: (value_rows & rows).bit_count() for value, value_rows in table.columns[place].rows_of.items()}
    most = max(counts.values())
    return tuple(value for value, count in counts.items() if count == most)


def _numbers(table: Table, rows: int, place: int) -> list[float]:
    cells = table.columns[place].cells
    return [value for row in members(rows) for value in cells[row]]


def _average(table: Table, rows: int, place: int) -> Result:
    numbers = _numbers(table, rows, place)
    return (round(sum(numbers) / len(numbers), 9),)


def _diff(table: Table, first: int, second: int, place: int) -> Result:
    return (round(abs(_numbers(table, first, place)[0] - _numbers(table, second, place)[0]), 9),)


_KEEP = Operator("rvc", True, lambda table, rows, operand, place: rows & operand.matches[place])
_DROP = Operator("rvc", True, lambda table, rows, operand, place: rows & ~operand.matches[place])
_BY_NAME = {
    "hop": Operator("rc", False, _hop),
    "filter_eq": _KEEP,
    "filter_not_eq": _DROP,
    "filter_ge": _comparison(operator.ge),
    "filter_greater": _comparison(operator.gt),
    "filter_le": _comparison(operator.le),
    "filter_less": _comparison(operator.lt),
    "filter_str_contain_any": _KEEP,
    "filter_str_contain_not_any": _DROP,
    "argmax": Operator("rc", True, lambda table, rows, place: _extreme(table.columns[place], rows, reversed)[1]),
    "argmin": Operator("rc", True, lambda table, rows, place: _extreme(table.columns[place], rows, iter)[1]),
    "first": Operator("r", True, lambda table, rows: rows & -rows),
    "last": Operator("r", True, lambda table, rows: 1 << rows.bit_length() - 1),
    "next": Operator("r", True, lambda table, rows: rows << 1 & table.all_rows),
    "previous": Operator("r", True, lambda table, rows: rows >> 1),
    "same": Operator("rc", True, _same),
    "count": Operator("r", False, lambda table, rows: (float(rows.bit_count()),)),
    "maximum": Operator("rc", False, lambda table, rows, place: _extreme(table.columns[place], rows, reversed)[:1]),
    "minimum": Operator("rc", False, lambda table, rows, place: _extreme(table.columns[place], rows, iter)[:1]),
    "mode": Operator("rc", False, _mode),
    "sum": Operator("rc", False, lambda table, rows, place: (round(sum(_numbers(table, rows, place)), 9),)),
    "average": Operator("rc", False, _average),
    "diff": Operator("rrc", False, _diff),
}
NAMES, OPERATORS = list(_BY_NAME), list(_BY_NAME.values())

# A program is bytes: each expression's operator and arguments, then END. A question's entities follow its columns.
MOST_EXPRESSIONS = 3
END = len(OPERATORS)
ALL_ROWS = END + 1
FIRST_RESULT = ALL_ROWS + 1
FIRST_COLUMN = FIRST_RESULT + MOST_EXPRESSIONS - 1  # nothing can refer to the last result


def named(names: str) -> int:
    """A set of operators, with a bit for each."""
    return union(1 << NAMES.index(name) for name in names.split())


ROW_OPERATORS = union(1 << token for token, operator in enumerate(OPERATORS) if operator.gives_rows)
VALUE_OPERATORS = (1 << END) - 1 & ~ROW_OPERATORS
HOP, COUNT, MODE, SAME, DIFF = map(named, ("hop", "count", "mode", "same", "diff"))
NEXT, PREVIOUS, ENDS = map(named, ("next", "previous", "first last"))
EQUALITIES = named("filter_eq filter_not_eq")
COMPARISONS = named("filter_ge filter_greater filter_le filter_less")
CONTAINMENTS = named("filter_str_contain_any filter_str_contain_not_any")
FILTERS = EQUALITIES | COMPARISONS | CONTAINMENTS
EXTREMES = named("argmax argmin maximum minimum")
SUMS = named("sum average")
