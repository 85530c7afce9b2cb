"""Sample order: a function of the seed and the step alone, so it is the same after any resume."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

ENDLESS = 2**47  # the length of iterable data
Epoch = Callable[[int, int], torch.Tensor]  # the rows from one place in an epoch up to another


class Shuffler(Protocol):
    """Orders an epoch in a way of its own. Compared by identity, so that an Order stays quick to hash."""

    def epoch(self, seed: int) -> Epoch: ...


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that is unrelated to the seed of any other parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


class Draw(NamedTuple):
    """Rows to fetch together. The n-th is augmented under `seed + n`, whichever process fetches it."""

    rows: torch.Tensor
    seed: int

    def pieces(self, count: int) -> list[Draw]:
        """Consecutive pieces of nearly equal size; the last ones are empty if rows run out."""
        pieces, offset = [], 0
        for rows in self.rows.tensor_split(count):
            pieces.append(Draw(rows, self.seed + offset))
            offset += len(rows)
        return pieces


@dataclass(frozen=True)
class Order:
    samples: int
    batch_size: int
    seed: int
    shuffle: bool = True
    drop_last: bool = False
    join_lone_sample: bool = False  # batch norm can't train on a batch of one
    shuffler: Shuffler | None = None

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.samples, self.batch_size)
        return max(1, full + (rest > self.join_lone_sample and not self.drop_last))

    def samples_by(self, step: int) -> int:
        epochs, rest = divmod(step, self.steps_per_epoch)
        per_epoch = min(self.samples, self.steps_per_epoch * self.batch_size) if self.drop_last else self.samples
        return epochs * per_epoch + rest * self.batch_size

    def epoch(self, number: int) -> Epoch:
        seed = derive_seed("order", self.seed, number)
        if self.shuffler and (self.shuffle or isinstance(self.shuffler, Chances)):
            return self.shuffler.epoch(seed)
        # NumPy promises that RandomState's streams never change.
        return _listed(np.random.RandomState(seed).permutation(self.samples)) if self.shuffle else in_order

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """The batches of steps `start` up to `stop`, counted from 0."""
        per_epoch = self.steps_per_epoch
        for number in range(start // per_epoch, -(-stop // per_epoch)):
            seed, rows = derive_seed("order", self.seed, number), self.epoch(number)
            for index in range(max(0, start - number * per_epoch), min(per_epoch, stop - number * per_epoch)):
                first = index * self.batch_size
                takes_the_rest = index == per_epoch - 1 and not self.drop_last
                last = self.samples if takes_the_rest else min(self.samples, first + self.batch_size)
                yield Draw(rows(first, last), seed + first)


class Chances:
    """Draws rows with replacement."""

    def __init__(self, weights: torch.Tensor) -> None:
        self.of_rows = (weights / weights.sum()).numpy()

    def epoch(self, seed: int) -> Epoch:
        return _listed(np.random.RandomState(seed).choice(len(self.of_rows), len(self.of_rows), p=self.of_rows))


def in_order(first: int, last: int) -> torch.Tensor:
    return torch.arange(first, last)


def _listed(order: np.ndarray) -> Epoch:
    rows = torch.from_numpy(order)
    return lambda first, last: rows[first:last]
