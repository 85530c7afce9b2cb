"""Results that one trial has computed and another may need."""

import copy
import pickle
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from orchestration.training.memory import free_share

_MEMORY_SHARE = 0.2
_MOST_BYTES = 2**32


class ResultCache:
    """It fills up and then keeps what it has. Trials go through their data in one order, so evicting the oldest
    result would evict the one that is needed next. Whatever doesn't fit is still kept for a cohort's current step.
    """

    def __init__(self) -> None:
        self.kept: dict[Hashable, Any] = {}
        self.of_this_step: dict[Hashable, Any] | None = None  # None unless trials are stepping together
        self.room: float | None = None  # in bytes
        self.was_used = False
        self.seconds = 0.0  # that computing the results has taken

    def get(self, key: Hashable) -> Any:
        """A copy, since a trial may change it in place; or None."""
        if (found := self.kept.get(key)) is not None:
            self.was_used = True
        elif self.of_this_step:
            found = self.of_this_step.get(key)
        return copy.deepcopy(found)

    def put(self, key: Hashable, result: Any, seconds: float) -> None:
        self.seconds += seconds
        if self.room and self.room > 0:
            self.kept[key] = stored = copy.deepcopy(result)
            self.room -= _size(stored)
        elif self.of_this_step is not None:
            self.of_this_step[key] = copy.deepcopy(result)

    @contextmanager
    def one_step(self) -> Iterator[None]:
        self.of_this_step = {}
        try:
            yield
        finally:
            self.of_this_step = None

    def begin_assignment(self, device: torch.device, cpus: float) -> None:
        if self.room is not None and self.room <= 0 and not self.was_used:
            self.clear()  # it is full of what later trials don't need
        if self.room is None:
            self.room = min(_MOST_BYTES, _MEMORY_SHARE * free_share(device, cpus))
        self.was_used = False

    def clear(self) -> None:
        self.kept, self.room = {}, None


class _Sizer(pickle.Pickler):
    """Pickling is what finds the tensors and arrays in any kind of batch."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=self._count), pickle.HIGHEST_PROTOCOL)
        self.nbytes = 0

    def _count(self, written: Any) -> None:
        self.nbytes += memoryview(written).nbytes

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return 0 if callable(value) else None
        is_dense = value.layout == torch.strided
        self.nbytes += value.untyped_storage().nbytes() if is_dense else value.numel() * value.element_size()
        return 0


def _size(result: Any) -> int:
    (sizer := _Sizer()).dump(result)
    return sizer.nbytes
