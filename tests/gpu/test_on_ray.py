"""Ray's workers on the GPU. Without one they train on the CPU, where the stand-in doesn't reach."""

import json
from pathlib import Path

import pytest
import torch
from own_loops import experiment
from support import as_arguments, history, result_of, starts, trials
from tracking import assert_mirrored
from training.test_fusion import CLOSE, MEMBERS, settings

COUNT = """
import torch

def count():
    return sum(torch.ones(1, device=f"cuda:{index}").item() for index in range(torch.cuda.device_count()))

if __name__ == "__main__":
    print(f"loss={count()}")
"""


def test_a_fused_sweep_on_shares_of_the_gpu_equals_single_runs(toy, is_real):
    overrides = settings(MEMBERS, 4, 8) | {"optimizer.name": "SGD", "trainer.epochs": 6}
    on_ray = {"resources.gpus": 0.5 * is_real, "mlflow.enabled": True}
    fused = result_of("sweep", toy, *as_arguments(overrides | on_ray))
    single = result_of("sweep", toy, "--local", *as_arguments(overrides | {"search.fuse": False, "storage": "single"}))
    assert {event["started"]["device"] for event in starts()} == {"cuda" if is_real else "cpu"}
    assert min(trial["cohort_width"] for trial in trials(fused)) > 1
    torch.testing.assert_close(history(fused), history(single), **CLOSE)
    assert_mirrored(fused)


@pytest.mark.parametrize("gpus", [pytest.param(0.5, id="on one GPU"), pytest.param(1, id="on two GPUs")])
def test_two_workers_equal_one(toy, is_real, gpus):
    """With the user's own batch norm. In the last batch, only one worker has rows for two micro-batches."""
    if gpus == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    overrides = {"trainable": "project/on_gpu.py:WithOwnNorm", "data.rows": 43, "optimizer.name": "SGD"}
    resources = {"resources": {"workers": 2, "cpus": 0.5, "gpus": gpus * is_real}}
    both = result_of(
        "sweep", toy, *as_arguments(overrides | resources | {"search.space": {"trainer.micro_batches": [1, 2]}})
    )
    one = result_of("run", toy, "--local", *as_arguments(overrides | {"storage": "one"}))
    assert [(trial["state"], trial["workers"]) for trial in trials(both)] == [("finished", 2)] * 2
    torch.testing.assert_close(history(both, 0), history(one, 0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("code", ["count.py:count", "python count.py"])
def test_code_with_its_own_loop_sees_its_gpu_alone(is_real, code):
    Path("count.py").write_text(COUNT)
    Path("own.yaml").write_text(json.dumps(experiment(code)))
    assert result_of("run", "own.yaml", f"resources.gpus={int(is_real)}").best.metrics["loss"] == is_real
