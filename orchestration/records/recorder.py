"""The one writer of an experiment folder's history and results."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from orchestration.data import files
from orchestration.data.outputs import as_parquet
from orchestration.records import tables
from orchestration.records.damage import open_history
from orchestration.records.folder import Folder
from orchestration.records.journal import SUMMARY, JournalWriter
from orchestration.records.retention import Retention
from orchestration.records.summary import Result, summarise
from orchestration.trial.messages import FROZEN, RunReport, beside

_PUBLISH_SECONDS = 5.0
_MOST_TIME_ON_PUBLISHING = 0.02


class Recorder:
    def __init__(self, folder: Folder, keep: int, require_lock: Callable[[], None]) -> None:
        self.folder = folder
        history, self.ledger, self.repair = open_history(folder)
        self.journal = JournalWriter(history, require_lock)
        self.retention = Retention(folder, self.ledger, keep)
        self.publish_at = 0.0
        self.has_uncommitted = False

    def record(self, event: str, **details: Any) -> None:
        entry = {"event": event, "time": time.time(), **details}
        self.ledger.apply(entry)
        self.journal.append(entry)
        self.has_uncommitted = True

    def record_report(self, run_report: RunReport) -> None:
        details = {name: value for name, value in vars(run_report).items() if value and name != "run"}
        if side_files := details.pop("side_files", None):
            details["heads"] = side_files
        if not details.keys() - {"step"}:
            self.ledger[run_report.run].step = run_report.step  # only for progress bars
            return
        self.record("news", **run_report.run._asdict(), **details)
        if run_report.checkpoint:
            self.retention.add(run_report.run.trial, run_report.checkpoint)

    def adopt(self, location: str, side_files: Sequence[str], trial: int, checkpoint: str) -> None:
        """Copies a checkpoint, so that its first owner is free to drop it."""
        for name in side_files:
            if not name.startswith(FROZEN):
                files.copy(files.join(files.parent(location), name), self.folder / beside(checkpoint, name))
            elif not files.exists(target := self.folder / beside(checkpoint, name)):
                files.copy(files.join(files.parent(files.parent(location)), name), target)
        files.copy(location, self.folder / checkpoint)
        if side_files:
            self.record("heads", checkpoint=checkpoint, heads=list(side_files))
        self.retention.add(trial, checkpoint)

    def commit(self) -> None:
        self.journal.flush()
        self.retention.prune()
        self.has_uncommitted = False
        if time.monotonic() > self.publish_at:
            self.publish()

    def commit_when_due(self) -> None:
        """Commits what is new. On object storage it does so at most once a second."""
        if self.has_uncommitted and self.journal.may_rewrite:
            self.commit()

    def publish(self) -> Result:
        """Writes the files that users read. All of them are derived from the journal."""
        began = time.monotonic()
        self.journal.seal()
        self.publish_tables()
        result = self.publish_summary()
        took = time.monotonic() - began
        self.publish_at = began + max(_PUBLISH_SECONDS, took / _MOST_TIME_ON_PUBLISHING)
        return result

    def publish_tables(self) -> None:
        files.write(self.folder / "trials.parquet", as_parquet(tables.trials_table(self.ledger, self.retention.kept)))
        files.write(self.folder / "metrics.parquet", as_parquet(tables.metrics_table(self.ledger)))

    def publish_summary(self) -> Result:
        result = summarise(self.folder, self.ledger)
        files.write(self.folder / SUMMARY, result.model_dump_json(indent=2).encode() + b"\n")
        return result
