"""The task and its classes, from the training manifest."""

import math
import re
import unicodedata
from typing import Any

from orchestration import SettingError
from trainables.common.columns import spelt_twice
from trainables.imaging.manifest import Manifest
from trainables.imaging.settings import ImageSettings, Task
from trainables.imaging.survey import MOST_LABELS

_MOST_INFERRED_CLASSES = 20


def is_number(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and math.isfinite(float(value))
    except TypeError, ValueError:
        return False


def class_name(value: Any) -> str:
    """So that 1 in one file is 1.0 in another, and true is TRUE."""
    if is_number(value):
        return f"{float(value):.15g}"
    name = unicodedata.normalize("NFC", str(value))
    return name.lower() if name.lower() in ("true", "false") else name


def infer_task(manifest: Manifest, settings: ImageSettings) -> Task:
    columns, task = manifest.columns, settings.task
    if task == "auto":
        return _task_of_values(manifest, settings) if columns.values else "segmentation"
    if not (columns.mask if task == "segmentation" else columns.values):
        needed = "column of masks" if task == "segmentation" else "ValueToPredict column"
        raise SettingError("data.task", f"is {task}, and the manifest has no {needed}.")
    return task


def _task_of_values(manifest: Manifest, settings: ImageSettings) -> Task:
    if settings.classes:
        return "classification"
    if len(manifest.columns.values or ()) > 1:
        return "regression"
    values = [case.values[0] for case in manifest.cases if case.values[0] is not None]
    numbers = [float(value) for value in values if is_number(value)]
    if 2 * len(numbers) <= len(values):
        return "classification"
    distinct = sorted(set(numbers))
    if not all(number.is_integer() for number in distinct):
        return "regression"
    if len(distinct) <= max(2, min(_MOST_INFERRED_CLASSES, len(values) / 2)):
        return "classification"
    if distinct[0] in (0, 1) and distinct[-1] - distinct[0] + 1 == len(distinct):
        problem = f"can't be inferred: the values count from {distinct[0]:.0f} to {distinct[-1]:.0f}."
        raise SettingError("data.task", f"{problem} Set it to classification or regression.")
    return "regression"


def classes_of_values(manifest: Manifest, declared: list[str] | None) -> list[str]:
    if len(names := manifest.columns.values or []) > 1:
        raise SettingError("data.columns.values", f"should name one of {', '.join(names)}, for classification.")
    found = {class_name(case.values[0]) for case in manifest.cases if case.values[0] is not None}
    if sum(map(is_number, found)) > len(found) / 2:
        found = set(filter(is_number, found))  # a stray word among numbers is a mistake, and no class
    in_order = sorted(found, key=float if all(map(is_number, found)) else str)
    classes = list(dict.fromkeys(map(class_name, declared or in_order)))
    if twins := spelt_twice(classes):
        raise SettingError("data.train", f"has both '{twins[0]}' and '{twins[1]}'. Spell each class in one way.")
    return classes


def classes_of_masks(found: set[int], declared: list[str] | None) -> dict[str, Any]:
    """`members` says for each class which of the `labels` it covers. The first class is the background."""
    if wrong := [entry for entry in declared or () if not re.fullmatch(r" *-?\d+ *(\|\|? *-?\d+ *)*", entry)]:
        raise SettingError("data.classes", f"should list the masks' numbers, such as 1 or 2||3, not '{wrong[0]}'.")
    groups = [[int(label) for label in re.findall(r"-?\d+", entry)] for entry in declared or ()]
    groups = groups or [[label] for label in sorted(found)]
    if not any(0 in group for group in groups):
        groups.append([0])
    groups.sort(key=lambda group: 0 not in group)
    # Where labels are joined, the one that was written first stands for them in a predicted mask.
    labels = list(dict.fromkeys(label for group in groups for label in group))
    if len(labels) > MOST_LABELS:
        raise SettingError("data.classes", f"comes to {len(labels):,} labels; the limit is {MOST_LABELS}.")
    return {
        "classes": ["_".join(map(str, group)) for group in groups],
        "labels": labels,
        "members": [[label in group for label in labels] for group in groups],
        "classes_are_declared": bool(declared),
    }
