"""Identifies a data set that user code built, by its length and a sample of its items."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from orchestration.data.attributes import attributes_by_row
from orchestration.data.batches import Fetcher
from orchestration.data.columns import Columns
from orchestration.data.datasets import Splits
from orchestration.data.order import Draw
from orchestration.data.streams.sequential import Sequential
from orchestration.data.streams.stream import Stream

SAMPLED_ITEMS = 32


def sample_digest(splits: Splits) -> str | None:
    """A digest of some items. None if fetching them twice gives different results, from an unseeded generator."""
    held = [content_digest(part) for dataset in splits.present().values() for part in _held_by_row(dataset)]
    first, second = _digest(splits), _digest(splits)
    return None if first != second else content_digest([first, *held]) if held else first


def _held_by_row(dataset: Any) -> Iterator[Any]:
    """The data set's per-row attributes. Paths are left out, since data may move."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if not isinstance(dataset, Columns | Stream | Sequential):
        yield from (
            repr(attribute) if isinstance(attribute, list) else attribute
            for attribute in attributes_by_row(dataset, whole=False)
        )


def _digest(splits: Splits) -> str:
    running = hashlib.sha256()
    for name, dataset in splits.present().items():
        running.update(f"{name} {len(dataset)}".encode())
        for part in _content(dataset.columns if isinstance(dataset, Columns) else _items(dataset, len(dataset))):
            running.update(part)
    return running.hexdigest()


def items_digest(dataset: Any, first: int) -> str:
    """A digest of a sample from the data set's first items."""
    return content_digest(_items(dataset, min(first, len(dataset))))


def content_digest(value: Any) -> str:
    return hashlib.sha256(b"".join(map(bytes, _content(value)))).hexdigest()


def sampled_rows(dataset: Any, first: int) -> torch.Tensor:
    if isinstance(dataset, Sequential | Stream):  # far-flung items would be slow to reach
        first = min(first, SAMPLED_ITEMS)
    return torch.from_numpy(np.unique(np.linspace(0, first - 1, SAMPLED_ITEMS).astype(np.int64)))


def _items(dataset: Any, first: int) -> Iterator[Any]:
    rows, fetcher = sampled_rows(dataset, first), Fetcher(dataset, lambda samples: samples)
    return (fetcher.fetch(draw) for draw in Draw(rows, 0).pieces(len(rows)))


def _content(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        yield repr((dense.dtype, dense.shape)).encode()
        yield dense.reshape(-1).view(torch.uint8).numpy()
    elif value is None or isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif depth > 6:
        return
    elif hasattr(value, "to_pylist"):
        yield repr(value.to_pylist()).encode()
    elif hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype != object:
        yield array.tobytes()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _content([key, value[key]], depth + 1)
    elif isinstance(value, list | tuple | Iterator | np.ndarray):
        for part in value:
            yield from _content(part, depth + 1)
    elif hasattr(value, "__dict__"):
        yield from _content(vars(value), depth + 1)
