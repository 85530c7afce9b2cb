"""Lightning's and Transformers' Trainers, each with one added callback."""

import runpy
from pathlib import Path

import pytest
from own_loops import PAUSING, column, experiment, start_steps
from support import run, series, sweep

pytestmark = [pytest.mark.usefixtures("existing"), pytest.mark.slow]

TRAINERS = {
    "lightning": ("with_lightning.py:train", "val_loss"),
    "lightning as a script": ("python with_lightning.py --lr ${params.lr} --epochs ${params.epochs}", "val_loss"),
    "transformers": ("with_transformers.py:train", "eval_loss"),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_paused_and_resumed_equals_unbroken(name):
    code, metric = TRAINERS[name]
    result = sweep(experiment(code, {"lr": [1e-6, 1e-5, 0.01]}, PAUSING, metric, epochs=4))
    assert column(result, "state") == ["pruned", "pruned", "finished"]
    assert start_steps(2)[-1] > 0
    unbroken = series(run(experiment(code, metric=metric, lr=0.01, epochs=4)), metric)
    assert (list(unbroken), series(result, metric, 2)) == ([1, 2, 3, 4], unbroken)


@pytest.mark.parametrize("patience", [2, 3])
def test_lightnings_early_stopping_and_best_checkpoint_survive_a_pause(patience):
    """The first epoch is the best. With a patience of 2, the trial is paused just as it is due to stop."""
    params = {"epochs": 9, "patience": patience, "overfits": True}
    result = sweep(experiment("with_lightning.py:train", {"lr": [0.03]}, PAUSING, "val_loss", **params))
    losses = list(series(result, "val_loss").values())
    assert (len(start_steps(0)), len(losses), min(losses)) == (3, 1 + patience, losses[0])
    assert list(series(result, "test/val_loss").values()) == losses[:1]


@pytest.mark.parametrize("file", ["with_lightning.py", "with_transformers.py"])
def test_the_code_still_runs_by_itself(file):
    runpy.run_path(file)["train"](0.01, 1)
    assert not Path("runs").exists()
    assert [*Path().glob("lightning_logs/*/checkpoints/*"), *Path().glob("classifier/checkpoint-*")]
