"""Batches that are read, decoded and augmented once for all the trials that draw the same rows under the same seed."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from orchestration.data.batches import Fetcher, load
from orchestration.data.order import Draw
from orchestration.training.python_state import PythonState
from orchestration.training.reuse.cache import ResultCache

_CHECKED = "the data sets have been checked"


class CannotShare(Exception):
    """Its text completes "Trials run one at a time, since ..."."""


class SharedBatches:
    def __init__(self, cache: ResultCache) -> None:
        self.cache = cache
        self.checks_every_member = False  # of a cohort, and not only once for each step
        self._names: WeakKeyDictionary[Fetcher, object] = WeakKeyDictionary()  # so that no key keeps old data alive
        self._state = PythonState()  # of the data sets, after the latest fetch

    def load(
        self, fetcher: Fetcher, steps: Iterable[list[Draw]], device: torch.device, workers: int = 0
    ) -> Iterator[list[tuple[Any, int]]]:
        """Like `data.batches.load`. It starts a loader only when it comes to a batch that no trial has left."""
        if fetcher.is_batched:  # taking rows is as quick as copying them
            yield from load(fetcher, steps, device, workers)
            return
        if fetcher not in self._names:
            self.check_data_sets()
            self._names[fetcher] = object()
            self._note_state()
        [remaining], loader = itertools.tee(steps, 1), None
        while (draws := next(remaining, None)) is not None:
            step = self.cache.of_this_step
            if step is None or self.checks_every_member or _CHECKED not in step:
                self.check_data_sets()
            if step is not None:
                step[_CHECKED] = True
            key = self._names[fetcher], *((draw.rows.numpy().tobytes(), draw.seed) for draw in draws)
            if loader is not None or (batches := self.cache.get(key)) is None:
                if loader is None and (workers or device.type != "cpu"):  # it fetches ahead, so it goes on from here
                    loader = load(fetcher, itertools.chain([draws], *itertools.tee(remaining, 1)), device, workers)
                began = time.perf_counter()
                batches = next(load(fetcher, [draws], device) if loader is None else loader)
                self.cache.put(key, batches, time.perf_counter() - began)
                self._note_state()
            yield batches

    def check_data_sets(self) -> None:
        """A trial may change a data set, by giving it another transform, say. Earlier batches are then out of date."""
        if changed := self._read_state().first_change(self._state):
            if self.cache.of_this_step is not None:
                raise CannotShare(f"a trial changes the Python attribute '{changed}', which the data set can see")
            self.cache.clear()
            self._note_state()

    def _note_state(self) -> None:
        self._state = self._read_state().without_references()

    def _read_state(self) -> PythonState:
        return PythonState(*(root for fetcher in self._names for root in roots_of(fetcher)))


def roots_of(fetcher: Fetcher) -> tuple[Any, ...]:
    return fetcher.dataset, getattr(fetcher.collate, "__self__", None)
