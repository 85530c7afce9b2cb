"""`orchestrate sync` and `orchestrate ui`."""

import os
import sys

from orchestration.errors import ExperimentError
from orchestration.records import lock
from orchestration.records.folder import Folder, find_folder, storage_root
from orchestration.records.summary import MLFLOW_LINK, MlflowRun
from orchestration.records.tracking import MLFLOW_DEFAULTS, mirroring, tracking_uri_of


def sync_folder(name: str, storage: str | None) -> MlflowRun:
    return _sync(find_folder(name, storage_root(storage)))


def _sync(folder: Folder) -> MlflowRun:
    def fail(problem: str) -> None:
        raise ExperimentError(problem.partition("\nNothing is lost")[0])

    if not lock.is_held(folder):  # a running command has its own mirror
        with mirroring(folder, tracking_uri_of(folder), fail):
            pass
    return MlflowRun(**folder.read_json(MLFLOW_LINK))


def serve_ui(name: str, storage: str | None, port: int) -> None:
    folder = find_folder(name, storage_root(storage))
    link, uri = _sync(folder), tracking_uri_of(folder)
    if uri.startswith(("http", "databricks")):
        print(f"This experiment is on the MLflow server at {link.uri}, as run {link.run_id}.")
        return
    print(f"Open http://127.0.0.1:{port} and choose '{folder.manifest['name']}'. Ctrl-C ends the server.", flush=True)
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [*command, "--no-serve-artifacts"], MLFLOW_DEFAULTS | os.environ | settings)
