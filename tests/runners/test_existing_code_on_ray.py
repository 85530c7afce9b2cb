"""Functions and commands on a real cluster, and as jobs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from clusters import Head
from own_loops import PAUSING, column, experiment, start_steps
from support import end, history, journal, result_of, run, start, sweep, wait_until
from tracking import assert_mirrored

pytestmark = [pytest.mark.usefixtures("existing"), pytest.mark.slow]


@pytest.fixture(scope="module")
def head(offline_environment):
    with Head("--num-cpus=2") as node:
        yield node


def on_ray(head, verb, settings, *overrides, **options):
    Path("own.yaml").write_text(json.dumps(settings))
    return result_of(verb, "own.yaml", *overrides, "--address", head.address, **options)


@pytest.mark.parametrize("code", ["functions.py:saves", "for_ray.py:for_tune", "python with_reports.py"])
def test_ray_equals_local(head, code):
    settings = experiment(code, {"x": [4, 3, 2, 1]}, {"name": "hyperband", "max_t": 4}, epochs=4)
    result = on_ray(head, "sweep", settings, "mlflow.enabled=true")
    assert (result.trials.pruned > 0, history(result)) == (True, history(sweep(settings, {"storage": "local"})))
    assert_mirrored(result)


def test_a_train_function_on_two_workers_equals_one_and_pauses(head):
    settings = experiment("for_ray.py:for_train", {"lr": [0.001, 0.01, 0.1]}, PAUSING, epochs=4)
    result = on_ray(head, "sweep", settings, "resources.workers=2")
    assert start_steps(2)[-1] > 0
    torch.testing.assert_close(history(result, 2), history(run(experiment(settings["trainable"], lr=0.1, epochs=4)), 0))


def test_lightning_on_ray_equals_local(head):
    settings = experiment("with_lightning.py:train", metric="val_loss", lr=0.01, epochs=2)
    assert history(on_ray(head, "run", settings)) == history(run(settings, {"storage": "local"}))


def test_a_crash_a_hang_and_an_exit_cost_one_trial_each(head):
    settings = experiment("functions.py:misbehaves", {"x": ["fine", "crash", "hang", "exit", "ok", "good", "well"]})
    result = on_ray(head, "sweep", settings, "resources.timeout=8s", "resources.retries=0")
    assert column(result, "state") == ["finished", *["failed"] * 3, *["finished"] * 3]


@pytest.mark.parametrize("code", ["functions.py:saves", "python with_reports.py"])
def test_it_carries_on_after_a_kill(head, code):
    settings = experiment(code, x=1, epochs=8, pause=0.3)
    Path("own.yaml").write_text(json.dumps(settings))
    with start("run", "own.yaml", "--local") as running:
        wait_until(lambda: any(event.get("validation") == 2 for event in journal()))
        end(running)
    result = on_ray(head, "run", settings)
    assert start_steps(0)[1] >= 2
    assert history(result, 0) == {(epoch, "loss"): 1 / epoch for epoch in range(1, 9)}


@pytest.mark.parametrize(
    "code", ["functions.py:yields", "python with_argparse.py --x ${params.x} --epochs ${params.epochs}"]
)
def test_as_a_job(head, code):
    metric = "val_loss" if "argparse" in code else "loss"
    Path("own.yaml").write_text(json.dumps(experiment(code, {"x": [4, 2]}, metric=metric, epochs=4)))
    done = head.submit("sweep", "own.yaml")
    assert done.returncode == 0, done.stdout
    assert column(result_of("status", "own", "--storage", Path.home() / "runs"), metric) == [1, 0.5]


CALLER = """
import sys, orchestration, pandas as pd
scale = 10
params = {"table": pd.DataFrame({"a": [1, 2]})}
settings = {"name": "own", "trainable": lambda table, x: scale * x * table.a.sum(), "params": params}
orchestration.sweep(settings, {"search.space": {"params.x": [1, 2]}, "objective.metric": "loss"}, address=sys.argv[1])
"""


def test_a_lambda_and_a_dataframe_reach_the_workers(head):
    """In a process of its own, since Ray keeps the token of the first cluster that a process has joined."""
    subprocess.run([sys.executable, "-c", CALLER, head.address], check=True, timeout=120)
    assert column(result_of("status", "own"), "loss") == [30, 60]
