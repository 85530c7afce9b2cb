"""The shapes and types of a batch's tensors. A checkpoint holds these, and no samples, which may be private."""

from typing import Any

import torch

Layout = dict[str, Any]


def layout_of(batch: Any) -> Layout | None:
    """None unless the batch is a tensor, or a list or dict of tensors."""
    parts = parts_of(batch)
    if not all(isinstance(part, torch.Tensor) and part.dim() for part in parts.values()):
        return None
    kind = "dict" if isinstance(batch, dict) else "list" if isinstance(batch, list | tuple) else "tensor"
    tensors = {
        name: {"shape": list(part.shape[1:]), "dtype": str(part.dtype).removeprefix("torch.")}
        for name, part in parts.items()
    }
    return {"kind": kind, "tensors": tensors}


def parts_of(batch: Any) -> dict[str, Any]:
    if type(batch) is dict:
        return {str(name): part for name, part in batch.items()}
    listed = batch if type(batch) in (list, tuple) else [batch]
    return {f"input_{position}": part for position, part in enumerate(listed)}


def joined(layout: Layout, given: dict[str, torch.Tensor]) -> Any:
    """A batch of the given tensors, with zeros for the rest."""
    first = next(iter(given.values()))
    parts = {
        name: given[name]
        if name in given
        else first.new_zeros((first.shape[0], *tensor["shape"]), dtype=getattr(torch, tensor["dtype"]))
        for name, tensor in layout["tensors"].items()
    }
    return arranged(layout, parts)


def arranged(layout: Layout, parts: dict[str, torch.Tensor]) -> Any:
    return {"dict": parts, "list": list(parts.values()), "tensor": next(iter(parts.values()))}[layout["kind"]]


def made_up(layout: Layout, rows: int, seed: int = 0) -> dict[str, torch.Tensor]:
    """Values from 0 to 1, which are valid as nearly any input, index or label."""
    generator = torch.Generator().manual_seed(seed)
    parts = {}
    for name, tensor in layout["tensors"].items():
        values, dtype = torch.rand(rows, *tensor["shape"], generator=generator), getattr(torch, tensor["dtype"])
        parts[name] = (values if dtype.is_floating_point else values.round()).to(dtype)
    return parts
