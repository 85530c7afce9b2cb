"""Every workload trains, validates, resumes, fuses and predicts on the device, and a step doesn't wait for it."""

import pandas as pd
import pytest
import torch
from cli.test_feature_check import WORKLOADS, graphs
from support import history, run, starts, sweep, trials

import orchestration


def nodes():
    return "communities", {"data.nodes": 100, "data.test": 0, "inference": None}, False


def sampled_nodes():
    experiment, overrides, data = nodes()
    return experiment, overrides | {"model.neighbours": [4, 3], "trainer.batch_size": 14}, data


def consistent_nodes():
    experiment, overrides, data = nodes()
    return experiment, overrides | {"model.consistency": 1}, data


def with_bce():
    experiment, overrides, data = graphs()
    return experiment, overrides | {"model.loss": "BCELoss", "trainer.precision": "bf16"}, data


def with_longer_stages():
    experiment, overrides, data = WORKLOADS["`language_model`, with a curriculum"]()
    return experiment, overrides | {f"curriculum.{stage}.duration": "8 steps" for stage in range(3)}, data


CASES = WORKLOADS | {"`language_model`, with a curriculum": with_longer_stages, "nodes": nodes, "BCELoss": with_bce}
CASES |= {"sampled nodes": sampled_nodes, "consistent nodes": consistent_nodes}
ACTING = ("actors (`balance`)", "`table_qa`")  # acting reads the model's choices, and publishing reads its weights
PRETRAINED = ("`language_model`, with answers and LoRA", "`text_classifier`")  # Transformers looks at their inputs
FUSED = ("your own model", "`tabular`", "`graphs`", "nodes", "sampled nodes")
PATHS = {"`tabular`": "t.csv", "`tabular`, several targets": "t.csv", "`imaging`": "train.csv"}
PATHS |= dict.fromkeys(PRETRAINED, "t.csv")
BRIEF = {
    "trainer.epochs": None,
    "trainer.steps": 24,
    "trainer.validate_every": "12 steps",
    "trainer.log_every": "12 steps",
    "trainer.val_batches": 2,
    "search": None,
    "mlflow.enabled": False,
}
CLOSE = {"rtol": 2e-2, "atol": 2e-3}  # on a GPU, some kernels add up in any order


def losses(result, trial=0):
    return {key: value for key, value in history(result, trial).items() if key[1].endswith("/loss")}


@pytest.mark.parametrize("name", CASES)
def test_a_workload_on_the_device(name, interrupt_at, waits):
    experiment, overrides, data = CASES[name]()
    overrides = BRIEF | overrides | {"optimizer": {"name": "SGD", "lr": 0.01}}
    unbroken = run(experiment, overrides | {"storage": "unbroken"})
    assert unbroken.state == "finished"
    assert starts("unbroken")[0]["started"]["device"] != "cpu"
    assert waits[24], "a validation has to wait"
    if name not in (*ACTING, *PRETRAINED):  # a stage ends at step 16
        assert {line for step in (14, 15, *range(18, 24)) for line in waits[step]} == set()

    interrupt_at(15)
    with pytest.raises(KeyboardInterrupt):
        run(experiment, overrides)
    torch.testing.assert_close(losses(run(experiment, overrides)), losses(unbroken), **CLOSE)
    assert starts()[1]["step"] == 12

    scored = orchestration.evaluate(unbroken.folder)
    assert scored.metrics["val/loss"] == pytest.approx(scored.recorded["val/loss"], rel=2e-2, abs=2e-3)
    if data is not False:
        data = data or PATHS.get(name) or "tu"
        assert orchestration.predict(unbroken.folder, data, "new.parquet") == len(pd.read_parquet("new.parquet")) > 0

    if name in FUSED:
        fused = sweep(experiment, overrides | {"search": {"space": {"optimizer.lr": [0.01, 0.02]}, "fuse": 2}})
        assert [trial["cohort_width"] for trial in trials(fused)] == [2, 2]
        torch.testing.assert_close(losses(fused), losses(unbroken), **CLOSE)
        assert {line for step in range(18, 24) for line in waits[step]} == set()


@pytest.mark.parametrize(
    "changes",
    [
        {"trainable": "project/toy.py:Gan", "trainer.clip_norm": 1, "lr_scheduler": "cosine"},
        {"trainable": "project/on_gpu.py:Quirky", "model.free.quirk": "", "trainer.micro_batches": 2},
        {"data.augment": True, "trainer.loader_workers": 1},
        {"trainable": "project/on_gpu.py:Tokenized"},
        {"trainable": "project/on_gpu.py:Tokenized", "trainer.loader_workers": 1},
        pytest.param({"trainer.precision": "fp16"}, marks=pytest.mark.real_gpu),
    ],
    ids=str,
)
def test_only_a_step_that_logs_waits(toy, waits, changes):
    run(toy, changes | {"trainer.epochs": 1, "trainer.log_every": "10 steps"})
    assert [step for step in range(2, 21) if waits[step]] == [10, 20], waits


def test_heads_beyond_their_share_of_the_device_wait_on_the_cpu(monkeypatch, waits):
    experiment, overrides, _ = WORKLOADS["`tabular`, several targets"]()
    staying = run(experiment, BRIEF | overrides)
    monkeypatch.setattr("orchestration.training.multitask.heads._DEVICE_SHARE_FOR_HEADS", 0)
    torch.testing.assert_close(history(run(experiment, BRIEF | overrides, fresh=True)), history(staying))
    assert any(waits[step] for step in range(14, 24))
