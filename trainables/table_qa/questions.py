"""A question about a table, and the entities in it: the values that a program may filter by."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from orchestration import InputError
from trainables.table_qa.answers import Answer, Value
from trainables.table_qa.tables import Operand, Table
from trainables.table_qa.text import STOP_WORDS, Date, date_spans, number_spans, stem, year_of

MOST_WORDS, MOST_ENTITIES = 200, 35
_SHORTEST_PREFIX = 5
_RESULTS = ("win wins won winning winner w", "loss losses lost lose losing l", "draw draws drawn tie ties tied d t")
_ALIKE = {word: names.split() for names in _RESULTS for word in names.split() if len(word) > 1}


class Entity(NamedTuple):
    start: int
    end: int  # the word after its last
    values: tuple[Value, ...]


class Question:
    __slots__ = ("_entities", "_operands", "answer", "category", "features", "id", "table", "text", "words")

    def __init__(
        self,
        id: str,
        text: str,
        words: list[str],
        table: Table,
        answer: Answer | None,
        category: str | None = None,
        entities: list[Entity] | None = None,
    ) -> None:
        if not 0 < len(words) <= MOST_WORDS:
            raise InputError(f"the question has {len(words):,} words, and should have 1 to {MOST_WORDS}.")
        self.id, self.text, self.words, self.table = id, text, words, table
        self.answer, self.category, self._entities = answer, category, entities
        self._operands: list[Operand] | None = None
        self.features: Any = None  # the network's, once it has met this question

    @property
    def entities(self) -> list[Entity]:
        if self._entities is None:
            self._entities = find_entities(self.words, self.table)
        return self._entities

    @property
    def operands(self) -> list[Operand]:
        if self._operands is None:
            self._operands = [self.table.operand(entity.values) for entity in self.entities]
        return self._operands


def find_entities(words: Sequence[str], table: Table) -> list[Entity]:
    kinds = [list(_phrases(words, table))]
    if table.of_kind["number"]:
        kinds.append([Entity(start, end, (number,)) for start, end, number in number_spans(words)])
    if table.of_kind["date"]:
        dates = [Entity(start, end, (date,)) for start, end, date in date_spans(words)]
        dated = {place for date in dates for place in range(date.start, date.end)}
        years = ((place, year_of(word)) for place, word in enumerate(words) if place not in dated)
        kinds.append(dates + [Entity(place, place + 1, (Date(year),)) for place, year in years if year])
    found = [entity for of_kind in kinds for entity in (*of_kind, *_alternatives(words, of_kind, table))]
    return found[:MOST_ENTITIES]


def _phrases(words: Sequence[str], table: Table) -> Iterator[Entity]:
    """The longest runs of words that some cell has, or else a cell's word that is nearly the question's."""
    text = "\n".join(column.text for column in table.columns if column.kind == "string")
    start = 0
    while start < len(words):
        end = start
        while end < len(words) and f" {' '.join(words[start : end + 1])} " in text:
            end += 1
        while end > start and words[end - 1] in STOP_WORDS and f" {' '.join(words[start:end])} \n" not in text:
            end -= 1
        if not STOP_WORDS.issuperset(words[start:end]):
            yield Entity(start, end, (" ".join(words[start:end]),))
            start = end
            continue
        if words[start] not in STOP_WORDS and (near := _nearly(words[start], text)):
            yield Entity(start, start + 1, (near,))
        start += 1


def _nearly(word: str, text: str) -> str | None:
    """`Ethiopia` for `ethiopian`, and `W` for `won`."""
    if word in _ALIKE:
        return next((other for other in _ALIKE[word] if f" {other} " in text), None)
    if not word.isalpha():
        return None
    shortest = max(_SHORTEST_PREFIX, len(word) - 3)
    for prefix in (*(word[:size] for size in range(len(word), shortest - 1, -1)), stem(word)):
        if len(prefix) > 2 and (place := text.find(f" {prefix}")) >= 0:
            other = text[place + 1 : text.index(" ", place + 1)]
            if stem(other) == stem(word) or len(prefix) >= max(shortest, len(other) - 3):
                return other
    return None


def _alternatives(words: Sequence[str], entities: list[Entity], table: Table) -> Iterator[Entity]:
    """`x or y`, where one column has both."""
    for place, word in enumerate(words):
        if word in ("or", "and"):
            before = [entity for entity in entities if place - 2 <= entity.end <= place][-1:]
            after = [entity for entity in entities if place < entity.start <= place + 3][:1]
            for first, second in zip(before, after, strict=False):
                if table.operand(first.values).matches.keys() & table.operand(second.values).matches.keys():
                    yield Entity(first.start, second.end, first.values + second.values)
