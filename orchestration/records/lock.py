"""One command at a time writes a folder. A holder that has died doesn't count."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator

import psutil
from filelock import FileLock, Timeout

from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.errors import InputError
from orchestration.records.folder import Folder

_HOLDER = ".holder.json"
_HEARTBEAT_SECONDS = 5
_STALE_SECONDS = 30


def is_held(folder: Folder) -> bool:
    holder = folder.read_json(_HOLDER)
    if not holder:
        return False
    if not is_uri(folder.location):
        try:
            with FileLock(folder / ".lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # not ours to write to, so go by the holder's word
            pass
    if holder["host"] == socket.gethostname():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(holder["pid"])
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < holder["time"] + 1
        return False
    return time.time() - holder["time"] < _STALE_SECONDS


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[None]:
    released = threading.Event()

    def announce() -> None:
        folder.write_json(_HOLDER, {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()})

    def keep_announcing() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                announce()

    with _exclude_others(folder):
        announce()
        heartbeat = threading.Thread(target=keep_announcing, daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            released.set()
            heartbeat.join()
            files.remove(folder / _HOLDER)


@contextlib.contextmanager
def _exclude_others(folder: Folder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if is_uri(folder.location):
            # An object store has no locks: wait to see whether the holder's heartbeat goes on.
            seen = folder.read_json(_HOLDER)
            while is_held(folder):
                if folder.read_json(_HOLDER) != seen:
                    raise _in_use(folder)
                time.sleep(1)
        else:
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=1))
            except Timeout:
                raise _in_use(folder) from None
        yield


def _in_use(folder: Folder) -> InputError:
    holder = folder.read_json(_HOLDER)
    return InputError(
        f"{folder} is in use by process {holder.get('pid', '?')} on {holder.get('host', '?')}. "
        "Wait for it, stop it, or pass --fresh for a folder of your own."
    )
