"""Catches a trainable's own calls to MLflow, which would otherwise make a stray run or a stray store.

They go to a scratch store on the same machine, and from there by way of the folder to the trial's run. So they too
outlast an outage, and need no server that the workers can reach.
"""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from orchestration.config.source import Source
from orchestration.credentials import redacted, scrubbed
from orchestration.patching import environment, replaced
from orchestration.records.tracking import MLFLOW_DEFAULTS

Take = Callable[[bool], dict[str, bytes]]


def inbox_for(source: Source) -> Callable[[], AbstractContextManager[Take]]:
    return _scratch_run if "mlflow" in source.imports() else lambda: nullcontext(lambda is_saving: {})


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="orchestration-")


@contextmanager
def _scratch_run() -> Iterator[Take]:
    home = Path(_scratch().name, "files")
    with environment(MLFLOW_DEFAULTS | {"MLFLOW_LOGGING_LEVEL": "WARNING"} | os.environ):
        import mlflow

        # The default would make a database in the current folder just to be asked for.
        earlier = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        mlflow.set_tracking_uri(f"sqlite:///{home.parent}/scratch.db")
        client = mlflow.MlflowClient()
        known = client.get_experiment_by_name("trials")
        experiment = known.experiment_id if known else client.create_experiment("trials", home.as_uri())
        run_id = client.create_run(experiment).info.run_id
        artifacts = home / run_id / "artifacts"

        def name_of(path: Path) -> str:
            """MLflow keeps logged models, and the files of nested runs, apart from the run's own."""
            is_own = path.is_relative_to(artifacts)
            return ("" if is_own else "logged/") + path.relative_to(artifacts if is_own else home).as_posix()

        def take(is_saving: bool) -> dict[str, bytes]:
            paths = [path for path in home.rglob("*") if path.is_file()]
            found = {name_of(path): path.read_bytes() for path in paths}
            for path in paths:
                path.unlink()
            if is_saving and ((data := client.get_run(run_id).data).params or data.metrics or len(data.tags) > 1):
                histories = {name: client.get_metric_history(run_id, name) for name in data.metrics}
                points = {name: [[point.step, point.value] for point in histories[name]] for name in histories}
                logged = {"params": data.params, "tags": data.tags, "metrics": points}
                found[f"logged/{run_id}.json"] = redacted(json.dumps(scrubbed(logged))).encode()
            return found

        # An experiment that the user has set is in another store, and MLflow has no public way to set it aside.
        in_scratch = replaced(mlflow.tracking.fluent, "_active_experiment_id", experiment)
        try:
            with in_scratch, mlflow.start_run(run_id, nested=True):
                yield take
        finally:
            shutil.rmtree(home, ignore_errors=True)
            mlflow.set_tracking_uri(earlier)  # type: ignore[arg-type]
