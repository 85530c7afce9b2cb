"""Columns of text in a table."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestration import InputError, SettingError, files, find_column


def column_of(table: pa.Table, key: str, name: str, location: str) -> pa.ChunkedArray:
    try:
        return table[find_column(table, name)]
    except LookupError as error:
        raise SettingError(key, f"{files.without_credentials(location)} {error.args[0]}") from None


def texts_in(column: pa.ChunkedArray, where: str) -> list[str]:
    """The same from any kind of file: no spaces around them, plain line ends, and nothing for an empty cell."""
    if pa.types.is_nested(column.type):
        raise InputError(f"{where}: should hold text, and holds lists or records.")
    texts = pc.replace_substring(pc.cast(column, pa.string()), "\r\n", "\n")
    return list(map(composed, pc.utf8_trim_whitespace(texts).fill_null("").to_pylist()))


def composed(text: str) -> str:
    """With each accent as part of its letter, as tokenizers know it. macOS may store the two apart."""
    return unicodedata.normalize("NFC", text)


def copies_among(texts: Sequence[str]) -> np.ndarray | None:
    """A number for each text, the same for equal ones, so that none is both trained on and held out."""
    numbers: dict[str, int] = {}
    copies = [numbers.setdefault(text, len(numbers)) for text in texts]
    return np.array(copies) if len(numbers) < len(texts) else None
