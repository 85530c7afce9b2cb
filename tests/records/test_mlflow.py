"""MLflow mirrors the folder."""

import os
import sqlite3
import subprocess
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow import MlflowClient
from ruamel.yaml import YAML
from support import (
    command,
    end,
    free_port,
    history,
    journal,
    result_of,
    run,
    scripted,
    start,
    sweep,
    wait_until,
)
from tracking import assert_mirrored, mlflow_server, runs_of

from orchestration.errors import ExperimentError
from orchestration.records.folder import Folder
from orchestration.records.mirror import Mirror
from orchestration.records.summary import MlflowRun
from orchestration.records.tracking import tracking_uri

ON = {"mlflow.enabled": True}


@pytest.mark.slow
def test_a_sweep_is_a_parent_with_a_child_for_each_trial(toy):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", toy.parent]
    for step in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    space = {"optimizer.lr": [0.03, 0.00001], "model.fail_at": [999, 25, 998]}
    odd = {"tags": {"who?": "a 'b' %c", "../x": "y" * 9000}, "model.free": {"é[0]": 1}}
    result = sweep(toy, ON | odd | {"search": {"space": space, "scheduler": "asha"}, "data.test_rows": 9})
    assert result.trials.model_dump() == {"finished": 2, "pruned": 3, "failed": 1}
    assert_mirrored(result)

    client, parent, children = runs_of(result)
    best = children[result.best.trial]
    assert best.data.params.items() >= {"optimizer.lr": "0.03", "parameter_count": "146", "model.width": "16"}.items()
    assert best.data.tags["mlflow.source.git.commit"] == commit
    assert f"torch=={torch.__version__.partition('+')[0]}" in best.data.tags["versions"]
    assert best.data.tags["data_fingerprint"] == torch.load(result.best.checkpoint)["data_fingerprint"]
    assert "a 'b' %c" in parent.data.tags.values()
    assert "the user's own mistake" in children[2].data.tags["orchestration.error"]
    assert parent.data.metrics == result.best.metrics
    resolved = YAML().load(Path(client.download_artifacts(children[1].info.run_id, "experiment.yaml", ".")))
    assert resolved["optimizer"]["lr"] == 0.00001
    uploaded = torch.load(client.download_artifacts(parent.info.run_id, "checkpoints/best.pt", "."))
    torch.testing.assert_close(uploaded["model"], torch.load(result.best.checkpoint)["model"], rtol=0, atol=0)
    assert len(list(Path("runs/mlflow-artifacts").rglob("*.pt"))) == 1
    assert not Path("mlruns").exists()


@pytest.mark.slow
def test_a_killed_run_shows_as_killed_and_its_resume_adds_each_point_once(toy, strike):
    overrides = ["mlflow.enabled=true", "trainer.log_every=1 step", "model.pause=0.07", "trainer.steps=40"]
    strike(39, "SIGKILL")
    command("run", toy, "--local", *overrides, status=-9)
    assert any(row[0] > 20 for event in journal() for row in event.get("rows", []))
    command("sync", "toy")
    assert runs_of(result_of("status", "toy"))[1].info.status == "KILLED"
    assert_mirrored(run(toy, overrides))


@pytest.mark.slow
def test_training_outlasts_a_tracking_outage_and_sync_catches_up(toy, capsys, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://someone:hunter2@127.0.0.1:{port}")
    overrides = ["mlflow.enabled=true", "model.pause=0.03", "search.space.seed=[0, 1, 2, 3]"]
    early = sweep(
        toy, [*overrides, "search.algorithm=grid", "search.trials=1", "mlflow.uri=" + os.environ["MLFLOW_TRACKING_URI"]]
    )
    said = capsys.readouterr()
    assert (early.state, early.mlflow.run_id) == ("finished", None)
    assert "orchestrate sync" in said.err

    with mlflow_server(port):
        sweeping = start("sweep", toy, "--local", *overrides)
        link = Path(early.folder, "mlflow.json")
        wait_until(lambda: "null" not in link.read_text())
    output = sweeping.communicate()[0]
    assert sweeping.returncode == 0
    with mlflow_server(port):
        command("sync", "toy")
        assert_mirrored(result_of("status", "toy"))
    written = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*written, (said.out + said.err + output).encode()])


@pytest.mark.parametrize("variable", [None, "sqlite:///relative.db"])
def test_the_store_is_beside_the_results_unless_one_is_named(toy, monkeypatch, variable):
    if variable:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", variable)
    expected = Path("relative.db" if variable else "runs/mlflow.db").absolute()
    assert run(toy, ON).mlflow.uri == f"sqlite:///{expected}"
    assert expected.exists()


@pytest.mark.slow
def test_a_new_store_appears_whole_so_that_a_kill_cannot_leave_half_of_one(toy):
    def tables():
        return (
            sqlite3.connect("file:runs/mlflow.db?mode=ro", uri=True)
            .execute("SELECT name FROM sqlite_master")
            .fetchall()
        )

    with start("run", toy, "mlflow.enabled=true", "--local") as running:
        wait_until(Path("runs/mlflow.db").exists)
        at_first = tables()
        running.communicate()
    assert at_first == tables()
    assert ("metrics",) in at_first


