"""The search-space language: one range for each dotted key."""

import math
import random
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, FiniteFloat, model_validator

from orchestration.config.values import Settings

_Bounds = tuple[FiniteFloat, FiniteFloat]


class Range(Settings):
    """Exactly one of these is set. Bounds are inclusive."""

    uniform: _Bounds | None = None
    loguniform: _Bounds | None = None
    integer: tuple[int, int] | None = Field(None, alias="int")
    logint: tuple[int, int] | None = None
    choice: list[Any] | None = Field(None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _list_is_a_choice(cls, value: Any) -> Any:
        if not isinstance(value, list | dict):
            raise ValueError("should be a range, such as {uniform: [0, 1]} or {choice: [1, 2]}")
        return {"choice": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _one_sound_range(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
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
        return self.choice

    @property
    def extremes(self) -> Sequence[Any]:
        """Values that stand for the whole range when settings are validated."""
        return self.choice or self.bounds

    def draw(self, generator: random.Random) -> Any:
        share = generator.random()
        if self.choice is not None:
            return self.choice[int(share * len(self.choice))]
        low, high = self.bounds
        top = high + (self.values is not None)
        value = low * (top / low) ** share if self.is_log else low + (top - low) * share
        return min(high, value if self.values is None else math.floor(value))
