"""`orchestration.current_trial()`: what a function or a script can ask of the trial that it runs in."""

import functools
import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

SCRIPT_VARIABLE = "ORCHESTRATION_TRIAL"  # tells a command's processes about their trial


class TrialStopped(BaseException):
    """Raised by `report` when the trial has been stopped or paused. Let it pass; `finally` blocks still run."""


class CurrentTrial:
    """Outside any trial it does nothing, so that the same code still runs by itself."""

    is_active = False
    has_several_workers = False  # if so, every one of them has to call `report`

    def __init__(self, params: dict[str, Any], seed: int, folder: Path) -> None:
        self.params = params
        self.seed = seed
        self._folder = folder

    @property
    def folder(self) -> Path:
        """For this run's own files. It stays the same when the run resumes."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    @property
    def checkpoint(self) -> Path | None:
        """A copy of the folder that was last given to `report`, to resume from. Read it before the first report."""
        return None

    def report(self, metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None = None) -> None:
        """Records metrics, and a folder to resume from. Raises TrialStopped if the trial is to end here."""


class _ScriptTrial(CurrentTrial):
    """In a command's process. Its runner answers on a socket."""

    is_active = True

    def __init__(self, description: str) -> None:
        told = json.loads(description)
        super().__init__(told["params"], told["seed"], Path(told["folder"]))
        self._address = told["socket"]

    @property
    def checkpoint(self) -> Path | None:
        return Path(path) if (path := self._ask({"ask": "checkpoint"})) else None

    def report(self, metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None = None) -> None:
        folder = checkpoint and os.path.abspath(checkpoint)
        if folder and not os.path.isdir(folder):
            raise NotADirectoryError(f"A checkpoint is a folder, and {folder} isn't one.")
        if self._ask({"ask": "report", "metrics": numbers_in(metrics), "checkpoint": folder}) == "stop":
            raise TrialStopped

    def _ask(self, request: dict[str, Any]) -> Any:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as stream:
            connection.connect(self._address)
            print(json.dumps(request), file=stream, flush=True)
            return json.loads(stream.readline() or '"stop"')


running: CurrentTrial | None = None  # set by the runner of a function


def current_trial() -> CurrentTrial:
    """The trial that this code runs in: its `params`, `seed`, `folder` and `checkpoint`, and `report`."""
    return running or _from_environment(os.environ.get(SCRIPT_VARIABLE))


@functools.cache
def _from_environment(description: str | None) -> CurrentTrial:
    return _ScriptTrial(description) if description else CurrentTrial({}, 0, Path())


def numbers_in(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Tensors with one value count. Nested names are joined with a slash, and text and lists are left out."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics should be a dict, such as {{'loss': 0.3}}, and not a {type(metrics).__name__}.")
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            numbers |= numbers_in(value, f"{prefix}{name}/")
        elif not isinstance(value, str | bytes):
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[f"{prefix}{name}"] = float(value.item() if hasattr(value, "item") else value)
    return numbers
