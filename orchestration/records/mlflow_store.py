"""An MLflow experiment and its runs, within MLflow's limits. A run is sent only what it doesn't have yet."""

import json
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.messages import Row
from orchestration.records.tracking import sqlite_file

_MAX_KEY, _MAX_VALUE = 250, 5000


class StoredRun:
    def __init__(self, client: MlflowClient, run: Run) -> None:
        self.client, self.id, self.status = client, run.info.run_id, run.info.status
        self.tags, self.params = dict(run.data.tags), set(run.data.params)
        self.last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def log(self, params: Mapping[str, Any] = {}, rows: Sequence[Row] = (), tags: Mapping[str, Any] = {}) -> None:
        new_params = [Param(_key(key), _text(value)) for key, value in params.items() if _key(key) not in self.params]
        wanted = _tag_texts(tags)
        new_tags = [RunTag(key, value) for key, value in wanted.items() if self.tags.get(key) != value]
        metrics = [
            Metric(key, value, int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.metrics.items()
            if row.step > self.last_steps.get(key := _key(name), -1)
        ]
        if metrics or new_params or new_tags:
            self.client.log_batch(self.id, metrics, new_params, new_tags)  # it splits them, in order, to fit
        self.last_steps |= {metric.key: metric.step for metric in metrics}
        self.params |= set(map(_key, params))
        self.tags |= wanted

    def remove_tag(self, key: str) -> None:
        self.client.delete_tag(self.id, key)
        del self.tags[key]

    def log_text(self, text: str, name: str) -> None:
        self.client.log_text(self.id, text, name)

    def log_file(self, path: Path, folder: str) -> None:
        self.client.log_artifact(self.id, str(path), folder or None)

    def set_status(self, status: str, ended: float | None) -> None:
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status, int((ended or time.time()) * 1000))
        self.status = status


class StoredExperiment:
    def __init__(self, uri: str, name: str) -> None:
        if database := sqlite_file(uri):
            database.parent.mkdir(parents=True, exist_ok=True)
        # Left to itself, a database store would put artifacts in the current folder.
        home = database.parent if database else Path.home() / ".orchestration"
        is_database = re.match(r"sqlite|postgresql|mysql|mssql", uri)
        # Two commands that make one store at once would trip over each other's migrations.
        with FileLock(f"{database}.lock") if database else nullcontext():
            if database and not database.exists():
                _create_database(database)
            self.client = MlflowClient(uri)
            self.id = self._find_or_make(name, (home / "mlflow-artifacts" / name).as_uri() if is_database else None)

    def runs_tagged(self, tag: str, value: str) -> Iterator[StoredRun]:
        condition, token = f"tags.`{tag}` = '{value}'", None
        while True:
            page = self.client.search_runs([self.id], condition, ViewType.ACTIVE_ONLY, 1000, page_token=token)
            yield from (StoredRun(self.client, run) for run in page)
            if not (token := page.token):
                return

    def create_run(self, name: str, tags: Mapping[str, Any], started: float) -> StoredRun:
        return StoredRun(self.client, self.client.create_run(self.id, int(started * 1000), _tag_texts(tags), name))

    def _find_or_make(self, name: str, artifacts: str | None) -> str:
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            try:
                return self.client.create_experiment(name, artifacts)
            except MlflowException:  # another command may have just made it
                if (experiment := self.client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id


def _create_database(path: Path) -> None:
    """All at once: MLflow can't open one whose migrations were cut short by a kill."""
    with tempfile.TemporaryDirectory() as scratch:
        MlflowClient(f"sqlite:///{scratch}/draft.db")
        with closing(sqlite3.connect(f"{scratch}/draft.db")) as draft:
            files.write(str(path), draft.serialize())


def _key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a suffix, so that no two become one."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    safe = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    return safe if safe == name and len(name) <= _MAX_KEY else f"{safe[: _MAX_KEY - 7]}-{digest(name)[:6]}"


def _tag_texts(tags: Mapping[str, Any]) -> dict[str, str]:
    return {_key(key): _text(value) for key, value in tags.items() if value is not None}


def _text(value: Any) -> str:
    text = files.without_credentials(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= _MAX_VALUE else "..." + text[3 - _MAX_VALUE :]
