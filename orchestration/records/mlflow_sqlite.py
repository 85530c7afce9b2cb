"""MLflow's SQLite store, written in SQL: many runs in one transaction, and without importing MLflow.

MLflow's client commits seven times for each short trial, which takes longer than training it on a GPU. This writes the
same rows, as a test shows, and only into a database whose tables are the ones that it knows.
"""

import functools
import importlib.metadata
import math
import sqlite3
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestration.data import files
from orchestration.data.fingerprints import cache_folder
from orchestration.errors import ExperimentError
from orchestration.records.mlflow_store import EXPERIMENT_TAGS, RUN_NAME, Point, StoredRun, WriteFile

_COLUMNS = {
    "experiments": "experiment_id name artifact_location lifecycle_stage creation_time last_update_time workspace",
    "experiment_tags": "key value experiment_id",
    "runs": "run_uuid name source_type source_name entry_point_name user_id status start_time end_time source_version "
    "lifecycle_stage artifact_uri experiment_id deleted_time",
    "tags": "key value run_uuid",
    "params": "key value run_uuid",
    "metrics": "key value timestamp run_uuid step is_nan",
    "latest_metrics": "key value timestamp step is_nan run_uuid",
}
_NEW_EXPERIMENT = "INSERT OR IGNORE INTO experiments VALUES (NULL, :name, :artifacts, 'active', :now, :now, 'default')"
_NEW_RUN = "INSERT INTO runs VALUES (?, ?, 'UNKNOWN', '', '', ?, 'RUNNING', ?, NULL, '', 'active', ?, ?, NULL)"
_LATEST_POINT = """
    INSERT INTO latest_metrics (key, step, timestamp, value, is_nan, run_uuid) VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE
    SET step = excluded.step, timestamp = excluded.timestamp, value = excluded.value, is_nan = excluded.is_nan
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)
"""
_POINT = "INSERT OR IGNORE INTO metrics (key, step, timestamp, value, is_nan, run_uuid) VALUES (?, ?, ?, ?, ?, ?)"
_TAGGED = """
    SELECT run_uuid FROM runs JOIN tags USING (run_uuid)
    WHERE experiment_id = ? AND lifecycle_stage = 'active' AND key = ? AND value = ?
"""
_LOCK_SECONDS = 60


