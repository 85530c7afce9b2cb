"""Whether a target holds classes or numbers, and which classes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestration import SettingError
from trainables.tabular import columns

_MOST_INFERRED_CLASSES = 20


def is_classification(column: pa.ChunkedArray, task: str, is_declared: bool, where: str) -> bool:
    if task != "auto":
        return task == "classification"
    if not columns.is_numeric(column) or is_declared:
        if not is_declared:
            columns.require_categories(column, where)
        return True
    values = np.unique(columns.as_numbers(column, where))
    if (values != values.round()).any():
        return False
    if len(values) <= _MOST_INFERRED_CLASSES:
        return True
    if values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values):
        problem = f"can't be inferred: the target counts from {values[0]:.0f} to {values[-1]:.0f}."
        raise SettingError("data.task", f"{problem} Set it to classification or regression.")
    return False


def find_classes(column: pa.ChunkedArray) -> list[str]:
    distinct = pc.unique(column if columns.is_numeric(column) else columns.as_text(column))
    if len(distinct) < 2:
        raise SettingError("data.target", f"has only one class, '{distinct[0]}'.")
    classes = columns.as_text(distinct.sort()).to_pylist()
    spellings: dict[str, str] = {}
    for label in classes:
        if (other := spellings.setdefault(label.casefold(), label)) != label and len(label) > 1:
            raise SettingError("data.target", f"has both '{other}' and '{label}'. Spell each class in one way.")
    return classes
