"""What each column is, and how it becomes numbers. Everything is fitted on training rows only."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from orchestration import InputError
from orchestration.data import rules

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_FORMATTED_NUMBER = r"^[-+(<>~\x{2212}$€£¥ ]*\d[\d\x{a0}\x{202f} '.,]*[-%$€£¥) ]*$"
_MEASURE = r"^([A-Z]{3} )?[-+\x{2212}]?\d[\d.,]*( ?[^\d\s.,:-][^\s\d]*[23]?)?$"  # 12.5 kg, or USD 3
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[-/. ]{_MONTH}[-/. ]\d{{2,4}}|{_MONTH}\.? \d\d?,? \d{{4}})($|[T ])"
_MONTH_OF_A_YEAR = (
    rf"^((1[5-9]|2[01])\d\d([-/](0[1-9]|1[0-2])|[-/ ]{_MONTH}|[- ]?Q[1-4])"
    rf"|(0?[1-9]|1[0-2]|Q[1-4])[-/ ](1[5-9]|2[01])\d\d|{_MONTH}\.?(,? \d{{4}}|[-/]\d\d(\d\d)?))$"
)
_MOST_LEVELS = 10  # "36 months" and "60 months" are categories, and many such are measurements
_PLAIN = str.maketrans("\xa0\N{RIGHT SINGLE QUOTATION MARK}\N{EN DASH}", " '-")  # what word processors put in
_MOST_CATEGORIES = 10_000


def is_numeric(column: pa.ChunkedArray) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null, pa.types.is_temporal)
    return any(check(column.type) for check in checks)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Labels compare as text, so that 1 in one file is 1.0 in another. What looks the same is the same."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    text = pc.utf8_trim_whitespace(pc.cast(column, pa.string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    distinct = pc.unique(text).drop_null()
    plain = [unicodedata.normalize("NFC", cell).translate(_PLAIN) for cell in distinct.to_pylist()]
    return pc.take(pa.array(plain), pc.index_in(text, distinct))


def as_numbers(column: pa.ChunkedArray, where: str) -> np.ndarray:
    """Missing values become NaN."""
    if pa.types.is_temporal(column.type):
        if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):  # in one unit, whatever the file's
            column = pc.cast(column, pa.timestamp("us"), safe=False)
        column = pc.cast(column, pa.int32() if column.type.bit_width == 32 else pa.int64())
    try:
        numbers = pc.cast(column, pa.float64(), safe=False).to_numpy()
    except pa.ArrowException:
        raise not_a_number(column, where) from None
    if np.isinf(numbers).any():
        raise InputError(f"{where}, row {np.isinf(numbers).argmax() + 1}: is infinite. Clip it, or leave it empty.")
    return numbers


def require_categories(column: pa.ChunkedArray, where: str, is_target: bool = False) -> None:
    """A column of numbers with a few typing errors, or with units, must not pass for categories."""
    if pa.types.is_nested(column.type):
        raise InputError(f"{where}: holds lists or records. Flatten it, or name it in data.drop.")
    cells = as_text(column)
    distinct, counts = pc.value_counts(cells.drop_null()).flatten()
    plain = pc.utf8_normalize(distinct, "NFKC")

    def mostly(pattern: str) -> bool:
        fitting = counts.filter(pc.match_substring_regex(plain, pattern))
        return 2 * len(fitting) > len(counts) or 2 * int(fitting.to_numpy().sum()) > len(cells) - cells.null_count

    if mostly(_DATE) or (not is_target and mostly(_MONTH_OF_A_YEAR) and rules.current().apply_latest()):
        fix = "Write every one as 2024-01-31, or name the column in data.drop or data.categorical."
        raise InputError(f"{where}: holds dates, such as '{distinct[0]}', in a form that is ambiguous or mixed. {fix}")
    is_measured = len(distinct) > _MOST_LEVELS or mostly(r"\d[.,]\d")
    if mostly(f"{_NUMBER}|{_FORMATTED_NUMBER}" + (f"|{_MEASURE}" if is_measured else "")):
        raise not_a_number(cells, where)
    if not is_target and (twins := spelt_twice(distinct.to_pylist())):
        fix = "Spell each in one way, or if they differ, name the column in data.categorical."
        raise InputError(f"{where}: has both '{twins[0]}' and '{twins[1]}'. {fix}")


def spelt_twice(labels: Iterable[str]) -> list[str]:
    """Two that differ only in letter case, or in a full stop. Single letters are codes, where case counts."""
    spellings: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        if len(key) > 1 and (other := spellings.setdefault(key, label)) != label:
            return sorted([other, label])
    return []


def not_a_number(column: pa.ChunkedArray, where: str) -> InputError:
    fix = "if these are categories, name the column in data.categorical."
    if (row := pc.index(pc.match_substring_regex(as_text(column), _NUMBER), False).as_py()) < 0:
        return InputError(f"{where}: holds numbers that are stored as text. Store them as numbers; {fix}")
    problem = f"'{column[row]}' is not a plain number, in a column of numbers"
    return InputError(f"{where}, row {row + 1}: {problem}. Correct it or leave it empty; {fix}")


def fit_numeric(numbers: np.ndarray) -> dict[str, Any]:
    known = numbers[~np.isnan(numbers)]
    mean, spread = (float(known.mean()), float(known.std())) if len(known) else (0.0, 1.0)
    is_constant = spread <= 1e-12 * abs(mean)
    return {"mean": mean, "scale": 1.0 if is_constant else spread, "flags_missing": len(known) < len(numbers)}


def fit_categories(column: pa.ChunkedArray) -> list[str]:
    counts = pa.Table.from_struct_array(pc.value_counts(as_text(column).drop_null()))
    commonest = counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"]
    return sorted(commonest[:_MOST_CATEGORIES].to_pylist())


def codes(column: pa.ChunkedArray, known: list[str]) -> np.ndarray:
    """Each cell's place among the known labels; -1 if it is missing or unknown."""
    cells, labels = as_text(column), pa.array(known, pa.string())
    places = pc.index_in(cells, labels)
    if places.null_count > cells.null_count:
        # A spreadsheet saves true as TRUE and 007 as 7, and pandas saves 7 as 7.0.
        keys = _loosely(labels).to_pylist()
        repeats = Counter(keys)
        unmistakable = pa.array([key if repeats[key] == 1 else None for key in keys], pa.string())
        places = pc.coalesce(places, pc.index_in(_loosely(cells), unmistakable, skip_nulls=True))
    return places.fill_null(-1).to_numpy().astype(np.int64)


