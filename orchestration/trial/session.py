"""A runner's line to the driver, for the length of one assignment."""

import io
import os
import re
import socket
import tempfile
import time
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsBytes

from orchestration.data import files
from orchestration.errors import describe
from orchestration.trial.messages import Assignment, Report, Row, RunId, RunReport

Files = dict[str, SupportsBytes]  # by their names in the experiment folder


def process_facts() -> dict[str, Any]:
    """The least that `RunReport.started` holds."""
    return {"host": socket.gethostname(), "process": os.getpid()}


class Session(ABC):
    """Most runners need only `checkpoint`, `report` and `should_stop`. One that trains cohorts uses `send`."""

    def __init__(self, assignment: Assignment, folder: str) -> None:
        self.assignment = assignment
        self.folder = folder
        self.has_ended = False
        self._first = assignment.members[0]
        self._step = 0
        self._was_dropped = False

    @cached_property
    def checkpoint(self) -> Path | None:
        """A local copy of the folder that was last given to `report`. None if the run starts from its beginning."""
        restored, notes = None, []
        for name in self._first.checkpoints:
            self._scratch = tempfile.TemporaryDirectory(prefix="orchestration-checkpoint-")
            try:
                with files.open_file(files.join(self.folder, name)) as file, zipfile.ZipFile(file) as archive:
                    archive.extractall(self._scratch.name)
            except FileNotFoundError, zipfile.BadZipFile:
                notes.append(f"{name} is missing or damaged. Trial {self._first.run} goes back to before it.")
                continue
            restored, self._step = Path(self._scratch.name), int(re.findall(r"step-(\d+)", name)[-1])
            break
        self.send(Report([RunReport(self._first.run, self._step, started=process_facts())], notes))
        return restored

    def report(self, metrics: Mapping[str, float], checkpoint: str | os.PathLike[str] | None = None) -> None:
        """Records a validation, and waits if the scheduler may act on it. `checkpoint` is a folder to resume from."""
        if "checkpoint" not in vars(self):  # a runner that didn't ask for it has started from the beginning
            self.checkpoint = None
            self.send(Report([RunReport(self._first.run, started=process_facts())]))
        self._step = step = self._step + 1
        row = Row(step, step, time.time(), {name: float(value) for name, value in metrics.items()})
        report, saved = RunReport(self._first.run, step, rows=[row], validation=step), Files()
        if checkpoint is not None:
            report.checkpoint = self._first.run.checkpoint(step, ".zip")
            saved[report.checkpoint] = _zipped(Path(checkpoint))
        if self.send(Report([report], awaits_decision=step in self.assignment.rungs), saved):
            self._was_dropped = True

    def should_stop(self) -> bool:
        """The runner should return: the scheduler has stopped or paused its run, or the command is ending."""
        return self._was_dropped or self._is_told_to_stop()

    def send(self, report: Report, saved: Files | None = None) -> list[RunId]:
        """Stores the files, and only then delivers the report. If it awaits a decision, returns the runs to drop."""
        if self.has_ended:
            return []
        self.has_ended = report.last
        return self._deliver(report, saved or {})

    def finish(self, error: BaseException | None = None) -> None:
        """The backend calls this once the runner has returned or raised. It sends the last report, if that is due."""
        ending = RunReport(self._first.run, self._step)
        if error:
            ending.ended, ending.error = "failed", describe(error)
        elif not self.should_stop():
            ending.ended = "finished"
        self.send(Report([ending], last=True))

    def _store(self, saved: Files) -> None:
        with files.storage_errors():
            for name, content in saved.items():
                files.write(files.join(self.folder, name), bytes(content))

    @abstractmethod
    def _deliver(self, report: Report, saved: Files) -> list[RunId]: ...

    @abstractmethod
    def _is_told_to_stop(self) -> bool: ...


def _zipped(folder: Path) -> bytes:
    """One file is written whole or not at all, and has checksums."""
    if not folder.is_dir():
        raise NotADirectoryError(f"A checkpoint is a folder, and {folder} isn't one.")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    return buffer.getvalue()
