"""A frozen module that gets the same input in several trials is computed once.

Its `forward` looks the output up under a key for all that could change it: the inputs, its weights and buffers, its
Python attributes, and autocast.
"""

import functools
import itertools
import operator
import re
import time
import types
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestration import devices
from orchestration.config.source import is_users_module
from orchestration.data import randomness
from orchestration.data.object_digests import ObjectDigest
from orchestration.data.transfer import tensors_in
from orchestration.training.model import tensors
from orchestration.training.model.frozen import FEWEST_FROZEN_BYTES, FrozenWeights
from orchestration.training.reuse.cache import ResultCache
from orchestration.training.run import Run

_MARK = "is_computed_once"
_MOST_CHANGES_IN_A_ROW = 3  # the first calls may fill caches of the module's own
_AFTER_TRAINED_WEIGHTS = "Frozen modules that come after trained weights are computed for each trial."
_SIMPLE = (types.NoneType, bool, int, float, str, torch.dtype, torch.device, torch.Size)


class _CannotReuse(Exception):
    """Its text completes "The frozen module is computed for each trial, since ..."."""


class _ComesAfterTrainedWeights(_CannotReuse):
    pass


class _Result(NamedTuple):
    output: Any
    buffers: dict[int, Tensor]  # those that the call changed, as batch norm's statistics; by their place in `tensors`


def frozen_modules(run: Run) -> dict[str, nn.Module]:
    """By name. Those inside others too, since a model may call `backbone.features(x)` and not `backbone(x)`."""
    found = (pair for name, network in run.networks.items() for pair in network.named_modules(prefix=name))
    return {name: module for name, module in found if _is_worth_reusing(module)}


def _is_worth_reusing(module: nn.Module) -> bool:
    is_a_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    is_ordinary = "forward" not in vars(module) and not isinstance(module, torch.jit.ScriptModule)
    if is_a_lookup or not is_ordinary or any(parameter.requires_grad for parameter in module.parameters()):
        return False
    return sum(one.numel() * one.element_size() for one in module.parameters()) >= FEWEST_FROZEN_BYTES