def _loosely(labels: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    labels = pc.replace_substring_regex(pc.utf8_normalize(labels, "NFKC"), r"^(-?)0*(\d+)([.,]0+)?$|\.$", r"\1\2")
    return pc.if_else(pc.greater(pc.utf8_length(labels), 1), pc.utf8_lower(labels), labels)


def encode_features(table: pa.Table, info: dict[str, Any], where: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Standardised numbers, with a flag where one was missing; and category codes, with 0 for unknown."""
    width = sum(1 + fit["flags_missing"] for fit in info["numeric"].values())
    numeric = np.empty((width, table.num_rows), np.float32)
    rows = iter(numeric)
    for name, fit in info["numeric"].items():
        is_empty = pc.all(pc.is_null(table[name], nan_is_null=True)).as_py()
        had_dates = info["kinds"][name].startswith("timestamp")
        if pa.types.is_temporal(table[name].type) != had_dates and not is_empty:
            kind = "dates written as 2024-01-31" if had_dates else "numbers"
            raise InputError(f"{where}, column '{name}': should hold {kind}, as it did in training.")
        numbers = as_numbers(table[name], f"{where}, column '{name}'")
        next(rows)[:] = np.nan_to_num((numbers - fit["mean"]) / fit["scale"])
        if fit["flags_missing"]:
            next(rows)[:] = np.isnan(numbers)
    categorical = np.empty((len(info["categorical"]), table.num_rows), np.int64)
    for row, (name, known) in zip(categorical, info["categorical"].items(), strict=True):
        row[:] = codes(table[name], known) + 1
    return torch.from_numpy(numeric.T.copy()), torch.from_numpy(categorical.T.copy())
