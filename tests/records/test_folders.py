"""Which folder a command uses, what it holds, and the commands that read it."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from support import (
    REPOSITORY,
    assert_same_training,
    command,
    history,
    journal,
    result_of,
    run,
    snapshot,
    start,
    sweep,
    wait_until,
)

import orchestration
from orchestration import InputError


def test_the_folder_holds_what_is_needed_to_repeat_the_run(sequences):
    result = run(sequences)
    folder = Path(result.folder)
    assert json.loads((folder / "summary.json").read_text()) == result.model_dump()
    assert pq.read_schema(folder / "metrics.parquet").names == [
        "trial",
        "replicate",
        "step",
        "epoch",
        "time",
        "metric",
        "value",
    ]
    code = {str(path.relative_to(folder / "code")) for path in folder.glob("code/**/*.*")}
    assert code == {"tagger.py", "padding.py", "nets/encoder.py", "nets/sizes.py", "packages.txt"}
    assert "torch==" in (folder / "code/packages.txt").read_text()
    for source in sequences.parent.rglob("*.py"):
        source.unlink()
    assert_same_training(run(folder / "experiment.yaml", fresh=True), result)


def test_what_does_not_decide_results_keeps_the_folder(sequences):
    first = run(sequences)
    elsewhere = shutil.copytree(sequences.parent, Path("elsewhere")) / sequences.name
    harmless = {"tags.a": "b", "resources.cpus": 2, "checkpoint.keep": 1, "trainer.log_every": "2 steps", "seed": 0}
    assert run(elsewhere, harmless).folder == first.folder
    assert sum("started" in event for event in journal()) == 1


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("experiment.yaml", "lr: 0.5", "lr: 0.4", "optimizer.lr 0.5 -> 0.4"),
        ("sentences.txt", "1", "2", "the data (data.path)"),
        ("nets/sizes.py", "8", "9", "the code (nets/sizes.py)"),
    ],
)
def test_an_edit_gets_a_new_folder_and_a_line_on_what_differs(sequences, capsys, file, old, new, said):
    first = run(sequences)
    before = snapshot(first.folder)
    edited = sequences.parent / file
    edited.write_text(edited.read_text().replace(old, new))
    second = run(sequences)
    assert said in capsys.readouterr().out
    assert second.best.metrics != first.best.metrics
    assert snapshot(first.folder) == before


def test_the_hash_never_changes():
    """If this fails, users' folders would no longer be found after an upgrade."""
    Path("table.csv").write_text("a,class\n" + "".join(f"{row},{row % 2}\n" for row in range(10)))
    overrides = {"data.path": "table.csv", "mlflow.enabled": False, "search.trials": 1, "trainer.epochs": 1}
    assert Path(sweep("htru2", overrides | {"search.scheduler": "asha"}).folder).name == "sweep-ce32609b1f9b"


def test_fresh_starts_again_and_is_then_the_one_to_carry_on(toy):
    first, again = run(toy), run(toy, fresh=True)
    assert again.folder == first.folder + "-2" == run(toy).folder
    assert_same_training(first, again)


@pytest.mark.slow
def test_resume_carries_on_after_a_fix_to_the_code_but_not_to_the_settings(toy, capsys):
    failed = run(toy, {"model.fail_at": 45})
    assert (failed.state, failed.error) == ("failed", "ValueError: the user's own mistake")
    traceback = capsys.readouterr().err
    assert "toy.py" in traceback
    assert "loop.py" not in traceback
    code = toy.with_suffix(".py")
    code.write_text((faulty := code.read_text()).replace('raise ValueError("the user\'s own mistake")', "pass"))
    with pytest.raises(InputError, match=r"model\.fail_at 45 -> default"):
        run(toy, resume=failed.folder)
    fixed = run(toy, {"model.fail_at": 45}, resume=failed.folder)
    assert [event.get("step", 0) for event in journal() if "started" in event] == [0, 40]
    assert fixed.folder == failed.folder
    assert_same_training(fixed, run(toy))
    assert run(toy, {"model.fail_at": 45}).folder == fixed.folder
    code.write_text(faulty)
    assert run(toy, {"model.fail_at": 45}).folder != fixed.folder
    assert Path(fixed.folder, "code/toy.py").read_text() != faulty


