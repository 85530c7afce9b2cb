"""Files that hold only a grid of numbers, or only a list of ids."""

import io
import re
import unicodedata

import numpy as np

from orchestration import InputError, files

_PLAIN = str.maketrans(',;"\N{MINUS SIGN}', "   -")
_SAYS_NOTHING = re.compile(r'[\s,;"]*($|%|#(?![A-Z/0]+[!?]|N/A))')  # #DIV/0! is a spreadsheet's error, not a comment


def read_lines(location: str) -> list[str]:
    try:
        return files.read(location).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{files.without_credentials(location)}: is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(files.without_credentials(f"{location} can't be read: {error}")) from None


def read_ids(location: str) -> list[str]:
    ids = (unicodedata.normalize("NFC", line).strip(' \t\xa0",;') for line in read_lines(location))
    return [name for name in ids if name and name[0] != "#"]


def read_grid(location: str, may_have_names: bool = True) -> np.ndarray:
    """From .npy, or from text with spaces, tabs, commas or semicolons. Names of rows and columns are left out."""
    shown = files.without_credentials(location)
    if files.name_of(location).lower().endswith(".npy"):
        try:
            grid = np.load(io.BytesIO(files.read(location))).astype(np.float64)
        except (ValueError, EOFError) as error:
            raise InputError(f"{shown}: can't be read as an array of numbers: {error}") from None
    else:
        grid = _from_text(read_lines(location), shown, may_have_names)
    if grid.ndim != 2:
        raise InputError(f"{shown}: should have two axes, but has shape {list(grid.shape)}.")
    if len(wrong := np.argwhere(~np.isfinite(grid))):
        row, column = wrong[0]
        raise InputError(f"{shown}, row {row + 1}, column {column + 1}: is {grid[row, column]}. Put a number there.")
    return grid


def _from_text(lines: list[str], shown: str, may_have_names: bool) -> np.ndarray:
    filled = [(place, line) for place, line in enumerate(lines, 1) if not _SAYS_NOTHING.match(line)]
    if not filled:
        raise InputError(f"{shown}: is empty.")
    places, lines = map(list, zip(*filled, strict=True))
    # Where something else separates the cells, a comma between digits is a decimal mark.
    if re.search(r"[\d\"]\s*;\s*\S|\d\"?\s+\"?[-+.\d]", lines[-1]):
        lines = [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in lines]
    has_corner = lines[0].lstrip(' "')[0] in ",;"
    lines = [line.translate(_PLAIN) for line in lines]
    first = lines[0].split()
    is_numbered = first in ([str(start + n) for n in range(len(first))] for start in (0, 1))
    is_numbered &= has_corner or 3 < len(first) != len(lines)  # as pandas names columns, and no edge or square's row
    if may_have_names and (is_numbered or not any(map(_is_number, first))):
        places, lines = places[1:], lines[1:]
        if lines and (has_corner or not _is_number(lines[0].split()[0]) or len(lines[0].split()) == len(first) + 1):
            lines = [line.split(maxsplit=1)[-1] for line in lines]
    try:
        return np.loadtxt(lines or ["?"], comments=None, ndmin=2)
    except ValueError:
        width = len(lines[0].split()) if lines else 0
    for place, cells in zip(places, map(str.split, lines), strict=True):
        if words := [cell for cell in cells if not _is_number(cell)]:
            raise InputError(f"{shown}, line {place}: '{words[0]:.40}' is not a number.")
        if len(cells) != width:
            raise InputError(f"{shown}, line {place}: has {len(cells)} numbers, where line {places[0]} has {width}.")
    raise InputError(f"{shown}: should hold rows of plain numbers.")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
