"""A Python caller's settings, as YAML would have given them."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, Self

from orchestration.config import keys
from orchestration.errors import InputError


class Frame:
    """Holds a DataFrame's place among the settings, until it has been saved as a file."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def __deepcopy__(self, _: Any) -> Self:
        return self


def plain(value: Any, key: str, objects: dict[str, Any]) -> Any:
    """A class or a function becomes its import path. One that has none, as in a notebook, is added to `objects`."""
    if isinstance(value, Mapping):
        return {str(name): plain(item, f"{key}.{name}".lstrip("."), objects) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, f"{key}.{index}", objects) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value).__name__ == "DataFrame" or all(hasattr(value, name) for name in ("__arrow_c_stream__", "columns")):
        return Frame(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, str):  # a subclass, such as a StrEnum
        return str.__str__(value)
    is_passed_on = keys.is_within(key.removeprefix("search.space."), "params")  # its code would get only the path
    if (callable(value) and not is_passed_on) or keys.is_within(key, "callbacks"):
        return _reference_to(value, objects)
    raise InputError(f"{key}: is a {type(value).__name__}. Use numbers, text, lists, dicts and DataFrames here.")


def _reference_to(value: Any, objects: dict[str, Any]) -> str:
    name, module = getattr(value, "__name__", type(value).__name__), getattr(value, "__module__", "__main__")
    is_named = inspect.isclass(value) or inspect.isfunction(value)
    if is_named and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    name = name if name.isidentifier() else "function"
    while objects.setdefault(name, value) is not value:
        name += "_"
    return f"__main__:{name}"
