"""The search-space language: one range for each dotted key."""

import functools
import graphlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from orchestration.config.values import Settings

MAX_STEPS = 10_000
VARIANT = "variant"  # the searched key that `search.variants` becomes

_Bounds = tuple[FiniteFloat, FiniteFloat]


class Range(Settings):
    """The values that one searched key can take. Exactly one kind of range is set, and bounds are inclusive."""

    uniform: _Bounds | None = None
    loguniform: _Bounds | None = None
    integer: tuple[int, int] | None = Field(None, alias="int")
    logint: tuple[int, int] | None = None
    choice: list[Any] | None = Field(None, min_length=1)
    step: PositiveInt | Annotated[FiniteFloat, Field(gt=0)] | None = None  # the distance between values
    variants: dict[str, dict[str, Any]] | None = None  # the settings that each choice stands for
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
        if sum(value is not None for name, value in self if name not in ("when", "unit", "step", "variants")) != 1:
            raise ValueError("needs exactly one of uniform, loguniform, int, logint and choice")
        if self.choice is None and self.bounds[0] >= self.bounds[1]:
            raise ValueError("needs its lower bound first, and below the upper one")
        if self.is_log and self.bounds[0] <= 0:
            raise ValueError("is logarithmic, so it needs bounds above 0")
        if self.step and not (self.uniform or (self.integer and self.step == int(self.step))):
            raise ValueError("has a step, which goes with uniform, or as a whole number with int")
        if self.step and not 1 <= (self.bounds[1] - self.bounds[0]) / self.step * (1 + 1e-9) < (
            math.inf if self.integer else MAX_STEPS
        ):
            raise ValueError(f"needs a step that fits between its bounds, from 1 to {MAX_STEPS:,} times")
        return self

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.uniform or self.loguniform or self.integer or self.logint or (None, None)

    @property
    def is_whole(self) -> bool:
        return bool(self.integer or self.logint)

    @property
    def is_log(self) -> bool:
        return bool(self.loguniform or self.logint)

    @property
    def values(self) -> Sequence[Any] | None:
        """Every value, or None for a continuous range."""
        if whole := self.integer or self.logint:
            return range(whole[0], whole[1] + 1, int(self.step or 1))
        if self.uniform and self.step:
            return _stepped(*self.uniform, self.step)
        return self.choice and list({point_key({"": value}): value for value in self.choice}.values())

    @property
    def count(self) -> float:
        values = self.values  # len() overflows on a vast range
        return (
            -((values.start - values.stop) // values.step)
            if isinstance(values, range)
            else len(values or ()) or math.inf
        )

    @property
    def extremes(self) -> Sequence[Any]:
        """Values that stand for the whole range when settings are validated."""
        return self.choice or ((self.bounds[0], self.values[-1]) if self.step and self.values else self.bounds)

    @property
    def is_fractional(self) -> bool:
        kinds = set(map(type, self.extremes))
        return float in kinds and kinds <= {int, float}

    def __contains__(self, value: Any) -> bool:
        if self.choice:
            return value in self.choice
        if type(value) not in ((int,) if self.is_whole else (int, float)):
            return False
        return value in (self.values or ()) if self.step else self.bounds[0] <= value <= self.bounds[1]

    def nearest(self, number: float) -> Any:
        """The value of a numeric range that is closest to a number."""
        low, high = self.bounds
        if not (self.step and self.values):
            return sorted([low, high, number])[1]
        return self.values[int(sorted([0, self.count - 1, round((number - low) / self.step)])[1])]

    def closest(self, setting: Any) -> Any:
        """The value that best stands for a setting, or the middle one."""
        if self.variants:
            return next((name for name, changes in self.variants.items() if not changes), self.at(0))
        if self.choice:
            return next((value for value in self.choice if self.setting(value) == setting), self.at(0.5))
        if self.unit and (length := re.fullmatch(rf"([\d.]+) ?{self.unit}?", str(setting))):
            setting = float(length[1])
        if type(setting) not in (int, float):
            return self.at(0.5)
        return round(self.nearest(setting)) if self.is_whole else float(self.nearest(setting))

    def place(self, value: Any) -> float:
        """From 0 to 1 along the range, on the scale that it is searched on."""
        if listed := self.choice:
            return listed.index(value) / (len(listed) - 1) if len(listed) > 1 else 0.5
        low, high, position = (math.log(n) if self.is_log else n for n in (*self.bounds, value))
        return float((position - low) / (high - low))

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
        if self.step and self.values:
            return self.values[int(share * self.count)]
        low, high = self.bounds
        top = high + (self.values is not None)
        value = low * (top / low) ** share if self.is_log else low + (top - low) * share
        return min(high, value if self.values is None else math.floor(value))


Space = Mapping[str, Range]


@functools.cache
def _stepped(low: float, high: float, step: float) -> list[float]:
    """In decimal, so that 0.1 + 0.2 is 0.3."""
    first, last, gap = (Decimal(repr(number)) for number in (low, high, step))
    return [float(first + index * gap) for index in range(int((last - first) / gap) + 1)]


def searched_keys(space: Space) -> list[str]:
    """The settings that trials differ in: the space's keys, with those that its variants set."""
    each = (
        [name for variant in values.variants.values() for name in variant] if values.variants else [key]
        for key, values in space.items()
    )
    return list(dict.fromkeys(itertools.chain(*each)))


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


def within(space: Space, params: Mapping[str, Any]) -> dict[str, Any]:
    """The nearest point of the space. A trial that was added by hand may lie beyond a range."""
    return {key: value if space[key].choice else space[key].nearest(value) for key, value in params.items()}


def as_settings(space: Space, params: Mapping[str, Any]) -> dict[str, Any]:
    """A variant's own settings come first, so that a searched key inside one of its sections holds."""
    settings: dict[str, Any] = {}
    for key, value in sorted(params.items(), key=lambda item: item[0] != VARIANT):
        variants = key in space and space[key].variants
        settings |= variants[value] if variants else {key: space[key].setting(value) if key in space else value}
    return settings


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
