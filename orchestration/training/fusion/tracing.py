"""Runs one step of one trial by itself, and notes what it does.

Trials can be fused only if their steps are the same operations with the same constants, dropout rates apart.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from orchestration.data import randomness
from orchestration.data.transfer import tensors_in
from orchestration.training.fusion.dropout import DropoutMode
from orchestration.training.python_state import PythonState
from orchestration.training.run import Run
from orchestration.training.step import precision
from orchestration.training.trainable import as_output


class CannotFuse(Exception):
    """Its text completes "Trials run one at a time, since ..."."""


class Dropout(NamedTuple):
    rate: float
    layout: tuple[int, ...] | None  # torch fills a mask in memory order; None is contiguous


@dataclass
class Trace:
    operations: list[Any]
    dropouts: list[Dropout]
    activation_bytes: int
    loss: Tensor
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]  # as the step left them


class _Recorder(DropoutMode):
    def __init__(self, named: dict[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self.labels: dict[int, Any] = {id(tensor): name for name, tensor in named.items()}
        self.alive: list[Tensor] = []  # so that no id is used twice
        self.operations: list[Any] = []
        self.dropouts: list[Dropout] = []
        self.generator = randomness.torch_generator(device)
        self.random_state = self.generator.get_state()

    def dropout(self, func: Callable[..., Tensor], values: Tensor, rate: float, inplace: bool) -> Tensor:
        self.dropouts.append(
            Dropout(rate, None if values.is_contiguous() or func is not F.dropout else values.dim_order())
        )
        return self._record(func, (values, inplace), self._drawing(lambda: func(values, rate, True, inplace)))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *a: Any,
        **k: Any,
    ) -> Tensor:
        self.dropouts.append(Dropout(dropout_p, None))
        func = F.scaled_dot_product_attention
        result = self._drawing(lambda: func(query, key, value, attn_mask, dropout_p, *a, **k))
        return self._record(func, (query, key, value, attn_mask, a, k), result)

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._record(func, (args, kwargs), func(*args, **kwargs))

    def require_no_other_draws(self) -> None:
        if not torch.equal(self.generator.get_state(), self.random_state):
            raise CannotFuse("the model draws random numbers other than for dropout")

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.labels:  # a constant from outside the model, such as class weights
                content = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
                self._label(value, hashlib.sha256(content.data).digest())
            return self.labels[id(value)], value.shape, value.dtype, value.requires_grad
        if isinstance(value, list | tuple):
            return [self.describe(part) for part in value]
        if isinstance(value, dict):
            return {name: self.describe(part) for name, part in value.items()}
        return value.tolist() if hasattr(value, "tolist") else value

    def _drawing(self, draw: Callable[[], Tensor]) -> Tensor:
        self.require_no_other_draws()
        result = draw()
        self.random_state = self.generator.get_state()
        return result

    def _record(self, func: Any, arguments: Any, result: Any) -> Any:
        self.operations.append((func, self.describe(arguments)))
        for index, part in enumerate(result if isinstance(result, list | tuple) else [result]):
            if isinstance(part, Tensor) and id(part) not in self.labels:
                self._label(part, (len(self.operations), index))
        return result

    def _label(self, tensor: Tensor, label: Any) -> None:
        self.labels[id(tensor)] = label
        self.alive.append(tensor)


def trace(run: Run, batch: Any) -> Trace:
    """Leaves the run as it was, unless it raises."""
    model, device = run.model, run.ranks.device
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    buffers_before = {name: buffer.clone() for name, buffer in buffers.items()}
    inputs = {f"batch {index}": tensor for index, tensor in enumerate(tensors_in(batch))}
    attributes = PythonState(run.trainable, model)
    randomness.restore(run.random, device)
    random_states = randomness.capture(device)

    recorder = _Recorder(parameters | buffers | inputs, device)
    with precision(run)(), recorder:
        output = as_output(run.trainable.loss(model, batch))
    recorder.require_no_other_draws()
    drawn = randomness.capture(device)
    if not all(torch.equal(drawn[name], random_states[name]) for name in drawn if name != device.type):
        raise CannotFuse("the model draws random numbers other than for dropout")
    if changed := PythonState(run.trainable, model).first_change(attributes):
        raise CannotFuse(f"a step changes the Python attribute '{changed}'")

    trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    has_hooks = any(
        parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in trained.values()
    )
    if has_hooks or any(func is Tensor.register_hook for func, _ in recorder.operations):
        raise CannotFuse("the model has gradient hooks")  # one may have nothing to do in the step that is compared
    gradients = torch.autograd.grad(output.loss, list(trained.values()), allow_unused=True)
    if any(gradient is not None and gradient.is_sparse for gradient in gradients):
        raise CannotFuse("the model has sparse gradients")
    buffers_after = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers_before[name])
    return Trace(
        [recorder.describe([*parameters.values(), *buffers.values()]), recorder.operations, recorder.describe(output)],
        recorder.dropouts,
        sum(tensor.numel() * tensor.element_size() for tensor in recorder.alive),
        output.loss.detach(),
        {name: gradient for name, gradient in zip(trained, gradients, strict=True) if gradient is not None},
        buffers_after,
    )
