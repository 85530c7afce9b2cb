"""A runner gets the search, both backends and the records through `orchestration.trial` alone."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from countdown import CountdownPlan
from support import REPOSITORY, history, series, starts, trials
from tracking import assert_mirrored

import orchestration
from orchestration.backends.ray.cluster import choose_cluster
from orchestration.config.experiment import Experiment
from orchestration.config.source import Source
from orchestration.console.profile import Profile
from orchestration.console.progress import Progress
from orchestration.execution import execute
from orchestration.records.folder import Folder
from orchestration.records.identity import Identity
from orchestration.records.provenance import describe_experiment
from orchestration.records.recorder import Recorder
from orchestration.search.coordinator import Coordinator
from orchestration.search.plan import SearchPlan
from orchestration.search.signals import StopSignal


def sweep_with(runner, values, scheduler="none", storage="runs", on_ray=False, mlflow_uri=None):
    search = {"space": {"model.start": values}, "scheduler": scheduler}
    experiment = Experiment(name="countdown", trainable="countdown", search=search)
    folder = Folder(os.path.abspath(f"{storage}/countdown/sweep-0"))
    facts = {"data_fingerprint": "", "file": ""}
    describe_experiment(folder, experiment, Identity("sweep", {}, {}, "", {}), Source(), Path(), facts)
    recorder = Recorder(folder, keep=5, require_lock=lambda: None)
    with choose_cluster(None, experiment) if on_ray else nullcontext() as cluster:
        plan = SearchPlan(experiment, runner)
        execute(
            Coordinator(plan, recorder, Progress(), StopSignal(), Profile(), False, not on_ray), cluster, mlflow_uri
        )
    return recorder.publish_summary()


def steps(result):
    return [trial["steps"] for trial in trials(result)]


def test_validations_need_no_checkpoint():
    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    result = sweep_with(CountdownPlan(epochs=4, saves=False), [2, 8, 1], "asha", mlflow_uri=uri)
    assert (result.state, steps(result)) == ("finished", [4, 1, 4])
    assert (result.best.trial, result.best.metrics, result.best.checkpoint) == (2, {"val/loss": 0.25}, None)
    assert not Path(result.folder, "checkpoints").exists()
    assert "0.25" in Path(orchestration.report(result.folder)).read_text()


def test_a_paused_trial_goes_on_from_its_own_checkpoint():
    result = sweep_with(CountdownPlan(epochs=4, saves=True), [3, 2, 1], {"name": "asha", "promote": True})
    assert steps(result) == [1, 1, 4]
    assert [event.get("step", 0) for event in starts() if event["trial"] == 2] == [0, 3]
    assert series(result, "val/loss", 2) == {1: 1, 2: 1 / 2, 3: 1 / 3, 4: 1 / 4}
    assert result.best.checkpoint.endswith("step-0000004.zip")


def test_an_error_fails_only_its_trial():
    result = sweep_with(CountdownPlan(epochs=2, saves=True), [1, "text", 2])
    assert [trial["state"] for trial in trials(result)] == ["finished", "failed", "finished"]
    assert "TypeError" in trials(result)[1]["error"]


def test_on_ray_it_equals_in_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    arguments = CountdownPlan(epochs=9, saves=True), list(range(1, 9)), {"name": "hyperband", "max_t": 9}
    expected = sweep_with(*arguments, storage="local")
    result = sweep_with(*arguments, on_ray=True, mlflow_uri=f"sqlite:///{Path('mlflow.db').absolute()}")
    assert (result.trials.pruned > 0, history(result)) == (True, history(expected))
    assert_mirrored(result)


@pytest.mark.parametrize("name", ["Countdown", "CountdownPlan"])
def test_the_manual_shows_this_runner(name):
    source = Path(__file__).with_name("countdown.py").read_text()
    [definition] = [part for part in source.split("\n\n\n") if part.startswith(f"class {name}(")]
    assert definition in (REPOSITORY / "docs/architecture.md").read_text()
