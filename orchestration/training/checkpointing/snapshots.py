"""A copy of a GPU's state, which another thread makes into a checkpoint while training goes on."""

import copy
from typing import Any

import torch
from torch import Tensor

from orchestration import devices
from orchestration.data.transfer import tensors_in
from orchestration.training.checkpointing import checkpoints


class Snapshot:
    """Taking it doesn't wait for the GPU. `bytes()` of it does, and gives the checkpoint's content."""

    def __init__(self, state: dict[str, Any], device: torch.device) -> None:
        by_place: dict[Any, Tensor] = {}  # tied weights stay one tensor
        on_host: dict[int, Any] = {}
        for tensor in tensors_in(state):
            if tensor.device == device and type(tensor) is Tensor and tensor.layout == torch.strided:
                place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                if place not in by_place:
                    by_place[place] = tensor.detach().to("cpu", non_blocking=True)
                on_host[id(tensor)] = by_place[place]
        self.state = copy.deepcopy(state, on_host)
        self.arrival = devices.gpu_module().current_stream(device).record_event()

    def __bytes__(self) -> bytes:
        self.arrival.synchronize()
        return checkpoints.encode(self.state)
