"""`ray job submit` on a real head."""

import os
import shutil
from pathlib import Path

import pytest
from clusters import Head
from support import REPOSITORY, assert_same_training, journal, result_of, run, wait_until
from tracking import assert_mirrored, runs_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def head(offline_environment):
    with Head("--num-cpus=2") as node:
        yield node


@pytest.fixture
def results():
    """Where a job's results go by default."""
    return Path.home() / "runs"


def test_a_sweep_submitted_from_the_checkout_outlives_its_job(head, results):
    done = head.submit("sweep", "digits", "search.trials=6", cwd=REPOSITORY)
    assert done.returncode == 0, done.stdout
    assert f"results go to {results}" in done.stdout
    result = result_of("status", "digits", "--storage", results)
    assert result.best.metrics["test/accuracy"] > 0.9
    assert result.mlflow.uri == f"sqlite:///{results}/mlflow.db"
    assert_mirrored(result)
    wait_until(lambda: head.ask("ray.available_resources().get('CPU')") == "2.0")


def test_a_job_from_a_folder_of_the_users_files_equals_a_local_run(head, results, sequences):
    earlier = run(sequences, {"storage": sequences.parent / "runs", "trainer.epochs": 1})
    Path(earlier.folder, "large").write_bytes(os.urandom(150 * 2**20))
    done = head.submit("run", "experiment.yaml", cwd=sequences.parent)
    assert done.returncode == 0, done.stdout
    submitted, local = result_of("status", "sequences", "--storage", results), run(sequences)
    assert Path(submitted.folder).name == Path(local.folder).name
    assert_same_training(submitted, local)


def test_a_stopped_job_checkpoints_and_the_same_job_carries_on(head, results, toy):
    overrides = ["model.pause=0.02", "model.dropout=0.2", "trainer.epochs=20"]
    arguments = ["run", "toy.yaml", *overrides, "mlflow.enabled=true"]
    head.submit(*arguments, flags=["--no-wait", "--submission-id", "stopped"], cwd=toy.parent)
    wait_until(lambda: any("validation" in event for event in journal(results, "toy")))
    head.job("stop", "stopped")
    assert journal(results, "toy")[-1]["state"] == "stopped"
    wait_until(lambda: runs_of(result_of("status", "toy", "--storage", results))[1].info.status == "KILLED")
    wait_until(lambda: head.ask("ray.available_resources().get('CPU')") == "2.0")

    last_saved = [event["step"] for event in journal(results, "toy") if "checkpoint" in event][-1]
    assert head.submit(*arguments, cwd=toy.parent).returncode == 0
    assert [event.get("step", 0) for event in journal(results, "toy") if "started" in event] == [0, last_saved]
    result = result_of("status", "toy", "--storage", results)
    assert_same_training(result, run(toy, overrides))
    assert_mirrored(result)


def test_htru2_as_a_job(head, results, htru2):
    shutil.copy(htru2, ".")
    done = head.submit("sweep", "htru2", "data.path=HTRU_2.csv", "search.budget=8")
    assert done.returncode == 0, done.stdout
    assert result_of("status", "htru2", "--storage", results).best.metrics["val/accuracy"] >= 0.977
