"""Fused equals single."""

import json
from pathlib import Path

import pytest
import torch
from support import as_arguments, command, history, journal, last_state, result_of, run, sweep, trials
from tracking import assert_mirrored

MEMBERS = {
    "optimizer.lr": {"loguniform": [1e-3, 1e-2]},
    "optimizer.weight_decay": {"uniform": [0, 0.1]},
    "model.dropout": {"uniform": [0.05, 0.4]},
    "seed": [0, 1],
}
CLOSE = {"rtol": 2e-3, "atol": 2e-4}


def settings(space=MEMBERS, fuse=4, count=4, **search):
    return {
        "trainable": "project/fusable.py:Net",
        "trainer": {"epochs": 3, "batch_size": 16},
        "checkpoint.keep": 99,
        "search": {"space": space, "fuse": fuse, "trials": count, "algorithm": "random", **search},
    }


def widths(result):
    return [trial["cohort_width"] for trial in trials(result)]


def assert_fused_equals_single(toy, overrides, expected_widths):
    fused, single = sweep(toy, overrides), sweep(toy, overrides | {"search.fuse": False, "storage": "single"})
    assert widths(fused) == expected_widths
    assert set(widths(single)) == {1}
    assert_equal_within_rounding(fused, single)
    return fused


def assert_equal_within_rounding(first, second):
    torch.testing.assert_close(history(first), history(second), **CLOSE, equal_nan=True)
    for trial in (trial["trial"] for trial in trials(first) if trial["state"] != "failed"):
        one, other = last_state(first, trial), last_state(second, trial)
        torch.testing.assert_close(one["model"], other["model"], **CLOSE)
        torch.testing.assert_close(one["optimizers"]["main"]["state"], other["optimizers"]["main"]["state"], **CLOSE)
        assert torch.equal(one["ranks"][0]["random"]["cpu"], other["ranks"][0]["random"]["cpu"])


@pytest.mark.parametrize("kind", ["mlp", "convolution", "attention", "wide", "viewed"])
@pytest.mark.parametrize("steps", [15, 160])  # the longer ones are recorded and replayed
@pytest.mark.slow
def test_members_train_as_they_would_alone(toy, kind, steps):
    overrides = {"model.kind": kind, "trainer": {"steps": steps, "batch_size": 16, "validate_every": "40 steps"}}
    assert_fused_equals_single(toy, settings() | overrides | {"optimizer": {"name": "SGD", "momentum": 0.5}}, [4] * 4)


@pytest.mark.parametrize(
    ("optimizer", "space"),
    [
        ({"name": "AdamW", "betas": [0.9, 0.99]}, {"optimizer.betas.0": {"uniform": [0.5, 0.95]}}),
        (
            {"name": "Adam", "amsgrad": True, "groups": [{"match": "*.bias", "lr": 0.02}]},
            {"trainer.clip_value": [0.01, 9]},
        ),
        ({"name": "SGD", "dampening": 0.1}, {"optimizer.momentum": [0, 0.9], "trainer.clip_norm": [0.1, 0.5, None]}),
        ({"name": "SGD", "momentum": 0.8, "nesterov": True}, {"lr_scheduler.name": ["cosine", "triangle"]}),
        (
            {"name": "AdamW"},
            {"lr_scheduler": [{"name": "OneCycleLR", "max_lr": 0.02}, {"name": "plateau", "patience": 0}]},
        ),
    ],
)
@pytest.mark.slow
def test_members_may_differ_in_their_optimizers_settings(toy, optimizer, space):
    assert_fused_equals_single(toy, settings(MEMBERS | space, 6, 6) | {"optimizer": optimizer}, [6] * 6)


@pytest.mark.slow
def test_a_long_cohort_replays_its_step_without_the_users_python(toy, capsys):
    sweep(toy, settings() | {"model.quirk": "talkative", "trainer": {"steps": 200, "batch_size": 17}})
    assert capsys.readouterr().out.count("a step in Python") < 10


@pytest.mark.parametrize("quirk", ["masked", "listed"])
@pytest.mark.slow
def test_a_step_that_depends_on_the_batchs_values_is_not_replayed(toy, quirk):
    overrides = settings({"optimizer.lr": MEMBERS["optimizer.lr"]}) | {"model.quirk": quirk, "optimizer.name": "SGD"}
    assert_fused_equals_single(toy, overrides | {"trainer.epochs": 32}, [4] * 4)


def test_trials_of_different_shapes_form_separate_cohorts(toy):
    space = {"model.kind": ["mlp", "viewed"], "optimizer.lr": [1e-3, 2e-3, 3e-3]}
    assert_fused_equals_single(toy, settings(space, 8, 6, algorithm="grid"), [3] * 6)


