"""FSDP on CPU workers, activation checkpointing, and what a large model must not cost the driver."""

import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import (
    as_arguments,
    assert_same_training,
    command,
    history,
    result_of,
    run,
    series,
    start,
    starts,
    sweep,
    trials,
)

import orchestration
from orchestration.planning import dry_run
from orchestration.training.checkpointing import checkpoints
from orchestration.training.checkpointing.checksums import add_checksums

BLOCKS = {
    "trainable": "project/blocks.py:Blocks",
    "data": {"rows": 41, "val_rows": 20, "test_rows": 5},
    "trainer.clip_norm": 0.5,
    "trainer.clip_value": 0.1,
    "trainer.strategy": "fsdp",
}
NOISY = {"model.dropout": 0.3, "model.batch_norm": True}


def on_workers(count):
    return {"resources": {"workers": count, "cpus": 0.5}}


def weights(result, trial=0):
    return checkpoints.load_ours(f"{result.folder}/{trials(result)[trial]['last_checkpoint']}")["model"]


@pytest.mark.slow
def test_two_sharded_workers_equal_one(toy):
    space = {"trainer.micro_batches": [1, 2], "trainer.activation_checkpointing": [False, True]}
    overrides = BLOCKS | {"search": {"space": space, "fuse": False}, "mlflow.enabled": True}
    two = result_of("sweep", toy, *as_arguments(overrides | on_workers(2)))
    one = sweep(toy, overrides | {"storage": "one", "mlflow.enabled": False})
    torch.testing.assert_close(history(two), history(one), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(weights(two), weights(one), rtol=1e-4, atol=1e-4)

    shards = sorted(Path(two.best.checkpoint).parent.glob(f"{Path(two.best.checkpoint).stem}-*-shard-*"))
    rows = [len(torch.load(shard, weights_only=True)["model"]["model", "blocks.0.second.weight"]) for shard in shards]
    assert rows == [4, 3]
    model = orchestration.load(two.folder).module
    assert model.blocks[2].first.weight is model.blocks[1].first.weight
    [in_mlflow] = Path("runs/mlflow-artifacts").rglob("best.pt")
    torch.testing.assert_close(checkpoints.load(str(in_mlflow))["model"], model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_sharded_run_resumes_on_one_worker_and_on_three(toy, strike):
    unbroken = run(toy, BLOCKS | {"storage": "unbroken", "trainer.epochs": 4})
    for step, workers in [(3, 2), (9, 3), (15, 1)]:
        strike(step, "SIGKILL", rank=0)
        overrides = BLOCKS | on_workers(workers) | {"trainer.epochs": 4, "resources.retries": 0, "model.pause": 0}
        with start("run", toy, *as_arguments(overrides | {"checkpoint.every": "1 steps"}), "--retry-failed") as process:
            assert "lost" in process.communicate(timeout=300)[0]
    resumed = result_of("run", toy, *as_arguments(BLOCKS | on_workers(2) | {"trainer.epochs": 4}), "--retry-failed")
    assert [event["started"]["workers"] for event in starts()] == [2, 3, 1, 2]
    assert all(event.get("step") for event in starts()[1:])
    torch.testing.assert_close(history(resumed), history(unbroken), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=1e-4, atol=1e-4)


def test_what_fsdp_cannot_do_is_refused_before_training(toy):
    with pytest.raises(orchestration.InputError, match="fsdp can't be combined with fp16"):
        run(toy, BLOCKS | {"trainer.precision": "fp16"})


def test_activation_checkpointing_computes_blocks_again_and_changes_no_result(toy):
    calls = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: calls.append(type(module))):
        plain, before = run(toy, BLOCKS | NOISY), calls.count(torch.nn.Dropout)
        again = run(toy, BLOCKS | NOISY | {"trainer.activation_checkpointing": True}, fresh=True)
    assert_same_training(again, plain)
    assert calls.count(torch.nn.Dropout) - 2 * before == 3 * max(series(plain, "val/loss"))


def test_the_driver_leaves_a_large_model_to_a_worker_which_finds_a_wrong_name_before_training(toy, monkeypatch):
    monkeypatch.setattr(dry_run, "_MOST_PARAMETERS_IN_THE_DRIVER", 100)
    result = run(toy, BLOCKS | {"objective": "val/acc"})
    assert "'val/acc' is not logged" in result.error
    assert starts() == []
    named = BLOCKS | {"lr_scheduler": {"name": "ReduceLROnPlateau", "metric": "val/row_loss"}}
    assert "lr_scheduler.metric" in run(toy, named).error


@pytest.mark.slow
def test_check_estimates_memory_and_disk_also_for_a_model_that_no_machine_holds(toy):
    wide = ["model.width=100000", "trainer.epochs=2", "mlflow.enabled=true"]
    printed = command("check", toy, *wide).stdout
    assert "(weights 3.6 MB, gradients 3.6 MB, optimizer 7.2 MB, activations 6.4 MB)" in printed
    assert "up to 25.2 MB at the end, and 43.2 MB for each unfinished trial" in printed
    run(toy, wide)
    assert sum(path.stat().st_size for path in Path("runs").rglob("*.pt")) <= 25.3e6
    printed = command("check", toy, "model.width=200000000", "trainer.strategy=fsdp", "resources.workers=8").stdout
    assert "1,800,000,002 parameters" in printed
    assert "about 3.6 GB for a trial on each worker" in printed


def test_checksums_that_are_added_later_give_the_file_that_torch_would_write():
    state = {"large": torch.randn(3_000_000), "empty": torch.zeros(0), "small": torch.ones(3)}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        file = io.BytesIO(checkpoints.encode(state))
        with ThreadPoolExecutor() as other_thread:  # as the one that stores a snapshot is
            expected = other_thread.submit(checkpoints.encode, state).result()
    assert zipfile.ZipFile(file).testzip()
    add_checksums(file)
    assert zipfile.ZipFile(file).testzip() is None
    for ours, theirs in zip(*(zipfile.ZipFile(one).infolist() for one in (file, io.BytesIO(expected))), strict=True):
        assert ours.CRC == theirs.CRC or ours.filename.endswith("serialization_id")
