"""Running means, kept as sums and counts so that ranks and resumes combine them exactly."""

from typing import Any, cast

import torch
from torch import Tensor

from orchestration import devices
from orchestration.ranks import Ranks
from orchestration.training.trainable import Output


class Means:
    """Values on a GPU are added up there, and read only when the means are taken or saved."""

    def __init__(self) -> None:
        self.totals: dict[str, list[Any]] = {}  # the sum and the count, each a number or a tensor

    def add(self, name: str, value: Tensor | float, count: Tensor | float) -> None:
        sums = self.totals.setdefault(name, [0.0, 0.0])
        if not (_is_on_gpu(value) or _is_on_gpu(count)):
            if count := float(count):
                sums[0] += (value.item() if isinstance(value, Tensor) else float(value)) * count
                sums[1] += count
            return
        device = (cast(Tensor, value) if _is_on_gpu(value) else cast(Tensor, count)).device
        total, value = devices.scalar_on(device, sums[0], torch.float64), devices.scalar_on(device, value)
        if _is_on_gpu(count):
            count = devices.scalar_on(device, count, torch.float64)
            sums[:] = total + torch.where(count != 0, value * count, 0), sums[1] + count
        elif count := float(count):
            sums[:] = total.add(value, alpha=count), sums[1] + count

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
        self.totals = {name: list(map(float, sums)) for name, sums in self.totals.items()}
        return self.totals

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.totals = {name: list(sums) for name, sums in state.items()}


def combine(states: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    names = dict.fromkeys(name for state in states for name in state)
    return {name: [sum(state[name][i] for state in states if name in state) for i in (0, 1)] for name in names}


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
