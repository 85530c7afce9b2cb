"""Whole programs: as text, and reduced to their shapes."""

import functools
from collections.abc import Iterator

from trainables.table_qa.answers import written
from trainables.table_qa.operators import ALL_ROWS, END, FIRST_COLUMN, FIRST_RESULT, NAMES, OPERATORS
from trainables.table_qa.questions import Question


def expressions_of(program: bytes) -> Iterator[bytes]:
    start = 0
    while program[start] != END:
        yield program[start : (start := start + 1 + len(OPERATORS[program[start]].takes))]


def sketch_of(program: bytes) -> bytes:
    """Its operators, and END."""
    return bytes(token for token in program if token <= END)


@functools.lru_cache(2**16)
def signature_of(program: bytes) -> bytes:
    """With its variables numbered by first use, so that programs about different tables can be equal."""
    seen: dict[int, int] = {}
    return bytes(token if token <= ALL_ROWS else seen.setdefault(token, FIRST_RESULT + len(seen)) for token in program)


def readable(question: Question, program: bytes) -> str:
    """Such as `(filter_str_contain_any all_rows ["oslo"] [City]) (hop v0 [Population:number])`."""
    names = [*NAMES, "", "all_rows", *(f"v{number}" for number in range(FIRST_COLUMN - FIRST_RESULT))]
    for column in question.table.columns:
        names.append(f"[{' '.join(column.name.split())}{f':{column.suffix}' if column.kind != 'string' else ''}]")
    for entity in question.entities:
        values = (f'"{value}"' if isinstance(value, str) else written(value) for value in entity.values)
        names.append(f"[{', '.join(values)}]")
    return " ".join(f"({' '.join(names[token] for token in expression)})" for expression in expressions_of(program))


def from_saved(question: Question, text: str) -> bytes | None:
    """From the original's form, whose variables count the columns, then the entities, then the results."""
    given = len(question.table.columns) + len(question.entities)
    variables = [*range(FIRST_COLUMN, FIRST_COLUMN + given), *range(FIRST_RESULT, FIRST_COLUMN)]
    tokens = {name: token for token, name in enumerate([*NAMES, "<END>", "all_rows"])}
    tokens |= {f"v{number}": token for number, token in enumerate(variables)}
    words = text.replace("(", " ").replace(")", " ").split()
    return bytes(map(tokens.__getitem__, words)) if tokens.keys() >= set(words) else None
