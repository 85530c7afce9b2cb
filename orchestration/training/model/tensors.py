"""Copy-on-write tensors, and ways to read one that don't make torch copy it."""

import ctypes
from typing import Any

import torch
import xxhash
from torch import Tensor, nn


def copy_on_write(tensor: Tensor) -> Tensor:
    """It uses the same memory until either is written to in any way, through `.data` or NumPy too."""
    return torch._lazy_clone(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))


def is_plain(tensor: Tensor) -> bool:
    """Whether it is numbers in one block of memory, unlike a sparse, quantised, lazy or sharded tensor."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_quantized or tensor.is_nested) and bool(tensor.const_data_ptr())


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same numbers in the same memory."""
    return tensor.device, tensor.const_data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def digest(tensor: Tensor) -> str:
    running = xxhash.xxh3_128(repr((tuple(tensor.shape), tensor.dim_order(), tensor.dtype)).encode())
    running.update(_memory(tensor))
    return running.hexdigest()


def for_saving(tensor: Tensor) -> Tensor:
    """A view to be read only. Given the tensor itself, `torch.save` would make it a copy of its own."""
    order = tensor.dim_order()
    flat = torch.frombuffer(_memory(tensor), dtype=tensor.dtype)
    return flat.view([tensor.shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


def _memory(tensor: Tensor) -> Any:
    dense = tensor.detach().permute(tensor.dim_order()).cpu().resolve_conj().resolve_neg().contiguous()
    memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.const_data_ptr())
    memory.owner = dense
    return memory
