"""SGD, Adam and AdamW on stacked weights, where each member has settings of its own."""

from abc import ABC, abstractmethod
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestration import devices

_SGD_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
_ADAM_SETTINGS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "decoupled_weight_decay")


class StackedOptimizer(ABC):
    def __init__(
        self, weights: Tensor, groups: list[dict[str, Any]], states: list[dict[str, Tensor]], steps: int, is_sgd: bool
    ) -> None:
        """`groups` are the members' own parameter groups, which their schedules go on changing."""
        self.weights, self.groups, self.steps, self.is_sgd = weights, groups, steps, is_sgd
        self.stacked: dict[str, Tensor] = {}
        self.states: list[dict[str, Tensor]] = [{} for _ in states]  # each member's rows of `stacked`
        for member, state in enumerate(states):
            for key, values in state.items():
                self._add_state(member, key).copy_(values)

    def step(self, gradients: Tensor) -> None:
        self.steps += 1
        are_new = [not state for state in self.states]
        for member in (member for member, is_new in enumerate(are_new) if is_new):
            for key in self._state_keys(self.groups[member]):
                self._add_state(member, key)
        if self.is_sgd:
            self._sgd(gradients, are_new)
        else:
            self._adam(gradients)

    def _state_keys(self, group: dict[str, Any]) -> list[str]:
        if self.is_sgd:
            return ["momentum_buffer"] if group["momentum"] else []
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _add_state(self, member: int, key: str) -> Tensor:
        if key not in self.stacked:
            self.stacked[key] = torch.zeros_like(self.weights)
        return self.states[member].setdefault(key, self.stacked[key][member])

    @abstractmethod
    def _sgd(self, gradients: Tensor, are_new: list[bool]) -> None: ...

    @abstractmethod
    def _adam(self, gradients: Tensor) -> None: ...


class RowByRow(StackedOptimizer):
    """For the CPU: the kernels of torch's own `fused=True` optimizers, whose Python would cost more than they do."""

    def _sgd(self, gradients: Tensor, are_new: list[bool]) -> None:
        members = zip(self.weights.unbind(), gradients.unbind(), self.states, self.groups, are_new, strict=True)
        for row, gradient, state, group, is_new in members:
            torch._fused_sgd_(
                [row],
                [gradient],
                [state["momentum_buffer"]] if group["momentum"] else [],
                is_first_step=is_new and bool(group["momentum"]),
                **{key: group[key] for key in _SGD_SETTINGS},
            )

    def _adam(self, gradients: Tensor) -> None:
        steps = torch.tensor(float(self.steps), dtype=torch.float32)
        members = zip(self.weights.unbind(), gradients.unbind(), self.states, self.groups, strict=True)
        for row, gradient, state, group in members:
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                [row],
                [gradient],
                [state["exp_avg"]],
                [state["exp_avg_sq"]],
                [state["max_exp_avg_sq"]] if group["amsgrad"] else [],
                [steps],
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )


class AllRowsAtOnce(StackedOptimizer):
    """For a GPU, where a launch for each member would cost more than the step. Each setting is a column."""

    def _sgd(self, gradients: Tensor, are_new: list[bool]) -> None:
        lr, decay, momentum, dampening, nesterov, maximize = self._settings(_SGD_SETTINGS)
        taken_in = np.where(np.array(are_new) | (momentum == 0), 1, 1 - dampening)
        of_gradient, of_buffer = -lr * nesterov, -lr * np.where(nesterov, momentum, 1)
        on_device = self._columns(
            lr=-lr, momentum=momentum, taken_in=taken_in, of_gradient=of_gradient, of_buffer=of_buffer
        )
        gradients = self._signed_and_decayed(gradients, maximize, decay)
        if "momentum_buffer" not in self.stacked:
            self.weights.addcmul_(gradients, on_device["lr"])
            return
        buffer = self.stacked["momentum_buffer"].mul_(on_device["momentum"]).addcmul_(gradients, on_device["taken_in"])
        self.weights.addcmul_(buffer, on_device["of_buffer"])
        if nesterov.any():
            self.weights.addcmul_(gradients, on_device["of_gradient"])

    def _adam(self, gradients: Tensor) -> None:
        lr, decay, eps, amsgrad, maximize, is_decoupled = self._settings(_ADAM_SETTINGS)
        beta1, beta2 = np.array([group["betas"] for group in self.groups], float).T
        on_device = self._columns(
            shrink=1 - lr * decay * is_decoupled,
            rate1=1 - beta1,
            rate2=1 - beta2,
            step_size=-lr / (1 - beta1**self.steps),
            correction2=(1 - beta2**self.steps) ** -0.5,
            eps=eps,
            amsgrad=amsgrad,
        )
        gradients = self._signed_and_decayed(gradients, maximize, decay * (1 - is_decoupled))
        first = self.stacked["exp_avg"].lerp_(gradients, on_device["rate1"])
        second = self.stacked["exp_avg_sq"].lerp_(gradients * gradients, on_device["rate2"])
        if amsgrad.any():
            highest = self.stacked["max_exp_avg_sq"].clamp_(min=second)
            second = torch.where(on_device["amsgrad"] > 0, highest, second)
        denominator = torch.addcmul(on_device["eps"], second.sqrt(), on_device["correction2"])
        self.weights.mul_(on_device["shrink"]).addcmul_(first / denominator, on_device["step_size"])

    def _signed_and_decayed(self, gradients: Tensor, maximize: np.ndarray, decay: np.ndarray) -> Tensor:
        if not (maximize.any() or decay.any()):
            return gradients
        on_device = self._columns(sign=1 - 2 * maximize, decay=decay)
        return (gradients * on_device["sign"]).addcmul_(self.weights, on_device["decay"])

    def _settings(self, names: tuple[str, ...]) -> np.ndarray:
        return np.array(list(map(itemgetter(*names), self.groups)), float).T

    def _columns(self, **by_member: np.ndarray) -> dict[str, Tensor]:
        """The members' settings as columns on the device, sent in one copy."""
        table = torch.from_numpy(np.stack(list(by_member.values()))[:, :, None]).to(self.weights.dtype)
        return dict(zip(by_member, devices.upload(table, self.weights.device).unbind(), strict=True))
