"""The shared module together with one task's head."""

from typing import Any

from torch import nn


class Multitask(nn.Module):
    """The model that a trainable with Tasks is given: what `model()` made, and the current task's head."""

    head: nn.Module

    def __init__(self, shared: nn.Module) -> None:
        super().__init__()
        self.shared = shared
        self.set_task("", nn.Identity())

    def set_task(self, task: str, head: nn.Module) -> None:
        self.task, self.head = task, head

    def forward(self, *inputs: Any) -> Any:
        return self.head(self.shared(*inputs))
