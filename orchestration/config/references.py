"""`${dotted.key}` in a value stands for that key's value. `$${` is a literal `${`."""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from orchestration.config import keys
from orchestration.config.experiment import Experiment
from orchestration.errors import SettingError, suggest

MAX_CHARACTERS = 1_000_000  # of one value once it is filled in, since references can double at each level
ABSENT: Any = object()

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")


def templates_in(values: dict[str, Any]) -> dict[str, str]:
    """Each text that has a reference or an escape, by dotted key."""
    return {key: text for key, text in keys.leaves(values) if isinstance(text, str) and _REFERENCE.search(text)}


def names_in(template: str) -> list[str]:
    return [name.strip() for escape, name in _REFERENCE.findall(template) if not escape]


def fill(template: str, look_up: Callable[[str], Any]) -> Any:
    """A reference that stands alone keeps its value's type."""
    if (whole := _REFERENCE.fullmatch(template)) and not whole[1]:
        return look_up(whole[2].strip())
    return _REFERENCE.sub(lambda found: found[0][1:] if found[1] else as_text(look_up(found[2].strip())), template)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def filled(values: dict[str, Any], templates: Mapping[str, str], defaults: Mapping[str, Any] = {}) -> dict[str, Any]:
    """A copy of the settings with each template filled in. `defaults` serve for the keys that aren't written."""
    done: dict[str, Any] = {}

    def resolve(key: str, chain: list[str]) -> Any:
        if key in chain:
            raise SettingError(key, f"refers to itself: {' -> '.join([*chain[chain.index(key) :], key])}.")
        if key not in done:
            done[key] = fill(templates[key], lambda name: look_up(name, [*chain, key]))
            if len(as_text(done[key])) > MAX_CHARACTERS:
                raise SettingError(key, f"is over {MAX_CHARACTERS:,} characters long once it is filled in.")
        return done[key]

    def look_up(name: str, chain: list[str]) -> Any:
        needed = {key: resolve(key, chain) for key in templates if keys.overlap(key, name)}
        settings = keys.with_values(values, needed) if needed else values
        if (found := keys.value_at(settings, name, ABSENT)) is ABSENT and (
            found := defaults.get(name, ABSENT)
        ) is ABSENT:
            hint = suggest(name, [*keys.flatten(values), *defaults])
            hint = hint if "Did you mean" in hint else "For the text itself, write $${...}."
            raise SettingError(chain[-1], f"refers to {name}, which isn't set. {hint}")
        return found

    return keys.with_values(values, {key: resolve(key, []) for key in templates}) if templates else values


def depending_on(varying: Collection[str], templates: Mapping[str, str]) -> dict[str, str]:
    """The templates whose value follows one of these keys, directly or through other templates."""
    found: dict[str, str] = {}
    while more := {
        key: template
        for key, template in templates.items()
        if key not in found
        and any(keys.overlap(name, other) for name in names_in(template) for other in [*varying, *found])
    }:
        found |= more
    return found


def for_trial(settings: dict[str, Any], templates: Mapping[str, str], chosen: Collection[str]) -> dict[str, Any]:
    """Fills the templates in again, except where the trial has chosen a value of its own."""
    still = {key: text for key, text in templates.items() if not any(keys.is_within(key, name) for name in chosen)}
    return filled(settings, still, default_values() if still else {})


@functools.cache
def default_values() -> dict[str, Any]:
    return keys.flatten(Experiment(name="defaults").dump())
