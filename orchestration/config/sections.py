"""A section that is set on top of another: a searched choice on the file's, or a named optimizer on `optimizer`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from orchestration.config import keys

_OPTIMIZER = re.compile(r"optimizer|optimizers\.[^.]+")
_MIXTURE = re.compile(r"curriculum\.\d+\.data")  # shares of sources, which only make sense together
_LISTS_BY_NAME = ("search.space", "search.variants")  # where null removes an entry
_FOR_ANY_OPTIMIZER = ("lr", "weight_decay", "groups")


def on_top_of(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Splits each section in the values into dotted keys, so that setting them keeps the section's other keys."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        base = keys.value_at(settings, key)
        if _OPTIMIZER.fullmatch(key) or key == "lr_scheduler":
            base, value = _with_name(base), _with_name(value) if base else value
        if not (isinstance(base, dict) and isinstance(value, dict)) or _MIXTURE.fullmatch(key):
            changes[key] = value
        elif _OPTIMIZER.fullmatch(key):
            changes[key] = optimizer_on_top_of(base, value)
        elif _names_another(base, value):
            changes[key] = value
        elif any("." in name for name in value):
            changes[key] = base | value
        else:
            changes |= on_top_of(settings, {f"{key}.{name}": part for name, part in value.items()})
    return changes


def merged(base: Any, top: Any, key: str = "") -> Any:
    """For `extends`. Mappings merge, except ranges, and sections that name another class or metric."""
    if _OPTIMIZER.fullmatch(key) and base and top:
        return optimizer_on_top_of(base, top)
    if key in ("lr_scheduler", "search.scheduler", "search.algorithm") and isinstance(top, dict):
        base = _with_name(base)
    if not (isinstance(base, dict) and isinstance(top, dict)) or key.startswith("search.space."):
        return top
    if (key in ("lr_scheduler", "search.scheduler", "search.algorithm") and _names_another(base, top)) or (
        key == "objective" and "metric" in top
    ):
        return top
    if key == "search":
        base = without_displaced(base, top)
    whole = base | {name: merged(base.get(name), part, f"{key}.{name}".lstrip(".")) for name, part in top.items()}
    return {name: part for name, part in whole.items() if part is not None or key not in _LISTS_BY_NAME}


def without_displaced(search: dict[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """A budget on top of a search takes the place of its trials, searcher and scheduler; and the other way round."""
    budget = search.get("budget")
    if top.get("budget") and not budget:
        return {name: part for name, part in search.items() if name not in ("trials", "algorithm", "scheduler")}
    is_replaced = any(top.get(name) and not search.get(name) for name in ("trials", "scheduler"))
    if is_replaced and isinstance(budget, int | float) and not (search.get("scheduler") or top.get("budget")):
        return {"trials": math.ceil(budget)} | {name: part for name, part in search.items() if name != "budget"}
    return search


def optimizer_on_top_of(base: Any, changes: Any) -> Any:
    """Merges two optimizer sections. If the class changes, only the keys of every optimizer carry over."""
    base, changes = _with_name(base), _with_name(changes)
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    is_another = _names_another({"name": "AdamW"} | base, changes)
    return {name: part for name, part in base.items() if not is_another or name in _FOR_ANY_OPTIMIZER} | changes


def _with_name(section: Any) -> Any:
    return {"name": section} if isinstance(section, str) else section


def _names_another(base: dict[str, Any], changes: dict[str, Any]) -> bool:
    return "name" in base and str(changes.get("name", base["name"])).lower() != str(base["name"]).lower()
