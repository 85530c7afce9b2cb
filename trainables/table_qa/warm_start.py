"""Programs that give a question's answer, found by random search before anything has been learned."""

import random
import re

from trainables.table_qa import operators as op
from trainables.table_qa.answers import Answer
from trainables.table_qa.interpreter import State
from trainables.table_qa.operators import ALL_ROWS, END, FIRST_COLUMN, FIRST_RESULT, MOST_EXPRESSIONS, named
from trainables.table_qa.programs import expressions_of
from trainables.table_qa.questions import Question
from trainables.table_qa.tables import union
from trainables.table_qa.text import STOP_WORDS, stem

_SUPERLATIVE = r"\w{2,}est|most|least|worst|top|bottom|max\w*|min|minimum|peak"
_COMPARATIVE = r"\w{3,}er .*\bor|(?:more|less) .*\bor|or .*\b(?:more|less|\w{3,}er)"
_UP = "more|greater|higher|larger|bigger|longer|taller|later|over|above|after|since|exceed\\w*|past|beyond"
_DOWN = "less|fewer|lower|smaller|shorter|earlier|under|below|before|prior|previous|until|within"
_TRIGGERS = {
    "count": "how many|how often|how long|number|total|count|amount",
    "filter_not_eq filter_str_contain_not_any": "not?|n t|other|another|besides?|except|aside|without|never|same|also",
    "filter_greater": rf"{_UP}|\w+er than|between",
    "filter_ge": r"at least|or (?:more|\w+er|above|over|after)|since|between|from|minimum|and (?:up|above|\w+er)",
    "filter_less": rf"{_DOWN}|\w+er than|between",
    "filter_le": r"at most|or (?:less|\w+er|below|under|before)|top|between|up to|until|through|no more|within",
    "argmax argmin": f"{_SUPERLATIVE}|{_COMPARATIVE}|first|last|recent\\w*",
    "maximum minimum": f"{_SUPERLATIVE}|first|last",
    "first": "first|top|earliest|1st|begin\\w*|start\\w*|debut|next|after|best|highest|won|winner|oldest",
    "last": "last|bottom|latest|final|recent\\w*|end|before|previous\\w*|prior|worst|lowest|newest|current",
    "next": "next|after\\w*|below|follow\\w*|under\\w*|behind|succe\\w+|later",
    "previous": "previous\\w*|before|above|prior|prece\\w+|ahead|earlier|next",
    "same": "same|also|as many|equal\\w*|tied?|share[ds]?|as well|similar|identical|other|besides?",
    "mode": "most|common\\w*|frequent\\w*|often|majority|popular|more than once|twice|multiple",
    "sum": "total|sum|combined?|all|altogether|together|overall|how many|how much",
    "average": "average|mean",
    "diff": r"differen\w+|how (?:many|much) (?:\w+ )?(?:more|less|\w+er)|how long|between|apart|gap|how many .* than"
    "|how many .* (?:after|before)",
}
_PATTERNS = [(named(names), re.compile(rf"\b(?:{words})\b")) for names, words in _TRIGGERS.items()]
_ALWAYS = named("hop filter_eq filter_str_contain_any")
_ARITHMETIC = op.COUNT | op.SUMS | op.DIFF


def triggered(question: Question) -> int:
    """The operators that the question's words give a reason for."""
    text = " ".join(question.words)
    return _ALWAYS | union(operators for operators, pattern in _PATTERNS if pattern.search(text))


def search(question: Question, answer: Answer, tries: int, keep: int) -> list[bytes]:
    """Draws beginnings without replacement, the shorter ones first, and tries every way of ending each."""
    generator, operators = random.Random(question.text), triggered(question)
    columns = enumerate(question.table.columns, FIRST_COLUMN)
    holding = union(1 << token for token, column in columns if any(map(answer.includes, column.rows_of)))
    is_number = len(answer.items) == 1 and isinstance(answer.items[0].meaning, float)
    endings = [
        (operators & op.VALUE_OPERATORS & ~_ARITHMETIC * bool(holding), holding | (1 << FIRST_COLUMN) - 1),
        (operators & _ARITHMETIC * is_number, -1),
    ]
    if not holding and not endings[1][0]:
        return []
    found: list[bytes] = []
    states = [State(question)]
    for length in range(1, MOST_EXPRESSIONS + 1):
        steps = []
        for state in states:
            for expression in (expression for allowed in endings for expression in state.expressions(*allowed)):
                is_mirrored = 1 << expression[0] == op.DIFF and expression[1] != FIRST_RESULT
                if not is_mirrored and answer.accepts(state.result_of(expression)):  # type: ignore[arg-type]
                    found.append(state.program + expression + bytes([END]))
            if length < MOST_EXPRESSIONS:
                # Starting again from all rows leads only to a difference.
                arguments = -1 if length == 1 or endings[1][0] & op.DIFF else ~(1 << ALL_ROWS)
                steps += [
                    (state, expression) for expression in state.expressions(operators & op.ROW_OPERATORS, arguments)
                ]
        generator.shuffle(steps)
        states = []
        for state, expression in steps:
            if len(states) < tries and (rows := state.result_of(expression)) != state.rows[expression[1]]:
                states.append(state.after(expression, rows))
        tries -= len(states)
    generator.shuffle(found)
    return likeliest(question, found, keep)


def likeliest(question: Question, programs: list[bytes], keep: int) -> list[bytes]:
    """Many programs are right by chance. Those that account for more of the question in fewer steps come first."""
    stems = [None if word in STOP_WORDS else stem(word) for word in question.words]
    explained = [
        {place for place, stem in enumerate(stems) if stem in names}
        for names in (set(map(stem, column.name_words)) for column in question.table.columns)
    ]
    spans = [set(range(entity.start, entity.end)) for entity in question.entities]

    def merit(program: bytes) -> float:
        used = [token - FIRST_COLUMN for token in program if token >= FIRST_COLUMN]
        mentions = [spans[place - len(explained)] for place in used if place >= len(explained)]
        names = [explained[place] for place in used if place < len(explained)]
        covered = set[int]().union(*mentions)
        repeated = sum(map(len, mentions)) - len(covered)
        named_too = len(set[int]().union(*names) - covered)
        return len(covered) + 0.7 * named_too - repeated - 0.6 * len(list(expressions_of(program)))

    merits = {program: merit(program) for program in programs}
    return sorted(merits, key=merits.__getitem__, reverse=True)[:keep]
