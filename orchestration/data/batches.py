"""Draws of rows to batches on the device, with augmentation that repeats exactly."""

import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from orchestration import devices
from orchestration.data import opened
from orchestration.data.columns import Batched, Columns
from orchestration.data.mixtures import Joined
from orchestration.data.order import Draw
from orchestration.data.randomness import GENERATORS
from orchestration.data.streams.sequential import Sequential
from orchestration.data.transfer import copied_on_side_stream, ready_to_pin

Collate = Callable[[list[Any]], Any]

_STEPS_OF_ROWS_IN_A_COPY = 256

if sys.platform == "linux":
    # A forked loader can't use CUDA, and would abort if it collected a tensor or a graph that its parent has dropped.
    os.register_at_fork(after_in_child=gc.freeze)


class Fetcher:
    """Turns draws into batches. Each sample gets its own seed, and the model's random streams are left alone."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset = dataset
        self.collate = collate
        # Seeding costs more than many data sets take per sample, so only generators in use get seeded.
        self.in_use: set[str] = set()

    def __getitem__(self, draws: list[Draw]) -> list[tuple[Any, int]]:
        with opened.unwatched():  # the items were compared before any training
            return [(self.fetch(draw), len(draw.rows)) for draw in draws]

    @property
    def is_batched(self) -> bool:
        return isinstance(self.dataset, Batched) and self.collate is None

    def fetch(self, draw: Draw) -> Any:
        if self.is_batched:
            return self.dataset.take(draw.rows)
        while True:
            before = {name: generator.get() for name, generator in GENERATORS.items()}
            batch = self._fetch_seeded(draw)
            moved = {name for name, state in before.items() if name in self.in_use or GENERATORS[name].get() != state}
            for name in moved:
                GENERATORS[name].set(before[name])
            if moved == self.in_use:
                return batch
            self.in_use = moved

    def _fetch_seeded(self, draw: Draw) -> Any:
        seeders = [GENERATORS[name].seed for name in self.in_use]
        samples = []
        for position, row in enumerate(draw.rows.tolist()):
            for seed in seeders:
                seed(draw.seed + position)
            samples.append(self.dataset[row])
        return (self.collate or default_collate)(samples)


Loader = Callable[[Fetcher, Iterable[list[Draw]], torch.device, int], Iterator[list[tuple[Any, int]]]]  # as `load` is


def _can_fetch_ahead(dataset: Any) -> bool:
    """An iterable's position goes into checkpoints, so it has to stay at the current step, and in this process."""
    return not any(
        isinstance(part, Sequential) for part in (dataset.parts if isinstance(dataset, Joined) else [dataset])
    )


def load(
    fetcher: Fetcher, steps: Iterable[list[Draw]], device: torch.device, workers: int = 0
) -> Iterator[list[tuple[Any, int]]]:
    """For each step's draws, their batches with the number of samples in each."""
    if device != devices.CPU and isinstance(fetcher.dataset, Columns) and fetcher.dataset.lives_on(device):
        return map(fetcher.__getitem__, _with_rows_on(device, steps))
    fetched: Iterable[list[tuple[Any, int]]] = map(fetcher.__getitem__, steps)
    if workers and not fetcher.is_batched and _can_fetch_ahead(fetcher.dataset):
        fetched = DataLoader(
            fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged if device == devices.CPU else ready_to_pin,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the model's stream
            # Python's default, a fork server, would pickle the data set and import torch anew for every validation.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
    if device == devices.CPU:
        return iter(fetched)
    return copied_on_side_stream(fetched, device, _can_fetch_ahead(fetcher.dataset))


def _with_rows_on(device: torch.device, steps: Iterable[list[Draw]]) -> Iterator[list[Draw]]:
    """The row numbers of many steps go to the device in one copy."""
    for chunk in itertools.batched(steps, _STEPS_OF_ROWS_IN_A_COPY):  # noqa: B911
        rows = [draw.rows for draws in chunk for draw in draws]
        moved = iter(devices.upload(torch.cat(rows), device).split(list(map(len, rows))))
        for draws in chunk:
            yield [Draw(next(moved), draw.seed) for draw in draws]


def _unchanged(batches: Any) -> Any:
    return batches
