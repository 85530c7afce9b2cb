"""Dropout masks for a cohort: for each member, the ones that it would have drawn alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from orchestration.data import randomness
from orchestration.training.fusion.tracing import Dropout
from orchestration.training.run import Run


class MaskRequest(NamedTuple):
    call: int  # which of the forward pass's dropouts
    func: Callable[..., Tensor]
    shape: torch.Size
    dtype: torch.dtype
    inplace: bool  # on a GPU, that is another kernel with other masks


@dataclass
class _Stream:
    generator: torch.Generator
    dropouts: list[Dropout]


class Masks:
    """Members with the same seed and rates share one random stream."""

    def __init__(self, runs: list[Run], dropouts: list[list[Dropout]]) -> None:
        self.device = runs[0].ranks.device
        self.is_ever_active = [any(call.rate for call in calls) for calls in zip(*dropouts, strict=True)]
        streams: dict[object, _Stream] = {}
        self.of_member = []
        for run, run_dropouts in zip(runs, dropouts, strict=True):
            state = run.random[self.device.type]
            if (key := (state.numpy().tobytes(), *run_dropouts)) not in streams:
                streams[key] = _Stream(
                    randomness.torch_generator(self.device).clone_state().set_state(state), run_dropouts
                )
            self.of_member.append(streams[key])
        self.streams = list(streams.values())
        self.generators = [stream.generator for stream in self.streams] if any(self.is_ever_active) else []

    def draw(self, request: MaskRequest) -> Tensor:
        """A mask for each member, scaled as dropout scales."""
        layout = self.streams[0].dropouts[request.call].layout or range(len(request.shape))
        ones = torch.ones([request.shape[axis] for axis in layout], dtype=request.dtype, device=self.device)
        masks = {}
        for stream in self.streams:
            rate, values = stream.dropouts[request.call].rate, ones.clone() if request.inplace else ones
            with randomness.drawing_from(stream.generator, self.device):
                masks[id(stream)] = request.func(values, rate, True, request.inplace)
        if len(masks) == 1:
            stacked = masks.popitem()[1].expand(len(self.of_member), *ones.shape)
        else:
            stacked = torch.stack([masks[id(stream)] for stream in self.of_member])
        return stacked.permute(0, *(1 + layout.index(axis) for axis in range(len(layout))))
