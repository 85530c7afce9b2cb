"""Fused equals single."""

import pytest
import torch
from support import history, last_state, sweep, trials
from training import test_reuse
from training.test_fusion import CLOSE, MEMBERS, assert_fused_equals_single, settings, widths


@pytest.mark.parametrize("kind", ["mlp", "convolution", "attention", "wide"])
def test_members_train_as_they_would_alone(toy, kind, replays):
    # A GPU's attention kernels draw their own dropout masks, so only attention without dropout is fused.
    space = MEMBERS | ({"model.dropout": [0.0]} if kind == "attention" else {})
    overrides = {
        "model.kind": kind,
        "trainer": {"steps": 24, "batch_size": 16},
        "optimizer": {"name": "SGD", "momentum": 0.5},
    }
    assert_fused_equals_single(toy, settings(space, 3, 3) | overrides, [3] * 3)
    assert len(replays) > 4 * 15


@pytest.mark.parametrize(
    ("optimizer", "space"),
    [
        (
            {"name": "AdamW", "betas": [0.9, 0.99]},
            {"optimizer.betas.0": {"uniform": [0.5, 0.95]}, "lr_scheduler": ["cosine"]},
        ),
        (
            {"name": "Adam", "groups": [{"match": "*.bias", "lr": 0.02}]},
            {"optimizer.amsgrad": [True, False], "optimizer.maximize": [True, False], "trainer.clip_value": [0.01, 9]},
        ),
        ({"name": "SGD", "dampening": 0.1}, {"optimizer.momentum": [0, 0.9], "trainer.clip_norm": [0.1, None]}),
        ({"name": "SGD", "momentum": 0.8}, {"optimizer.nesterov": [True, False]}),
    ],
)
def test_members_may_differ_in_their_optimizers_settings(toy, optimizer, space):
    assert_fused_equals_single(toy, settings(MEMBERS | space, 6, 6) | {"optimizer": optimizer}, [6] * 6)


def test_members_leave_one_by_one_and_nan_reaches_no_other(toy):
    space = {"optimizer.lr": [0.01, 1e30, 0.02], "trainer.patience": [1, 9]}
    overrides = settings(space, 6, 6, algorithm="grid") | {"optimizer.name": "SGD", "trainer.epochs": 6}
    states = [trial["state"] for trial in trials(assert_fused_equals_single(toy, overrides, [6] * 6))]
    assert sorted(states) == ["failed"] * 2 + ["finished"] * 4


def test_an_interrupted_cohort_resumes(toy, interrupt_at):
    overrides = settings() | {"trainer.epochs": 8}
    unbroken = sweep(toy, overrides | {"storage": "unbroken"})
    interrupt_at(15)
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    resumed = sweep(toy, overrides)
    torch.testing.assert_close(history(resumed), history(unbroken), **CLOSE)
    torch.testing.assert_close(last_state(resumed, 3)["ranks"], last_state(unbroken, 3)["ranks"])


def test_draws_from_the_cpus_generator_keep_trials_apart(toy, capsys):
    overrides = {"trainable": "project/on_gpu.py:Quirky", "model.free.quirk": "cpu coin", "trainer.epochs": 1}
    assert widths(sweep(toy, overrides | {"search": {"space": {"seed": [0, 1]}, "fuse": 2}})) == [1, 1]
    assert "draws random numbers other than for dropout" in capsys.readouterr().out


def test_trials_that_share_batches_and_a_frozen_encoder_train_as_they_would_alone(toy):
    overrides = test_reuse.settings(**{"data.is_slow": True, "model.habit": "batch norm", "trainer.epochs": 7})
    together = sweep(toy, overrides)
    assert widths(together) == [4] * 4
    assert len(test_reuse.frozen_files(together)) == 1
    torch.testing.assert_close(history(together), history(test_reuse.alone(toy, overrides)), **CLOSE)


@pytest.mark.real_gpu
def test_frozen_weights_stay_shared_on_the_gpu(toy, strike, monkeypatch):
    test_reuse.test_a_cohort_holds_frozen_weights_once_also_after_it_has_resumed(toy, strike, monkeypatch)
