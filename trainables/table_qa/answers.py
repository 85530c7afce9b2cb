"""Whether a program's values are the answer, by the rules of WikiTableQuestions' evaluator."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainables.table_qa.text import UNKNOWN, Date, date_spans, iso_date, plain, words_of

Value = str | float | Date

_CITATION = re.compile(r"(?:(?<!^)\[[^\]]*\]|\[\d+\]|[•♦†‡*#+])$")
_ASIDE = re.compile(r"(?<!^) \([^)]*\)$")
_QUOTED = re.compile(r'^"([^"]*)"$')
_UNITS = (
    "year|month|week|day|hour|minute|second|season|time|game|point|goal|vote|medal|yard|mile|meter|metre|pound|acre"
    "|feet|ft|inches|km|cm|mm|m|kg|lb|t|mph"
)
_QUANTITY = re.compile(rf"[$£€]?(-?(?:\d{{1,3}}(?:,\d{{3}})+|\d+)(?:\.\d+)?)(?:st|nd|rd|th| ?%| ?(?:{_UNITS})s?)?")


class Item(NamedTuple):
    text: str
    meaning: float | Date | None

    def matches(self, other: Item) -> bool:
        ours, theirs = self.meaning, other.meaning
        if isinstance(ours, float) and isinstance(theirs, float) and abs(ours - theirs) < 1e-6:
            return True
        return self.text == other.text or (ours is not None and ours == theirs)


class Answer:
    def __init__(self, texts: Sequence[str], canonical: Sequence[str] | None = None) -> None:
        pairs = zip(texts, canonical or map(canonical_form, texts), strict=True)
        self.items = _distinct(Item(normalized(text), _meaning(form or text)) for text, form in pairs)

    def accepts(self, values: Sequence[Value]) -> bool:
        found = _distinct(map(item_of, values))
        return len(found) == len(self.items) and all(any(map(item.matches, found)) for item in self.items)

    def includes(self, value: Value) -> bool:
        return any(map(item_of(value).matches, self.items))


def written(value: Value) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


@functools.lru_cache(2**18)
def item_of(value: Value) -> Item:
    return Item(normalized(text := written(value)), _meaning(text))


def normalized(text: str) -> str:
    text, before = plain(text), None
    while text != before:
        before = text
        for pattern, kept in ((_CITATION, ""), (_ASIDE, ""), (_QUOTED, r"\1")):
            text = pattern.sub(kept, text.strip())
    return " ".join(text.removesuffix(".").split())


def canonical_form(text: str) -> str:
    """In place of the data set's `targetCanon`, which raw files lack: `33 years` is 33, and a date is yyyy-mm-dd."""
    if quantity := _QUANTITY.fullmatch(plain(text).strip()):
        return quantity[1].replace(",", "")
    words = words_of(text)
    return next((str(date) for start, end, date in date_spans(words) if end - start == len(words)), text)


def _meaning(text: str) -> float | Date | None:
    with contextlib.suppress(ValueError):
        return number if math.isfinite(number := float(text)) else None
    date = iso_date(text.lower())
    return float(date.year) if date and date.month == date.day == UNKNOWN else date


def _distinct(items: Iterable[Item]) -> list[Item]:
    return list({item.text if item.meaning is None else item.meaning: item for item in items}.values())
