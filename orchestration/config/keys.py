"""Dotted keys into nested settings."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from orchestration.errors import SettingError

_SPACE = "search.space."
_RANGES = ("uniform", "loguniform", "int", "logint", "choice")


def split(key: str) -> list[str]:
    # The keys of a search space are themselves dotted.
    if not key.startswith(_SPACE):
        return key.split(".")
    searched, _, kind = (whole := key.removeprefix(_SPACE)).rpartition(".")
    return ["search", "space", *([searched, kind] if "." in searched and kind in _RANGES else [whole])]


def is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(section + ".")


def overlap(key: str, other: str) -> bool:
    return is_within(key, other) or is_within(other, key)


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the settings with a value put at each dotted key."""
    changed = copy.deepcopy(dict(settings))
    for key, value in values.items():
        *parents, last = split(key)
        node: Any = changed
        for name in parents:
            slot = _slot(node, name, key)
            child = node[slot] if isinstance(node, list) else node.get(slot)
            if isinstance(child, str):  # `optimizer: Adam` is short for {name: Adam}
                child = {child: 1} if name == "data" else {"metric" if name == "objective" else "name": child}
            node[slot] = {} if child is None else child
            node = node[slot]
        node[_slot(node, last, key)] = copy.deepcopy(value)
    return changed


def _slot(node: Any, name: str, key: str) -> Any:
    if isinstance(node, dict):
        return name
    if isinstance(node, list) and name.isdigit() and int(name) < len(node):
        return int(name)
    raise SettingError(key, f"matches nothing: there is no '{name}' in {node!r}")


def flatten(settings: Mapping[str, Any], prefix: str = "", keep_empty: bool = False) -> dict[str, Any]:
    """Settings by dotted key. Lists stay whole."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and (value or not keep_empty):
            flat |= flatten(value, f"{prefix}{name}.", keep_empty)
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Like `flatten`, but also into lists."""
    if not isinstance(value, dict | list):
        yield key, value
        return
    for name, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(part, f"{key}.{name}" if key else str(name))


def value_at(settings: Mapping[str, Any], key: str, default: Any = None) -> Any:
    node: Any = settings
    for name in split(key):
        parts = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        if not isinstance(parts, Mapping) or name not in parts:
            return default
        node = parts[name]
    return node
