"""Which files the user's code reads, though no setting names them."""

import atexit
import importlib.util
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

import psutil

from orchestration.config.source import is_library
from orchestration.data import hub
from orchestration.data.fingerprints import cache_folder, fingerprint, fingerprint_by_ending

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/secrets/", "/var/run/", "/usr/share/", "/usr/lib/")
_ALL_BELOW = "/**/*"  # between a folder and an ending, for all such files below it
_LIKE_A_PATH = re.compile(r"/|^[^#]+\.\w{1,12}$")  # torch labels each step as in "Optimizer.step#Adam.step"
_LONGEST_PATH = 4096
_CLOCK_TICK = 0.01  # seconds by which a file's time may lag
_MONITORING_TOOL = 4  # one of the two that Python reserves for no purpose


@dataclass
class Opened:
    thread: int | None = None  # the only one that is watched
    began: float = field(default_factory=lambda: time.time() - _CLOCK_TICK)
    read: set[str] = field(default_factory=set)
    named: set[str] = field(default_factory=set)  # passed to a function, which may read them in compiled code
    written: set[str] = field(default_factory=set)
    has_connected: bool = False

    def inputs(self) -> set[str]:
        """The Hub's models, and the files that were only read. One that the code also writes is a cache or a log."""
        models = set(filter(None, map(hub.place_of, self.read | self.written)))
        existing = map(os.path.abspath, filter(os.path.isfile, list(self.named)))
        named = {path for path in existing if os.path.getmtime(path) < self.began}
        return models | set(filter(is_an_input, map(_source_of, (self.read | named) - self.written)))


_watchers: list[Opened] = []
_is_paused = ContextVar("is_paused", default=False)


@contextmanager
def watching(opened: Opened | None = None) -> Iterator[Opened]:
    _install_hooks()
    _watchers.append(opened := opened or Opened())
    try:
        yield opened
    finally:
        _watchers.pop()


def watch_for_good() -> Opened:
    """Until the process ends."""
    _install_hooks()
    _watchers.append(opened := Opened())
    return opened


@contextmanager
def unwatched() -> Iterator[None]:
    before = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(before)


