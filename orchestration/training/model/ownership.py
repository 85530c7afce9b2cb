"""Trials run in one process, so a model must share nothing that changes with the one before it."""

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from orchestration.errors import InputError
from orchestration.training.model.tensors import is_copy_on_write, is_plain

_taken = WeakIdKeyDictionary()


def with_own_memory(model: nn.Module) -> nn.Module:
    """Gives a model its own copy of what training changes, which may share memory with `data()` or an import."""
    for parameter in (one for one in model.parameters() if one.requires_grad and _has_own_memory(one)):
        if parameter in _taken:
            raise InputError("model() and head() have to make new modules each time, or trials would share weights.")
        _taken[parameter] = True
    buffers = {}
    for group in by_memory(model):  # frozen parameters too, since a step may thaw them
        for tensor, duplicate in zip(group, _copied(group), strict=True):
            if isinstance(tensor, nn.Parameter):
                tensor.data = duplicate
            else:
                buffers[tensor] = duplicate
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffers.get(buffer, buffer))
    return model


def is_tied_to(head: nn.Module, shared: nn.Module) -> bool:
    trained = {
        one.untyped_storage().data_ptr() for one in shared.parameters() if one.requires_grad and _has_own_memory(one)
    }
    return any(one.untyped_storage().data_ptr() in trained for one in head.parameters() if _has_own_memory(one))


def has_tied_memory(model: nn.Module) -> bool:
    """Whether distinct tensors are views of one, as a decoder's weight may be of the encoder's."""
    return any(len(group) > 1 for group in by_memory(model))


def by_memory(model: nn.Module) -> list[list[torch.Tensor]]:
    """The model's tensors, with those that overlap in one group."""
    groups: list[list[torch.Tensor]] = []
    end = 0
    for tensor in sorted(filter(_has_own_memory, [*model.parameters(), *model.buffers()]), key=torch.Tensor.data_ptr):
        if tensor.data_ptr() >= end:
            groups.append([])
        groups[-1].append(tensor)
        end = max(end, _end_of(tensor))
    return groups


def _copied(group: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(group) == 1:
        return [group[0].detach().clone()]
    storage, start = group[0].untyped_storage(), group[0].data_ptr()
    shared_copy = storage[start - storage.data_ptr() : max(map(_end_of, group)) - storage.data_ptr()].clone()
    return [
        one.new_empty(0).set_(shared_copy, (one.data_ptr() - start) // one.itemsize, one.shape, one.stride())
        for one in group
    ]


def _end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _has_own_memory(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not is_copy_on_write(tensor)
