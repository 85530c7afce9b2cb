"""A model's repeated blocks, and activation checkpointing of them."""

import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestration import devices
from orchestration.data import randomness
from orchestration.errors import SettingError


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost `ModuleList`s and `Sequential`s that have parameters."""
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if not (isinstance(module, nn.ModuleList | nn.Sequential) and is_callable):
            yield from blocks_of(child)
        elif next(child.parameters(), None) is not None:
            yield child


def checkpoint_activations(model: nn.Module) -> None:
    """Each block keeps only its input, and is computed again in the backward pass."""
    # A Transformers model has to do it itself, since it also turns off its cache of keys and values.
    pretrained: list[Any] = [one for one in model.modules() if getattr(one, "supports_gradient_checkpointing", False)]
    if pretrained:
        for module in pretrained:
            module.activation_checkpointing_enable({"use_reentrant": False})
        return
    blocks = [block for block in blocks_of(model) if next(block.children(), None) is not None]
    if not blocks:
        fix = "Put the model's layers in an nn.ModuleList or nn.Sequential of modules that each have several."
        raise SettingError("trainer.activation_checkpointing", f"finds no blocks to compute again. {fix}")
    for block in blocks:
        block.forward = types.MethodType(forward, block)


def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """It has this name so that a model can still be pickled."""
    usual = functools.partial(type(block).forward, block, **kwargs)
    if not torch.is_grad_enabled():
        return usual(*args)
    device = next(block.parameters()).device
    states = randomness.capture(device if device.type == devices.GPU_TYPE else devices.CPU)
    return checkpoint(
        usual, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _repeating(block, states, device))
    )


@contextmanager
def _repeating(block: nn.Module, states: dict[str, torch.Tensor], device: torch.device) -> Iterator[None]:
    """The second pass draws what the first drew, from NumPy too, and leaves batch norm's statistics alone."""
    buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        with randomness.preserved(device):
            randomness.restore(states, device)
            yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
