"""Makes several ranks compute the gradients that one would: DDP, and batch norm over the whole batch."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from orchestration.ranks import Ranks
from orchestration.training.model.submodules import has_batch_norm

_ONE_BUCKET_MB = 2**20

_ranks_are_in_step = False  # no context variable, since a GPU's backward pass runs in another thread


class DataParallel:
    """DDP without `find_unused_parameters`, which would search the autograd graph at every step.

    Hooks show which parameters a backward pass has reached. Only if it has missed some is there more to do.
    """

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        # Batch norm talks to the other ranks all through the backward pass. A rank that has used every parameter would
        # send a bucket in between, and one that hasn't would not. A single bucket comes last on both.
        self.module = DistributedDataParallel(module, bucket_cap_mb=_ONE_BUCKET_MB if has_batch_norm(module) else None)
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.reached: set[Tensor] = set()  # by the latest backward pass
        self.used: set[Tensor] = set()  # by any of this step's
        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(self.reached.add)

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """Goes around a forward and backward pass. After the last, the gradients are the means over all ranks."""
        self.reached.clear()
        if not is_last:
            with self.module.no_sync():
                yield
            self.used |= self.reached
            return
        yield
        used, self.used = self.used | self.reached, set()
        self._send_zeros([parameter for parameter in self.parameters if parameter not in self.reached])
        is_used = self.ranks.any([parameter in used for parameter in self.parameters])
        for parameter in (parameter for parameter, flag in zip(self.parameters, is_used, strict=True) if not flag):
            parameter.grad = None  # so that it doesn't move, not even by weight decay

    def _send_zeros(self, missed: list[nn.Parameter]) -> None:
        """DDP waits for a gradient of every parameter, also of those that have been frozen since it was made."""
        frozen = [parameter.requires_grad_() for parameter in missed if not parameter.requires_grad]
        if missed:
            torch.autograd.backward(missed, [torch.zeros_like(parameter) for parameter in missed])
        for parameter in frozen:
            parameter.requires_grad_(False)


def synchronise_batch_norm(model: nn.Module) -> None:
    """Modules stay what they are. torch's own conversion replaces them, and so drops what a subclass adds."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
            module.forward = functools.partial(_forward_over_all_ranks, module)  # type: ignore[method-assign]


@contextmanager
def ranks_in_step() -> Iterator[None]:
    """Batch norm spans the ranks only in here. In a validation, say, they have different numbers of batches."""
    global _ranks_are_in_step
    _ranks_are_in_step = True
    try:
        yield
    finally:
        _ranks_are_in_step = False


def _forward_over_all_ranks(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    with _BatchNormOverAllRanks():
        return type(module).forward(module, *arguments, **keywords)


class _BatchNormOverAllRanks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"] and _ranks_are_in_step:
            return _batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _batch_norm(
    values: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    axes = [0, *range(2, values.dim())]
    precise = values.to(torch.promote_types(values.dtype, torch.float32))
    own_var, own_mean = (part.double() for part in torch.var_mean(precise, axes, correction=0))
    own_moments = torch.stack([torch.ones_like(own_mean), own_mean, own_var + own_mean**2])
    count, total, squares = _SumOverRanks.apply(own_moments * (values.numel() // values.shape[1]))
    mean = total / count
    var = (squares / count - mean**2).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    by_channel = (-1, *[1] * (values.dim() - 2))
    shift, scale = (part.to(precise.dtype).view(by_channel) for part in (shift, scale))
    return torch.addcmul(shift, precise, scale).to(values.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        dist.all_reduce(total := local.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)
