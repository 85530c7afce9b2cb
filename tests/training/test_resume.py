"""Resumed equals unbroken; and the other two starts, `resume_from` and `pretrained`."""

import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import as_arguments, assert_same_training, command, history, journal, last_state, run, series, snapshot

from orchestration import InputError

NOISY = {
    "data.augment": True,
    "model.dropout": 0.3,
    "model.batch_norm": True,
    "lr_scheduler": {"name": "cosine", "warmup": 0.2},
    "trainer.log_every": "3 steps",
}


def interrupted(toy, overrides):
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides, fresh=True)


def starting_steps(storage="runs"):
    return [event.get("step", 0) for event in journal(storage) if "started" in event]


@pytest.mark.parametrize(("step", "loader_workers"), [(7, 0), (19, 0), (20, 0), (47, 0), (47, 2)])
@pytest.mark.slow
def test_a_stop_in_mid_epoch_resumes_bit_for_bit(toy, strike, step, loader_workers):
    unbroken = run(toy, NOISY | {"storage": "unbroken"})
    strike(step, "SIGINT")
    interrupted(toy, NOISY | {"trainer.loader_workers": loader_workers})
    assert_same_training(run(toy, NOISY), unbroken)
    assert starting_steps() == [0, step + 1]


@pytest.mark.slow
def test_a_kill_between_checkpoints_repeats_no_point(toy, strike):
    overrides = NOISY | {"checkpoint.every": "10 steps"}
    unbroken = run(toy, overrides | {"storage": "unbroken"})
    strike(35, "SIGKILL")
    command("run", toy, "--local", *as_arguments(overrides), status=-signal.SIGKILL)
    assert '"state": "stopped"' in command("status", "toy", "--json").stdout
    assert_same_training(run(toy, overrides), unbroken)
    assert starting_steps() == [0, 30]


def test_a_kill_in_the_middle_of_saving_leaves_nothing_that_is_used_or_kept(toy, strike):
    unbroken = run(toy, NOISY | {"storage": "unbroken"})
    strike(39, "interrupt")
    interrupted(toy, NOISY)
    [saved] = Path("runs").rglob("step-0000020.pt")
    saved.with_name(".0123.draft").write_bytes(saved.read_bytes()[:1000])
    saved.with_name("step-0000040.pt").write_bytes(saved.read_bytes())  # whole, but not yet in the journal
    assert_same_training(run(toy, NOISY), unbroken)
    assert starting_steps() == [0, 20]
    assert not list(Path("runs").rglob("*.draft"))


@pytest.mark.slow
def test_sigterm_checkpoints_and_exits_with_143(toy, strike):
    strike(25, "SIGTERM")
    assert "The same command carries on" in command("run", toy, "--local", status=143).stdout
    assert [event["step"] for event in journal() if "checkpoint" in event] == [20, 26]


def test_checkpoints_are_also_saved_by_time(toy, strike):
    strike(9, "interrupt")
    interrupted(toy, {"checkpoint.every": "0.000001s"})
    run(toy)
    assert starting_steps() == [0, 9]


def test_patience_and_plateau_carry_across_a_resume(toy, strike):
    overrides = {
        "trainable": "project/toy.py:Scripted",
        "model.free": {"scores": [3, 1, 2, 2, 2, 0, 0], "per_epoch": 20},
        "trainer": {"epochs": 7, "batch_size": 8, "patience": 3},
        "lr_scheduler": {"name": "plateau", "patience": 1},
    }
    unbroken = run(toy, overrides)
    strike(85, "interrupt")
    interrupted(toy, overrides)
    resumed = run(toy, overrides)
    assert_same_training(resumed, unbroken)
    assert (resumed.best.step, max(series(resumed, "val/loss"))) == (40, 100)


