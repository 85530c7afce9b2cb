"""Results and data on a real S3 server."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from support import as_arguments, command, free_port, history, result_of, run, search, sweep, wait_until
from tracking import runs_of

import orchestration
from orchestration import InputError
from orchestration.errors import ExperimentError
from orchestration.records import lock
from orchestration.records.folder import Folder

SECRET = "hunter2"


class Store:
    def __init__(self, port):
        self.options = f"?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        self.files = fs.FileSystem.from_uri(self.uri("") + "&allow_bucket_creation=true")[0]

    def uri(self, path):
        return f"s3://someone:{SECRET}@bucket/{path}{self.options}"

    def is_up(self):
        try:
            return self.files.create_dir("bucket") is None
        except OSError:
            return False

    def download(self, path, destination):
        for entry in self.files.get_file_info(fs.FileSelector(f"bucket/{path}", recursive=True)):
            if entry.is_file:
                (copy := Path(destination, entry.path.removeprefix(f"bucket/{path}/"))).parent.mkdir(
                    parents=True, exist_ok=True
                )
                copy.write_bytes(self.files.open_input_file(entry.path).read())


@pytest.fixture(scope="module")
def store(offline_environment):
    port, quiet = free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], **quiet) as server:
        try:
            wait_until((store := Store(port)).is_up)
            yield store
        finally:
            server.kill()


def test_a_killed_sweep_resumes_on_ray_from_another_folder_with_nothing_local(toy, store, strike, monkeypatch):
    overrides = search({"optimizer.lr": [0.1, 0.01, 0.001]}) | {"model.dropout": 0.2, "checkpoint.keep": 1}
    expected = sweep(toy, overrides | {"storage": "local"})
    arguments = as_arguments(overrides | {"storage": store.uri("my runs"), "mlflow.enabled": True})
    strike(45, "SIGKILL")
    killed = command("sweep", toy, "--local", *arguments, status=-9)
    assert result_of("status", "toy", "--storage", store.uri("my runs")).state == "stopped"

    monkeypatch.chdir(shutil.copytree(toy.parent, Path("elsewhere").absolute()))
    machine = {"HOME": str(Path.cwd() / "home"), "XDG_CACHE_HOME": str(Path.cwd() / "cache")}
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    done = command("sweep", "toy.yaml", *arguments, "--json")
    result = orchestration.Result.model_validate_json(done.stdout)
    store.download("my runs", "copy")
    copy = result_of("status", "toy", "--storage", "copy")

    assert history(copy) == history(expected)
    assert "Carrying on" in done.stderr
    assert len({path.parent for path in Path("copy").rglob("*.pt")}) == 1
    assert result.best.checkpoint.endswith(f".pt{store.options}")
    assert result.mlflow.uri == f"sqlite:///{machine['HOME']}/.orchestration/mlflow.db"
    assert [child.info.status for child in runs_of(result)[2].values()] == ["FINISHED"] * 3
    written = [path.read_bytes() for name in ("copy", "home") for path in Path(name).rglob("*") if path.is_file()]
    assert not any(
        SECRET.encode() in content for content in [*written, (killed.stdout + done.stdout + done.stderr).encode()]
    )


def test_data_and_predictions_may_be_objects_too(store):
    rows = "a,class\n" + "".join(f"{row},{int(row > 20)}\n" for row in range(40))
    Path("table.csv").write_text(rows)
    with store.files.open_output_stream("bucket/table.csv") as file:
        file.write(rows.encode())
    overrides = {"mlflow.enabled": False, "trainer.epochs": 2}
    local = run("htru2", overrides | {"data.path": "table.csv"})
    remote = run("htru2", overrides | {"data.path": store.uri("table.csv"), "storage": store.uri("tables")})
    assert (remote.best.metrics, Path(local.folder).name in remote.folder) == (local.best.metrics, True)

    where = {"storage": store.uri("tables")}
    assert orchestration.evaluate("htru2", {"data.path": store.uri("table.csv")}, **where).metrics == local.best.metrics
    orchestration.predict("htru2", store.uri("table.csv"), store.uri("out.parquet"), **where)
    orchestration.predict(local.folder, "table.csv", "out.parquet")
    assert pq.read_table("bucket/out.parquet", filesystem=store.files) == pq.read_table("out.parquet")
    with pytest.raises(InputError, match="has credentials"):
        sweep("htru2", overrides | {"search.space.data.path": [store.uri("table.csv")]})


def test_of_commands_that_start_together_one_holds_the_folder(store):
    folder, outcomes = Folder(store.uri("contested")), []

    def contend(_):
        try:
            with lock.hold(folder):
                outcomes.append("held")
                wait_until(lambda: len(outcomes) == 4)
        except Exception as error:
            outcomes.append("refused" if "in use by process" in str(error) else error)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(4)))
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]
    assert not lock.is_held(folder)


def test_a_dead_holder_elsewhere_does_not_block_and_one_that_was_asleep_cannot_write(store, monkeypatch):
    folder = Folder(store.uri("slept"))
    with store.files.open_output_stream("bucket/slept/.claims/old.json") as file:
        file.write(json.dumps({"host": "another", "pid": 1, "time": time.time() - 28}).encode())
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 1000)
    with lock.hold(folder) as require_first:
        monkeypatch.setattr(lock, "_STALE_SECONDS", 0)
        with lock.hold(folder) as require_second:
            require_second()
            with pytest.raises(ExperimentError, match="took over"):
                require_first()
