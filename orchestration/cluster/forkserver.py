"""Starts a private Ray's Python workers by forking one process that has already imported torch and Ray.

Each TorchTrainer starts five processes, and Tune one more for each slot. Their imports would otherwise be
most of a short sweep's time. Ray launches a stand-in for each, which asks this server for the real thing.
"""

import contextlib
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
from pathlib import Path

# Libraries that are known to survive a fork. They are loaded if the driver has needed them.
_LIKELY = ("torchmetrics", "sklearn.model_selection")
_FORKABLE = (*_LIKELY, "sklearn.datasets", "trainables.tabular.metrics")
_ALWAYS = (
    "ray.train.torch",
    "ray.tune",
    "ray.util.state",
    "orchestration.cluster.trainers",
    "orchestration.cluster.relay",
)

# One node with no dashboard has no use for the usage reporter, the autoscaler or the log forwarder.
_STAND_IN = """#!/bin/sh
trap '' INT
case "$1 $2" in
  */setup_worker.py\\ * | */default_worker.py\\ *) exec {python} -IS {launcher} {socket} "$@" ;;
  */ray/dashboard/dashboard.py\\ * | */ray/autoscaler/*/monitor.py | */ray/_private/log_monitor.py) exit ;;
  */ray/*/agent.py | */ray/*/agent/main.py) echo $$ >>{agents} ;;
esac
exec {python} "$@"
"""


class ForkServer:
    """Make one early: it imports torch while the driver is busy doing the same."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="orchestration-", dir="/tmp")  # a socket's path is short
        address = f"{self._scratch.name}/socket"
        self.executable = f"{self._scratch.name}/python"
        paths = {
            "python": sys.executable,
            "launcher": str(Path(__file__).with_name("launcher.py")),
            "socket": address,
            "agents": f"{self._scratch.name}/agents",
        }
        Path(self.executable).write_text(_STAND_IN.format(**{name: shlex.quote(path) for name, path in paths.items()}))
        Path(paths["agents"]).touch()
        os.chmod(self.executable, 0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(1024)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
                env=environment | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._is_serving = False

    def serve(self) -> bool:
        """Lets it load Ray, now that the experiment is known to be sound. False if it can't be used here."""
        if self._process.poll() is not None or not os.access(self.executable, os.X_OK):
            return False
        assert self._process.stdin
        self._process.stdin.write(" ".join([*filter(sys.modules.get, _FORKABLE), *_ALWAYS]).encode() + b"\n")
        self._process.stdin.flush()
        self._is_serving = True
        return True

    def close(self) -> None:
        """Ends the server and every process that it has forked. Its input also closes if the driver is killed."""
        if not self._is_serving:
            self._process.kill()
        if self._process.returncode is None:
            self._process.communicate(b"done\n")
        self._scratch.cleanup()


def _serve(listener: socket.socket) -> tuple[socket.socket, bool]:
    """Returns only in a child, with the stand-in's connection and whether the loaded modules are usable."""
    gc.disable()
    for module in ("torch", "torch._dynamo"):  # making any optimizer imports the second
        importlib.import_module(module)
    for module in _LIKELY:  # while there is nothing better to do
        if not select.select([sys.stdin], [], [], 0)[0]:
            importlib.import_module(module)
    for module in sys.stdin.readline().split():
        if not select.select([sys.stdin], [], [], 0)[0]:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    gc.freeze()  # or the children's collections would copy every shared page
    gc.enable()
    usable = _gpu_survives_fork()
    children: set[int] = set()
    while sys.stdin not in (ready := select.select([listener, sys.stdin], [], [], 1)[0]):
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
    scratch = Path(listener.getsockname()).parent
    if not sys.stdin.readline():  # the driver was killed; Ray's agents would outlive it by a minute
        for agent in (scratch / "agents").read_text().split():
            with contextlib.suppress(OSError):
                os.kill(int(agent), signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)


def _gpu_survives_fork() -> bool:
    """It doesn't if some import has initialised CUDA."""
    torch = sys.modules["torch"]
    if not torch.cuda.device_count():
        return True
    if not (child := os.fork()):
        try:
            torch.zeros(1, device="cuda")
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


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
    if not usable and sys.argv[0].endswith("default_worker.py"):
        os.execv(sys.executable, [sys.executable, *sys.argv])
    sys.modules["numpy"].random.seed()  # `random` reseeds itself after a fork
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
