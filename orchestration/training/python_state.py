"""A fingerprint of the Python state that a step could read or change.

A fused step runs the user's Python once for all trials, and a CUDA graph not at all, so that state has to stand still.
"""

import itertools
import random
import sys
import sysconfig
from collections import deque
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestration.training.trainable import Trainable

_DEPTH = 6
_MOST_ITEMS = 99  # of a longer collection, only the length counts
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

PythonState = dict[tuple[int, str], Any]  # by the holder's id and the attribute's name


def python_state(trainable: Trainable, model: nn.Module) -> PythonState:
    objects = [trainable, *model.modules()]
    classes = [kind for kind in dict.fromkeys(base for own in objects for base in type(own).__mro__) if _is_users(kind)]
    holders = [*objects, *classes, *dict.fromkeys(sys.modules.get(kind.__module__) for kind in classes)]
    seen = set(map(id, holders))
    return {
        (id(holder), name): _fingerprint(value, _DEPTH, seen, is_weight=name in ("_parameters", "_buffers"))
        for holder in holders
        for name, value in _attributes(holder).items()
    }


def first_change(before: PythonState, after: PythonState) -> str | None:
    """The name of an attribute that differs."""
    return next((key[1] for key in after | before if before.get(key) != after.get(key)), None)


def _fingerprint(value: Any, depth: int, seen: set[int], is_weight: bool = False) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float | np.generic | itertools.count):
        return repr(value)
    if isinstance(value, Tensor):
        if is_weight or isinstance(value, nn.Parameter):  # its values are meant to change, but not its place
            return id(value), value.requires_grad, value.layout == torch.strided and value.data_ptr()
        return id(value), value.is_inference() or value._version
    if id(value) in seen or not depth:
        return id(value)
    seen.add(id(value))
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MOST_ITEMS else id(value)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    parts = _parts(value)
    if len(parts) > _MOST_ITEMS and not isinstance(value, ModuleType):
        return len(parts)
    values = parts.values() if isinstance(parts, dict) else parts
    return id(value), [_fingerprint(part, depth - 1, seen, is_weight) for part in values]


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
    if isinstance(value, FunctionType | type | ModuleType) and not _is_users(value):
        return ()
    if isinstance(value, FunctionType):
        cells = [cell for cell in value.__closure__ or () if not repr(cell).endswith(": empty>")]
        return [cell.cell_contents for cell in cells] + list(vars(value).values())
    return _attributes(value)


def _attributes(holder: Any) -> dict[str, Any]:
    attributes = getattr(holder, "__dict__", {})
    return {name: value for name, value in attributes.items() if not str(name).startswith("__")}


def _is_users(definition: Any) -> bool:
    """Whether a module, class or function is from outside torch, this package and the other installed libraries."""
    return _is_users_module(definition.__name__ if isinstance(definition, ModuleType) else definition.__module__)


@cache
def _is_users_module(name: str | None) -> bool:
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    if not (name and file):
        return name == "__main__"
    is_installed = file.startswith(_LIBRARIES) or "site-packages" in file
    return name.partition(".")[0] not in ("orchestration", "torch") and not is_installed
