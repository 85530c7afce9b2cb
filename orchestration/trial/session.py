"""A runner's line to the driver, for the length of one assignment."""

import math
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, SupportsBytes

from orchestration.data import files
from orchestration.errors import describe, suggest
from orchestration.trial import archives
from orchestration.trial.archives import Position
from orchestration.trial.heartbeat import heartbeat
from orchestration.trial.messages import Assignment, Report, Row, RunId, RunReport

Files = dict[str, SupportsBytes | Future[None]]  # by their names in the experiment folder; a Future stores itself

_SECONDS_BETWEEN_SENDS = 1.0  # for metrics that nothing waits for


def process_facts() -> dict[str, Any]:
    """Every `RunReport.started` has to hold these."""
    return {"host": socket.gethostname(), "process": os.getpid()}


class Session(ABC):
    """Most runners need only `checkpoint`, `report` and `should_stop`. One that trains cohorts uses `send`."""

    def __init__(self, assignment: Assignment, folder: str) -> None:
        self.assignment = assignment
        self.folder = folder
        self.has_ended = False
        self.validations = 0
        self._run = assignment.members[0].run
        self._has_started = self._was_dropped = False
        self._restored: archives.Restored | None = None
        self._pending = RunReport(self._run)
        self._names_in_step: set[str] | None = None  # None once the step is closed
        self._attached, self._files_read = Files(), dict[str, str]()
        self._names: dict[str, None] = {}
        self._epoch = 0  # the number of the validation that the step leads up to
        self._sent_at = 0.0

    @property
    def checkpoint(self) -> Path | None:
        """A local copy of the folder that was last given to `report`, or None.

        Reading this before the first `report` is what makes the run resume. Otherwise it starts from its beginning.
        """
        if not self._has_started:
            self._restored, notes = archives.restore_newest(self.folder, self.assignment.members[0].checkpoints)
            self.start(notes)
        return self._restored.path if self._restored else None

    def start(self, notes: list[str] | None = None) -> None:
        """Tells the driver that the run has begun. `checkpoint` and `report` do so if need be."""
        if not self._has_started:
            self._has_started = True
            self._pending.step, self.validations = self._restored.position if self._restored else (0, 0)
            self.send(Report([RunReport(self._run, self._pending.step, started=process_facts())], notes or []))

    def report(
        self, metrics: Mapping[str, float], checkpoint: str | os.PathLike[str] | None = None, is_last: bool = False
    ) -> None:
        """Records metrics. With the objective among them it is a validation, and waits if the scheduler may act.

        Reports share a step until a name comes again, or until one has a `checkpoint`, a folder to resume from.
        """
        self.start()
        heartbeat.beat()
        if self._was_dropped or self.has_ended:
            return
        pending, saved = self._pending, Files()
        self._add_row({name: float(value) for name, value in metrics.items()})
        if (score := metrics.get(objective := self.assignment.objective)) is not None:
            if not math.isfinite(score):
                pending.ended, pending.diverged = "failed", True
                pending.error = f"{objective} is {score} at step {pending.step}."
                self._send_pending(last=True)
                return
            pending.validation = self.validations = self.validations + 1
        if checkpoint is not None:
            pending.checkpoint, self._names_in_step = self._run.checkpoint(pending.step, ".zip"), None
            position = Position(pending.step, self.validations)
            saved |= archives.save(Path(checkpoint), position, self.folder, pending.checkpoint)
        if is_last:
            self.finish(has_completed=True, saved=saved)
        elif pending.validation or pending.checkpoint or time.monotonic() - self._sent_at > _SECONDS_BETWEEN_SENDS:
            is_at_rung = bool(pending.validation) and pending.validation in self.assignment.rungs
            self._was_dropped = bool(self._send_pending(saved, awaits_decision=is_at_rung))

    def attach(self, artifacts: Mapping[str, bytes], files_read: dict[str, str], logged: Any = None) -> None:
        """Adds files for the run's artifacts, and the digests of files that it has read, to the next message."""
        self._attached |= {self._run.artifact(name): content for name, content in artifacts.items()}
        self._files_read |= files_read
        self._pending.logged = logged or self._pending.logged

    def should_stop(self) -> bool:
        """The runner should return: its run has been stopped or paused, or the command is ending."""
        return self._was_dropped or self.has_ended or self._is_told_to_stop()

    def send(self, report: Report, saved: Files | None = None) -> list[RunId]:
        """Stores the files, and only then delivers the report. If it awaits a decision, returns the runs to drop."""
        if self.has_ended:
            return []
        self.has_ended = report.last
        return self._deliver(report, saved or {})

    def finish(
        self, error: BaseException | None = None, has_completed: bool = False, saved: Files | None = None
    ) -> None:
        """Sends the last report, unless the runner has. The backend calls this once the runner returns or raises."""
        pending = self._pending
        if error:
            pending.ended, pending.error = "failed", describe(error)
        elif not self._was_dropped and (has_completed or not self.should_stop()):
            pending.ended = "finished" if self.validations else "failed"
            pending.error = None if self.validations else self._why_never_validated()
        self._send_pending(saved, last=True)

    def _add_row(self, metrics: dict[str, float]) -> None:
        if self._names_in_step is None or not self._names_in_step.isdisjoint(metrics):
            self._pending.step, self._epoch, self._names_in_step = self._pending.step + 1, self.validations + 1, set()
        self._names_in_step |= metrics.keys()
        self._names |= dict.fromkeys(metrics)
        self._pending.rows.append(Row(self._pending.step, self._epoch, time.time(), metrics))

    def _send_pending(self, saved: Files | None = None, **flags: bool) -> list[RunId]:
        pending, self._pending = self._pending, RunReport(self._run, self._pending.step)
        self._sent_at = time.monotonic()
        attached, files_read, self._attached, self._files_read = self._attached, self._files_read, {}, {}
        pending.artifacts = list(attached)
        return self.send(Report([pending], files_read=files_read, **flags), attached | (saved or {}))  # type: ignore[arg-type]

    def _why_never_validated(self) -> str:
        objective = self.assignment.objective
        if not self._names:
            return f"It reported no metric, and so not '{objective}', which objective.metric names."
        hint = hint if "Did you mean" in (hint := suggest(objective, self._names)) else ""
        names = ", ".join(list(self._names)[:30])
        return f"It never reported '{objective}', which objective.metric names. It reported: {names}. {hint}".strip()

    def _store(self, saved: Files) -> None:
        with files.storage_errors():
            for name, content in saved.items():
                if isinstance(content, Future):
                    content.result()
                else:
                    files.write(files.join(self.folder, name), bytes(content))

    @abstractmethod
    def _deliver(self, report: Report, saved: Files) -> list[RunId]: ...

    @abstractmethod
    def _is_told_to_stop(self) -> bool: ...
