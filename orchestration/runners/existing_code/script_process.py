"""Starts and ends a worker's commands, through its script server."""

import ast
import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from orchestration.config.source import Source, module_name
from orchestration.errors import InputError
from orchestration.records.tracking import python_path

_SERVER = "orchestration.runners.existing_code.script_server"
# These are known to survive a fork, and to keep nothing of the script's folder or arguments as they are imported.
_SAFE_TO_PRELOAD = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "lightning", "pytorch_lightning", "transformers", "timm"),
    *("numpy", "pandas", "scipy", "sklearn", "PIL", "mlflow", "hydra", "omegaconf", "datasets", "peft"),
}


class ScriptServer:
    def __init__(self, modules: list[str], environment: dict[str, str]) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", _SERVER, str(theirs.fileno()), *modules],
                env=environment | {"PYTHONPATH": python_path(), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._replies = self._connection.makefile("rb", buffering=0)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fileno(self) -> int:
        """Ready to read once the command has ended."""
        return self._connection.fileno()

    def start(self, request: dict[str, Any], output: int) -> int:
        """Returns the id of the command's process, which leads a process group of its own."""
        content = json.dumps(request).encode()
        socket.send_fds(self._connection, [len(content).to_bytes(8)], [output])
        self._connection.sendall(content)
        return self._reply()

    def wait(self, seconds: float | None = None) -> int | None:
        """The command's exit status, or minus the signal that ended it. None if it is still running."""
        return self._reply() if select.select([self], [], [], seconds)[0] else None

    def close(self) -> None:
        self._replies.close()
        self._connection.close()
        self._process.wait()

    def _reply(self) -> int:
        if not (line := self._replies.readline()):
            self._process.wait()
            raise InputError("The process that starts the command has died. It may have run out of memory.")
        return int(line)


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


def modules_to_preload(source: Source, script: str) -> list[str]:
    """The libraries that a script imports before it does anything else, which could change how they start."""
    found: list[str] = []
    files = {module_name(name): content for name, content in source.files.items() if name.endswith(".py")}

    def follow(module: str) -> bool:
        """Returns whether the imports after this one are still safe to make early."""
        content = files.pop(module)
        for name in _first_imports(content):
            if name.partition(".")[0] in _SAFE_TO_PRELOAD:
                found.append(name)
            elif (local := next((key for key in (name, name.rpartition(".")[0]) if key in files), None)) and not follow(
                local
            ):
                return False
        return b"environ" not in content and b"dotenv" not in content

    if script in files and follow(script) and any(name.partition(".")[0] == "torch" for name in found):
        found.append("torch._dynamo")  # making any optimizer imports it
    return found


def _first_imports(code: bytes) -> Iterator[str]:
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            return