def test_a_setting_that_is_more_than_a_dropout_rate_keeps_trials_apart(toy, capsys):
    space = {"model.smoothing": [1e-7, 0.1, 0.2], "optimizer.lr": [1e-3, 2e-3]}
    assert_fused_equals_single(toy, settings(space, 8, 6, algorithm="grid"), [2] * 6)
    assert "Only trials with the same model.smoothing are fused" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"model.kind": "recurrent"}, "fusing them raised RuntimeError"),
        ({"model.quirk": "counter"}, "a step changes the Python attribute 'calls'"),
        ({"model.quirk": "noise"}, "the model draws random numbers"),
        ({"model.quirk": "coin"}, "the model draws random numbers"),
        ({"model.quirk": "hook"}, "the model has gradient hooks"),
        ({"model.quirk": "rare"}, "which parameters get gradients depends on the batch"),
        ({"optimizer.name": "RMSprop"}, "only SGD, Adam and AdamW"),
        ({"trainer.micro_batches": 2}, "trainer.micro_batches"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_fused_runs_singly_and_one_line_says_why(toy, capsys, change, why):
    assert_fused_equals_single(toy, settings() | change, [1] * 4)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "one at a time" in line]
    assert why in line


def test_the_probe_notices_a_gradient_that_only_the_single_model_changes(toy, capsys):
    assert_fused_equals_single(toy, settings() | {"model.quirk": "two-faced"}, [1] * 4)
    assert "other gradients than a single one" in capsys.readouterr().out


@pytest.mark.slow
def test_cohorts_shrink_when_memory_runs_out(toy):
    assert_fused_equals_single(toy, settings(MEMBERS, 8, 8) | {"model.quirk": "cramped"}, [2] * 8)


def test_nan_in_one_member_reaches_no_other(toy):
    overrides = settings({"optimizer.lr": [0.01, 1e30, 0.02]}, 3, 3, algorithm="grid") | {"trainer.clip_norm": 1e38}
    fused = assert_fused_equals_single(toy, overrides | {"optimizer.name": "SGD", "model.kind": "mlp"}, [3] * 3)
    assert [trial["state"] for trial in trials(fused)] == ["finished", "failed", "finished"]


@pytest.mark.slow
def test_members_are_pruned_and_stop_early_one_by_one(toy):
    overrides = settings(MEMBERS | {"trainer.patience": [1, 9]}, 12, 12, scheduler="asha") | {"trainer.epochs": 8}
    fused = assert_fused_equals_single(toy, overrides, [12] * 12)
    assert len({trial["steps"] for trial in trials(fused)}) > 2
    assert fused.trials.pruned > 0


def test_a_members_checkpoint_is_an_ordinary_one(toy):
    fused = sweep(toy, settings())
    trial = trials(fused)[0]
    own = settings() | {key: trial[key] for key in MEMBERS} | {"trainer.epochs": 5}
    checkpoint = Path(fused.folder, trial["last_checkpoint"])
    continued, alone = run(toy, own | {"trainer.resume_from": checkpoint}), run(toy, own)
    torch.testing.assert_close(last_state(continued)["model"], last_state(alone)["model"], **CLOSE)
    assert checkpoint.stat().st_size < 1.1 * Path(alone.best.checkpoint).stat().st_size


def test_tpe_keeps_an_eighth_of_its_budget_in_flight(toy):
    result = sweep(toy, settings(MEMBERS, 64, 48, algorithm="tpe") | {"trainer.epochs": 1})
    assert set(widths(result)) == {6}


@pytest.mark.slow
def test_a_fused_sweep_on_ray_survives_a_kill_and_equals_single_runs(toy):
    overrides = settings(MEMBERS, 4, 8) | {"optimizer.name": "SGD", "trainer.epochs": 60}
    code = toy.with_name("fusable.py")
    lethal = (
        "    def evaluate(self, model, batch):\n        strike(next(COUNT))\n        return self.loss(model, batch)\n"
    )
    code.write_text(f"{code.read_text()}\n{lethal}\nfrom toy import strike\nCOUNT = iter(range(10**9))\n")
    single = sweep(toy, overrides | {"search.fuse": False, "storage": "single"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOY_STRIKE", f"100 SIGKILL {Path('struck').absolute()}")
        fused = result_of("sweep", toy, *as_arguments(overrides | {"mlflow.enabled": True}))
    restarts = [event for event in journal() if "started" in event and event.get("step")]
    assert len(restarts) == 4
    assert max(event["started"]["cohort_width"] for event in restarts) > 1
    assert_equal_within_rounding(fused, single)
    assert_mirrored(fused)


@pytest.mark.slow
def test_profile_accounts_for_the_time_and_saves_a_trace(toy):
    output = command("sweep", toy, "--local", "--profile", *as_arguments(settings())).stdout
    shares = {
        line.split("  ")[0]: int(line.split()[-1][:-1]) for line in output.splitlines() if line.rstrip().endswith("%")
    }
    assert {"start-up", "data", "step", "validation", "checkpoints", "waiting"} < set(shares)
    assert sum(shares.values()) == pytest.approx(100, abs=5)
    [trace] = Path("runs").rglob("profile/*.json")
    assert "aten::bmm" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
