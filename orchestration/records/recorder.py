"""The one writer of an experiment folder's history and results."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from orchestration.data import files
from orchestration.data.outputs import as_parquet
from orchestration.messages import News, beside
from orchestration.records import tables
from orchestration.records.damage import open_history
from orchestration.records.folder import Folder
from orchestration.records.journal import SUMMARY, JournalWriter
from orchestration.records.retention import Retention
from orchestration.records.summary import Result, summarise

_PUBLISH_SECONDS = 5.0
_MOST_TIME_ON_PUBLISHING = 0.02


class Recorder:
    def __init__(self, folder: Folder, keep: int, require_lock: Callable[[], None]) -> None:
        self.folder = folder
        history, self.ledger, self.repair = open_history(folder)
        self.journal = JournalWriter(history, require_lock)
        self.retention = Retention(folder, self.ledger, keep)
        self.publish_at = 0.0

    def record(self, event: str, **details: Any) -> None:
        entry = {"event": event, "time": time.time(), **details}
        self.ledger.apply(entry)
        self.journal.append(entry)

    def record_news(self, news: News) -> None:
        details = {name: value for name, value in vars(news).items() if value and name != "run"}
        if not details.keys() - {"step"}:
            self.ledger[news.run].step = news.step  # only for progress bars
            return
        self.record("news", **news.run._asdict(), **details)
        if news.checkpoint:
            self.retention.add(news.run.trial, news.checkpoint)

    def adopt(self, location: str, heads: Sequence[str], trial: int, checkpoint: str) -> None:
        """Copies a checkpoint, so that its first owner is free to drop it."""
        for name in heads:
            files.write(self.folder / beside(checkpoint, name), files.read(files.join(files.parent(location), name)))
        files.write(self.folder / checkpoint, files.read(location))
        if heads:
            self.record("heads", checkpoint=checkpoint, heads=list(heads))
        self.retention.add(trial, checkpoint)

    def commit(self) -> None:
        self.journal.flush()
        self.retention.prune()
        if time.monotonic() > self.publish_at:
            self.publish()

    def commit_when_due(self) -> None:
        """For reports, which come often. On object storage, those of one second go together."""
        if self.journal.may_rewrite:
            self.commit()

    def publish(self) -> Result:
        """Writes the files that users read. All of them are derived from the journal."""
        began = time.monotonic()
        self.journal.seal()
        files.write(self.folder / "trials.parquet", as_parquet(tables.trials_table(self.ledger, self.retention.kept)))
        files.write(self.folder / "metrics.parquet", as_parquet(tables.metrics_table(self.ledger)))
        result = self.publish_summary()
        took = time.monotonic() - began
        self.publish_at = began + max(_PUBLISH_SECONDS, took / _MOST_TIME_ON_PUBLISHING)
        return result

    def publish_summary(self) -> Result:
        result = summarise(self.folder, self.ledger)
        files.write(self.folder / SUMMARY, result.model_dump_json(indent=2).encode() + b"\n")
        return result
