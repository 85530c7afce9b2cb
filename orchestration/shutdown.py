"""Ends a process quickly, without losing what the user's code has left open.

On its way out Python spends over a second collecting the million objects of torch and Ray. We skip that, and run only
the part of it that matters: the finalizers, which close files.
"""

import contextlib
import ctypes
import gc
import io
import os
import sys
from collections.abc import Container

# Ray's objects are still in use on a worker, and another thread may be running a generator.
_LEFT_ALONE = ("ray", "grpc", "asyncio", "_asyncio", "builtins")


def skip_last_collection() -> None:
    """Register this with `atexit` before any other handler, so that it runs after them."""
    gc.unfreeze()
    run_finalizers()
    gc.freeze()
    silence_leak_reports()


def silence_leak_reports() -> None:
    """Triton's bindings report each uncollected object as a leak, from C. Python's own messages still get through."""
    if (errors := sys.stderr) and sys.stderr is sys.__stderr__:
        errors.flush()
        sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def finalize_unfrozen() -> None:
    """For a process that froze its libraries' objects after importing them. Register it as `skip_last_collection`."""
    run_finalizers()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    gc.freeze()


def run_finalizers() -> None:
    """Calls `__del__`, once, on each object that isn't frozen, as the collector would. Standard streams stay open."""
    objects = gc.get_objects()
    classes = {cls for cls in set(map(type, objects)) if _has_finalizer(cls)}
    standard = _standard_streams()
    found = [one for one in objects if type(one) in classes and id(one) not in standard]
    finalize = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))
    for one in sorted(found, key=_closing_order):
        finalize(ctypes.py_object(one))


def _has_finalizer(cls: type) -> bool:
    is_defined = any("__del__" in vars(base) for base in cls.__mro__)
    return is_defined and str(cls.__module__).partition(".")[0] not in _LEFT_ALONE


def _standard_streams() -> Container[int]:
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    buffers = [getattr(stream, "buffer", None) for stream in streams]
    return set(map(id, [*streams, *buffers, *(getattr(buffer, "raw", None) for buffer in buffers)]))


def _closing_order(one: object) -> int:
    """Each before what it may write to: other objects, then text, compressed, buffered and raw files."""
    layers = ((io.RawIOBase, 4), (io.BufferedWriter | io.BufferedRandom, 3), (io.TextIOBase, 1), (io.IOBase, 2))
    return next((order for layer, order in layers if issubclass(type(one), layer)), 0)
