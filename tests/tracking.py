"""Reading MLflow back."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from mlflow import MlflowClient
from support import answers, end, history, trials, wait_until

STATUS = {"finished": "FINISHED", "pruned": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


@contextmanager
def mlflow_server(port, folder=None, host="127.0.0.1"):
    arguments = f"server --host {host} --port {port} --workers 1 --backend-store-uri sqlite:///server.db"
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder}
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment |= {"MLFLOW_SERVER_ALLOWED_HOSTS": f"{host}:*"}
    server = subprocess.Popen([sys.executable, "-m", "mlflow", *arguments.split()], env=environment, **options)
    try:
        wait_until(lambda: answers(f"http://{host}:{port}/health"))
        yield
    finally:
        end(server)


def runs_of(result):
    """The client, the parent run, and the child runs by trial."""
    client = MlflowClient(result.mlflow.uri)
    parent = client.get_run(result.mlflow.run_id)
    children = client.search_runs([parent.info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    by_trial = {int(child.data.tags["orchestration.trial"]): child for child in children}
    assert len(by_trial) == len(children)
    return client, parent, by_trial


def assert_mirrored(result, tolerance=0.0):
    """One run for each trial, in its true state, with each of its points once."""
    client, parent, children = runs_of(result)
    assert parent.info.status == STATUS[result.state]
    assert len(client.search_runs([parent.info.experiment_id])) == len(children) + 1
    for trial in trials(result):
        mirrored = children[trial["trial"]] if "sweep-" in result.folder else parent
        assert (mirrored.info.status, mirrored.data.tags["orchestration.state"]) == (
            STATUS[trial["state"]],
            trial["state"],
        )
        points = [
            ((point.step, name), point.value)
            for name in mirrored.data.metrics
            if not name.startswith(("best/", "params/"))
            for point in client.get_metric_history(mirrored.info.run_id, name)
        ]
        assert len(dict(points)) == len(points)
        assert dict(points) == pytest.approx(history(result, trial["trial"]), rel=tolerance, abs=tolerance)
