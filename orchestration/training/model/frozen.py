"""Frozen weights: a worker holds each once, however many of its trials have it."""

import copy
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from orchestration.training.model import tensors
from orchestration.training.model.ownership import by_memory

FEWEST_FROZEN_BYTES = 2**18  # less isn't worth sharing
_FEWEST_IDLE_PARAMETERS = 250_000


class WeightPool:
    """A worker's frozen weights, by their digests. Those of the latest model stay until the next one has been built."""

    def __init__(self) -> None:
        self.originals: WeakValueDictionary[tuple[str, torch.device], Tensor] = WeakValueDictionary()
        self.latest: dict[str, Tensor] = {}


class FrozenWeights:
    """One run's. Each is a copy-on-write clone of the pool's, so a trial that thaws or edits one changes no other."""

    def __init__(self, pool: WeightPool | None = None) -> None:
        self.pool = pool
        self.at_start: dict[Tensor, str] = {}  # each frozen parameter's digest
        self.originals: dict[str, Tensor] = {}
        self._digests: dict[Any, str] = {}  # of the originals, by their places

    def share(self, model: nn.Module, device: torch.device | None) -> None:
        """Puts the model's frozen parameters on the device. With no device it only notes them, for checkpoints."""
        if self.pool is None:
            return
        views = {tensor for group in by_memory(model) if len(group) > 1 for tensor in group}
        frozen = [one for one in model.parameters() if not one.requires_grad and tensors.is_plain(one)]
        if sum(parameter.nbytes for parameter in frozen) < FEWEST_FROZEN_BYTES:
            frozen = []
        self.at_start = {parameter: self.digest_of(parameter) for parameter in frozen}
        # An RNN keeps its weights side by side, for cuDNN.
        apart = views.union(*(module.parameters() for module in model.modules() if isinstance(module, nn.RNNBase)))
        wanted = {parameter: digest for parameter, digest in self.at_start.items() if device and parameter not in apart}
        self.originals = self.pool.latest = {
            digest: original
            for digest in wanted.values()
            if device and (original := self.pool.originals.get((digest, device))) is not None
        }
        for parameter, digest in wanted.items():
            assert device
            if digest not in self.originals:
                self.originals[digest] = self.pool.originals[digest, device] = parameter.detach().to(device, copy=True)
            # As in `Module.to`, which otherwise makes new parameters. Those are shared by the next call.
            if torch._has_compatible_shallow_copy_type(parameter, self.originals[digest]):
                parameter.data = tensors.copy_on_write(self.originals[digest])
        self._index()

    def is_shared(self, tensor: Tensor) -> bool:
        return bool(self._digests) and tensors.is_plain(tensor) and tensors.place_of(tensor) in self._digests

    def digest_of(self, tensor: Tensor) -> str:
        return self._digests.get(tensors.place_of(tensor)) or tensors.digest(tensor)

    def unchanged(self, model: nn.Module) -> dict[str, str]:
        """The digests of the weights that are as they were at the start, by their names in the state dict."""
        if not self.at_start:
            return {}
        self.at_start = {one: digest for one, digest in self.at_start.items() if self.digest_of(one) == digest}
        for digest in self.originals.keys() - {digest for one, digest in self.at_start.items() if self.is_shared(one)}:
            del self.originals[digest]
        self._index()
        named = model.state_dict(keep_vars=True).items()
        return {name: self.at_start[one] for name, one in named if isinstance(one, Tensor) and one in self.at_start}

    def by_digest(self) -> dict[str, Tensor]:
        return {digest: one.detach() for one, digest in self.at_start.items() if self.digest_of(one) == digest}

    def load_state_dict(self, model: nn.Module, weights: dict[str, Any]) -> None:
        """Skips the frozen weights that are right already, since writing to one would copy it."""
        rest = copy.copy(weights)
        for name, digest in self.unchanged(model).items():
            if isinstance(saved := weights.get(name), Tensor) and self.digest_of(saved) == digest:
                del rest[name]
        missing, unexpected = model.load_state_dict(rest, strict=len(rest) == len(weights))
        if unexpected or set(missing) - weights.keys():
            model.load_state_dict(weights)  # for torch's own error

    def _index(self) -> None:
        self._digests = {tensors.place_of(original): digest for digest, original in self.originals.items()}


def note_on_idle_weights(model: nn.Module) -> list[str]:
    """Call this after a step. Code often freezes an encoder only with `torch.no_grad()`."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    idle = {name: parameter.numel() for name, parameter in trained.items() if parameter.grad is None}
    if sum(idle.values()) < max(_FEWEST_IDLE_PARAMETERS, 0.9 * sum(map(Tensor.numel, trained.values()))):
        return []
    fix = "If they are meant to be frozen, call requires_grad_(False) on them, so that trials share them."
    return [f"Most weights got no gradient in a step, such as {next(iter(idle))}. {fix}"]
