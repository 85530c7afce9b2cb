"""Finds a torch class by name or dotted path, and checks the arguments that the file gives it."""

import inspect
import re
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

from orchestration.config.source import resolve
from orchestration.errors import SettingError, suggest

_OTHER_NAMES = {"learning_rate": "lr", "wd": "weight_decay"}


def find_class(key: str, name: str, module: ModuleType, base: type, ours: Mapping[str, type] = {}) -> Any:
    if "." in name or ":" in name:
        return resolve(f"{key}.name", name)
    known = {
        own_name: found
        for own_name, found in vars(module).items()
        if isinstance(found, type) and issubclass(found, base) and found is not base and own_name[0] != "_"
    } | dict(ours)
    for own_name, found in known.items():
        if own_name.lower() == name.lower():
            return found
    raise SettingError(f"{key}.name", f"'{name}' is not in {module.__name__}. {suggest(name, known)}")


def keywords(factory: Any) -> dict[str, inspect.Parameter]:
    """A class's keyword parameters. The first is left out, since we pass it ourselves."""
    return dict(list(inspect.signature(factory).parameters.items())[1:])


def check_arguments(key: str, factory: Any, given: Mapping[str, Any], own_keys: Collection[str] = ()) -> None:
    accepted = keywords(factory)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return
    for name in given:
        if name not in accepted:
            meant = next((right for wrong, right in _OTHER_NAMES.items() if "mean" in suggest(name, [wrong])), name)
            hint = suggest(meant, [*accepted, *own_keys])
            raise SettingError(f"{key}.{name}", f"is not an argument of {factory.__name__}. {hint}")
        if factory.__module__.startswith("torch.") and not _suits(given[name], str(accepted[name].annotation)):
            raise SettingError(f"{key}.{name}", f"should be a number, such as 0.003, but is {given[name]!r}.")


def _suits(value: Any, annotation: str) -> bool:
    """Whether a value is numeric where torch wants that. Torch would fail only later, in some arithmetic."""
    kinds = set(re.findall(r"\w+", annotation.lower()))
    if not kinds & {"int", "float"} or kinds & {"str", "callable", "literal"}:
        return True
    if isinstance(value, list):
        return bool(kinds & {"list", "tuple", "sequence", "iterable"}) and all(_suits(v, annotation) for v in value)
    return bool(kinds & {"none", "optional"}) if value is None else isinstance(value, int | float)