class FrozenCalls:
    """What one run's frozen modules have in common."""

    def __init__(
        self, weights: FrozenWeights, cache: ResultCache, checked: set[str], device: torch.device, notes: list[str]
    ) -> None:
        self.weights, self.cache, self.device, self.notes = weights, cache, device, notes
        self.checked = checked  # the modules whose reused output has been compared with their own
        self.is_inside_one = False

    def intercept(self, name: str, module: nn.Module) -> None:
        reused, usual = _ReusedModule(name, module, self), type(module).forward

        @functools.wraps(usual)
        def forward(this: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # A deep copy of the module, such as an EMA model, comes here too.
            return reused(args, kwargs) if this is reused.module else usual(this, *args, **kwargs)

        forward.__module__ = __name__
        setattr(forward, _MARK, True)
        module.forward = types.MethodType(forward, module)


class _ModuleState(ObjectDigest):
    """A digest of a module's Python attributes and code. Its tensors are only listed."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._views: list[Iterable[Any]] = []  # live views of every container in it
        super().__init__(module, with_code=True)
        self.digest = self.whole
        self._contents = list(itertools.chain.from_iterable(self._views))

    def is_current(self) -> bool:
        """Much quicker than a new digest."""
        now = list(itertools.chain.from_iterable(self._views))
        return len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))

    def _add(self, value: Any, name: str, depth: int, is_bulk: bool) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict) and name.endswith("_hooks"):  # their keys count all the hooks in the process
            self._views.append(value.values())
            super()._add(tuple(value.values()), f"{name}.functions", depth, is_bulk)
        elif not (isinstance(value, types.MethodType) and hasattr(value, _MARK)):
            super()._add(value, name, depth, is_bulk)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, list | set):
            self._views.append(value)
        elif isinstance(value, dict):
            self._views.append(value.values())
        elif isinstance(value, types.FunctionType):
            self._views += [value.__globals__.values()] if is_users_module(value.__module__) else []
        elif hasattr(value, "__dict__") and not isinstance(value, types.ModuleType):
            self._views.append(vars(value).values())
        return super()._parts(value)


class _ReusedModule:
    __slots__ = ("calls", "changes_in_a_row", "is_off", "module", "name", "state", "weights")

    def __init__(self, name: str, module: nn.Module, calls: FrozenCalls) -> None:
        self.name, self.module, self.calls = name, module, calls
        self.state: _ModuleState | None = None
        self.weights: list[str] | None = None  # the digests of its parameters at the first call
        self.changes_in_a_row = 0
        self.is_off = False

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        calls = self.calls
        if self.is_off or calls.is_inside_one or torch._C._are_functorch_transforms_active():
            return self._compute(args, kwargs)
        try:
            key = self._key(args, kwargs)
        except _CannotReuse as reason:
            self._turn_off(reason)
            return self._compute(args, kwargs)
        assert self.state
        found = calls.cache.get(key)
        if found is not None and self.state.digest in calls.checked:
            for place, values in found.buffers.items():
                self.state.tensors[place].data.copy_(values)
            return found.output

        generators, began = _random_states(calls.device), time.perf_counter()
        output = self._compute(args, kwargs)
        try:
            if generators != _random_states(calls.device):
                raise _CannotReuse("it draws random numbers, as dropout does; call .eval() on it in model()")
            self._keep(key, args, kwargs, output, found, began)
        except _CannotReuse as reason:
            self._turn_off(reason)
        return output

    def _compute(self, args: Any, kwargs: dict[str, Any]) -> Any:
        was_inside, self.calls.is_inside_one = self.calls.is_inside_one, True
        try:
            return type(self.module).forward(self.module, *args, **kwargs)
        finally:
            self.calls.is_inside_one = was_inside

    def _key(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        inputs, kind = _described((args, kwargs)), self.calls.device.type
        if not (self.state and self.state.is_current()):
            self.state = _ModuleState(self.module)
            if _has_hooks_inside(self.module):
                raise _CannotReuse("modules inside it have hooks, as they do under output_attentions")
            if not all(tensors.is_plain(tensor) for tensor in self.state.tensors if tensor.numel()):
                raise _CannotReuse("some of its tensors are sparse or quantised")
        if any(tensor.requires_grad for tensor in self.state.tensors):
            raise _CannotReuse("some of its weights are trained after all")
        digests = tuple(map(self.calls.weights.digest_of, self.state.tensors))
        weights = [found for one, found in zip(self.state.tensors, digests, strict=True) if type(one) is nn.Parameter]
        self.weights = self.weights or weights
        if weights != self.weights:  # as those of a moving average do
            raise _CannotReuse("its weights change")
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        # torch chooses other kernels for some layers when no gradient is being recorded.
        modes = autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.cudnn.allow_tf32
        return self.state.digest, inputs, modes, digests

    def _keep(self, key: Any, args: Any, kwargs: Any, output: Any, found: _Result | None, began: float) -> None:
        assert self.state
        state, (digest, inputs, _, digests) = self.state, self._key(args, kwargs)
        if inputs != key[1]:
            raise _CannotReuse("it changes its input in place")
        if any(tensor.requires_grad for tensor in tensors_in(output)):
            raise _CannotReuse("its output needs gradients")
        if digest != key[0] or list(map(id, state.tensors)) != list(map(id, self.state.tensors)):
            self.changes_in_a_row += 1
            if self.changes_in_a_row == _MOST_CHANGES_IN_A_ROW:
                raise _CannotReuse("it changes Python attributes as it runs")
            return
        self.changes_in_a_row = 0
        if found is None:
            changed = {place: one for place, one in enumerate(state.tensors) if digests[place] != key[3][place]}
            self.calls.cache.put(key, _Result(output, changed), time.perf_counter() - began)
        elif not _agree(found.output, output, self.calls.device):
            raise _CannotReuse("it gives another output for the same input")
        self.calls.checked.add(digest)

    def _turn_off(self, reason: _CannotReuse) -> None:
        self.is_off = True
        name = re.sub(r"\.\d+\.", ".N.", re.sub(r"(?<=\.)\d+$", "N", self.name))  # one line for all the layers
        if not isinstance(reason, _ComesAfterTrainedWeights):
            self.calls.notes.append(f"The frozen module {name} is computed for each trial, since {reason}.")
        elif _AFTER_TRAINED_WEIGHTS not in self.calls.notes:
            self.calls.notes.append(_AFTER_TRAINED_WEIGHTS)


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise _ComesAfterTrainedWeights
        if tensors.is_plain(value) or not value.numel():
            return tensors.digest(value), value.device
    elif type(value) in _SIMPLE:
        return repr(value)
    elif isinstance(value, list | tuple):
        return type(value), *map(_described, value)
    elif hasattr(value, "items") and hasattr(value, "keys"):
        return type(value), *map(_described, value.items())
    fix = "; pass use_cache=False" if (kind := type(value).__name__).endswith("Cache") else ""
    raise _CannotReuse(f"it is given a {kind}, and not plain tensors{fix}")


def _has_hooks_inside(module: nn.Module) -> bool:
    """They wouldn't be called. But a Transformers model's own hooks only collect parts of its output."""
    inner = list(module.modules())[1:]
    hooks = [hook for one in inner for hook in (*one._forward_hooks.values(), *one._forward_pre_hooks.values())]
    if getattr(module, "_output_capturing_hooks_installed", False):
        return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return bool(hooks)


def _random_states(device: torch.device) -> list[bytes]:
    return [state.numpy().tobytes() for state in randomness.capture(device).values()]


def _agree(expected: Any, found: Any, device: torch.device) -> bool:
    tolerance = 0 if device == devices.CPU else 1e-3  # some of a GPU's kernels add up in any order
    try:
        torch.testing.assert_close(
            tensors_in(found), tensors_in(expected), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    except AssertionError:
        return False
    return True
