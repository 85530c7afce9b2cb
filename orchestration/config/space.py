"""The search-space language: one range for each dotted key."""

import graphlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from orchestration.config.values import Settings

_Bounds = tuple[FiniteFloat, FiniteFloat]


class Range(Settings):
    """The values that one searched key can take. Exactly one kind of range is set, and bounds are inclusive."""

    uniform: _Bounds | None = None
    loguniform: _Bounds | None = None
    integer: tuple[int, int] | None = Field(None, alias="int")
    logint: tuple[int, int] | None = None
    choice: list[Any] | None = Field(None, min_length=1)
    unit: Literal["steps", "epochs", "samples", "tokens"] | None = None  # makes a length of each number
    when: dict[str, Any] | None = None  # other keys, each with the value or values under which this one applies

    @model_validator(mode="before")
    @classmethod
    def _list_is_a_choice(cls, value: Any) -> Any:
        if not isinstance(value, list | dict):
            raise ValueError("should be a range, such as {uniform: [0, 1]} or {choice: [1, 2]}")
        return {"choice": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _one_sound_range(self) -> Self:
        if sum(value is not None for name, value in self if name not in ("when", "unit")) != 1:
            raise ValueError("needs exactly one of uniform, loguniform, int, logint and choice")
        if self.choice is None and self.bounds[0] >= self.bounds[1]:
            raise ValueError("needs its lower bound first, and below the upper one")
        if self.is_log and self.bounds[0] <= 0:
            raise ValueError("is logarithmic, so it needs bounds above 0")
        return self

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.uniform or self.loguniform or self.integer or self.logint or (None, None)

    @property
    def is_log(self) -> bool:
        return bool(self.loguniform or self.logint)

    @property
    def values(self) -> Sequence[Any] | None:
        """Every value, or None for a continuous range."""
        if whole := self.integer or self.logint:
            return range(whole[0], whole[1] + 1)
        return self.choice and list({point_key({"": value}): value for value in self.choice}.values())

    @property
    def count(self) -> float:
        values = self.values  # len() overflows on a vast range
        return values.stop - values.start if isinstance(values, range) else len(values or ()) or math.inf

    @property
    def extremes(self) -> Sequence[Any]:
        """Values that stand for the whole range when settings are validated."""
        return self.choice or self.bounds

    @property
    def is_fractional(self) -> bool:
        kinds = set(map(type, self.extremes))
        return float in kinds and kinds <= {int, float}

    def __contains__(self, value: Any) -> bool:
        if self.choice:
            return value in self.choice
        return type(value) in (int, float if self.values is None else int) and self.bounds[0] <= value <= self.bounds[1]

    def setting(self, value: Any) -> Any:
        return f"{value} {self.unit}" if self.unit else value

    def applies(self, params: Mapping[str, Any]) -> bool:
        return all(key in params and meets(params[key], wanted) for key, wanted in (self.when or {}).items())

    def draw(self, generator: Any) -> Any:
        return self.at(generator.random())

    def at(self, share: float) -> Any:
        """The value that lies so far along the range, from 0 up to but not including 1."""
        if self.choice is not None:
            return self.choice[int(share * len(self.choice))]
        low, high = self.bounds
        top = high + (self.values is not None)
        value = low * (top / low) ** share if self.is_log else low + (top - low) * share
        return min(high, value if self.values is None else math.floor(value))


Space = Mapping[str, Range]


def meets(value: Any, wanted: Any) -> bool:
    return bool(value == wanted or (isinstance(wanted, list) and value in wanted))


def in_order(space: Space) -> list[str]:
    """The space's keys in alphabetical order, but with each after the keys that it depends on."""
    return list(
        graphlib.TopologicalSorter({key: sorted(space[key].when or ()) for key in sorted(space)}).static_order()
    )


def applicable(space: Space, params: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key in in_order(space):
        if key in params and space[key].applies(kept):
            kept[key] = params[key]
    return kept


def as_settings(space: Space, params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: space[key].setting(value) if key in space else value for key, value in params.items()}


def point_key(params: Mapping[str, Any]) -> str:
    """A text that is equal for two points of a space if they train the same thing."""
    return json.dumps(json.loads(json.dumps(params), parse_int=_as_float_if_exact), sort_keys=True)


def _as_float_if_exact(digits: str) -> float:
    return float(digits) if len(digits) < 16 else int(digits)


def grid(space: Space) -> Iterator[dict[str, Any]]:
    """Every point of a space with no continuous range."""

    def extend(params: dict[str, Any], keys: list[str]) -> Iterator[dict[str, Any]]:
        if not keys:
            yield params
        elif not space[keys[0]].applies(params):
            yield from extend(params, keys[1:])
        else:
            for value in space[keys[0]].values or ():
                yield from extend(params | {keys[0]: value}, keys[1:])

    return extend({}, in_order(space))


def branches(space: Space) -> Iterator[dict[str, Any]]:
    """Every combination of the keys that others depend on."""
    parents = set(itertools.chain(*(values.when or () for values in space.values())))
    return grid({key: space[key] for key in parents})


def count_points(space: Space) -> float:
    return sum(
        math.prod(values.count for key, values in space.items() if key not in branch and values.applies(branch))
        for branch in branches(space)
    )
