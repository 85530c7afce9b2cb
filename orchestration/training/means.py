"""Running means, kept as sums and counts so that ranks and resumes combine them exactly."""

from typing import Any

import torch
from torch import Tensor

from orchestration.training.ranks import Ranks
from orchestration.training.trainable import Output

_MAX_PENDING = 512


class Means:
    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}
        # Reading a value would wait for the GPU, so values are read many at a time.
        self.pending: dict[str, list[tuple[Any, Any]]] = {}

    def add(self, name: str, value: Tensor | float, count: Tensor | float) -> None:
        if isinstance(value, Tensor) and not value.is_cpu:
            pending = self.pending.setdefault(name, [])
            pending.append((value.detach(), count))
            if len(pending) >= _MAX_PENDING:
                self._settle()
        else:
            self._add_number(name, value.item() if isinstance(value, Tensor) else float(value), float(count))

    def add_output(self, output: Output, samples: int, loss_name: str = "loss") -> None:
        count = samples if output.weight is None else output.weight
        self.add(loss_name, output.loss, count)
        for name, value in (output.log or {}).items():
            self.add(name, value, count)

    def take(self, ranks: Ranks) -> dict[str, float]:
        """The means over all ranks since the last take."""
        totals = combine(ranks.gather(self.state_dict()))
        self.totals = {}
        return {name: total / count for name, (total, count) in totals.items() if count}

    def state_dict(self) -> dict[str, list[float]]:
        self._settle()
        return self.totals

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.totals = {name: list(sums) for name, sums in state.items()}

    def _settle(self) -> None:
        for name, pending in self.pending.items():
            for value, count in zip(*map(_numbers, zip(*pending, strict=True)), strict=True):
                self._add_number(name, value, count)
        self.pending = {}

    def _add_number(self, name: str, value: float, count: float) -> None:
        sums = self.totals.setdefault(name, [0.0, 0.0])
        if count:
            sums[0] += value * count
            sums[1] += count


def combine(states: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    names = dict.fromkeys(name for state in states for name in state)
    return {name: [sum(state[name][i] for state in states if name in state) for i in (0, 1)] for name in names}


def _numbers(values: tuple[Any, ...]) -> list[float]:
    if all(isinstance(value, Tensor) for value in values):
        return torch.stack(values).reshape(len(values)).tolist()
    return [float(value) for value in values]
