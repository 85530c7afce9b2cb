"""Sample order: a function of the seed and the step alone, so it is the same after any resume."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that is unrelated to the seed of any other parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


class Draw(NamedTuple):
    """Rows to fetch together. The n-th is augmented under `seed + n`, whichever process fetches it."""

    rows: torch.Tensor
    seed: int

    def pieces(self, count: int) -> list["Draw"]:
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
    chances: "Chances | None" = None

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.samples, self.batch_size)
        return max(1, full + (rest > self.join_lone_sample and not self.drop_last))

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """The batches of steps `start` up to `stop`, counted from 0."""
        per_epoch = self.steps_per_epoch
        for epoch in range(start // per_epoch, -(-stop // per_epoch)):
            seed = derive_seed("order", self.seed, epoch)
            # NumPy promises that RandomState's streams never change.
            rows = torch.from_numpy(self._rows(np.random.RandomState(seed)))
            for index in range(max(0, start - epoch * per_epoch), min(per_epoch, stop - epoch * per_epoch)):
                first = index * self.batch_size
                takes_the_rest = index == per_epoch - 1 and not self.drop_last
                yield Draw(rows[first : None if takes_the_rest else first + self.batch_size], seed + first)

    def _rows(self, generator: np.random.RandomState) -> np.ndarray:
        if self.chances:
            return generator.choice(self.samples, self.samples, p=self.chances.of_rows)
        return generator.permutation(self.samples) if self.shuffle else np.arange(self.samples)


class Chances:
    """For drawing rows with replacement. Compared by identity, so that an Order stays quick to hash."""

    def __init__(self, weights: torch.Tensor) -> None:
        self.of_rows = (weights / weights.sum()).numpy()
