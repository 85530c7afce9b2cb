"""Trials that share batches, frozen weights and frozen modules' outputs equal trials that share nothing."""

from pathlib import Path

import pytest
import torch
from pretrained import MINILM, pretrained
from support import history, journal, run, series, sweep, trials
from tracking import runs_of

import orchestration
from orchestration.runners.trainable.cohort_builder import CohortBuilder
from orchestration.training.checkpointing import checkpoints
from orchestration.training.model import tensors
from orchestration.training.reuse import cache

FROZEN_BYTES = 4 * (7 * 512 + 513 * 512)
MIXED = {"model.width": [4, 8], "optimizer.name": ["SGD", "RMSprop"]}
BATCHES = 3 * (4 + 2)  # of one run, with its validations


def settings(space=MIXED, trainable="Frozen", **more):
    return {"trainable": f"project/backbones.py:{trainable}", "search": {"space": space}} | more


def alone(toy, overrides):
    return sweep(toy, overrides | {"search.fuse": False, "storage": "alone"})


def counted(name):
    found = len((file := Path(f"{name}.count")).read_text())
    file.unlink()
    return found


def widths(result):
    return [trial["cohort_width"] for trial in trials(result)]


def frozen_files(result):
    return list(Path(result.folder, "checkpoints").glob("frozen-*"))


def whole_state(result, trial):
    return checkpoints.load_ours(f"{result.folder}/{trials(result)[trial]['last_checkpoint']}")["model"]


def test_reading_a_shared_tensor_leaves_it_shared_and_any_write_makes_it_private():
    original = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    expected = original.clone()
    for write in (torch.Tensor.zero_, lambda one: one.data[0].mul_(2), lambda one: one.numpy().fill(1)):
        shared = tensors.copy_on_write(original)
        assert tensors.digest(shared) == tensors.digest(expected) != tensors.digest(expected + 1)
        assert torch.equal(tensors.for_saving(shared), expected)
        assert tensors.place_of(shared) == tensors.place_of(original)
        write(shared)
        assert tensors.place_of(shared) != tensors.place_of(original)
        assert torch.equal(original, expected)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_frozen_encoder_is_computed_once_for_trials_of_any_shape(toy, monkeypatch, capsys, has_room):
    if not has_room:
        monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    together = sweep(toy, settings())
    assert "share their batches and the outputs of frozen modules" in capsys.readouterr().out
    assert widths(together) == [4] * 4
    assert counted("encodings") <= BATCHES + 8  # and a few to time it, to check it and for the test data
    assert history(together) == history(alone(toy, settings()))
    assert counted("encodings") == 4 * BATCHES + 1


def test_trials_that_run_one_after_another_share_too(toy):
    overrides = settings({"optimizer.lr": {"loguniform": [1e-3, 1e-1]}}, **{"search.trials": 4})
    overrides |= {"search.algorithm": "tpe"}
    result = sweep(toy, overrides)
    assert widths(result) == [1] * 4
    assert counted("encodings") <= BATCHES + 8
    assert history(result) == history(alone(toy, overrides))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_batches_are_decoded_once(toy, monkeypatch, workers):
    monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    overrides = settings(trainable="Unfrozen", **{"data.is_slow": True, "trainer.loader_workers": workers})
    together, items = sweep(toy, overrides), counted("items")
    assert widths(together) == [4] * 4
    assert history(together) == history(alone(toy, overrides))
    assert counted("items") - items >= 3 * 8 * BATCHES - 8 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "line"),
    [
        ("batch norm", None),
        ("thaw", None),
        ("edit", None),
        ("attribute", None),
        ("copy", None),
        ("dropout", "The frozen module model.N is computed for each trial, since it draws random numbers"),
        ("hook", "modules inside it have hooks"),
        ("global", "they share the Python attribute 'GAIN'"),
        ("transform", "they share the Python attribute"),
        ("curriculum", "changes the Python attribute"),
    ],
)
def test_no_habit_makes_a_shared_trial_differ(toy, capsys, habit, line):
    overrides = settings({"model.amount": [0.5, 0.25, 2]}, **{"model.habit": habit, "data.is_slow": True})
    together = sweep(toy, overrides)
    assert line in capsys.readouterr().out if line else widths(together) == [3] * 3
    single = alone(toy, overrides)
    assert history(together) == history(single)
    for trial in range(3):
        torch.testing.assert_close(whole_state(together, trial), whole_state(single, trial), rtol=0, atol=0)


