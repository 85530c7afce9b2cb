"""`orchestrate sync` and `orchestrate ui`."""

import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from orchestration.console.terminal import echo, warn
from orchestration.data.files import without_credentials
from orchestration.errors import ExperimentError, InputError
from orchestration.records import lock
from orchestration.records.folder import Folder, find_folder, storage_root
from orchestration.records.summary import MLFLOW_LINK, MlflowRun
from orchestration.records.tracking import MLFLOW_DEFAULTS, mirroring, tracking_uri_of


def sync_folder(name: str, storage: str | None) -> MlflowRun:
    def fail(problem: str) -> None:
        raise ExperimentError(problem.partition("\nNothing is lost")[0])

    return MlflowRun(**_sync(find_folder(name, storage_root(storage)), fail))


def _sync(folder: Folder, on_problem: Callable[[str], None]) -> dict[str, Any]:
    if not lock.is_held(folder):  # a running command has its own mirror
        with mirroring(folder, tracking_uri_of(folder), on_problem):
            pass
    return folder.read_json(MLFLOW_LINK)


def _runs_page(server: str, experiment: str | None) -> str:
    """Without the workflow's type, MLflow shows its page for traces. A command that has just begun has no id yet."""
    page = f"experiments/{experiment}/runs" if experiment else "experiments"
    return f"{server.rstrip('/')}/#/{page}?workflowType=machine_learning"


def serve_ui(name: str, storage: str | None, port: int) -> None:
    folder = find_folder(name, storage_root(storage))
    link, uri = _sync(folder, warn), tracking_uri_of(folder)
    experiment = link.get("experiment_id")
    if uri.startswith("databricks"):
        echo(f"This experiment is on Databricks, as run {link.get('run_id')} of experiment {experiment}.")
        return
    if uri.startswith("http"):
        echo(f"Open {_runs_page(without_credentials(uri), experiment)}")
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:  # the link would lead to whatever has the port
        raise InputError(f"Can't serve on port {port}: {error}. Choose another --port.") from None
    echo(f"Open {_runs_page(f'http://127.0.0.1:{port}', experiment)}")
    echo("The server takes a few seconds to start. Ctrl-C ends it.")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    # Its start-up lines offer the bare address, which leads to the page for traces.
    command += ["--no-serve-artifacts", "--uvicorn-opts", "--log-level warning"]
    os.execve(sys.executable, command, MLFLOW_DEFAULTS | os.environ | settings)
