"""Resumed equals unbroken, bit for bit."""

import pytest
from support import assert_same_training, run, starts

from orchestration import devices
from orchestration.data import randomness

EXACT = {
    "trainable": "project/toy.py:Toy",
    "model": {"dropout": 0.3, "batch_norm": True},
    "lr_scheduler": {"name": "cosine", "warmup": 0.2},
    "trainer": {"steps": 75, "batch_size": 8, "validate_every": "30 steps", "deterministic": True},
    "checkpoint.every": "7 steps",
}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="data on the device"),
        pytest.param({"model.width": 2**16}, id="saved in the background"),
        pytest.param({"data.augment": True, "trainer.loader_workers": 2}, id="loader workers"),
        pytest.param({"trainable": "project/on_gpu.py:Iterated"}, id="iterable data"),
        pytest.param({"trainable": "project/toy.py:Gan", "trainer.micro_batches": 2}, id="two optimizers"),
        pytest.param({"trainer.precision": "fp16"}, id="fp16", marks=pytest.mark.real_gpu),
        pytest.param({"trainable": "project/on_gpu.py:Recurrent"}, id="cuDNN's dropout", marks=pytest.mark.real_gpu),
    ],
)
def test_resumed_equals_unbroken(toy, interrupt_at, changes):
    unbroken = run(toy, EXACT | changes | {"storage": "unbroken"})
    interrupt_at(38)
    with pytest.raises(KeyboardInterrupt):
        run(toy, EXACT | changes)
    assert_same_training(run(toy, EXACT | changes), unbroken)
    assert [(event.get("step", 0), event["started"]["device"] == "cpu") for event in starts()] == [
        (0, False),
        (35, False),
    ]


def test_the_generator_of_an_auxiliary_gpu_is_saved_and_restored(monkeypatch):
    gpu, device = devices.gpu_module(), devices.best_device()
    second = randomness.torch_generator(device).clone_state()
    monkeypatch.setattr(gpu, "default_generators", (gpu.default_generators[0], second))
    saved, before = randomness.capture(device), second.get_state()
    second.manual_seed(12345)
    randomness.restore(saved, device)
    assert second.get_state().equal(before)
