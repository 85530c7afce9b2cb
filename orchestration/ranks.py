"""This process's place among the workers of one trial."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orchestration import devices

# The driver ends a group that hangs. Torch's own limit, 30 minutes, would also end one whose first rank is only busy.
LONGEST_WAIT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None  # a gloo group, so that talk between ranks never waits for a GPU
    auxiliary: torch.device | None = None  # for `resources.auxiliary`
    background_group: Any = None  # for the thread that stores checkpoints

    @classmethod
    def of_process_group(cls, device: torch.device) -> Ranks:
        if dist.get_world_size() == 1:
            return cls(device)
        host, background = (dist.new_group(backend="gloo", timeout=LONGEST_WAIT) for _ in range(2))
        return cls(device, dist.get_rank(), dist.get_world_size(), host, background_group=background)

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def gather_in_background[T](self, value: T) -> list[T]:
        return replace(self, host_group=self.background_group).gather(value)

    def from_first[T](self, value: T) -> T:
        holder = [value]
        if self.size > 1:
            dist.broadcast_object_list(holder, 0, self.host_group)
        return holder[0]

    def any(self, flags: list[bool]) -> list[bool]:
        """Whether each is set on any rank. A rank on which all are set doesn't wait for the answer."""
        local_flags = torch.tensor(flags, dtype=torch.int32)
        counts = self.add_up(local_flags if self.device == devices.CPU else devices.upload(local_flags, self.device))
        return flags if all(flags) else [count > 0 for count in counts.tolist()]

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def average_gradients(self, parameters: list[torch.nn.Parameter]) -> None:
        """One that no rank has a gradient for still gets none, so that it doesn't move."""
        if self.size == 1 or not (trained := [parameter for parameter in parameters if parameter.requires_grad]):
            return
        is_used = self.any([parameter.grad is not None for parameter in trained])
        gradients = [torch.zeros_like(one) if one.grad is None else one.grad.to_dense() for one in trained]
        sums = self.add_up(torch.cat([gradient.flatten() for gradient in gradients]))
        parts = sums.split([gradient.numel() for gradient in gradients])
        for parameter, part, used in zip(trained, parts, is_used, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter) / self.size) if used else None
