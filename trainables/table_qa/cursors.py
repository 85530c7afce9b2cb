"""A program as the network writes it: one decision at a time, each among the tokens that are valid."""

from typing import NamedTuple

from trainables.table_qa import operators as op
from trainables.table_qa.answers import Value
from trainables.table_qa.interpreter import State
from trainables.table_qa.operators import END, MOST_EXPRESSIONS, OPERATORS, Result
from trainables.table_qa.programs import sketch_of
from trainables.table_qa.questions import Question

OUTCOMES = 6  # of a decision: no result yet, no rows, one row, several, all that were given, values
MASK_BYTES = 32


class Cursor(NamedTuple):
    """Arguments that can be only one set of rows, and an END that is the only way on, take no decision."""

    state: State
    choices: int  # none at a dead end, or when finished
    path: bytes = b""  # the decisions so far
    begun: bytes = b""  # of the current expression
    event: int = 0  # the last decision's outcome, plus OUTCOMES for each result before it
    parent: Cursor | None = None
    plan: bytes | None = None  # for the sketch-first parser: the operators, which are all decided first
    program: bytes | None = None  # when finished

    @property
    def is_planning(self) -> bool:
        return self.plan is not None and END not in self.plan

    @property
    def values(self) -> tuple[Value, ...]:
        return last if isinstance(last := self.state.results[-1], tuple) else ()

    @property
    def is_right(self) -> bool:
        return bool(self.program and (answer := self.state.question.answer) and answer.accepts(self.values))

    @property
    def sketch(self) -> bytes | None:
        """The operators so far, if another is to be decided now."""
        if self.plan is not None:
            return self.plan if self.is_planning else None
        return None if self.begun else sketch_of(self.state.program)

    def after(self, token: int) -> Cursor:
        state, plan, path, event = self.state, self.plan, self.path + bytes([token]), 0
        if self.is_planning:
            choices = _plannable(plan := path)
            if choices != 1 << END:
                return Cursor(state, choices, path, b"", 0, self, plan)
            plan += bytes([END] if token != END else [])
            return Cursor(state, 1 << plan[0], path, b"", 0, self, plan)
        if token != END:
            begun, takes = self.begun + bytes([token]), OPERATORS[(self.begun or [token])[0]].takes
            while len(begun) <= len(takes):
                choices = state.arguments(begun)
                if takes[len(begun) - 1] != "r" or choices.bit_count() > 1:
                    return Cursor(state, choices, path, begun, 0, self, plan)
                begun += bytes([choices.bit_length() - 1])
            result = state.result_of(begun)
            event = _outcome(result, state.rows[begun[1]]) + OUTCOMES * len(state.results)
            state = state.after(begun, result)
            choices = state.choices & (1 << plan[len(state.results)] if plan else -1)
            if choices != 1 << END:
                return Cursor(state, choices, path, b"", event, self, plan)
        return Cursor(state, 0, path, b"", event, self, plan, state.program + bytes([END]))


def start(question: Question, sketch_first: bool = False) -> Cursor:
    state = State(question)
    return Cursor(state, state.choices, plan=b"" if sketch_first else None)


def follow(question: Question, program: bytes, sketch_first: bool = False) -> Cursor | None:
    """The finished cursor that writes a program, if it is a valid one."""
    cursor = start(question, sketch_first)
    while cursor.program is None:
        wanted = sketch_of(program) if cursor.is_planning else program
        place = len(cursor.path) if cursor.is_planning else len(cursor.state.program) + len(cursor.begun)
        if place >= len(wanted) or not cursor.choices >> wanted[place] & 1:
            return None
        cursor = cursor.after(wanted[place])
    return cursor if cursor.program == program else None


def trace(cursor: Cursor) -> bytes:
    """For each decision: the token, its event, and the choices that there were."""
    steps = []
    while parent := cursor.parent:
        steps.append(bytes([cursor.path[-1], cursor.event]) + parent.choices.to_bytes(MASK_BYTES, "little"))
        cursor = parent
    return b"".join(reversed(steps))


def _outcome(result: Result, given: int) -> int:
    return 5 if isinstance(result, tuple) else 4 if result == given else 1 + min(result.bit_count(), 2)


def _plannable(plan: bytes) -> int:
    """By types alone, since nothing has run yet."""
    if plan[-1] == END:
        return 1 << END
    if not OPERATORS[plan[-1]].gives_rows:
        return 1 << END | op.FILTERS * (len(plan) == 1)
    if len(plan) < MOST_EXPRESSIONS - 1:
        return op.ROW_OPERATORS | op.VALUE_OPERATORS & ~op.DIFF
    return op.VALUE_OPERATORS & ~(0 if OPERATORS[plan[0]].gives_rows else op.DIFF)
