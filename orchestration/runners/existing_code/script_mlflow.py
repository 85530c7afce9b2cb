"""A scratch MLflow store for one run of a command. What the script logs there is passed on to its trial's run."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from orchestration.records import mlflow_sqlite
from orchestration.records.tracking import MLFLOW_DEFAULTS


class ScriptStore:
    def __init__(self, scratch: Path) -> None:
        self.path, self.root = scratch / "mlflow.db", scratch / "artifacts"
        self.last_row = 0
        mlflow_sqlite.create_database(self.path)
        self._query("UPDATE experiments SET artifact_location = ?", f"{self.root}/0")

    @property
    def environment(self) -> dict[str, str | None]:
        stale = dict.fromkeys(["MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"])
        place = {"MLFLOW_TRACKING_URI": f"sqlite:///{self.path}", "_MLFLOW_SERVER_ARTIFACT_ROOT": str(self.root)}
        return {**stale, **MLFLOW_DEFAULTS, **place}

    def new_metrics(self) -> Iterator[dict[str, float]]:
        """One for each point, in the order that they were logged."""
        query = "SELECT rowid, key, value, is_nan FROM metrics WHERE rowid > ? ORDER BY rowid"
        with suppress(sqlite3.OperationalError):  # the script holds a lock; the next call gets them
            for self.last_row, name, value, is_nan in self._query(query, self.last_row):  # noqa: B020
                yield {name: math.nan if is_nan else math.copysign(math.inf, value) if abs(value) > 1e308 else value}

    def params_and_tags(self) -> dict[str, dict[str, str]]:
        tags = self._query("SELECT key, value FROM tags WHERE key NOT LIKE 'mlflow.%'")
        return {"params": dict(self._query("SELECT key, value FROM params")), "tags": dict(tags)}

    def artifacts(self) -> dict[str, bytes]:
        """A run's files keep their own names. Logged models go under `models/`."""
        found = {}
        for path in filter(Path.is_file, self.root.rglob("*")):
            _, owner, *rest = path.relative_to(self.root).parts
            found["/".join([owner, *rest] if owner == "models" else rest[1:])] = path.read_bytes()
        return found

    def _query(self, statement: str, *values: Any) -> list[Any]:
        with closing(sqlite3.connect(self.path)) as database, database:
            return database.execute(statement, values).fetchall()
