"""The loop, against plain PyTorch and against itself."""

import copy
import math
import sys

import pytest
import torch
from support import assert_same_training, history, last_state, run, series, trials

from orchestration import InputError
from orchestration.data.order import Order


def scripted(scores, **overrides):
    script = {"scores": scores, "per_epoch": 20}
    return {"trainable": "project/toy.py:Scripted", "model.free": script, "trainer.epochs": len(scores)} | overrides


def test_the_loop_equals_a_plain_pytorch_loop(toy):
    groups = [{"match": "*.bias", "weight_decay": 0, "lr": 0.2}]
    result = run(
        toy,
        {
            "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "groups": groups},
            "lr_scheduler": {"name": "StepLR", "step_size": 1, "gamma": 0.5},
            "trainer.clip_norm": 0.3,
            "model.dropout": 0.3,
            "data.rows": 45,
            "seed": 7,
        },
    )
    module = sys.modules["toy"]
    inputs, labels = module.points(45, 0)
    torch.manual_seed(7)
    model = module.Toy().model(module.Toy.Model(dropout=0.3), None)
    biases = {"params": [model[0].bias, model[4].bias], "weight_decay": 0, "lr": 0.2}
    optimizer = torch.optim.SGD([{"params": [model[0].weight, model[4].weight]}, biases], 0.1, 0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for epoch in range(3):
        total = 0
        for rows, _ in Order(45, 8, seed=7).draws(6 * epoch, 6 * epoch + 6):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            total += loss.item() * len(rows)
        scheduler.step()
    torch.testing.assert_close(last_state(result)["model"], model.state_dict())
    assert series(result, "train/loss")[18] == pytest.approx(total / 45)
    inputs, labels = module.points(101, 1)
    expected = torch.nn.functional.cross_entropy(copy.deepcopy(model).eval()(inputs), labels)
    assert series(result, "val/loss")[18] == pytest.approx(expected.item())


def test_each_epoch_has_every_sample_once_in_a_new_order():
    def epoch(number, seed=0):
        return [row for draw in Order(21, 4, seed).draws(6 * number, 6 * number + 6) for row in draw.rows.tolist()]

    assert sorted(epoch(0)) == sorted(epoch(1)) == list(range(21))
    assert epoch(0) == epoch(0) != epoch(1) != epoch(1, seed=1)


def test_steps_validation_logging_and_numbered_checkpoints_follow_their_intervals(toy):
    intervals = {"trainer.validate_every": "10 steps", "trainer.log_every": "4steps", "checkpoint.numbered": "6 steps"}
    result = run(toy, {"trainer.steps": 25} | intervals)
    assert list(series(result, "val/loss")) == [10, 20, 25]
    assert list(series(result, "train/loss")) == [4, 8, 10, 12, 16, 20, 24, 25]
    saved = {int(path.stem[5:]) for path in toy.parents[1].glob("runs/toy/*/checkpoints/*/*")}
    assert saved == {6, 12, 18, 24, 25, result.best.step}


def test_the_first_budget_reached_ends_the_run(toy):
    assert trials(run(toy, {"trainer.steps": 1000}))[0]["steps"] == 60
    assert trials(run(toy, {"trainer.steps": 70, "trainer.epochs": None}))[0]["steps"] == 70


def test_a_capped_validation_scores_the_same_few_batches_each_time(toy):
    result = run(toy, {"trainable": "project/toy.py:Measured", "trainer.val_batches": 2})
    assert set(series(result, "val/counts/4").values()) == {16}
    assert len(set(series(result, "val/row").values())) == 1


def test_validating_more_often_does_not_change_training(toy):
    noisy = {"model.dropout": 0.3, "data.augment": True, "model.batch_norm": True}
    often = run(toy, noisy | {"trainer.validate_every": "3 steps"})
    torch.testing.assert_close(last_state(often)["model"], last_state(run(toy, noisy))["model"], rtol=0, atol=0)


def test_patience_stops_the_run_and_the_best_checkpoint_is_from_the_peak(toy):
    result = run(toy, scripted([5, 4, 1, 2, 0.95, 3, 0], **{"trainer.patience": 3, "trainer.min_delta": 0.1}))
    assert trials(result)[0]["steps"] == 120
    assert result.best.metrics == {"val/loss": pytest.approx(0.95)}
    assert torch.load(result.best.checkpoint, weights_only=True)["model"]["steps"] == 100


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({"name": "warmup", "warmup": "4 steps"}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"name": "triangle"}, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        ({"name": "cosine", "warmup": 0.25}, [0.5, 1, *((1 + math.cos(math.pi * n / 6)) / 2 for n in range(6))]),
        (
            {"name": "torch.optim.lr_scheduler.CosineAnnealingLR", "interval": "step"},
            [(1 + math.cos(math.pi * n / 8)) / 2 for n in range(8)],
        ),
    ],
)
def test_schedules_are_sized_from_the_runs_real_length(toy, scheduler, expected):
    result = run(toy, {"lr_scheduler": scheduler, "trainer.steps": 8, "trainer.log_every": "1 step"})
    assert list(series(result, "train/lr").values()) == pytest.approx([0.01 * share for share in expected])


