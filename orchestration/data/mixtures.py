"""Several data sets as one, and batches that draw from each in fixed shares."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from orchestration.data.columns import Batched, gathered
from orchestration.data.order import ENDLESS, Draw, Order, derive_seed


class Joined:
    """Several data sets as one. Part n's rows are numbered from n * ENDLESS."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts

    def __getitem__(self, row: int) -> Any:
        return self.parts[row // ENDLESS][row % ENDLESS]


class JoinedBatched(Joined, Batched):
    def take(self, rows: torch.Tensor) -> Any:
        return gathered(rows, rows // ENDLESS, lambda part, part_rows: self.parts[part].take(part_rows % ENDLESS))


def joined(parts: list[Any]) -> Joined:
    return (JoinedBatched if all(isinstance(part, Batched) for part in parts) else Joined)(parts)


@dataclass(frozen=True)
class Mixture:
    """Each source goes through epochs of its own. After any number of samples, each has had its share of them."""

    orders: Sequence[Order]
    parts: Sequence[int]
    weights: Sequence[float]
    batch_size: int
    seed: int

    @property
    def samples(self) -> int:
        """The length of an epoch: the sum of the sources' lengths."""
        return min(ENDLESS, sum(order.samples for order in self.orders))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def samples_by(self, step: int) -> int:
        return step * self.batch_size

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        epochs = [functools.lru_cache(1)(order.epoch) for order in self.orders]
        after = self._counts(start * self.batch_size)
        for step in range(start, stop):
            before, after = after, self._counts((step + 1) * self.batch_size)
            pieces = [
                part * ENDLESS + epoch(number)(max(0, first - number * size), min(size, last - number * size))
                for part, order, epoch, first, last in zip(self.parts, self.orders, epochs, before, after, strict=True)
                for size in [order.samples]
                for number in range(first // size, -(-last // size) if last > first else 0)
            ]
            # Spread out, so that every worker's share of the batch is a mixture too.
            places = torch.cat([(torch.arange(len(rows)) + 0.5) / len(rows) for rows in pieces])
            yield Draw(torch.cat(pieces)[places.argsort(stable=True)], derive_seed("mixture", self.seed, step))

    def _counts(self, total: int) -> list[int]:
        """The samples from each source so far. Each takes its share of what earlier ones leave, so none ever falls."""
        counts = []
        for share in self._shares_of_the_rest:
            counts.append(total * share.numerator // share.denominator)
            total -= counts[-1]
        return counts

    @functools.cached_property
    def _shares_of_the_rest(self) -> list[Fraction]:
        exact = [Fraction(str(weight)) for weight in self.weights]
        return [weight / sum(exact[index:], Fraction()) for index, weight in enumerate(exact)]