def test_encoders_that_differ_only_on_some_batches_are_told_apart(toy):
    overrides = settings({"model.limit": [100.0, 4.5], "model.base": [0, 1]})
    result = sweep(toy, overrides)
    assert history(result) == history(alone(toy, overrides))
    assert len({tuple(series(result, "train/loss", trial).values()) for trial in range(4)}) == 4


def test_one_members_error_fails_only_that_trial_and_the_rest_stay_together(toy):
    result = sweep(toy, settings({"model.amount": [0.5, 1, 2, 3]}, **{"model.habit": "error"}))
    assert [trial["state"] for trial in trials(result)] == ["finished", "failed", "finished", "finished"]
    assert widths(result) == [3, 1, 3, 3]


def test_a_cohort_holds_frozen_weights_once_also_after_it_has_resumed(toy, strike, monkeypatch):
    unbroken, build, places = alone(toy, settings()), CohortBuilder.build_cohort, []

    def noting(*arguments):
        cohort, _ = built = build(*arguments)
        places.extend([{tensors.place_of(run.model[0].second.weight) for run in cohort.runs}] if cohort else [])
        return built

    monkeypatch.setattr(CohortBuilder, "build_cohort", noting)
    strike(6, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, settings())
    assert history(sweep(toy, settings())) == history(unbroken)
    assert [event.get("step", 0) for event in journal() if "started" in event] == [0] * 4 + [4] * 4
    assert list(map(len, places)) == [1, 1]


