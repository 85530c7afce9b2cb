"""Moves batches to the device, so that a GPU doesn't have to wait for them."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from orchestration import devices

_MOST_STEPS_AHEAD = 3  # of the GPU, since each holds a batch in its memory


def to_device(batch: Any, device: torch.device) -> Any:
    def move(part: Any) -> Any:
        # A copy from a GPU could be read before it is done.
        return part.to(device, non_blocking=part.is_cpu) if isinstance(part, Tensor) else part.to(device)

    return _map_movable(move, batch)


def copied_on_side_stream[T](batches: Iterable[T], device: torch.device, fetch_ahead: bool) -> Iterator[T]:
    """Each batch is pinned, and copied while the GPU works on the one before it."""
    gpu, stream = devices.gpu_module(), devices.side_stream(device, "copies")
    main = gpu.current_stream(device)

    def upload(part: Any) -> Any:
        if not isinstance(part, Tensor) or part.layout != torch.strided:
            return part  # it follows on the main stream
        moved = devices.upload(part, device)
        moved.record_stream(main)
        return moved

    def start_copy(batch: T) -> tuple[T, Any]:
        with gpu.stream(stream):
            return _map_movable(upload, batch), stream.record_event()

    copies: Iterable[tuple[T, Any]] = map(start_copy, batches)
    queued_steps: deque[Any] = deque()
    for batch, arrival in _one_ahead(copies) if fetch_ahead else copies:
        main.wait_event(arrival)
        yield to_device(batch, device)
        queued_steps.append(main.record_event())
        if len(queued_steps) > _MOST_STEPS_AHEAD:
            queued_steps.popleft().synchronize()


def ready_to_pin(batch: Any) -> Any:
    return _map_movable(devices.pinnable, batch)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


def shapes_of(batch: Any) -> Any:
    """The shapes and types in a batch. None unless it holds only dense tensors, in lists and dicts."""
    if type(batch) is Tensor:
        return (batch.shape, batch.stride(), batch.dtype) if batch.layout == torch.strided else None
    if type(batch) not in (list, tuple, dict):
        return None
    shapes = {name: shapes_of(part) for name, part in (batch.items() if type(batch) is dict else enumerate(batch))}
    return None if None in shapes.values() else tuple(shapes.items())


def _one_ahead[T](items: Iterable[T]) -> Iterator[T]:
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting


def _map_movable(move: Callable[[Any], Any], batch: Any) -> Any:
    """Applies `move` to each part that has a `to` method."""
    if callable(getattr(batch, "to", None)):
        if isinstance(batch, UserDict):  # a tokenizer's batch, whose own `to` would wait for the GPU
            batch = copy.copy(batch)
            batch.data = _map_movable(move, batch.data)
        return move(batch)
    if isinstance(batch, Mapping):
        return {name: _map_movable(move, part) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [_map_movable(move, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)  # making it anew would run its __post_init__ again
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, _map_movable(move, getattr(batch, field.name, None)))
    return batch
