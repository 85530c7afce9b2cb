"""A fingerprint of the Python state that a step could read or change.

A fused step runs the user's Python once for all trials, and a CUDA graph not at all, so that state has to stand still.
"""

import itertools
import logging
import operator
import random
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 6
_MOST_ITEMS = 99  # of a longer collection, only the length and the ends count
_MOST_BYTES = 2**16  # of a larger array, the values don't count
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NOT_USERS = ("orchestration", "trainables", "torch")


class PythonState:
    """The attributes of some objects, and of every network, user's class and file that they lead to."""

    def __init__(self, *roots: Any) -> None:
        self.seen: dict[int, Any] = {}  # it keeps each object alive, so that no later one gets its id
        self.fingerprints: dict[tuple[int, str], Any] = {}  # by the holder's id and the attribute's name
        self._holders: list[Any] = []
        for root in roots:
            self._follow(*(root.modules() if isinstance(root, nn.Module) else [root]))
        for holder in self._holders:  # it grows meanwhile
            self._follow(*_definitions(holder))
            for name, value in _attributes(holder).items():
                is_weight = name in ("_parameters", "_buffers")
                self.fingerprints[id(holder), name] = self._fingerprint(value, _DEPTH, is_weight)

    def first_change(self, earlier: PythonState) -> str | None:
        """The name of an attribute that differs."""
        before, after = earlier.fingerprints, self.fingerprints
        return next((key[1] for key in after | before if before.get(key) != after.get(key)), None)

    def without_references(self) -> PythonState:
        """It can still be compared, and keeps nothing alive."""
        self.seen, self._holders = {}, []
        return self

    def tensors(self) -> list[Tensor]:
        return [value for value in self.seen.values() if isinstance(value, Tensor)]

    def _follow(self, *holders: Any) -> None:
        for holder in holders:
            if id(holder) not in self.seen:
                self.seen[id(holder)] = holder
                self._holders.append(holder)

    def _fingerprint(self, value: Any, depth: int, is_weight: bool) -> Any:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float | np.generic | itertools.count):
            return repr(value)
        if isinstance(value, Tensor):
            self.seen[id(value)] = value
            return id(value), _tensor_state(value, is_weight or isinstance(value, nn.Parameter))
        if type(value) in (dict, OrderedDict, set) and not value:  # as most of a module's attributes are
            return ()
        if id(value) not in self.seen:
            self._follow(*_definitions(value), *(value.modules() if isinstance(value, nn.Module) else ()))
        if id(value) in self.seen or not depth:
            return id(value)
        self.seen[id(value)] = value
        if isinstance(value, np.ndarray):
            return value.tobytes() if value.nbytes <= _MOST_BYTES else id(value)
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            return id(value), _position(value)
        parts = _parts(value)
        count, parts = len(parts), parts.values() if isinstance(parts, dict) else parts
        if count > _MOST_ITEMS and not is_weight:
            parts = () if isinstance(parts, set) else (next(iter(parts)), next(reversed(parts)))
        return id(value), count, [self._fingerprint(part, depth - 1, is_weight) for part in parts]


def _tensor_state(tensor: Tensor, is_weight: bool) -> Any:
    is_dense = tensor.layout == torch.strided
    if is_weight:  # its values are meant to change, but not its place
        return tensor.requires_grad, is_dense and tensor.const_data_ptr()
    is_cheap_to_read = is_dense and tensor.is_cpu and tensor.numel() <= _MOST_ITEMS
    # A change through `.data` leaves the version as it was.
    return tensor.is_inference() or tensor._version, repr(tensor.tolist()) if is_cheap_to_read else None


def _position(iterator: Iterator[Any]) -> object:
    """If it can't be seen, a value that equals no other."""
    if isinstance(iterator, GeneratorType) and iterator.gi_frame is None:
        return 0
    return operator.length_hint(iterator) if hasattr(iterator, "__length_hint__") else object()


def _definitions(value: Any) -> list[Any]:
    """The user's own classes and files that a value comes from."""
    if isinstance(value, ModuleType):
        return [value] if _is_users(value.__name__) else []
    if isinstance(value, FunctionType):
        return _definitions(sys.modules.get(value.__module__))
    kinds = [kind for kind in (value if isinstance(value, type) else type(value)).__mro__ if _is_users(kind.__module__)]
    return [*kinds, *(sys.modules.get(kind.__module__) for kind in kinds)]


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple | set | deque | dict):
        return value
    if isinstance(value, random.Random):
        return [hash(value.getstate())]
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return [hash(repr(value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state()))]
    if isinstance(value, MethodType):
        return [id(value.__self__), value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType) and _is_users(value.__module__):
        cells = [cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith(": empty>")]
        return [*cells, value.__defaults__, *vars(value).values()]
    return () if isinstance(value, FunctionType | type | ModuleType | logging.Logger) else _attributes(value)


def _attributes(holder: Any) -> dict[str, Any]:
    slots = getattr(type(holder), "__slots__", ()) if _is_users(type(holder).__module__) else ()
    attributes = {**getattr(holder, "__dict__", {}), **{name: getattr(holder, name, None) for name in slots}}
    return {name: value for name, value in attributes.items() if not str(name).startswith("__")}


@cache
def _is_users(module_name: str | None) -> bool:
    """Whether a module is from outside torch, this project and the other installed libraries."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if not (module_name and file):
        return module_name == "__main__"
    is_installed = file.startswith(_LIBRARIES) or "site-packages" in file
    return module_name.partition(".")[0] not in _NOT_USERS and not is_installed
