"""The experiment file, overrides, and what is said about mistakes in them."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import command, last_state, run, sweep, trials

from orchestration import InputError

SEARCH = "search:\n  trials: 2\n  space:\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optimizer:\n  name: Adam\n  learing_rate: 1", ["line 4", "optimizer.learing_rate", "'lr'"]),
        ("trainer:\n  epoch: 1", ["line 3", "Did you mean 'epochs'"]),
        ("epochs: 3", ["line 2", "'trainer.epochs'"]),
        ("trainer: {max_epochs: 3}", ["'trainer.epochs'"]),
        ("model: {widht: 3}", ["line 2", "model.widht", "'width'"]),
        ("model: {width: wide}", ["model.width", "integer", "'wide'"]),
        ("optimizer.lr: 1", ["nest it"]),
        ("optimizer: Addam", ["optimizer.name", "'Adam'"]),
        ("optimizer: {lr: -1}", ["line 2", "Invalid learning rate"]),
        ("optimizer: {groups: [{match: head, lr: 1}]}", ["groups.0.match", "0.weight"]),
        ("optimizers: {critic: Adam}", ["optimizers.critic", "main"]),
        ("lr_scheduler: {name: StepLR}", ["step_size"]),
        ("lr_scheduler: {name: cosine, warmup: 100}", ["lr_scheduler.warmup", "200 steps"]),
        ("trainer: {validate_every: 100}", ["with its unit"]),
        ("objective: val/score", ["add mode"]),
        ("objective: {metric: val/los, mode: min}", ["objective.metric", "'val/loss'"]),
        ("objective: test/loss", ["only after selection"]),
        ("data: {val: 20}", ["data.val", "share below 1"]),
        ("data: {test: absent.csv}", ["data.test", "there is no", "absent.csv"]),
        ("name: ../elsewhere", ["names a folder"]),
        ("environment: {env: [TOKEN=secret]}", ["names only"]),
        ("environment: {env: [SURELY_NOT_SET]}", ["SURELY_NOT_SET is not set"]),
        ("seed: 1\nseed: 2", ["line 3", "duplicate key"]),
        ("trainer:\n\tepochs: 1", ["line 3", "not tabs"]),
        ("model: {width: [1", ["not valid YAML", "line 2"]),
        ("seed: !!python/name:os.system", ["has the tag"]),
        (SEARCH + "    model.dropuot: {uniform: [0, 1]}", ["line 5", "model.dropuot", "'dropout'"]),
        (SEARCH + "    optimizer.lrr: {uniform: [0, 1]}", ["line 5", "'lr'"]),
        (SEARCH + "    lr: {uniform: [0, 1]}", ["line 5", "'optimizer.lr'"]),
        (SEARCH + "    model.width: {uniform: [1.5, 9]}", ["line 5", "integer"]),
        (SEARCH + "    optimizer.lr: {loguniform: [0, 1]}", ["above 0"]),
        (SEARCH + "    optimizer.lr: {log_uniform: [1, 2]}", ["'loguniform'"]),
        ("search: {space: {optimizer.lr: {uniform: [0, 1]}}}", ["a grid can't cover it"]),
        ("search: {space: {seed: {int: [0, 9999]}, model.width: {int: [1, 9999]}}}", ["the limit is"]),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_with_its_line_and_a_fix_and_nothing_is_written(toy, text, expected):
    toy.write_text(f"trainable: toy.py:Steered\n{text}\n")
    with pytest.raises(InputError) as raised:
        (sweep if "search" in text else run)(toy, local=False)
    assert [part for part in ["toy.yaml", *expected] if part not in str(raised.value)] == []
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        ("tabluar", "'tabular'"),
        ("toys.py:Toy", "'toy.py'"),
        ("toy.py:Steerd", "'Steered'"),
        ("toy.py", "no class in it"),
        ("toy.py:Augmented", "subclass of orchestration.Trainable"),
        ("nowhere.Model", "No module named 'nowhere'"),
    ],
)
def test_a_wrong_trainable_is_explained(toy, trainable, expected):
    toy.write_text(f"trainable: {trainable}")
    with pytest.raises(InputError, match=expected):
        run(toy)


def test_an_alias_bomb_is_refused(toy):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '1'] * 9)}]" for n in range(12)]
    toy.write_text("\n".join(levels))
    with pytest.raises(InputError, match="aliases"):
        run(toy)


def test_exponents_are_floats_wherever_they_are_written(toy):
    toy.write_text(
        "\ufefftrainable: toy.py:Toy\r\nmlflow: {enabled: no}\r\ntrainer: {steps: 1}\r\ndata:\r\n"
        "model: {free: {a: 1e-3}}\r\nsearch: {space: {optimizer.lr: [1e-5]}}\r\n"
    )
    result = sweep(toy, ["model.free.b=2E-4"])
    assert last_state(result)["settings"]["model"]["free"] == {"a": 0.001, "b": 0.0002}
    assert result.best.params == {"optimizer.lr": 0.00001}


def test_an_override_holds_even_where_the_file_searches(toy):
    toy.write_text(toy.read_text() + "search: {space: {optimizer.lr: [0.1, 0.2], model.width: [2, 3]}}")
    result = sweep(toy, ["optimizer.lr=0.5", "trainer.steps=1"])
    assert [trial["model.width"] for trial in trials(result)] == [2, 3]
    assert last_state(result)["settings"]["optimizer"]["lr"] == 0.5


def test_a_path_is_relative_to_its_file_and_an_override_to_the_current_folder(sequences):
    from_file = run(sequences)
    (sequences.parent / "sentences.txt").rename("moved here é.txt")
    assert run(sequences, ["data.path=moved here é.txt"]).folder == from_file.folder


@pytest.mark.parametrize(
    ("arguments", "status", "unloaded"),
    [
        (["--help"], 0, ["torch", "ray", "mlflow"]),
        (["sweep", "digits", "trainer.epoch=1"], 2, ["torch", "ray", "mlflow"]),
        (["sweep", "digits", "model.hiden=[1]"], 2, ["ray", "mlflow"]),
        (["list"], 0, ["torch", "ray", "mlflow"]),
    ],
)
@pytest.mark.slow
def test_quick_answers_load_no_heavy_library(arguments, status, unloaded):
    program = [sys.executable, "-X", "importtime", "-m", "orchestration", *arguments]
    done = subprocess.run(program, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "typer" in imported
    assert imported.isdisjoint(unloaded)


@pytest.mark.slow
def test_bad_input_has_status_2_and_no_traceback():
    Path("table.csv").write_text("a,label\n1,0\n2,1\n")
    done = command("sweep", "htru2", "data.path=table.csv", "data.target=lable", status=2)
    assert "has no column 'lable'. Did you mean 'label'?" in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("runs").exists()


def test_a_missing_extra_gets_a_command_that_needs_no_checkout(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("trainables.imaging", "monai"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "monai", None)
    Path("scans.yaml").write_text("trainable: imaging")
    with pytest.raises(
        InputError, match=r"trainable: needs the imaging extra\. Run: .* -m pip install .*'monai>=[^\n]*$"
    ):
        run("scans.yaml")
