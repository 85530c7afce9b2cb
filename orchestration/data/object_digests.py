"""Digests of Python objects, through any wrappers: what a data set holds, and what a notebook's class does."""

import array
import hashlib
import os
import re
import sys
import types
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel

from orchestration.config.source import is_users_module

_PLAIN = frozenset({type(None), bool, int, float, complex, bytes})
_FEW = 16  # a longer list or dict is data, and a shorter one may be settings or a process's own state
_LONGEST_SETTING = 1000  # a longer text is data
_LIKE_A_FILE = re.compile(r"[^\n\0]{1,1000}\.\w{1,12}|/[^\n\0]{1,1000}")
_NOT_DATA = (
    "logging",
    "threading",
    "_thread",
    "multiprocessing",
    "concurrent",
    "tqdm",
    "random",
    "abc",
    "typing",
    "os",
)
_MOST_DEPTH = 40
_MOST_TABLE_BYTES = 2**28  # a larger table or array that is mapped from files is known by those


class ObjectDigest:
    """Walks through objects. `with_code`, it also follows the user's functions to the globals that they use."""

    def __init__(self, value: Any, with_code: bool = False) -> None:
        self.with_code = with_code
        self.arrays: list[tuple[str, Any, bytes]] = []  # with their attributes' names and their digests
        self.paths: list[str] = []  # of the files and folders that it names
        self.modules: set[str] = set()  # that its code uses
        self._bulk, self._details = hashlib.sha256(), hashlib.sha256()
        self._seen: dict[int, Any] = {}
        self._add(value, "", 0, is_bulk=False)
        self._seen.clear()

    @property
    def bulk(self) -> str:
        """A digest of the arrays, tables and long lists. Single values are left out, as one may be a time or an id."""
        return self._bulk.hexdigest()

    @property
    def whole(self) -> str:
        return hashlib.sha256(self._bulk.digest() + self._details.digest()).hexdigest()

    def changed_arrays(self) -> list[str]:
        return sorted({name for name, values, before in self.arrays if _array_digest(values) != before})

    def _add(self, value: Any, name: str, depth: int, is_bulk: bool) -> None:
        running = self._bulk if is_bulk else self._details
        if type(value) in _PLAIN or isinstance(value, int | float | range | np.generic):
            running.update(b"%r," % (value,))
        elif isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            running = self._bulk if len(text) > _LONGEST_SETTING else running
            may_be_a_path = _LIKE_A_FILE.fullmatch(text) or (not is_bulk and text)
            if exists := may_be_a_path and os.path.exists(text):
                self.paths.append(os.path.abspath(text))
            if not (exists and os.path.isabs(text)):  # data may move
                running.update(b"%r," % text)
        elif isinstance(value, np.memmap) and value.filename and value.nbytes > _MOST_TABLE_BYTES:
            self.paths.append(os.fspath(value.filename))
            self._bulk.update(repr((value.shape, value.offset)).encode())
        elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OUT"):
            self._bulk.update(found := _array_digest(value))
            self.arrays.append((name, value, found))
        elif depth < _MOST_DEPTH and (type(value) is tuple or id(value) not in self._seen):
            self._seen[id(value)] = value  # held, or a temporary's id would be used again
            try:
                parts = self._parts(value)
            except Exception:  # anyone's object may refuse to be looked into
                return
            is_bulk = is_bulk or (isinstance(parts, list) and len(parts) > _FEW)
            if isinstance(parts, list) and set(map(type, parts)) <= _PLAIN:
                (self._bulk if is_bulk else self._details).update(repr(parts).encode())
            elif isinstance(parts, list):
                for part in parts:
                    self._add(part, name, depth + 1, is_bulk)
            else:
                for key, part in parts.items():
                    self._add(part, f"{name}.{key}".lstrip("."), depth + 1, is_bulk)

    def _parts(self, value: Any) -> list[Any] | dict[str, Any]:
        """An object's items, or its attributes by name."""
        kind = type(value)
        if kind.__module__.partition(".")[0] in _NOT_DATA and not isinstance(value, type):
            return []
        if isinstance(value, list | tuple | deque | array.array | bytearray):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(ObjectDigest(part).whole for part in value)
        if isinstance(value, dict):
            return [part for key in sorted(value, key=str) for part in (key, value[key])]
        if isinstance(value, np.ndarray):
            return list(value.ravel().tolist())
        if kind.__name__ == "DataFrame" and hasattr(value, "iloc"):
            return [value.iloc[:, place].to_numpy() for place in range(value.shape[1])]
        if isinstance(value, pa.Table | pa.RecordBatch):
            is_mapped = value.nbytes > max(_MOST_TABLE_BYTES, pa.total_allocated_bytes())
            return [] if is_mapped else list(value.columns)
        if isinstance(value, pa.Array | pa.ChunkedArray):
            return [value.to_numpy(zero_copy_only=False)]
        if hasattr(kind, "__array_interface__") or (hasattr(kind, "to_numpy") and not isinstance(value, type)):
            return [np.asarray(value)]
        if isinstance(value, type | types.FunctionType | types.ModuleType | types.CodeType):
            return list(self._parts_of_code(value))
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return [getattr(value, "__self__", None), value.__func__]
        if isinstance(value, partial | property):
            return [value.func, value.args, value.keywords] if isinstance(value, partial) else [value.fget]
        slots = (
            slot for base in kind.__mro__ for slot in vars(base).values() if type(slot) is types.MemberDescriptorType
        )
        found = {slot.__name__: getattr(value, slot.__name__, None) for slot in slots} | getattr(value, "__dict__", {})
        if not found and kind.__module__ in ("datetime", "decimal", "uuid", "torch"):
            return [str(value)]
        return found | ({"__class__": kind} if self.with_code else {})

    def _parts_of_code(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.CodeType):
            yield from (value.co_code, *value.co_consts, *(name.encode() for name in value.co_names))
            return
        module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or ""
        self.modules.add(module.partition(".")[0])
        yield getattr(value, "__qualname__", module).encode()
        if isinstance(value, types.ModuleType) or not is_users_module(module):
            return
        if isinstance(value, types.FunctionType):
            yield from (value.__defaults__, value.__kwdefaults__)
            for cell in value.__closure__ or ():
                try:
                    yield cell.cell_contents
                except ValueError:  # not set yet
                    continue
        if self.with_code and isinstance(value, types.FunctionType):
            yield value.__code__
            yield from _globals_used(value.__globals__, set(_names_in(value.__code__)), {module})
        elif self.with_code:
            yield from value.__bases__
            attributes = {
                name: part for name, part in vars(value).items() if callable(part) or not name.startswith("__")
            }
            if issubclass(value, BaseModel):
                yield [repr(field.get_default(call_default_factory=True)) for field in value.model_fields.values()]
                attributes = {name: part for name, part in attributes.items() if not name.startswith(("__", "model_"))}
            yield {name: part for name, part in attributes.items() if not name.startswith(("_abc_", "__annotate"))}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _globals_used(namespace: dict[str, Any], names: set[str], visited: set[str]) -> Iterator[Any]:
    """The globals that a function uses, also as attributes of the user's modules or through its own imports."""
    for name in sorted(names):
        found = namespace.get(name, sys.modules.get(name) if len(visited) == 1 and is_users_module(name) else None)
        yield from () if found is None else [found]
        if isinstance(found, types.ModuleType) and found.__name__ not in visited and is_users_module(found.__name__):
            yield from _globals_used(vars(found), names, visited | {found.__name__})


def _array_digest(values: Any) -> bytes:
    if isinstance(values, torch.Tensor):
        if values.is_meta or torch.nn.parameter.is_lazy(values):
            return b""
        if values.is_nested:
            return b"".join(map(_array_digest, values.unbind()))
        if values.layout != torch.strided:
            sparse = values.to_sparse_coo().coalesce()
            return _array_digest(sparse.indices()) + _array_digest(sparse.values())
        flat = values.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    else:
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    running = hashlib.sha256(repr(tuple(values.shape)).encode())
    running.update(flat.data)
    return running.digest()
