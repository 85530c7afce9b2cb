"""Draws of rows to batches on the device, with augmentation that repeats exactly."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from orchestration.data.columns import Batched
from orchestration.data.mixtures import Joined
from orchestration.data.order import Draw
from orchestration.data.randomness import GENERATORS
from orchestration.data.streams.sequential import Sequential

Collate = Callable[[list[Any]], Any]


class Fetcher:
    """Gives each sample its own seed, and leaves the model's random streams alone."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset = dataset
        self.collate = collate
        # Seeding costs more than many data sets take per sample, so only generators in use get seeded.
        self.in_use: set[str] = set()

    def __getitem__(self, draws: list[Draw]) -> list[tuple[Any, int]]:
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


def _can_use_processes(dataset: Any) -> bool:
    """An iterable's position has to stay in the process that saves it."""
    return not any(
        isinstance(part, Sequential) for part in (dataset.parts if isinstance(dataset, Joined) else [dataset])
    )


def load(
    fetcher: Fetcher, steps: Iterable[list[Draw]], device: torch.device, workers: int = 0
) -> Iterator[list[tuple[Any, int]]]:
    """For each step's draws, their batches with the number of samples in each."""
    fetched: Iterable[list[tuple[Any, int]]] = map(fetcher.__getitem__, steps)
    if workers and not fetcher.is_batched and _can_use_processes(fetcher.dataset):
        fetched = DataLoader(
            fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the model's stream
        )
    if device.type == "cpu":
        return iter(fetched)
    return (to_device(batches, device) for batches in fetched)


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=batch.is_cpu)  # a copy from a GPU could be read before it is done
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {name: to_device(part, device) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [to_device(part, device) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)  # making it anew would run its __post_init__ again
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, to_device(getattr(batch, field.name, None), device))
    return batch


def _unchanged(batches: Any) -> Any:
    return batches
