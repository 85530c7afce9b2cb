"""Runs a program an expression at a time, and says what may come next. Sets of tokens are ints, a bit for each."""

from collections.abc import Iterator

from trainables.table_qa import operators as op
from trainables.table_qa.operators import ALL_ROWS, END, FIRST_COLUMN, FIRST_RESULT, OPERATORS, Result
from trainables.table_qa.questions import Question
from trainables.table_qa.tables import Operand, members, union


class State:
    """Between two expressions. Only what can end in values, with every earlier result used, may follow."""

    __slots__ = ("choices", "operands", "program", "question", "results", "rows", "table", "usable")

    def __init__(self, question: Question, program: bytes = b"", results: tuple[Result, ...] = ()) -> None:
        self.question, self.table, self.program, self.results = question, question.table, program, results
        self.rows = {ALL_ROWS: self.table.all_rows}
        self.rows |= {token: rows for token, rows in enumerate(results, FIRST_RESULT) if isinstance(rows, int)}
        self.operands = dict(enumerate(question.operands, FIRST_COLUMN + len(self.table.columns)))
        self.usable = self._usable()  # for each set of rows, the operators that may take it first
        self.choices = union(self.usable.values()) | (bool(results) and isinstance(results[-1], tuple)) << END

    def arguments(self, begun: bytes) -> int:
        """The tokens that can continue an expression. Each of them leads to a whole one."""
        table, operator = self.table, 1 << begun[0]
        if len(begun) == 1:
            return sum([1 << token for token, usable in self.usable.items() if usable & operator])
        rows = self.rows[begun[1]]
        if operator & op.DIFF:
            other = 2 * FIRST_RESULT + 1 - begun[1]
            return 1 << other if len(begun) == 2 else self._columns_of_both(rows, self.rows[other]) << FIRST_COLUMN
        columns = table.present(rows)
        if operator & op.FILTERS:
            if len(begun) == 2:
                operands = self.operands.items()
                return sum(
                    [1 << token for token, operand in operands if self._filters(rows, columns, operand) & operator]
                )
            operand = self.operands[begun[2]]
            columns &= table.of_kind[operand.kind]
            if not operator & op.COMPARISONS:
                columns = sum([1 << place for place, found in operand.matches.items() if found & rows])
        elif operator & op.EXTREMES:
            columns &= ~table.of_kind["string"]
        elif operator & op.SUMS:
            columns &= table.of_kind["number"]
        elif operator & op.SAME:
            columns = self._columns_shared(rows)
        return columns << FIRST_COLUMN

    def expressions(self, operators: int, arguments: int = -1) -> Iterator[bytes]:
        """Every expression that can come next and keeps to these tokens."""
        for operator in members(self.choices & operators):
            begun = [bytes([operator])]
            for _ in OPERATORS[operator].takes:
                begun = [
                    expression + bytes([token])
                    for expression in begun
                    for token in members(self.arguments(expression) & arguments)
                ]
            yield from begun

    def result_of(self, expression: bytes) -> Result:
        operator = OPERATORS[expression[0]]
        arguments = [
            self.rows[token] if kind == "r" else self.operands[token] if kind == "v" else token - FIRST_COLUMN
            for kind, token in zip(operator.takes, expression[1:], strict=True)
        ]
        return operator.run(self.table, *arguments)

    def after(self, expression: bytes, result: Result) -> State:
        return State(self.question, self.program + expression, (*self.results, result))

    def _usable(self) -> dict[int, int]:
        table, results = self.table, self.results
        if not results:
            return {ALL_ROWS: self._operators(table.all_rows)}
        first, last = results[0], results[-1]
        if isinstance(last, tuple):
            if len(results) > 1 or len(last) > 1:
                return {}
            self.operands = {FIRST_RESULT: table.operand(last)}
            return {ALL_ROWS: self._operators(table.all_rows) & op.FILTERS}
        if len(results) == 1:
            may_subtract = last.bit_count() == 1 and table.present(last) & table.of_kind["number"]
            second_row = self._operators(table.all_rows) & op.ROW_OPERATORS if may_subtract else 0
            return {ALL_ROWS: second_row, FIRST_RESULT: self._operators(last)}
        diff = op.DIFF if isinstance(first, int) and self._columns_of_both(first, last) else 0
        others = self._operators(last, with_filters=False) & op.VALUE_OPERATORS if FIRST_RESULT in self.program else 0
        return {FIRST_RESULT: diff, FIRST_RESULT + 1: diff | others}

    def _operators(self, rows: int, with_filters: bool = True) -> int:
        table = self.table
        columns = table.present(rows)
        found = op.COUNT | op.HOP * bool(columns)
        if rows != table.all_rows:
            found |= op.NEXT * bool(rows << 1 & table.all_rows) | op.PREVIOUS * (rows > 1)
        if rows.bit_count() < 2:
            return found | op.SAME * bool(with_filters and rows and self._columns_shared(rows))
        found |= op.ENDS | op.MODE * bool(columns) | op.SUMS * bool(columns & table.of_kind["number"])
        for operand in self.operands.values() if with_filters else ():
            found |= self._filters(rows, columns, operand)
        return found | op.EXTREMES * bool(columns & ~table.of_kind["string"])

    def _filters(self, rows: int, columns: int, operand: Operand) -> int:
        is_found = bool(operand.anywhere & rows)
        if operand.kind == "string":
            return op.CONTAINMENTS * is_found
        return op.EQUALITIES * is_found | op.COMPARISONS * bool(columns & self.table.of_kind[operand.kind])

    def _columns_of_both(self, first: int, second: int) -> int:
        if first == second or first.bit_count() != 1 or second.bit_count() != 1:
            return 0
        return self.table.present(first) & self.table.present(second) & self.table.of_kind["number"]

    def _columns_shared(self, row: int) -> int:
        """Those in which another row has this row's value."""
        number = row.bit_length() - 1
        columns = enumerate(self.table.columns)
        return union(
            [1 << place for place, column in columns for value in column.cells[number] if column.rows_of[value] != row]
        )