def test_fused_trials_share_a_frozen_table(toy):
    overrides = settings({"optimizer.lr": [0.01, 0.1, 0.3]}, "Table", **{"search.fuse": 3, "trainer.epochs": 1})
    fused = sweep(toy, overrides)
    assert widths(fused) == [3] * 3
    torch.testing.assert_close(history(fused), history(alone(toy, overrides)), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_frozen_weights_are_stored_once_and_the_winner_is_whole(toy):
    result = sweep(toy, settings(**{"mlflow.enabled": True}))
    assert len(frozen_files(result)) == 1
    large = [path for path in Path("runs").rglob("*.pt") if path.stat().st_size > FROZEN_BYTES]
    assert len(large) == 3
    [in_mlflow] = [path for path in large if path.name == "best.pt"]
    assert runs_of(result)
    winner = torch.load(result.best.checkpoint, weights_only=True)
    assert winner["format"] == 1
    model = orchestration.load(result.folder).module
    assert list(winner["model"]) == list(model.state_dict())
    for state in (winner, torch.load(in_mlflow, weights_only=True)):
        torch.testing.assert_close(state["model"], model.state_dict(), rtol=0, atol=0)
    other = (result.best.trial + 1) % 4
    assert torch.equal(orchestration.load(result.folder, trial=other).module[0].second.weight, model[0].second.weight)


def test_frozen_weights_that_no_kept_checkpoint_needs_are_removed(toy):
    result = sweep(toy, settings({"model.base": [0, 1, 2, 3]}, **{"checkpoint.keep": 2, "search.fuse": False}))
    assert 1 <= len(frozen_files(result)) <= 2
    kept = [number for number, trial in enumerate(trials(result)) if trial["last_checkpoint"]]
    assert [len(whole_state(result, number)) for number in kept] == [8, 8]


def test_a_damaged_file_of_frozen_weights_is_written_again(toy, strike, monkeypatch):
    overrides = {"trainable": "project/backbones.py:Frozen"}
    unbroken = run(toy, overrides | {"storage": "unbroken"})
    strike(6, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides)
    for file in Path("runs").rglob("frozen-*"):
        file.write_bytes(file.read_bytes()[:1000])
    result = run(toy, overrides)
    assert history(result) == history(unbroken)
    torch.testing.assert_close(*(torch.load(one.best.checkpoint)["model"] for one in (result, unbroken)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "search",
    [
        {"space": {"trainer.steps": [8, 12, 16]}},
        {"space": {"optimizer.lr": {"loguniform": [1e-3, 1]}}, "trials": 4, "scheduler": "pbt"},
        {"space": {"optimizer.lr": {"loguniform": [1e-3, 1]}}, "budget": 4},
    ],
)
def test_checkpoints_without_frozen_weights_can_be_branched_cloned_paused_and_continued(toy, search):
    overrides = {"trainable": "project/backbones.py:Frozen"}
    result = sweep(toy, overrides | {"trainer.epochs": 6, "search": search})
    assert (result.state, result.trials.failed, len(frozen_files(result))) == ("finished", 0, 1)
    first = run(toy, overrides | {"trainer.epochs": 2, "name": "first"})
    longer = run(toy, overrides | {"trainer.resume_from": first.folder})
    assert series(longer, "val/loss")[12] == series(run(toy, overrides | {"name": "whole"}), "val/loss")[12]


def test_an_encoder_that_is_only_under_no_grad_gets_a_line_on_how_to_share_it(toy, capsys):
    run(toy, {"trainable": "project/backbones.py:OnlyWithoutGradients"})
    assert "such as 0.first.weight. If they are meant to be frozen" in capsys.readouterr().out
    run(toy, {"trainable": "project/backbones.py:Frozen"})
    assert "meant to be frozen" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("space", [{"optimizer.lr": [1e-4, 1e-3]}, {"model.rank": [2, 4]}])
def test_a_real_encoder_that_is_partly_frozen_or_has_adapters(toy, space):
    pretrained(MINILM)
    overrides = settings(space, "Pretrained", **{"trainer.epochs": 2})
    together = sweep(toy, overrides)
    assert history(together) == history(alone(toy, overrides))
    assert widths(together) == [1 if "model.rank" in space else 2] * 2
    [frozen] = frozen_files(together)
    loser = Path(together.folder, trials(together)[1 - together.best.trial]["last_checkpoint"])
    assert loser.stat().st_size < frozen.stat().st_size / 3


@pytest.mark.slow
@pytest.mark.parametrize(("trains_last_layer", "width"), [(True, 1), (False, 3)])
def test_attention_maps_that_transformers_collects_with_hooks_are_all_there(toy, trains_last_layer, width):
    pretrained(MINILM)
    more = {"trainer.epochs": 2, "model.trains_last_layer": trains_last_layer}
    overrides = settings({"optimizer.lr": [1e-4, 1e-3, 1e-2]}, "WithAttentions", **more)
    together, passes = sweep(toy, overrides), counted("passes")
    assert set(series(together, "val/maps", 2).values()) == {6}
    assert widths(together) == [width] * 3
    assert history(together) == history(alone(toy, overrides))
    assert passes < counted("passes") or trains_last_layer


def test_a_teacher_that_the_trainable_holds_is_computed_once(toy):
    overrides = settings(trainable="Distilled")
    together = sweep(toy, overrides)
    assert counted("encodings") <= BATCHES + 8
    assert history(together) == history(alone(toy, overrides))
    assert frozen_files(together) == []


def test_collate_may_not_read_what_model_sets(toy):
    result = run(toy, {"trainable": "project/backbones.py:CutInCollate"})
    assert "collate() reads self.rows, which model() changes" in result.error
