"""The shapes and types of a batch's tensors. A checkpoint holds these, and no samples, which may be private."""

from collections.abc import Iterator
from typing import Any

import torch

Layout = dict[str, Any]


def layout_of(batches: Iterator[Any]) -> Layout | None:
    """The batches' shapes and types, with a label for each axis that varies. None unless all are tensors."""
    parts = parts_of(batch := next(batches))
    if not all(isinstance(part, torch.Tensor) and part.dim() for part in parts.values()):
        return None
    every = [parts, *map(parts_of, batches)]
    labels: dict[tuple[int, ...], str] = {}
    tensors = {}
    for name, part in parts.items():
        axes = list(zip(*(tensors.get(name, part).shape[1:] for tensors in every), strict=False))
        varying = {
            axis: labels.setdefault(sizes, f"length_{len(labels)}")
            for axis, sizes in enumerate(axes, start=1)
            if len(set(sizes)) > 1
        }
        tensors[name] = {
            "shape": list(map(max, axes)),
            "dtype": str(part.dtype).removeprefix("torch."),
            "varying": varying,
        }
    kind = "dict" if isinstance(batch, dict) else "list" if isinstance(batch, list | tuple) else "tensor"
    return {"kind": kind, "tensors": tensors}


def parts_of(batch: Any) -> dict[str, Any]:
    if type(batch) is dict:
        return {str(name): part for name, part in batch.items()}
    listed = batch if type(batch) in (list, tuple) else [batch]
    return {f"input_{position}": part for position, part in enumerate(listed)}


def joined(layout: Layout, given: dict[str, torch.Tensor]) -> Any:
    """A batch of the given tensors, with zeros for the rest."""
    first = next(iter(given.values()))
    lengths = {
        label: part.shape[axis] for name, part in given.items() for axis, label in free_axes(layout, name).items()
    }

    def zeros(name: str, tensor: dict[str, Any]) -> torch.Tensor:
        labels = free_axes(layout, name)
        shape = [lengths.get(labels.get(axis, ""), size) for axis, size in enumerate([0, *tensor["shape"]])]
        return first.new_zeros(shape, dtype=getattr(torch, tensor["dtype"]))

    return arranged(
        layout,
        {name: given[name] if name in given else zeros(name, tensor) for name, tensor in layout["tensors"].items()},
    )


def free_axes(layout: Layout, name: str) -> dict[int, str]:
    """The axes of a tensor whose length varies, with their labels. Axes with one label are equally long."""
    return {0: "batch", **layout["tensors"][name].get("varying", {})}


def arranged(layout: Layout, parts: dict[str, torch.Tensor]) -> Any:
    return {"dict": parts, "list": list(parts.values()), "tensor": next(iter(parts.values()))}[layout["kind"]]


def made_up(layout: Layout, rows: int, seed: int = 0) -> dict[str, torch.Tensor]:
    """A batch of values from 0 to 1, which suit nearly any input, index or label. Possible lengths are 1."""
    generator = torch.Generator().manual_seed(seed)
    parts = {}
    for name, tensor in layout["tensors"].items():
        values, dtype = torch.rand(rows, *tensor["shape"], generator=generator), getattr(torch, tensor["dtype"])
        whole = values.round() if tensor["shape"] else torch.ones(rows)
        parts[name] = (values if dtype.is_floating_point else whole).to(dtype)
    return parts