def held_open() -> set[str]:
    """The files that this process has open, including those that compiled code such as h5py has opened."""
    return {file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") == "r"}


@cache
def _install_hooks() -> None:
    """The hooks are never removed: an audit hook can't be, and monitoring is free while it is disabled."""
    sys.addaudithook(_hear)
    if sys.monitoring.get_tool(_MONITORING_TOOL) is None:
        sys.monitoring.use_tool_id(_MONITORING_TOOL, __name__)
        sys.monitoring.register_callback(_MONITORING_TOOL, sys.monitoring.events.CALL, _see_call)
        sys.monitoring.set_events(_MONITORING_TOOL, sys.monitoring.events.CALL)
        atexit.register(sys.monitoring.set_events, _MONITORING_TOOL, 0)  # before this module's globals are cleared


def _listening() -> list[Opened]:
    return (
        []
        if _is_paused.get()
        else [watcher for watcher in _watchers if watcher.thread in (None, threading.get_ident())]
    )


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watchers:
        return
    if event in ("open", "sqlite3.connect") and isinstance(arguments[0], str | bytes | os.PathLike):
        if sys._getframe(1).f_globals.get("__name__") == "tokenize":  # a line of source for a warning or a traceback
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_written = event == "open" and arguments[2] & (os.O_TRUNC | os.O_APPEND | os.O_CREAT)
        for opened in _listening():
            (opened.written if is_written else opened.read).add(path)
    elif event == "os.rename":
        for opened in _listening():
            opened.written.add(os.path.abspath(os.fsdecode(arguments[1])))
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        for opened in _listening():
            opened.has_connected = True


def _see_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
    """Notes paths that are passed to compiled code, such as pyarrow or OpenCV, which opens files unaudited."""
    is_text = type(first_argument) is str or issubclass(type(first_argument), PurePath)
    if not (is_text and len(path := os.fspath(first_argument)) < _LONGEST_PATH and _LIKE_A_PATH.search(path)):
        return sys.monitoring.DISABLE  # for this place in the code
    package = str(getattr(function, "__module__", None) or "builtins").partition(".")[0]
    if package in sys.stdlib_module_names or package == "orchestration":
        return sys.monitoring.DISABLE
    for opened in _listening():
        opened.named.add(path)  # with no system call, as this may be in every step
    return None


def _source_of(path: str) -> str:
    with suppress(ValueError):
        return importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    return ""


def is_an_input(path: str) -> bool:
    """False for the files of Python, of a library, of the system and of caches."""
    is_hidden = os.path.basename(path).startswith(".")  # such as .env, whose tokens change
    is_anothers = path.startswith(_not_the_users(cache_folder(), hub.cache_folder())) or is_library(path)
    return not (is_hidden or is_anothers) and os.path.isfile(path)


@cache
def _not_the_users(our_cache: Path, hub_cache: str) -> tuple[str, ...]:
    ours = (
        f"{Path(__file__).parents[2]}/{name}/" for name in ("orchestration", "orchestration.egg-info", "trainables")
    )
    caches = (f"{our_cache.parent}/{name}/" for name in ("orchestration", "huggingface", "torch", "matplotlib"))
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_"
    configuration = (f"{Path.home()}/.{name}/" for name in ("aws", "azure", "config", "ray", "triton", "nv"))
    models = (f"{folder}/models--" for folder in (hub_cache, os.path.realpath(hub_cache)))  # known by their commits
    return (*_OF_THE_SYSTEM, *ours, *caches, *models, compiled, *configuration)


def outside(known: set[str], places: Iterable[str]) -> set[str]:
    """The paths that are neither among the known files and folders, nor below one."""
    return {place for place in places if known.isdisjoint(map(str, [place, *Path(place).parents]))}


def widened_to_patterns(paths: Iterable[str]) -> set[str]:
    """Widens the files of a few items to patterns for all items: the same ending, below the same folder."""
    by_ending: dict[str, list[str]] = {}
    models = set(filter(hub.model_at, paths := set(paths)))
    for path in paths - models:
        by_ending.setdefault(Path(path).suffix.lower(), []).append(path)
    places = models | {alike[0] for alike in by_ending.values() if len(alike) == 1}
    for ending, alike in ((ending, alike) for ending, alike in by_ending.items() if len(alike) > 1):
        folders = {os.path.dirname(path) for path in alike}
        common = Path(os.path.commonpath(folders))
        is_too_wide = len(common.parts) < 3 or common in Path.cwd().parents
        places |= {f"{folder}{_ALL_BELOW}{ending}" for folder in (folders if is_too_wide else [common])}
    return places


def digests_of(places: Iterable[str], base: str, storage: str | None = None) -> dict[str, str]:
    """A digest for each file or pattern. Those inside `base` get relative names, since a project may move."""
    names = sorted(place.removeprefix(f"{base}/") for place in places)
    return {name: found for name in names if (found := digest_at(name, base, storage))}


def digest_at(place: str, base: str, storage: str | None = None) -> str | None:
    """The digest of a file or pattern, or None if nothing is there."""
    if model := hub.model_at(place):
        return hub.cached_commit(*model)
    folder, pattern, ending = os.path.join(base, place).partition(_ALL_BELOW)
    if not os.path.exists(folder):
        return None
    return fingerprint_by_ending(folder, ending, storage) if pattern else fingerprint(folder)


def last_change(place: str, base: str) -> float:
    folder, pattern, ending = os.path.join(base, place).partition(_ALL_BELOW)
    paths = Path(folder).rglob(f"*{ending}", case_sensitive=False) if pattern else [Path(folder)]
    return max((path.stat().st_mtime for path in paths if path.is_file()), default=0.0)
