"""What each column is, and how it becomes numbers. Everything is fitted on training rows only."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from orchestration import InputError

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_FORMATTED_NUMBER = r"^[-+(\x{2212}$€£ ]*\d[\d\x{a0}\x{202f} ',]*(\.\d*)?[ %$€£)]*$"
_DATE = r"^\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3})[-/. ]\d{2,4}\b"
_MOST_CATEGORIES = 10_000


def is_numeric(column: pa.ChunkedArray) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null, pa.types.is_temporal)
    return any(check(column.type) for check in checks)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Labels compare as text, so that 1 in one file is 1.0 in another."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return pc.cast(column, pa.string())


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


def require_categories(column: pa.ChunkedArray, where: str) -> None:
    """A column of numbers with a few typing errors, or with units, must not pass for categories."""
    if pa.types.is_nested(column.type):
        raise InputError(f"{where}: holds lists or records. Flatten it, or name it in data.drop.")
    cells = as_text(column)
    look_numeric = pc.match_substring_regex(cells, f"{_NUMBER}|{_FORMATTED_NUMBER}")
    if (pc.mean(look_numeric).as_py() or 0) > 0.5:
        raise not_a_number(cells, where)
    if (pc.mean(pc.match_substring_regex(cells, _DATE)).as_py() or 0) > 0.5:
        fix = "Write every one as 2024-01-31, or name the column in data.drop or data.categorical."
        raise InputError(f"{where}: holds dates in a form that is ambiguous or mixed. {fix}")


def not_a_number(column: pa.ChunkedArray, where: str) -> InputError:
    row = max(0, pc.index(pc.match_substring_regex(as_text(column), _NUMBER), False).as_py())
    return InputError(
        f"{where}, row {row + 1}: '{column[row]}' is not a plain number, in a column of numbers. "
        "Correct it or leave it empty; if these are categories, name the column in data.categorical."
    )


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
    cells = pc.utf8_lower(as_text(column)) if set(known) <= {"true", "false"} else as_text(column)  # Parquet's, in CSV
    return pc.index_in(cells, pa.array(known, pa.string())).fill_null(-1).to_numpy().astype(np.int64)


def encode_features(table: pa.Table, info: dict[str, Any], where: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Standardised numbers, with a flag where one was missing; and category codes, with 0 for unknown."""
    width = sum(1 + fit["flags_missing"] for fit in info["numeric"].values())
    numeric = np.empty((width, table.num_rows), np.float32)
    rows = iter(numeric)
    for name, fit in info["numeric"].items():
        numbers = as_numbers(table[name], f"{where}, column '{name}'")
        next(rows)[:] = np.nan_to_num((numbers - fit["mean"]) / fit["scale"])
        if fit["flags_missing"]:
            next(rows)[:] = np.isnan(numbers)
    categorical = np.empty((len(info["categorical"]), table.num_rows), np.int64)
    for row, (name, known) in zip(categorical, info["categorical"].items(), strict=True):
        row[:] = codes(table[name], known) + 1
    return torch.from_numpy(numeric.T.copy()), torch.from_numpy(categorical.T.copy())
