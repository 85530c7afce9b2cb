"""Members' weights and optimizer state, stacked, and each member's own update of its row."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orchestration.training.run import Run

FUSABLE_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)

_LARGE = 2**14


class Block:
    """Parameters of one group side by side, a row for each member.

    Small parameters share a block, to save calls. A large one has its own, to save copying its gradient.
    """

    def __init__(self, runs: list[Run], names: list[str], group: int) -> None:
        self.names = names
        self.optimizers = [run.optimizers["main"] for run in runs]
        self.groups = [optimizer.param_groups[group] for optimizer in self.optimizers]
        self.own = [[run.model.get_parameter(name) for name in names] for run in runs]
        self.sizes = [parameter.numel() for parameter in self.own[0]]
        self.weights = torch.stack([_flat(parameters) for parameters in self.own])
        self.rows = self.weights.unbind()
        self.leaves = {
            name: columns.view(len(runs), *parameter.shape).requires_grad_()
            for name, parameter, columns in zip(names, self.own[0], self.weights.split(self.sizes, 1), strict=True)
        }
        saved = [
            [optimizer.state.get(p, {}) for p in own] for optimizer, own in zip(self.optimizers, self.own, strict=True)
        ]
        self.steps = saved[0][0].get("step", torch.zeros(())).to(self.weights.device, copy=True)
        self.states = [
            {key: _flat([state[key] for state in states]) for key in states[0] if key != "step"} for states in saved
        ]
        self.is_sgd = isinstance(self.optimizers[0], torch.optim.SGD)
        self.keeps_gradients = bool(runs[0].timeline.histograms)
        self.gradients: tuple[Tensor, ...] = ()  # each member's last, for histograms

    def join(self, gradients: dict[str, Tensor]) -> Tensor:
        parts = [gradients[name].reshape(len(self.rows), -1) for name in self.names]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous()

    def update(self, gradients: Tensor) -> None:
        """The kernels of torch's own `fused=True` optimizers, whose Python would cost more than they do."""
        self.steps += 1
        self.gradients = gradients.unbind() if self.keeps_gradients else ()
        step = self._sgd if self.is_sgd else self._adam
        for parts in zip(self.rows, gradients.unbind(), self.states, self.groups, strict=True):
            step(*parts)

    def write_back(self) -> None:
        for own, gradient in zip(self.own, self.gradients, strict=False):
            for parameter, values in self._unflat(own, gradient):
                parameter.grad = values
        for optimizer, own, row, state in zip(self.optimizers, self.own, self.rows, self.states, strict=True):
            for parameter, values in self._unflat(own, row):
                parameter.detach().copy_(values)
                if not self.is_sgd:
                    optimizer.state[parameter]["step"] = self.steps.clone()
            for key, flat in state.items():
                for parameter, values in self._unflat(own, flat):
                    optimizer.state[parameter][key] = torch.empty_like(parameter).copy_(values)

    def _unflat(self, own: list[torch.nn.Parameter], flat: Tensor) -> Iterator[tuple[torch.nn.Parameter, Tensor]]:
        return ((p, values.view(p.shape)) for p, values in zip(own, flat.split(self.sizes), strict=True))

    def _adam(self, row: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        amsgrad = group["amsgrad"]
        if not state:
            state |= {key: torch.zeros_like(row) for key in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * amsgrad)}
        (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
            [row],
            [gradient],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [state["max_exp_avg_sq"]] if amsgrad else [],
            [self.steps],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=amsgrad,
            maximize=group["maximize"],
        )

    def _sgd(self, row: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        is_first_step = bool(group["momentum"]) and not state
        if is_first_step:
            state["momentum_buffer"] = torch.empty_like(row)
        torch._fused_sgd_(
            [row],
            [gradient],
            [state["momentum_buffer"]] if group["momentum"] else [],
            is_first_step=is_first_step,
            **{key: group[key] for key in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")},
        )


def make_blocks(runs: list[Run], trained: set[str]) -> list[Block]:
    """Blocks for the parameters that get a gradient. Torch's optimizers leave the others alone too."""
    names = {parameter: name for name, parameter in runs[0].model.named_parameters()}
    blocks = []
    for index, group in enumerate(runs[0].optimizers["main"].param_groups):
        together: dict[Any, list[str]] = {}
        for parameter in group["params"]:
            if (name := names[parameter]) in trained:
                together.setdefault(name if parameter.numel() >= _LARGE else parameter.dtype, []).append(name)
        blocks += [Block(runs, block, index) for block in together.values()]
    return blocks


def _flat(tensors: list[Any]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
