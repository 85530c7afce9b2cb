"""Any MLflow store, through MLflow's own client."""

import os
import posixpath
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request

from orchestration.records.mlflow_store import EXPERIMENT_TAGS, Point, StoredRun, WriteFile

_UPLOAD_SECONDS, _SLOWEST_BYTES_A_SECOND = 300, 2**20
_timeouts = [MLFLOW_HTTP_REQUEST_TIMEOUT.get()]
_timeouts_lock = threading.Lock()


class ClientStore:
    def __init__(self, uri: str, experiment: str, artifacts: str | None) -> None:
        self.client = MlflowClient(uri)
        self.threads = 8 if uri.startswith(("http", "databricks")) else 1  # a server's answers are mostly waiting
        if uri.startswith("databricks") and not experiment.startswith("/"):
            experiment = f"{_databricks_folder(uri)}/{experiment}"
        self.experiment_id = self._find_or_make(experiment, artifacts)

    def runs_tagged(self, tag: str, value: str) -> Iterator[StoredRun]:
        condition, token = f"tags.`{tag}` = '{value}'", None
        while True:
            page = self.client.search_runs([self.experiment_id], condition, ViewType.ACTIVE_ONLY, page_token=token)
            yield from map(self._stored, page)
            if not (token := page.token):
                return

    def create_run(self, name: str, tags: dict[str, str], started: int) -> StoredRun:
        return self._stored(self.client.create_run(self.experiment_id, started, tags, name))

    def log(self, run_id: str, params: dict[str, str], points: list[Point], tags: dict[str, str]) -> None:
        self.client.log_batch(  # it splits them, in order, to fit
            run_id,
            [Metric(*point) for point in points],
            [Param(*pair) for pair in params.items()],
            [RunTag(*pair) for pair in tags.items()],
        )

    def remove_tag(self, run_id: str, key: str) -> None:
        self.client.delete_tag(run_id, key)

    def remove_params(self, run_id: str, names: Iterable[str]) -> bool:
        return False

    def set_status(self, run_id: str, status: str, ended: int | None) -> None:
        if status == "RUNNING":
            self.client.update_run(run_id, status)
        else:
            self.client.set_terminated(run_id, status, ended)

    def upload(self, run: StoredRun, path: str, write: WriteFile) -> None:
        folder, name = posixpath.split(path)
        with tempfile.TemporaryDirectory() as scratch:
            with (draft := Path(scratch, name)).open("wb") as file:
                write(file)
            with time_to_upload(draft.stat().st_size):
                self.client.log_artifact(run.id, str(draft), folder or None)

    def flush(self) -> None:
        """Nothing is held back."""

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, MlflowException) and error.get_http_status_code() < 500

    def _stored(self, run: Run) -> StoredRun:
        info, data = run.info, run.data
        last_steps = {metric.key: metric.step for metric in data.to_proto().metrics}
        return StoredRun(
            self, info.run_id, info.artifact_uri, info.status, info.end_time, data.tags, data.params, last_steps
        )

    def _find_or_make(self, name: str, artifacts: str | None) -> str:
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            try:
                return self.client.create_experiment(name, artifacts, EXPERIMENT_TAGS)
            except MlflowException:  # another command may have just made it
                if (experiment := self.client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id


@contextmanager
def time_to_upload(size: int) -> Iterator[None]:
    """A server answers only once it has stored the whole file. MLflow has one timeout for all of a process's calls."""
    seconds = _UPLOAD_SECONDS + size // _SLOWEST_BYTES_A_SECOND
    with _timeouts_lock:
        _timeouts.append(seconds)
        os.environ[MLFLOW_HTTP_REQUEST_TIMEOUT.name] = str(max(_timeouts))
    try:
        yield
    finally:
        with _timeouts_lock:
            _timeouts.remove(seconds)
            os.environ[MLFLOW_HTTP_REQUEST_TIMEOUT.name] = str(max(_timeouts))


def _databricks_folder(uri: str) -> str:
    """The user's home in the workspace; or the shared folder, for a token that may not ask whose it is."""
    answer = http_request(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    if answer.status_code in (400, 403, 404):
        return "/Shared"
    answer.raise_for_status()
    return f"/Users/{answer.json()['userName']}"
