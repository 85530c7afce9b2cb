"""Starts Ray's Python workers on the driver's node by forking one process that has already imported torch and Ray.

Each TorchTrainer starts three processes. Their imports would otherwise be most of a short sweep's time.
Ray launches a stand-in for each, which asks this server for the real thing.
"""

import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from orchestration.lazy_imports import defer_slow_imports_in_torchmetrics

_ALWAYS = (
    "torch",
    "torch._dynamo",  # making any optimizer imports it
    "ray.train.torch",
    "pydantic.v1.fields",  # each Ray worker registers its serializers
    "orchestration.backends.ray.trainers",
    "orchestration.runners.trainable.runner",
    "orchestration.backends.ray.broker",
)
# Libraries that are known to survive a fork. They are loaded if the driver has needed them.
_FOR_TRAINING = ("torchmetrics", "torchvision", "trainables.common.metrics")
_FOR_READING_DATA = ("sklearn.model_selection", "sklearn.datasets")
_CUDA_ERROR_NOT_INITIALIZED = 3

# A private Ray, being one node with no dashboard, has no use for the usage reporter, autoscaler or log forwarder.
_STAND_IN = """#!/bin/sh
trap '' INT
case "$1 $2" in
  */setup_worker.py\\ * | */default_worker.py\\ *) exec {python} -IS {launcher} {socket} "$@" ;;
  */ray/dashboard/dashboard.py\\ * | */ray/autoscaler/*/monitor.py | */ray/_private/log_monitor.py) exit ;;
esac
exec {python} "$@"
"""
# Ray runs this on any node of a cluster. Away from the driver's, it starts the Python that the node's raylet names.
_ON_ANY_NODE = """
for word; do case $word in --node-id=*) here={scratch}/${{word#*=}} ;; esac; done
[ -O "$here" ] && exec "$here" "$@"
python=$(tr '\\0' '\\n' </proc/$RAY_RAYLET_PID/cmdline | sed -n 's/^--python_worker_command=\\([^ ]*\\).*/\\1/p')
exec "${{python:-python}}" "$@"
"""


class ForkServer:
    """Make one early: it imports torch while the driver is busy doing the same."""

    def __init__(self, environment: dict[str, str], detached: bool) -> None:
        """`ray job stop` signals all of a driver's descendants. Workers of a `detached` server live to checkpoint."""
        self._scratch = tempfile.TemporaryDirectory(prefix="orchestration-", dir="/tmp")  # a socket's path is short
        address = f"{self._scratch.name}/socket"
        stand_in = Path(self._scratch.name, "python")
        paths = {"python": sys.executable, "launcher": str(Path(__file__).with_name("launcher.py")), "socket": address}
        stand_in.write_text(_STAND_IN.format(**{name: shlex.quote(path) for name, path in paths.items()}))
        stand_in.chmod(0o700)
        self.python = str(stand_in) if os.access(stand_in, os.X_OK) else sys.executable  # /tmp may forbid programs
        self.python_on_any_node = shlex.join(["sh", "-c", _ON_ANY_NODE.format(scratch=self._scratch.name), "sh"])
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(1024)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *(["--detach"] if detached else [])],
                env=environment | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._is_serving = False

    def serve(self, workers_read_data: bool) -> None:
        """Call this once the driver has imported the user's code."""
        assert self._process.stdin
        wanted = [*_FOR_TRAINING, *(_FOR_READING_DATA if workers_read_data else ())]
        with contextlib.suppress(BrokenPipeError):  # then each stand-in starts a Python of its own
            self._process.stdin.write(" ".join(filter(sys.modules.get, wanted)).encode() + b"\n")
        self._is_serving = True

    def take_node(self, node_id: str) -> None:
        """Has `python_on_any_node` fork on this node."""
        Path(self._scratch.name, node_id).symlink_to(self.python)

    def stop(self) -> None:
        """Has the server end, with every process that it has forked. Its input also closes if the driver is killed."""
        assert self._process.stdin
        with contextlib.suppress(OSError):  # it has ended already
            if not self._is_serving:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.write(b"done\n")

    def close(self) -> None:
        self.stop()
        self._process.communicate()
        self._scratch.cleanup()


def _import_all(modules: Iterable[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception):  # a worker that needs it will say why
            importlib.import_module(module)


def _serve(listener: socket.socket) -> tuple[socket.socket, bool]:
    """Returns only in a child, with the stand-in's connection and whether the loaded modules are usable."""
    gc.disable()
    defer_slow_imports_in_torchmetrics()
    _import_all(_ALWAYS)
    orders = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115  # a buffer would hide a line from `select`
    if not select.select([orders], [], [], 0)[0]:  # there is nothing better to do yet
        _import_all(["torchmetrics"])
    _import_all(orders.readline().decode().split())
    gc.freeze()  # or the children's collections would copy every shared page
    gc.enable()
    usable = not _is_cuda_initialized()
    children: set[int] = set()
    while orders.fileno() not in (ready := select.select([listener.fileno(), orders.fileno()], [], [], 1)[0]):
        children -= {child for child in children if os.waitpid(child, os.WNOHANG)[0]}
        if ready:
            connection = listener.accept()[0]
            if not (child := os.fork()):
                listener.close()
                return connection, usable
            children.add(child)
            connection.close()
    for child in children:
        for kill in (os.kill, os.killpg):  # the group has its data loaders, if it has got as far as making one
            with contextlib.suppress(OSError):
                kill(child, signal.SIGKILL)
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)


def _is_cuda_initialized() -> bool:
    """If some import has done that, forked processes can't use a GPU. Asking the driver this way doesn't start it."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _become(connection: socket.socket, usable: bool) -> None:
    os.setpgid(0, 0)
    for standard, received in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(received, standard)
        os.close(received)
    with connection.makefile("rb") as request:
        sys.argv, environment, folder = marshal.loads(request.read())
    os.set_inheritable(connection.detach(), True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for entry in reversed(os.environ.get("PYTHONPATH", "").split(os.pathsep)):  # a job's files
        if entry and entry not in sys.path:
            sys.path.insert(0, entry)
    if not usable and sys.argv[0].endswith("default_worker.py"):
        os.execv(sys.executable, [sys.executable, *sys.argv])
    sys.modules["numpy"].random.seed()  # `random` reseeds itself after a fork
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if "--detach" in sys.argv and os.fork():
        os._exit(0)
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
