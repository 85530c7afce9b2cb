"""Whether a target holds classes or numbers, and which classes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from orchestration import DataSettings, SettingError
from trainables.common import columns

_MOST_INFERRED_CLASSES = 20


def is_classification(column: pa.ChunkedArray, task: str, is_declared: bool, where: str) -> bool:
    if task != "auto":
        return task == "classification"
    if not columns.is_numeric(column) or is_declared:
        if not is_declared:
            columns.require_categories(column, where, is_target=True)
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
    if twins := columns.spelt_twice(classes):
        raise SettingError("data.target", f"has both '{twins[0]}' and '{twins[1]}'. Spell each class in one way.")
    return classes


def require_weighted_rows(settings: DataSettings, train: ArrayLike, val: ArrayLike) -> None:
    """From the class of each row. One that training lacks has no weight."""
    if settings.weighted_loss and np.size(val) and not np.isin(val, train).any():
        problem = "leaves no validation loss, since none of the validation rows' classes is among the training rows"
        raise SettingError("data.weighted_loss", f"{problem}. Split the data so that they share classes.")