class SqliteStore:
    threads = 1

    def __init__(self, path: Path, experiment_id: int, artifacts: str) -> None:
        self.path, self.experiment_id, self.artifacts = path, str(experiment_id), artifacts
        self.statements: list[tuple[str, list[tuple[Any, ...]]]] = []
        self.written_runs: set[str] = set()

    def runs_tagged(self, tag: str, value: str) -> Iterable[StoredRun]:
        with _transaction(self.path) as database:

            def select(columns: str, table: str) -> sqlite3.Cursor:
                query = f"SELECT run_uuid, {columns} FROM {table} WHERE run_uuid IN ({_TAGGED})"
                return database.execute(query, (self.experiment_id, tag, value))

            runs = {row[0]: StoredRun(self, *row) for row in select("artifact_uri, status, end_time", "runs")}
            for run_id, key, text in select("key, value", "tags"):
                runs[run_id].tags[key] = text
            for run_id, key, text in select("key, value", "params"):
                runs[run_id].params[key] = text
            for run_id, key, step in select("key, step", "latest_metrics"):
                runs[run_id].last_steps[key] = step
        return runs.values()

    def create_run(self, name: str, tags: dict[str, str], started: int) -> StoredRun:
        run_id, user = uuid.uuid4().hex, tags.get("mlflow.user", "unknown")
        run = StoredRun(self, run_id, f"{self.artifacts}/{run_id}/artifacts", tags=tags | {RUN_NAME: name})
        self._queue(run_id, _NEW_RUN, [(run_id, name, user, started, run.artifact_uri, self.experiment_id)])
        self.log(run_id, {}, [], run.tags)
        return run

    def log(self, run_id: str, params: dict[str, str], points: list[Point], tags: dict[str, str]) -> None:
        rows = [(key, step, when, *_as_stored(value), run_id) for key, value, when, step in points]
        self._queue(run_id, _POINT, rows)
        self._queue(run_id, _LATEST_POINT, {row[0]: row for row in sorted(rows)}.values())
        self._queue(run_id, "INSERT OR IGNORE INTO params VALUES (?, ?, ?)", [(*p, run_id) for p in params.items()])
        self._queue(run_id, "INSERT OR REPLACE INTO tags VALUES (?, ?, ?)", [(*t, run_id) for t in tags.items()])
        if name := tags.get(RUN_NAME):
            self._queue(run_id, "UPDATE runs SET name = ? WHERE run_uuid = ?", [(name, run_id)])

    def remove_tag(self, run_id: str, key: str) -> None:
        self._queue(run_id, "DELETE FROM tags WHERE key = ? AND run_uuid = ?", [(key, run_id)])

    def remove_params(self, run_id: str, names: Iterable[str]) -> bool:
        self._queue(run_id, "DELETE FROM params WHERE key = ? AND run_uuid = ?", [(key, run_id) for key in names])
        return True

    def set_status(self, run_id: str, status: str, ended: int | None) -> None:
        self._queue(run_id, "UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?", [(status, ended, run_id)])

    def upload(self, run: StoredRun, path: str, write: WriteFile) -> None:
        with files.drafting(str(Path.from_uri(run.artifact_uri) / path), durable=False) as file:
            write(file)

    def flush(self) -> None:
        statements, run_ids, self.statements, self.written_runs = self.statements, self.written_runs, [], set()
        if not statements:
            return
        with _transaction(self.path) as database:
            for statement, rows in statements:
                database.executemany(statement, rows)
            for run_id in run_ids:
                query = "SELECT 1 FROM runs WHERE run_uuid = ? AND lifecycle_stage = 'active'"
                if not database.execute(query, (run_id,)).fetchone():
                    raise ExperimentError(f"The run {run_id} isn't active any more.")

    def is_refusal(self, error: Exception) -> bool:
        return False

    def _queue(self, run_id: str, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
        self.statements.append((statement, list(rows)))
        self.written_runs.add(run_id)


def open_directly(path: Path, experiment: str, artifacts: str) -> SqliteStore | None:
    """None if MLflow's client is needed: for another version's tables, a deleted experiment or remote artifacts."""
    with _transaction(path) as database, closing(sqlite3.connect(":memory:")) as empty:
        empty.deserialize(_empty_database())
        if _columns(database) != _COLUMNS or _revision(database) != _revision(empty):
            return None
        now = int(time.time() * 1000)
        made = database.execute(_NEW_EXPERIMENT, {"name": experiment, "artifacts": artifacts, "now": now})
        if made.rowcount:
            tags = [(*tag, made.lastrowid) for tag in EXPERIMENT_TAGS.items()]
            database.executemany("INSERT INTO experiment_tags VALUES (?, ?, ?)", tags)
        query = "SELECT experiment_id, artifact_location, lifecycle_stage FROM experiments WHERE name = ?"
        number, location, stage = database.execute(f"{query} AND workspace = 'default'", (experiment,)).fetchone()
    is_usable = stage == "active" and location.startswith("file:///")
    return SqliteStore(path, number, location.rstrip("/")) if is_usable else None


def create_database(path: Path) -> None:
    """Creates it in one step. MLflow can't open a database whose migrations were cut short by a kill."""
    files.write(str(path), _empty_database())


@functools.cache
def _empty_database() -> bytes:
    """An empty database, as the installed MLflow makes it. That takes seconds, so it is cached."""
    kept = cache_folder() / f"mlflow-{importlib.metadata.version('mlflow')}.db"
    with suppress(OSError):
        return kept.read_bytes()
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as scratch:
        MlflowClient(f"sqlite:///{(draft := Path(scratch, 'draft.db'))}")
        with _transaction(draft) as database:  # the default experiment's would be in today's current folder
            database.execute("UPDATE experiments SET artifact_location = 'mlruns/0'")
        content = draft.read_bytes()
    with suppress(OSError):
        files.write(str(kept), content)
    return content


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, timeout=_LOCK_SECONDS, uri=True)) as database, database:
        database.execute("BEGIN IMMEDIATE")
        yield database


def _columns(database: sqlite3.Connection) -> dict[str, str]:
    query = "SELECT name FROM pragma_table_info(?)"
    return {table: " ".join(name for (name,) in database.execute(query, (table,))) for table in _COLUMNS}


def _revision(database: sqlite3.Connection) -> Any:
    return database.execute("SELECT version_num FROM alembic_version").fetchall()


def _as_stored(value: float) -> tuple[float, bool]:
    """A metric's value as SQL can hold it, and whether it stands for NaN. SQL has no NaN and no infinity."""
    if math.isfinite(value):
        return value, False
    return (0.0, True) if math.isnan(value) else (math.copysign(sys.float_info.max, value), False)
