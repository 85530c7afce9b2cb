"""A user's iterable data set, seen as an endless sequence that is read in order."""

import copy
from collections.abc import Iterator
from typing import Any

from orchestration.data import randomness
from orchestration.data.order import ENDLESS, Epoch, derive_seed, in_order
from orchestration.errors import InputError


class Sequential:
    """With `state_dict` and `load_state_dict`, it resumes where it was. Without, it has to replay from its start."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.can_resume = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self.first = self._source_state()
        self.anchor: dict[str, Any] | None = None  # from a checkpoint
        self.position = 0
        self.items: Iterator[Any] | None = None

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, position: int) -> Any:
        """Call this through a Fetcher, which puts the global generators back."""
        anchor = self.anchor if self.anchor and self.anchor["position"] <= position else None
        if position < self.position or (anchor and anchor["position"] > self.position):
            self._go_to(**anchor or {"position": 0, "state": self.first})
        while True:
            # Each worker reads every item and keeps its own share, so all have to draw alike.
            seed = derive_seed("item", self.position)
            for generator in randomness.GENERATORS.values():
                generator.seed(seed)
            item = self._next()
            self.position += 1
            if self.position > position:
                return item

    def epoch(self, seed: int) -> Epoch:
        return in_order

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "state": self._source_state()} if self.can_resume else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchor = state or None

    def _source_state(self) -> Any:
        return copy.deepcopy(self.source.state_dict()) if self.can_resume else None

    def _go_to(self, position: int, state: Any) -> None:
        if self.can_resume:
            self.source.load_state_dict(copy.deepcopy(state))
        self.position, self.items = position, None

    def _next(self) -> Any:
        """At its end it is iterated again, from its first state if it doesn't start over by itself."""
        for attempt in range(3):
            if attempt == 2:
                self._go_to(self.position, self.first)
            if attempt or self.items is None:
                self.items = iter(self.source)
            for item in self.items:
                return item
        raise InputError("The trainable's iterable training data yields nothing, or can be iterated only once.")
