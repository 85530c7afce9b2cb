"""What the network is told about a question, its table's columns and its entities, and about how they are linked."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainables.table_qa.questions import Question
from trainables.table_qa.tables import Column, Table
from trainables.table_qa.text import STOP_WORDS, stem

# A word may be in a column's name, like a word of its name, in one of its cells, or part of an entity that it holds;
# or be part of an entity of each of the three kinds.
LINKS = 7
BY_NAME, BY_VALUE, IN_ENTITY = 0b0000011, 0b0001000, 0b1110000
WORD_FEATURES, SLOT_FEATURES = LINKS + 4, 32
_OF_COLUMNS = 24
_KINDS = ("string", "number", "date")


class Features(NamedTuple):
    """A slot is a column or an entity."""

    words: Any  # word, feature
    slots: Any  # slot, feature
    links: Any  # word, slot: a bit for each kind of link
    families: Any  # slot: the same number, from 1, for readings of one column, and for entities that start together


def features_of(question: Question) -> Features:
    if question.features is None:
        question.features = _features(question)
    features: Features = question.features
    return features


def _features(question: Question) -> Features:
    words, table, entities = question.words, question.table, question.entities
    columns, stems = table.columns, list(map(stem, words))
    links: Any = np.zeros((len(words), len(columns) + len(entities), LINKS), bool)
    slots: Any = np.zeros((len(columns) + len(entities), SLOT_FEATURES), np.float32)
    content = [place for place, word in enumerate(words) if word not in STOP_WORDS]
    texts = {column.source: column.text for column in columns if column.kind == "string"}
    table.features = table.features or [_profile(table, place) for place in range(len(columns))]
    for slot, column in enumerate(columns):
        names, text = set(map(stem, column.name_words)), texts.get(column.source, "")
        for place in content:
            is_like = stems[place] not in names and any(_are_alike(words[place], name) for name in column.name_words)
            links[place, slot, :3] = stems[place] in names, is_like, f" {words[place]} " in text
        share = len(names.intersection(stems)) / max(1, len(names))
        slots[slot, :_OF_COLUMNS] = (*table.features[slot], share, share == 1, *np.max(links[:, slot, :3], axis=0))
    for slot, (entity, operand) in enumerate(zip(entities, question.operands, strict=True), len(columns)):
        span = slice(entity.start, entity.end)
        links[span, slot, 4 + _KINDS.index(operand.kind)] = True
        links[span, list(operand.matches), 3] = True
        is_whole = any(f"\n {operand.values[0]} \n" in f"\n{text}\n" for text in texts.values())
        count, is_a_name = operand.anywhere.bit_count(), links[span, :, 0].any()
        slots[slot, _OF_COLUMNS - 1 :] = (
            count == table.height,
            *(operand.kind == kind for kind in _KINDS),
            len(entity.values) > 1,
            is_whole,
            is_a_name,
            count == 1,
            count > 1,
        )
    shapes = [(word.endswith("est"), word.endswith("er"), word.endswith("s"), word in STOP_WORDS) for word in words]
    families = [column.source for column in columns] + [len(columns) + entity.start for entity in entities]
    return Features(
        np.concatenate([links.any(1), shapes], axis=1).astype(np.float32),
        slots,
        np.packbits(links, axis=2, bitorder="little")[..., 0],
        np.array(families) + 1,
    )


def _are_alike(word: str, name: str) -> bool:
    """`attended` and `attendance`, or `position` and `pos`."""
    return (len(word) > 4 and word[:5] == name[:5]) or (len(name) > 2 and word.startswith(name))


def _profile(table: Table, place: int) -> NDArray[np.float32]:
    column = table.columns[place]
    family = [other for other in table.columns if other.source == column.source]
    numbers = next((_in_order(other) for other in family if other.suffix == "number"), [])
    steps = [second - first for first, second in itertools.pairwise(numbers)] or [0]
    ordered = {other.source for other in table.columns if other.kind != "string"}
    labels = [other for other in table.columns if other.source not in ordered]
    varied = [other for other in labels if len(other.rows_of) > 0.7 * table.height]
    length = np.mean([len(str(value).split()) for value in family[0].rows_of] or [0])
    facts = (
        *(column.suffix == suffix for suffix in ("string", "number", "num2", "date")),
        column.source == 0,
        column.source == 1,
        column.source / (table.columns[-1].source + 1),
        column in labels[:1],
        column in varied[:1],
        len(column.rows_of) / table.height,
        len(column.rows_of) == 1,
        column.filled.bit_count() / table.height,
        len(numbers) / table.height,
        any(other.kind == "date" for other in family),
        bool(numbers) and all(1000 <= number < 2200 for number in numbers),
        np.mean([step > 0 for step in steps]),
        np.mean([step < 0 for step in steps]),
        np.mean([step == 1 for step in steps]),
        np.log1p(length) / 2,
    )
    return np.array(facts, np.float32)


def _in_order(column: Column) -> Sequence[float]:
    return [cell[0] for cell in column.cells if cell]