@pytest.mark.parametrize(("mode", "rates"), [("min", [1, 1, 0.1, 0.01]), ("max", [1, 1, 1, 1])])
def test_plateau_follows_the_direction_of_its_metric(toy, mode, rates):
    plateau = {"lr_scheduler": {"name": "ReduceLROnPlateau", "patience": 0}, "objective.mode": mode}
    result = run(toy, scripted([1, 2, 3, 4], **plateau))
    assert list(series(result, "train/lr").values()) == pytest.approx([0.01 * rate for rate in rates])


def test_micro_batches_equal_the_whole_batch(toy, sequences):
    uneven = {"data.rows": 42, "data.augment": True, "trainer.val_batch_size": 8}
    assert_same_training(run(toy, uneven), run(toy, uneven | {"trainer.micro_batches": 3}), 1e-5)
    assert_same_training(run(sequences), run(sequences, {"trainer.micro_batches": 3}), 1e-5)


def test_loader_workers_change_nothing(toy):
    noisy = {"data.augment": True, "model.dropout": 0.2}
    assert_same_training(run(toy, noisy), run(toy, noisy | {"trainer.loader_workers": 2}, fresh=True))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_is_close_to_full_and_not_the_same(toy, precision):
    full, reduced = (run(toy, {"trainer.precision": name, "trainer.clip_value": 0.1}) for name in ("fp32", precision))
    assert history(full) != history(reduced)
    assert reduced.best.metrics["val/loss"] == pytest.approx(full.best.metrics["val/loss"], abs=0.02)


@pytest.mark.slow
def test_compiled_and_deterministic_training_match_the_default(toy):
    short = {"trainer.steps": 4}
    assert_same_training(run(toy, short), run(toy, short | {"trainer.deterministic": True}))
    assert not torch.are_deterministic_algorithms_enabled()
    assert_same_training(run(toy, short), run(toy, short | {"trainer.compile": True}), 1e-4)


def test_weights_are_initialised_anew_only_on_request(toy):
    frozen = {"optimizer.lr": 0, "trainer.steps": 1}
    assert last_state(run(toy, frozen))["model"]["0.bias"].any()
    weights = last_state(run(toy, frozen | {"trainer.init": "orthogonal"}))["model"]
    torch.testing.assert_close(weights["0.weight"].T @ weights["0.weight"], torch.eye(6))
    assert not weights["0.bias"].any()


def test_batch_norm_survives_a_last_batch_of_one(toy):
    result = run(toy, {"model.batch_norm": True, "data.rows": 17})
    assert series(result, "train/row") == pytest.approx({2: 8, 4: 8, 6: 8})


def test_validation_uses_the_ema_weights(sequences):
    result = run(sequences)
    state = last_state(result)
    assert not torch.equal(state["model"]["1.weight"], state["evaluation_model"]["1.weight"])
    frozen = {"trainer.pretrained": result.folder, "optimizer.lr": 0, "trainer.epochs": 1}
    assert run(sequences, frozen).best.metrics == pytest.approx(result.best.metrics)


def test_named_optimizers_have_their_own_settings_and_steps(toy):
    result = run(toy, {"trainable": "project/toy.py:Gan", "optimizers.generator": {"name": "Adam", "lr": 0.5}})
    steps = {name: int(own["state"][0]["step"]) for name, own in last_state(result)["optimizers"].items()}
    assert steps == {"critic": 60, "generator": 30}
    assert [series(result, f"train/{name}_lr")[60] for name in ("critic", "generator")] == [0.01, 0.5]


def test_an_optimizer_from_the_users_own_file(toy):
    (toy.parent / "still.py").write_text("import torch\nclass Still(torch.optim.SGD):\n  def step(self): pass\n")
    assert len(set(series(run(toy, {"optimizer.name": "project/still.py:Still"}), "val/loss").values())) == 1


def test_state_that_would_need_unpickling_is_refused(toy):
    code = toy.with_suffix(".py")
    code.write_text(code.read_text().replace("test_rows, 2))", "test_rows, 2), info={'mean': np.zeros(2)})"))
    with pytest.raises(InputError, match=r"Splits\.info can't go in a checkpoint"):
        run(toy)


@pytest.mark.parametrize(
    ("trainable", "optimizer"), [("Routed", {"name": "SGD", "momentum": 0.9}), ("Sliced", {"name": "AdamW"})]
)
def test_the_default_kernels_equal_the_plain_ones_for_late_gradients_and_sliced_weights(toy, trainable, optimizer):
    overrides = {"trainable": f"project/routed.py:{trainable}", "trainer.epochs": 1}
    plain = run(toy, overrides | {"optimizer": optimizer | {"fused": False}})
    assert_same_training(run(toy, overrides | {"optimizer": optimizer}), plain, 1e-5)


def test_an_optimizer_that_needs_a_closure_is_refused(toy):
    with pytest.raises(InputError, match="can't be LBFGS"):
        run(toy, {"optimizer.name": "LBFGS"})
