"""Muon (Jordan and others, 2024) for convolutional networks. torch's own takes nothing but matrices."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the published coefficients, for five iterations
_ADAM_SIZE = 0.2  # the usual root mean square of Adam's update, so that both take the same rate
_LEAST_SIDE = 16  # a first or last layer has few inputs or outputs, and is better off with Adam


class Muon(torch.optim.Optimizer):
    """Orthogonalises the momentum of each kernel, as a matrix. Other parameters get AdamW's update."""

    def __init__(self, params: Iterable[Any], lr: float = 5e-3, weight_decay: float = 0.1, momentum: float = 0.9):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._update(parameter.grad, self.state[parameter], group["momentum"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    @staticmethod
    def _update(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
        is_matrix = gradient.dim() > 1 and min(len(gradient), gradient[0].numel()) >= _LEAST_SIDE
        if not state:
            state["mean"] = torch.zeros_like(gradient)
            state |= {} if is_matrix else {"mean_square": torch.zeros_like(gradient), "step": 0}
        mean = state["mean"].lerp_(gradient, 1 - momentum)
        if is_matrix:
            matrix = gradient.lerp(mean, momentum).flatten(1)  # Nesterov's
            return _orthogonalised(matrix).reshape(gradient.shape) * (_ADAM_SIZE * math.sqrt(max(matrix.shape)))
        state["step"] += 1
        mean_square = state["mean_square"].lerp_(gradient.square(), 0.001) / (1 - 0.999 ** state["step"])
        return mean / (1 - momentum ** state["step"]) / (mean_square.sqrt() + 1e-8)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """With all its singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
