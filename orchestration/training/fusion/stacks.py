"""Members' weights and optimizer state, stacked, a row for each member."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orchestration import devices
from orchestration.training.fusion.updates import AllRowsAtOnce, RowByRow
from orchestration.training.run import Run

FUSABLE_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)

_LARGE = 2**14


class Block:
    """Parameters of one group side by side, a row for each member.

    Parameters share a block, to save calls. On the CPU a large one has its own, to save copying its gradient.
    """

    def __init__(self, runs: list[Run], names: list[str], group: int) -> None:
        self.names = names
        self.optimizers = [run.optimizers["main"] for run in runs]
        groups = [optimizer.param_groups[group] for optimizer in self.optimizers]
        self.parameters = [[run.model.get_parameter(name) for name in names] for run in runs]
        self.sizes = [parameter.numel() for parameter in self.parameters[0]]
        self.weights = torch.stack([_flat(parameters) for parameters in self.parameters])
        self.leaves = {
            name: columns.view(len(runs), *parameter.shape).requires_grad_()
            for name, parameter, columns in zip(
                names, self.parameters[0], self.weights.split(self.sizes, 1), strict=True
            )
        }
        saved = [
            [optimizer.state.get(p, {}) for p in member_parameters]
            for optimizer, member_parameters in zip(self.optimizers, self.parameters, strict=True)
        ]
        states = [
            {key: _flat([state[key] for state in member_state]) for key in member_state[0] if key != "step"}
            for member_state in saved
        ]
        kind = RowByRow if self.weights.device == devices.CPU else AllRowsAtOnce
        is_sgd = isinstance(self.optimizers[0], torch.optim.SGD)
        self.optimizer = kind(self.weights, groups, states, int(saved[0][0].get("step", 0)), is_sgd)
        self.keeps_gradients = bool(runs[0].timeline.histograms)
        self.gradients: tuple[Tensor, ...] = ()  # each member's last, for histograms

    def join(self, gradients: dict[str, Tensor]) -> Tensor:
        parts = [gradients[name].reshape(len(self.weights), -1) for name in self.names]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous()

    def update(self, gradients: Tensor) -> None:
        self.gradients = gradients.unbind() if self.keeps_gradients else ()
        self.optimizer.step(gradients)

    def write_back(self) -> None:
        for member_parameters, gradient in zip(self.parameters, self.gradients, strict=False):
            for parameter, values in self._unflat(member_parameters, gradient):
                parameter.grad = torch.empty_like(parameter).copy_(values)
        copies: list[tuple[Tensor, Tensor]] = []  # targets and sources, for a few launches on a GPU in place of many
        steps = torch.full((), self.optimizer.steps, dtype=torch.float32, device=self.weights.device)
        for optimizer, member_parameters, row, state in zip(
            self.optimizers, self.parameters, self.weights, self.optimizer.states, strict=True
        ):
            copies += [(parameter.detach(), values) for parameter, values in self._unflat(member_parameters, row)]
            pieces = [(key, *piece) for key, flat in state.items() for piece in self._unflat(member_parameters, flat)]
            pieces += [] if self.optimizer.is_sgd else [("step", parameter, steps) for parameter in member_parameters]
            for key, parameter, values in pieces:
                if key not in (saved := optimizer.state[parameter]):
                    saved[key] = torch.empty_like(steps if key == "step" else parameter)
                copies.append((saved[key], values))
        targets, sources = zip(*copies, strict=True)
        torch._foreach_copy_(targets, sources)

    def _unflat(
        self, parameters: list[torch.nn.Parameter], flat: Tensor
    ) -> Iterator[tuple[torch.nn.Parameter, Tensor]]:
        return ((p, values.view(p.shape)) for p, values in zip(parameters, flat.split(self.sizes), strict=True))


def make_blocks(runs: list[Run], trained: set[str]) -> list[Block]:
    """Blocks for the parameters that get a gradient. Torch's optimizers leave the others alone too."""
    names = {parameter: name for name, parameter in runs[0].model.named_parameters()}
    blocks = []
    for index, group in enumerate(runs[0].optimizers["main"].param_groups):
        together: dict[Any, list[str]] = {}
        for parameter in group["params"]:
            if (name := names[parameter]) in trained:
                together.setdefault(
                    name if parameter.is_cpu and parameter.numel() >= _LARGE else parameter.dtype, []
                ).append(name)
        blocks += [Block(runs, block, index) for block in together.values()]
    return blocks


def _flat(tensors: list[Any]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
