"""Operations that a cohort does in its own way, because vmap's is slow or wrong."""

import functools
import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_FEWEST_MULTIPLICATIONS = 2**21  # below this, the Python around the product costs more than is saved


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` under vmap: large products go through oneDNN, where that is faster than torch's default."""
    if not _suits_onednn(input, weight):
        return F.linear(input, weight, bias)
    output = _PerMember.apply(input.reshape(-1, input.shape[-1]), weight).reshape(*input.shape[:-1], -1)
    return output if bias is None else output + bias


def cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With few classes, softmax is several times faster if the samples lie side by side."""
    if input.is_cpu and input.dim() == 2 == target.dim() + 1 and input.shape[1] < 16 and kwargs["reduction"] != "none":
        input, target = input.T[None].contiguous(), target[None]
    return F.cross_entropy(input, target, *args, **kwargs)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """vmap would keep the gradient from only the first member's padding row."""
    rows = F.embedding(input, weight, **options)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % len(weight))[..., None], rows.detach(), rows)


class FastLinear(TorchFunctionMode):
    """The same products for one member's validation, which has no gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and not torch.is_grad_enabled() and _suits_onednn(*args[:2]):
            return _product(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        input.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and weight.dim() == 2
        and input.layout == torch.strided
        and not torch.is_autocast_enabled("cpu")
        and _onednn_is_faster()
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


@functools.cache
def _onednn_is_faster() -> bool:
    def seconds(product: Any) -> float:
        began = time.thread_time()
        product(square, square)
        return time.thread_time() - began

    if not torch.backends.mkldnn.is_available():
        return False
    square = torch.ones(256, 256)
    return 1.2 * min(seconds(_product) for _ in range(4)) < min(seconds(F.linear) for _ in range(4))


class _PerMember(torch.autograd.Function):
    """One member's product. It exists for its vmap rule, which sees all members at once."""

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor) -> Tensor:
        return inputs @ weight.T  # reached only when neither belongs to a member, and so needs no gradient

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, int | None], inputs: Tensor, weight: Tensor) -> tuple[Tensor, int]:
        inputs = inputs if dims[0] is None else inputs.movedim(dims[0], 0)
        if dims[1] is None:
            return inputs @ weight.T, 0
        return _Stacked.apply(inputs.contiguous(), weight.movedim(dims[1], 0).contiguous()), 0


class _Stacked(torch.autograd.Function):
    """Weights are [members, out, in]. Inputs are [members, rows, in], or [rows, in] if members share them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weights)
        if inputs.dim() == 3:
            return torch.stack(list(map(_product, inputs, weights)))
        wide = _product(inputs, weights.flatten(0, 1))
        return wide.view(len(inputs), len(weights), -1).transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weights = ctx.saved_tensors
        of_inputs = of_weights = None
        if ctx.needs_input_grad[0]:
            of_inputs = torch.stack(list(map(_product, gradient.contiguous(), weights.mT)))
        if ctx.needs_input_grad[1] and inputs.dim() == 3:
            of_weights = torch.stack(list(map(_product, gradient.contiguous().mT, inputs.mT)))
        elif ctx.needs_input_grad[1]:
            wide = gradient.transpose(0, 1).flatten(1).contiguous()
            of_weights = _product(wide.T, inputs.T).view_as(weights)
        return of_inputs, of_weights
