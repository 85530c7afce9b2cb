"""Trials run in one process, so a model must share nothing that changes with the one before it."""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from orchestration.errors import InputError

_taken = WeakIdKeyDictionary()


def as_its_own(model: nn.Module) -> nn.Module:
    """Copies what training changes, since it may be the memory of a tensor from `data()` or from an import."""
    copies: dict[Any, torch.Tensor] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        """Tensors that shared their memory still do."""
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.detach().clone()
        return copies[key]

    for parameter in model.parameters():
        if parameter.requires_grad and _is_plain(parameter):
            if parameter in _taken:
                raise InputError(
                    "model() and head() have to make new modules each time, or trials would share weights."
                )
            parameter.data, _taken[parameter] = copied(parameter), True
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if _is_plain(buffer):
                setattr(module, name, copied(buffer))
    return model


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