def test_a_module_that_the_code_puts_on_the_path_is_hashed_and_saved(toy, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lib").mkdir()
    Path("lib/far_away.py").write_text("WIDTH = 1")
    code = toy.with_suffix(".py")
    code.write_text(
        f"import sys\nsys.path.insert(0, {str(Path('lib').absolute())!r})\nimport far_away\n{code.read_text()}"
    )
    first = run(toy)
    Path("lib/far_away.py").write_text("WIDTH = 22")
    assert run(toy).folder != first.folder
    assert Path(first.folder, "code/far_away.py").read_text() == "WIDTH = 1"


def test_a_data_set_with_a_generator_of_its_own_still_finds_its_folder(toy, capsys):
    code = toy.with_suffix(".py")
    code.write_text(code.read_text().replace("np.random.normal()", "np.random.default_rng().normal()"))
    assert run(toy, {"data.augment": True}).folder == run(toy, {"data.augment": True}).folder
    assert "random generator of its own" in capsys.readouterr().out


def test_status_and_list_read_a_copy_of_the_folder(toy):
    result = sweep(toy, {"search.space.optimizer.lr": [0.01, 0.1], "tags.note": "[bold]"})
    shutil.move("runs", "copy")
    moved = result_of("status", "toy", "--storage", "copy")
    assert moved.best.metrics == result.best.metrics
    assert Path(moved.best.checkpoint).is_file()
    assert "2 finished" in command("list", "--storage", "copy").stdout
    assert "optimizer.lr" in command("status", moved.folder).stdout
    assert "Did you mean 'toy'" in command("status", "toys", "--storage", "copy", status=2).stderr


@pytest.mark.slow
def test_a_second_command_is_told_who_holds_the_folder(toy):
    slow = ["model.pause=0.02", "trainer.epochs=1000"]
    with start("run", toy, "--local", *slow) as holder:
        wait_until(lambda: any("validation" in event for event in journal()))
        assert result_of("status", "toy").state == "running"
        with pytest.raises(InputError, match=f"in use by process {holder.pid}"):
            run(toy, slow)
        holder.send_signal(signal.SIGINT)
        assert holder.wait() == 130
    assert result_of("status", "toy").state == "stopped"


def test_a_folder_from_a_newer_release_is_refused(toy):
    manifest = Path(run(toy).folder, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="newer release"):
        run(toy)


@pytest.mark.slow
def test_debug_stops_at_a_breakpoint_and_leaves_nothing(toy):
    code = toy.with_suffix(".py")
    code.write_text(code.read_text().replace("strike(update.step)", "update.step or breakpoint()"))
    done = command("run", toy, "--debug", input="p 'ray' in __import__('sys').modules, update.step\nc\n")
    assert "(False, 0)" in done.stdout
    assert "step 5/5" in done.stdout
    assert not Path("runs").exists()


@pytest.mark.slow
def test_init_gives_a_project_that_checks_and_trains():
    command("init")
    assert "already here" in command("init", "own_model", status=2).stderr
    plan = command("check", "own_model.yaml").stdout
    assert "1,438 train, 359 val" in plan
    assert not Path("runs").exists()
    assert run("own_model.yaml", {"mlflow.enabled": False}).best.metrics["val/accuracy"] > 0.94


@pytest.mark.slow
def test_check_names_what_a_job_would_lack_or_choke_on(sequences):
    project = sequences.parent
    (project / ".gitignore").write_text("*.txt")
    (project / "scans").mkdir()
    with open(project / "scans/large", "wb") as file:
        file.truncate(120 * 2**20)
    said = command("check", "experiment.yaml", cwd=project).stdout
    assert "A Ray job wouldn't get sentences.txt" in said
    assert "scans 120 MiB" in said


def test_a_stored_folder_of_format_1_opens_whole_and_carries_on():
    """Trial 0 had finished, and trial 1 was stopped after its first step."""
    folder = shutil.copytree(REPOSITORY / "tests/formats/1", Path("runs/line/sweep").absolute())
    before = result_of("status", folder)
    assert (before.state, before.trials.finished, before.best.trial) == ("stopped", 1, 0)
    assert orchestration.evaluate(folder).metrics == pytest.approx(before.best.metrics)
    assert "stopped" in Path(orchestration.report(folder)).read_text()

    resumed = sweep(folder / "experiment.yaml", {"storage": "runs"}, resume=folder)
    assert [event.get("step", 0) for event in journal() if "started" in event] == [0, 0, 1]
    torch.testing.assert_close(history(resumed), history(sweep(folder / "experiment.yaml", {"storage": "again"})))
