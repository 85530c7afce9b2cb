"""Reduced precision trains, and is used only when it is asked for."""

import pytest
import torch
from support import run, series, sweep, trials

EXACT = {"trainable": "project/on_gpu.py:Exact", "trainer.steps": 2}


@pytest.mark.parametrize("precision", ["tf32", "bf16", pytest.param("fp16", marks=pytest.mark.real_gpu)])
def test_a_cnn_learns_what_it_does_in_fp32(precision, is_real):
    overrides = {"trainer.epochs": 3 if is_real else 1, "model.dropout": 0, "mlflow.enabled": False}
    full, reduced = (
        series(run("own_model", overrides | {"trainer.precision": name}), "val/loss") for name in ("fp32", precision)
    )
    assert reduced == pytest.approx(full, rel=0.05)
    assert reduced != full or not is_real


@pytest.mark.real_gpu
def test_bf16_trials_are_fused():
    search = {"space": {"optimizer.lr": [1e-3, 3e-3]}, "fuse": 2}
    overrides = {"trainer.epochs": 2, "trainer.precision": "bf16", "mlflow.enabled": False, "search": search}
    fused, single = (
        sweep("own_model", overrides),
        sweep("own_model", overrides | {"search.fuse": False, "storage": "single"}),
    )
    assert [trial["cohort_width"] for trial in trials(fused)] == [2, 2]
    assert series(fused, "val/loss", 1) == pytest.approx(series(single, "val/loss", 1), rel=0.05)


@pytest.mark.real_gpu
def test_only_tf32_rounds_products_and_convolutions(toy):
    def errors(precision):
        result = run(toy, EXACT | {"trainer.precision": precision})
        return [series(result, f"train/{name}")[2] for name in ("product", "convolution")]

    full, reduced = errors("fp32"), errors("tf32")
    if torch.cuda.get_device_capability() >= (8, 0):
        assert 20 * full[0] < reduced[0]
    assert max(full) < reduced[0] / 10 or full == reduced
