"""Tables whose cells are divided by runs of spaces and tabs, and how to tell them from text with spaces in it."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orchestration.errors import InputError

DATA_ENDINGS = (".data", ".dat")
_LOOSE_ENDINGS = (*DATA_ENDINGS, ".txt")  # these don't say what divides the cells
_SAMPLE_LINES = 50
_FEWEST_NUMBERS = 3  # columns of them, to overrule another ending. A date or an address has two
_BLOCK_CELLS, _FEWEST_BLOCK_ROWS = 2**20, 2**10
_LONGEST_LINE = 2**23
_CELL = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?((\d+|\d{1,3}([\s,.]\d{3})+)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_FIX = "Spaces divide its cells, so write ? for a missing value, and put a cell or a name with spaces in double quotes."


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]


def find_spaced(sample: str, separator: str, ending: str, has_header: bool, shown: str) -> list[Line] | None:
    """The header and first rows, if spaces divide them rather than `separator`, which is the likeliest other one."""
    numbered = enumerate(io.StringIO(sample, newline=None), 1)
    filled = (Line(number, text.rstrip("\n"), _cells(text)) for number, text in numbered if not text.isspace())
    comments: list[Line] = []
    lines: list[Line] = []
    while len(lines) < _SAMPLE_LINES and (line := next(filled, None)):
        (comments if line.text.startswith("#") and not lines else lines).append(line)
    width, count = Counter(len(line.cells) for line in reversed(lines)).most_common(1)[0] if lines else (0, 0)
    if width < 2 or 2 * count < len(lines):
        return None
    rows = [line for line in lines if len(line.cells) == width]
    is_divided = 2 * sum(separator in re.sub('"[^"]*"', "", row.text) for row in rows) > len(rows)
    if is_divided and not _is_better_than(separator, rows, ending):
        return None

    columns = enumerate(zip(*(row.cells for row in rows[1:] or rows), strict=True))
    numeric = [place for place, cells in columns if 2 * _count_numbers(cells) >= len(cells)]
    places = Line(lines[0].number - 1, "", list(map(str, range(width))))
    header = _header(comments, lines, rows, numeric) if has_header else places
    body = [line for line in lines if line.number > header.number]
    is_regular = all(len(line.cells) == width for line in body)
    has_names = not _count_numbers(header.cells)
    is_mostly_numbers = 2 * len(numeric) > width
    if ending in DATA_ENDINGS:
        is_table = is_regular or bool(numeric)
    else:
        has_enough = len(numeric) >= (1 if ending in _LOOSE_ENDINGS or is_divided else _FEWEST_NUMBERS)
        is_table = has_enough and (is_mostly_numbers or (is_regular and (has_names or 2 * len(numeric) == width)))
    if not is_table or (is_divided and not is_regular):
        return None
    if len(header.cells) != width:
        if is_divided or len(header.cells) == 1 or ending not in _LOOSE_ENDINGS or not is_mostly_numbers:
            return None
        problem = f"has {len(header.cells)} names where the rows have {width} cells: {header.text!r:.80}"
        raise InputError(f"{shown}, line {header.number}: {problem}. {_FIX}")
    return [header, *body]


def spaced_blocks(stream: pa.NativeFile, lines_above: int, names: list[str], shown: str) -> Iterator[pa.Table]:
    """Tables of text, of the rows below so many lines."""
    width = len(names)
    text = io.TextIOWrapper(stream, "utf-8-sig")
    lines = itertools.islice(enumerate(iter(functools.partial(text.readline, _LONGEST_LINE), ""), 1), lines_above, None)
    try:
        for block in itertools.batched(lines, max(_FEWEST_BLOCK_ROWS, _BLOCK_CELLS // width), strict=False):
            flat: list[str] = []
            for number, line in block:
                if len(line) == _LONGEST_LINE:
                    raise InputError(f"{shown}, line {number}: is longer than {_LONGEST_LINE >> 20} MiB.")
                if len(cells := _cells(line)) not in (0, width):
                    problem = f"has {len(cells)} cells where the table has {width} columns: {line.strip()!r:.80}"
                    raise InputError(f"{shown}, line {number}: {problem}. {_FIX}")
                flat += cells
            if flat:
                every = pa.array(flat, pa.string())
                yield pa.table([every.take(np.arange(place, len(flat), width)) for place in range(width)], names=names)
    except UnicodeDecodeError:
        raise InputError(f"{shown}: is not UTF-8 text. Save the file as UTF-8.") from None


def _cells(line: str) -> list[str]:
    if '"' not in line:
        return line.split()
    return [bare or quoted.replace('""', '"') for quoted, bare in _CELL.findall(line)]


def _count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in cells)


def _is_better_than(separator: str, rows: list[Line], ending: str) -> bool:
    """Whether spaces line up rows that tabs don't, or turn text into numbers. A comma may be a decimal mark."""
    bare = (cell for row in rows for _, cell in _CELL.findall(row.text))
    if any(separator in cell and not (_NUMBER.fullmatch(cell) and cell[-1] != separator) for cell in bare):
        return False
    theirs = [next(csv.reader([row.text.rstrip(" ")], delimiter=separator, skipinitialspace=True)) for row in rows]
    if separator == "\t" and len(set(map(len, theirs))) > 1:
        return True
    if ending not in _LOOSE_ENDINGS or not any(" " in cell for cells in theirs for cell in cells):
        return False
    ours, other = (
        [cell for cells in side for cell in cells if cell] for side in ([row.cells for row in rows[1:]], theirs[1:])
    )
    return len(ours) - _count_numbers(ours) < len(other) - _count_numbers(other)


def _header(comments: list[Line], lines: list[Line], rows: list[Line], numeric: list[int]) -> Line:
    """The last line above the numbers that names every column. Lines before it are a title or comments."""
    first = next((row for row in rows if _count_numbers([row.cells[place] for place in numeric])), lines[0])
    above, width = lines[: lines.index(first)], len(rows[0].cells)
    firsts = [row.cells[0] for row in rows if row.number >= first.number]
    is_numbered = any(firsts == list(map(str, range(start, start + len(firsts)))) for start in (0, 1))
    for line in reversed(above or (comments if numeric else [])):
        names = line.cells[1:] if line.cells[0] == "#" and len(line.cells) > width else line.cells
        if len(names) == width:
            return line._replace(cells=names)
        if len(names) == width - 1 > 1 and is_numbered:  # as R and pandas write their row numbers
            return line._replace(cells=["", *names])
    return above[-1] if above else first
