"""Words, numbers and dates in English questions and cells."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

UNKNOWN = -1
STOP_WORDS = frozenset(
    """a about after all also an and any are as at be been before being between but by can did do does during each for
    from had has have he her his how i if in into is it its many me more most much no not of on only or other s same
    she so t than that the their them there these they this those to was were what when where which who whom whose why
    with you""".split()  # noqa: SIM905
)
_WORD = re.compile(r"\d+(?:[.:]\d+)*(?:(?:st|nd|rd|th)\b)?|[^\W\d_]+|[#%$]")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_NUMBER = re.compile(
    r"((?<![\w)])-[$€£¥]?)?(\d+(?::\d\d)*(?:\.\d+)?(?:e[+-]?\d\d?\b)?|(?<![\w.])\.\d+)(?: ?(thousand|[mb]illion))?"
)
_CONTINENTAL = re.compile(r"-?(?:\d{1,3}(?:[.\s]\d{3})+|\d+)(?:,\d+)?(?:\s?[^\d\s,.]{1,3})?")
_ONLY_CONTINENTAL = re.compile(r",(?!\d{3}\b)\d|\d\s\d|\.\d{3}[.,]")
_ISO_DATE = re.compile(r"(\d{4}|xx|xxxx)-(\d\d?|xx)-(\d\d?|xx)")
_NUMERIC_DATE = re.compile(r"(\d\d?)[./-](\d\d?)[./-](\d{4})")
_SUFFIX = re.compile(r"(?<=...)(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_COUNTS = "zero one two three four five six seven eight nine ten eleven twelve"
_PLACES = "zeroth first second third fourth fifth sixth seventh eighth ninth tenth"
_SPELLED = {word: number for names in (_COUNTS, _PLACES) for number, word in enumerate(names.split())}
_SPELLED |= {"no": 0, "none": 0, "any": 0, "once": 1, "twice": 2}
_SCALES = {"hundred": 1e2, "thousand": 1e3, "k": 1e3, "million": 1e6, "billion": 1e9}
_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u00b4`", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
)


class Date(NamedTuple):
    year: int = UNKNOWN
    month: int = UNKNOWN
    day: int = UNKNOWN

    def __str__(self) -> str:
        return "-".join("xx" if part == UNKNOWN else f"{part:02}" for part in self)

    def compare(self, other: Date) -> int | None:
        """By the parts that both know, so a day in 1990 equals 1990. None if there are no such parts."""
        gaps = [ours - theirs for ours, theirs in zip(self, other, strict=True) if UNKNOWN not in (ours, theirs)]
        return next(filter(None, gaps), 0) if gaps else None


def plain(text: str) -> str:
    """In lower case, without diacritics, and with one kind of each quote and dash."""
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text.translate(_PUNCTUATION))
        text = "".join(letter for letter in letters if unicodedata.category(letter) != "Mn")
    return text.lower()


def words_of(text: str) -> list[str]:
    return _WORD.findall(_THOUSANDS.sub("", plain(text)))


@functools.lru_cache(2**16)
def stem(word: str) -> str:
    return _SUFFIX.sub("", word)


def numbers_in(text: str) -> list[float]:
    """A time such as 3:36 counts in its smallest unit, which keeps times in order."""
    numbers = []
    for sign, written, scale in _NUMBER.findall(_THOUSANDS.sub("", plain(text))):
        size = functools.reduce(lambda total, part: 60 * total + float(part), written.split(":"), 0.0)
        size = round(size * _SCALES[scale], 6) if scale else size
        numbers.append(-size if sign else size)
    return numbers


def with_decimal_points(cells: Sequence[str]) -> Sequence[str]:
    """A column of numbers such as 1.700,5 or 1 700, if one of them can't be meant the English way."""
    numbers = [cell for cell in cells if any(map(str.isdigit, cell))]
    if not (all(map(_CONTINENTAL.fullmatch, numbers)) and any(map(_ONLY_CONTINENTAL.search, numbers))):
        return cells
    return [re.sub(r"[.\s](?=\d)", "", cell).replace(",", ".") for cell in cells]


def number_spans(words: Sequence[str]) -> Iterator[tuple[int, int, float]]:
    """With `million` after it, a number counts both ways, since a column may be in millions."""
    for start, word in enumerate(words):
        for number in [float(_SPELLED[word])] if word in _SPELLED else numbers_in(word)[:1]:
            yield start, start + 1, number
            if scale := _SCALES.get("".join(words[start + 1 : start + 2])):
                yield start, start + 2, round(number * scale, 6)


def year_of(word: str) -> int | None:
    return int(word) if len(word) == 4 and word.isdecimal() and "1000" <= word < "2200" else None


def date_spans(words: Sequence[str]) -> Iterator[tuple[int, int, Date]]:
    """Dates that name their month."""

    def word_at(place: int) -> str:
        return words[place] if 0 <= place < len(words) else ""

    def day_at(place: int) -> int | None:
        digits = word_at(place).rstrip("stndrh")
        return int(digits) if digits.isdecimal() and len(digits) < 3 and 0 < int(digits) < 32 else None

    for place, word in enumerate(words):
        if month := _MONTHS.get(word):
            start, end, before = place, place + 1, place - 1 - (word_at(place - 1) == "of")
            if day := day_at(before):
                start = before
            elif day := day_at(end):
                end += 1
            if year := year_of(word_at(after := end + (word_at(end) == "of"))):
                end = after + 1
            yield start, end, Date(year or UNKNOWN, month, day or UNKNOWN)


def iso_date(text: str) -> Date | None:
    """yyyy-mm-dd, with xx for a part that is unknown."""
    if not (found := _ISO_DATE.fullmatch(text)):
        return None
    date = Date(*(UNKNOWN if "x" in part else int(part) for part in found.groups()))
    return date if date != Date() and 0 != date.month <= 12 and 0 != date.day <= 31 else None


def dates_in(cells: Sequence[str], words: Sequence[Sequence[str]]) -> list[Date | None]:
    """Of one column. 01/02/2024 is a date only if other cells show which part is the day."""
    numeric = [found and tuple(map(int, found.groups())) for found in map(_NUMERIC_DATE.match, cells)]
    is_day = [any(parts[place] > 12 for parts in numeric if parts) for place in (0, 1)]
    dates: list[Date | None] = []
    for cell, cell_words, parts in zip(cells, words, numeric, strict=True):
        if parts and is_day[0] != is_day[1]:
            dates.append(Date(parts[2], parts[is_day[0]], parts[is_day[1]]))
        else:
            dates.append(
                iso_date(cell[:10].replace("/", "-")) or next((date for _, _, date in date_spans(cell_words)), None)
            )
    return dates
