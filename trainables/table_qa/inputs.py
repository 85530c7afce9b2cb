"""A batch of questions as tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trainables.table_qa.features import features_of
from trainables.table_qa.questions import Question
from trainables.table_qa.tables import Column
from trainables.table_qa.text import stem, year_of

PADDING, UNKNOWN, _NUMBER, _YEAR, _ORDINAL, FIRST_WORD = range(6)
_NAME_WORDS, _CELL_WORDS = 6, 4

Spelled = tuple[list[int], list[list[int]]]  # pieces, and the places of the question's words and of each name's


class Inputs(NamedTuple):
    """Batch first, and padded with zeros. After the places come the Features."""

    pieces: Tensor  # numbers in the embedding's own vocabulary
    word_places: Tensor  # for each word of the question, its place among the pieces; none is at 0
    name_places: Tensor  # the same for the words of each slot's name
    words: Tensor
    slots: Tensor
    links: Tensor
    families: Tensor


class Vocabulary:
    def __init__(self, stems: list[str]) -> None:
        self.numbers = {stem: number for number, stem in enumerate(stems, FIRST_WORD)}

    def spell(self, question: Question, columns: Iterable[Column]) -> Spelled:
        pieces, places = [PADDING], []
        for words in (question.words, *(column.name_words[:_NAME_WORDS] for column in columns)):
            places.append(list(range(len(pieces), len(pieces) + len(words))))
            pieces += [self.numbers.get(stem(word)) or _shape(word) for word in words]
        return pieces, places


class WordPieces:
    """The question, then each column's name with the cell that matches the question best."""

    def __init__(self, tokenizer: Any, longest: int) -> None:
        self.tokenizer, self.longest = tokenizer, longest
        self.known: dict[str, list[int]] = {}

    def spell(self, question: Question, columns: Iterable[Column]) -> Spelled:
        """Words that don't fit the model share its last piece. Pieces count from 1, to leave 0 for padding."""
        pieces, places = [self.tokenizer.cls_token_id], list[list[int]]()
        parts = [(column.name_words[:_NAME_WORDS], [":", *_best_cell(question, column)]) for column in columns]
        for words, cell in [(question.words, []), *parts]:
            places.append([])
            for word in words:
                places[-1].append(min(len(pieces), self.longest - 1))
                pieces += self._pieces(word)
            pieces += [piece for word in cell for piece in self._pieces(word)] + [self.tokenizer.sep_token_id]
        return [piece + 1 for piece in pieces[: self.longest]], places

    def _pieces(self, word: str) -> list[int]:
        if word not in self.known:
            self.known[word] = self.tokenizer.encode(f" {word}", add_special_tokens=False)
        return self.known[word]


def inputs_of(questions: Sequence[Question], spelling: Vocabulary | WordPieces, device: torch.device) -> Inputs:
    rows = []
    for question in questions:
        columns, features, sources = question.table.columns, features_of(question), dict[int, Column]()
        for column in columns:
            sources.setdefault(column.source, column)
        pieces, (word_places, *places) = spelling.spell(question, sources.values())
        longest = max(1, *map(len, places))
        names = {
            source: source_places + [0] * (longest - len(source_places))
            for source, source_places in zip(sources, places, strict=True)
        }
        name_places = [names[column.source] for column in columns] + [[0] * longest] * len(question.entities)
        rows.append((pieces, word_places, name_places, *features))
    return Inputs(*(_padded(part, device) for part in zip(*rows, strict=True)))


def in_common_sizes(inputs: Inputs) -> Inputs:
    """A server can join only batches of one shape."""
    pieces, words, slots = (
        -size % step
        for size, step in zip((inputs.pieces.shape[1], *inputs.links.shape[1:]), (256, 48, 64), strict=True)
    )
    names = _NAME_WORDS - inputs.name_places.shape[2]
    last_axis_first = ([pieces], [words], [names, slots], [0, words], [0, slots], [slots, words], [slots])
    pads = ([side for size in sizes for side in (0, size)] for sizes in last_axis_first)
    return Inputs(*map(F.pad, inputs, pads))


def _padded(arrays: Iterable[Any], device: torch.device) -> Tensor:
    """Stacked, with zeros at the end of each axis."""
    arrays = list(map(np.asarray, arrays))
    whole: Any = np.zeros(
        (len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True))), arrays[0].dtype
    )
    for row, array in enumerate(arrays):
        whole[row, *map(slice, array.shape)] = array
    return torch.from_numpy(whole).to(device)


def _best_cell(question: Question, column: Column) -> list[str]:
    cells = [phrase.split() for phrase, _ in column.phrases] if column.kind == "string" else []
    asked = set(question.words)
    return max(cells, key=lambda cell: len(asked.intersection(cell)), default=[])[:_CELL_WORDS]


def _shape(word: str) -> int:
    if not word[:1].isdigit():
        return UNKNOWN
    return _YEAR if year_of(word) else _ORDINAL if word[-1].isalpha() else _NUMBER