@pytest.mark.slow
def test_status_corrects_runs_whose_command_died_with_its_mirror(toy):
    running = start("run", toy, "--local", "mlflow.enabled=true", "model.pause=1")
    wait_until(lambda: any('"is_live": true' in link.read_text() for link in Path("runs").glob("*/*/mlflow.json")))
    end(running)
    assert runs_of(result_of("status", "toy"))[1].info.status == "KILLED"


@pytest.mark.slow
def test_artifacts_from_a_worker_reach_that_trials_run_and_no_other_store(toy):
    result = result_of(
        "sweep",
        toy,
        "trainable=project/logging_toy.py:Logging",
        "mlflow.enabled=true",
        "search.space.model.width=[3, 4]",
    )
    client, _, children = runs_of(result)
    for trial, width in enumerate([3, 4]):
        artifacts = Path(client.download_artifacts(children[trial].info.run_id, ""))
        assert (artifacts / "notes/ours.txt").read_text() == f"ours {width}"
        assert (artifacts / "theirs.txt").read_text() == f"theirs {width}"
        assert '"aside": [[0, 7.0]]' in next(artifacts.glob("logged/*.json")).read_text()
    assert_mirrored(result)
    assert sorted(path.name for path in Path().iterdir()) == ["project", "runs"]


@pytest.mark.slow
def test_any_name_and_value_is_recorded_while_a_reader_polls_the_store(toy):
    code = toy.with_suffix(".py")
    names = ["top-1 %", "top-1 $", "../up", "é" * 300]
    code.write_text(
        code.read_text().replace('log={"row": rows.float().mean()}', f"log=dict.fromkeys({names}, float('inf'))")
    )
    arguments = [
        "mlflow.enabled=true",
        "trainer.steps=2",
        "search.space.seed={int: [0, 15]}",
        "model.free={'a:b': [{c: null}]}",
    ]
    with start("sweep", toy, "--local", *arguments, stdout=subprocess.DEVNULL) as sweeping:
        wait_until(lambda: any('"is_live"' in link.read_text() for link in Path("runs").glob("*/*/mlflow.json")))
        while sweeping.poll() is None:
            MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}").search_runs(["1"])
    result = result_of("status", "toy")
    client, _, children = runs_of(result)
    for trial, child in children.items():
        logged = [name for name in child.data.metrics if not name.startswith("best/")]
        assert sum(len(client.get_metric_history(child.info.run_id, name)) for name in logged) == len(
            history(result, trial)
        )
        assert '[{"c": null}]' in child.data.params.values()
    assert len(children) == 16


def test_a_folder_from_someone_else_cannot_have_files_outside_it_uploaded(toy):
    result = run(toy)
    Path("secret").write_text("private")
    for name in ("code/packages.txt", result.best.checkpoint):
        Path(result.folder, name).unlink()
        Path(result.folder, name).symlink_to(Path("secret").absolute())
    command("sync", "toy")
    assert [path.name for path in Path("runs/mlflow-artifacts").rglob("*") if path.is_file()] == ["experiment.yaml"]


def test_runs_follow_a_failure_its_retry_a_new_winner_and_a_deletion(toy):
    def synced(result):
        mirror.sync(writer_is_gone=True)
        result.mlflow = MlflowRun(uri=mirror.uri, run_id=mirror.parent.id)
        assert_mirrored(result)
        return runs_of(result)

    code, flaw = toy.with_suffix(".py"), "update.step == 1 and self.settings.free['offset'] == 1"
    sound = code.read_text()
    code.write_text(sound.replace("update.step == self.settings.fail_at", flaw))
    overrides = scripted([0, 0], [3, 1, 2]) | {"tags": {"mlflow.runName": "mine"}}
    first, home = sweep(toy, overrides), Path("what? 50%41").absolute()
    mirror = Mirror(Folder(first.folder), tracking_uri(None, Path(), str(home)))
    for result in (first, None):
        client, parent, children = synced(result or sweep(toy, overrides, retry_failed=True))
        assert "the user's own mistake" in children[1].data.tags["orchestration.error"]
    assert (parent.info.run_name, parent.data.metrics) == ("mine", {"val/loss": 2})
    assert parent.data.params["actors.count"] == "2"

    code.write_text(sound)
    mended = sweep(toy, overrides, resume=first.folder)
    for deleted in (1, 0):
        client.delete_run(children[deleted].info.run_id)
    with pytest.raises(ExperimentError, match="active"):
        mirror.sync(writer_is_gone=False)
    client.restore_run(children[1].info.run_id)
    _, parent, children = synced(mended)
    assert "orchestration.error" not in children[1].data.tags
    assert (parent.data.tags["best.trial"], parent.data.metrics) == ("1", {"val/loss": 1})
    assert sorted(path.name for path in Path().iterdir()) == ["project", "runs", home.name]
    assert (home / "mlflow.db").exists()


def test_a_trials_own_calls_work_whatever_experiment_the_caller_has_set(toy, monkeypatch):
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", "7")  # as `set_experiment` leaves it
    code = toy.with_name("logging_toy.py")
    nested = "            with mlflow.start_run(nested=True):\n                mlflow.log_text('deep', 'nested.txt')\n"
    code.write_text(code.read_text() + nested)
    artifacts = Path(run(toy, {"trainable": "project/logging_toy.py:Logging"}).folder, "artifacts/trial-0000")
    assert (artifacts / "theirs.txt").read_text() == "theirs 16"
    assert [path.read_text() for path in artifacts.glob("logged/**/nested.txt")] == ["deep"]
