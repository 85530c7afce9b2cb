"""The process that starts a worker's commands, and ends them if the worker dies.

It imports the libraries that a Python script begins with, once, and forks for each trial. So a script starts at once,
and still has a process of its own that no earlier trial has touched. Other programs are forked and then executed.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import random
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from orchestration import shutdown
from orchestration.data import opened

_SECONDS_BETWEEN_NOTES = 2.0


def _preload(modules: list[str]) -> bool:
    """Returns whether forks of this process will work."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError:  # `from package import Class` names no module; otherwise the script will say what's wrong
            with contextlib.suppress(Exception):
                package, _, name = module.rpartition(".")
                getattr(importlib.import_module(package), name)
        except Exception:
            return False
    has_cuda = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    return threading.active_count() == 1 and not has_cuda


def _serve(connection: socket.socket) -> dict[str, Any]:
    """Returns only in a child, with its request."""
    while True:
        size, descriptors, *_ = socket.recv_fds(connection, 8, 1)
        if not size:
            os._exit(0)
        request = json.loads(connection.recv(int.from_bytes(size), socket.MSG_WAITALL))
        if not (child := os.fork()):
            os.setsid()
            connection.close()
            for standard in (1, 2):
                os.dup2(descriptors[0], standard)
            os.close(descriptors[0])
            return dict(request)
        os.close(descriptors[0])
        with contextlib.suppress(OSError):
            connection.sendall(b"%d\n" % child)
        # The worker sends nothing while a command runs, so anything to read is the end of the connection.
        while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if select.select([connection], [], [], 0.005)[0]:
                break
        for kill in (os.killpg, os.kill):  # also whatever it has left running
            with contextlib.suppress(OSError):
                kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):
            connection.sendall(b"%d\n" % status)


def _become(request: dict[str, Any], can_fork: bool) -> None:
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    words = request["words"]
    if not (can_fork and request["is_script"]):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)

    _seed(request["seed"])
    _note_files_read(Path(request["files_read"]))
    is_module = words[1] == "-m"
    sys.argv = words[2:] if is_module else words[1:]
    sys.path.insert(0, request["import_folder"])
    try:
        if is_module:
            runpy.run_module(words[2], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[1], run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
    except BaseException as error:
        if type(error).__name__ != "TrialStopped":
            raise


def _seed(seed: int) -> None:
    """Every fork would otherwise go on from the same state of NumPy's and torch's generators."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _note_files_read(file: Path) -> None:
    """Also every few seconds, since a script that is stopped doesn't get to its exit."""
    watched, is_over = opened.watch_for_good(), threading.Event()

    def note() -> None:
        with opened.unwatched(), contextlib.suppress(OSError, RuntimeError):
            if os.getpid() == script:  # and not one of its data loaders
                paths = {name: list(getattr(watched, name)) for name in ("read", "named", "written")}
                draft = file.with_suffix(f".{threading.get_ident()}")
                draft.write_text(json.dumps(paths))
                draft.replace(file)

    def keep_noting() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_NOTES):
            note()

    script = os.getpid()
    threading.Thread(target=keep_noting, daemon=True).start()
    atexit.register(note)


if __name__ == "__main__":
    atexit.register(shutdown.silence_leak_reports)
    atexit.register(shutdown.finalize_unfrozen)
    gc.disable()
    _can_fork = _preload(sys.argv[2:])
    gc.freeze()  # or each child's collections would copy every shared page
    gc.enable()
    _become(_serve(socket.socket(fileno=int(sys.argv[1]))), _can_fork)