def test_two_optimizers_resume_bit_for_bit(toy, strike):
    gan = {"trainable": "project/toy.py:Gan", "model.dropout": 0.2}
    unbroken = run(toy, gan)
    strike(26, "SIGINT")
    interrupted(toy, gan)
    assert_same_training(run(toy, gan), unbroken)


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(toy, strike, capsys, damage):
    unbroken = run(toy, NOISY | {"storage": "unbroken"})
    strike(45, "interrupt")
    interrupted(toy, NOISY)
    [newest] = Path("runs").rglob("step-0000040.pt")
    content = bytearray(newest.read_bytes())
    content[-5000:-4000] = bytes(byte ^ 1 for byte in content[-5000:-4000])
    newest.write_bytes(newest.read_bytes()[:1000] if damage == "truncate" else content)
    if damage == "delete":
        newest.unlink()
    assert_same_training(run(toy, NOISY), unbroken)
    assert "goes back to the checkpoint before it" in capsys.readouterr().out
    assert starting_steps() == [0, 20]


def test_a_moved_folder_resumes(toy, strike):
    unbroken = run(toy, {"storage": "unbroken"})
    strike(30, "SIGINT")
    interrupted(toy, {})
    shutil.move("runs", "moved")
    assert_same_training(run(toy, {"storage": "moved"}), unbroken)
    assert starting_steps("moved") == [0, 31]


def test_resume_from_continues_the_whole_state_and_leaves_its_source_alone(sequences):
    schedule = {"lr_scheduler": {"name": "StepLR", "step_size": 2}}
    first = run(sequences, schedule)
    before = snapshot(first.folder)
    longer = run(sequences, schedule | {"trainer.epochs": 6, "trainer.resume_from": first.folder})
    unbroken = run(sequences, schedule | {"trainer.epochs": 6})
    assert history(first) | history(longer) == history(unbroken)
    torch.testing.assert_close(last_state(longer)["extra"], last_state(unbroken)["extra"], rtol=0, atol=0)
    assert snapshot(first.folder) == before


def test_resume_from_takes_a_new_rate_and_keeps_the_earlier_best(toy):
    first = run(toy)
    worse = run(toy, {"trainer.epochs": 4, "trainer.resume_from": "toy", "optimizer.lr": 50.0})
    assert series(worse, "train/lr") == {80: 50.0}
    assert worse.best.metrics == first.best.metrics
    assert Path(worse.best.checkpoint).is_relative_to(worse.folder)
    assert Path(worse.best.checkpoint).read_bytes() == Path(first.best.checkpoint).read_bytes()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"trainer.epochs": 3}, "has made 60 steps"),
        ({"data.rows": 200}, "other data"),
        ({"trainer.batch_size": 4}, "trainer.batch_size 8"),
        ({"model.width": 4}, "doesn't fit"),
        ({"optimizer.name": "SGD"}, "optimizer.name AdamW"),
    ],
)
def test_resume_from_refuses_what_cannot_be_continued(toy, change, expected):
    with pytest.raises(InputError, match=expected):
        run(toy, {"trainer.resume_from": run(toy).folder, "trainer.epochs": 5} | change)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_pretrained_loads_what_fits_and_lists_the_rest(toy, capsys, save):
    weights = {"module.0.weight": torch.ones(16, 6), "module.4.weight": torch.ones(7, 16), "module.x": torch.ones(1)}
    save(weights, name := "weights.pt" if save is torch.save else "weights.safetensors")
    state = last_state(run(toy, {"trainer.pretrained": name, "optimizer.lr": 0, "trainer.steps": 1}))
    assert state["model"]["0.weight"].eq(1).all()
    assert state["optimizers"]["main"]["state"][0]["step"] == 1
    printed = capsys.readouterr().out
    for line in ("loaded: 0.weight", "4.weight [7, 16], not [2, 16]", "not in the file: 0.bias", "not in the model: x"):
        assert line in printed


def test_pretrained_refuses_a_file_with_nothing_that_fits_or_with_code_in_it(toy):
    torch.save({"other": torch.ones(1)}, "other.pt")
    with pytest.raises(InputError, match="none of its 1 tensors fits"):
        run(toy, {"trainer.pretrained": "other.pt"})

    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    torch.save({"0.weight": Trap()}, "trap.pt")
    with pytest.raises(InputError, match="only unpickling"):
        run(toy, {"trainer.pretrained": "trap.pt"})
    assert not Path("sprung").exists()
