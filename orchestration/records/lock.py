"""One command at a time writes a folder. A holder that has died doesn't count.

A disk has real locks. An object store has none, so there each command writes a claim and then looks for others:
of two that start together, at least one sees the other.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from filelock import FileLock, Timeout

from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.errors import ExperimentError, InputError
from orchestration.records.folder import Folder

_CLAIMS = ".claims"
_HEARTBEAT_SECONDS = 5
_STALE_SECONDS = 30
_ATTEMPTS = 5


def is_held(folder: Folder) -> bool:
    claims = _claims(folder)
    if claims and not is_uri(folder.location):
        try:
            with FileLock(folder / ".lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # not ours to write to, so go by the holder's word
            pass
    return any(map(_is_live, claims.values()))


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[Callable[[], None]]:
    """Yields a function to call before each write. It raises if the folder is gone, or has been taken over."""
    claim = _Claim(folder)
    with contextlib.ExitStack() as stack:
        stack.callback(claim.withdraw)
        if is_uri(folder.location):
            claim.win()
        else:
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=1))
            except Timeout:
                raise _in_use(folder, next(iter(_claims(folder).values()), {})) from None
            claim.announce()
        for name in set(_claims(folder)) - {claim.name}:
            files.remove(folder / name)

        released = threading.Event()
        heartbeat = threading.Thread(target=claim.keep_renewing, args=[released], daemon=True)
        heartbeat.start()
        stack.callback(heartbeat.join)
        stack.callback(released.set)
        yield claim.require


class _Claim:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.name = folder, f"{_CLAIMS}/{uuid.uuid4().hex}.json"
        self.announced_at = 0.0  # by the wall clock, which goes on while a machine sleeps

    def announce(self) -> None:
        now = time.time()
        self.folder.write_json(self.name, {"host": socket.gethostname(), "pid": os.getpid(), "time": now})
        self.announced_at = now

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            files.remove(self.folder / self.name)

    def win(self) -> None:
        for _ in range(_ATTEMPTS):
            seen = self._rivals()
            while rivals := self._rivals():  # one that was killed on another machine looks alive for a while
                for name in (name for name in rivals if rivals[name] != seen.setdefault(name, rivals[name])):
                    raise _in_use(self.folder, rivals[name])
                time.sleep(1)
            self.announce()
            if not (rivals := self._rivals()):
                return
            self.withdraw()
            time.sleep(random.SystemRandom().random())
        raise _in_use(self.folder, next(iter(rivals.values())))

    def keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, ExperimentError):
                self._renew()

    def require(self) -> None:
        if not is_uri(self.folder.location):
            self._require_standing()
        elif time.time() - self.announced_at > _STALE_SECONDS / 2:
            self._renew()

    def _renew(self) -> None:
        self._require_standing()
        self.announce()

    def _require_standing(self) -> None:
        if files.exists(self.folder / self.name):
            return
        if not self.folder.exists():
            raise ExperimentError(f"{self.folder} was deleted or moved during training. The same command starts again.")
        raise ExperimentError(f"Another command took over {self.folder} while this one was out of touch.")

    def _rivals(self) -> dict[str, dict[str, Any]]:
        return {name: claim for name, claim in _claims(self.folder).items() if name != self.name and _is_live(claim)}


def _claims(folder: Folder) -> dict[str, dict[str, Any]]:
    names = (f"{_CLAIMS}/{entry.base_name}" for entry in files.listing(folder / _CLAIMS) if entry.extension == "json")
    return {name: claim for name in names if (claim := folder.read_json(name))}


def _is_live(claim: dict[str, Any]) -> bool:
    if time.time() - claim["time"] > _STALE_SECONDS:
        return False
    if claim["host"] != socket.gethostname():
        return True
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(claim["pid"])
        return bool(process.status() != psutil.STATUS_ZOMBIE and process.create_time() < claim["time"] + 1)
    return False


def _in_use(folder: Folder, holder: dict[str, Any]) -> InputError:
    return InputError(
        f"{folder} is in use by process {holder.get('pid', '?')} on {holder.get('host', '?')}. "
        "Wait for it, stop it, or pass --fresh for a folder of your own."
    )
