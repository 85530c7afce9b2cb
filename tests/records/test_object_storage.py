"""Results and data on a real S3 server."""

import json
import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from stores import SECRET, s3_server
from support import as_arguments, command, history, result_of, run, search, sweep, wait_until
from tracking import runs_of

import orchestration
from orchestration import InputError
from orchestration.data import files
from orchestration.errors import ExperimentError
from orchestration.records import lock
from orchestration.records.folder import Folder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(offline_environment):
    with s3_server() as store:
        yield store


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
    folder.write_json("manifest.json", {})
    with store.files.open_output_stream("bucket/slept/.claims/old.json") as file:
        file.write(json.dumps({"host": "another", "pid": 1, "time": time.time() - 28}).encode())
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 1000)
    with lock.hold(folder) as require_first:
        monkeypatch.setattr(lock, "_STALE_SECONDS", 0)
        with lock.hold(folder) as require_second:
            require_second()
            with pytest.raises(ExperimentError, match="took over"):
                require_first()


def test_no_journal_file_is_written_twice_in_a_second(toy, store, monkeypatch):
    """Google Cloud Storage refuses that."""
    writes, write = defaultdict(list), files.write

    def noting(location, *rest, **options):
        writes[files.name_of(location)].append(time.monotonic())
        write(location, *rest, **options)

    overrides = search({"seed": [0, 1, 2]}) | {"trainer.epochs": 12, "model.pause": 0.005}
    expected = sweep(toy, overrides | {"model.pause": 0})
    monkeypatch.setattr(files, "write", noting)
    sweep(toy, overrides | {"storage": store.uri("paced")})
    store.download("paced", "copy")

    segments = [times for name, times in writes.items() if name.endswith(".jsonl")]
    assert min(later - earlier for times in segments for earlier, later in pairwise(times)) > 1
    assert len(segments) < 12, "reports should share a write"
    assert history(result_of("status", "toy", "--storage", "copy")) == history(expected)
