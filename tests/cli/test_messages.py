"""Messages name the cause, and are safe to print."""

import json
import re
from pathlib import Path

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
from support import command, history, run, search, sweep, trials

import orchestration
from orchestration import InputError, find_columns
from orchestration.console.terminal import printable
from orchestration.data import tables
from orchestration.errors import shortened

CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
LABEL = "x\x1b]0;title\x07\x1b[2J\x9b\x1b[31my"


def add_class(toy, code):
    source = toy.with_suffix(".py")
    source.write_text(source.read_text() + "\n\n" + code)
    return {"trainable": "project/toy.py:Own", "trainer.steps": 1}


def test_controls_are_spelt_out_and_json_stays_the_same():
    assert printable(f"{LABEL}\r\n\té\rz") == "x\\u001b]0;title\\u0007\\u001b[2J\\u009by\n\té\\u000dz"
    assert json.loads(printable(json.dumps(LABEL, ensure_ascii=False))) == LABEL


@pytest.mark.slow
def test_no_label_or_error_sends_controls_to_the_terminal(toy, capsys):
    Path("table.csv").write_text("a,kind\n" + "".join(f"{row}.5,{LABEL if row % 3 else 'b'}\n" for row in range(30)))
    Path("table.yaml").write_text("trainable: tabular\ndata: {path: table.csv, target: kind}\nmlflow: {enabled: false}")
    checked = command("check", "table.yaml").stdout
    assert re.search(r"Imbalance: +each class's weight.*b=0.6667  x\\u001b.*\n +Unused without data.weighted", checked)
    failing = add_class(toy, f"class Own(Toy):\n    def loss(self, *_):\n        raise ValueError({LABEL!r})\n")
    run(toy, failing)
    sweep(toy, search({"model.free.note": [LABEL, "b"]}) | {"trainer.steps": 1})
    said = [checked, *capsys.readouterr(), command("status", next(Path("runs/toy").glob("run-*"))).stdout]
    said.append(command("status", LABEL, status=2).stderr)
    for text in said:
        assert "\\u001b" in text
        assert not re.search(CONTROLS, text)


def test_numbers_in_quotes_are_numbers(toy):
    def settings(kind):
        optimizer = {"name": "Adam", "lr": kind(0.003), "betas": [kind(0.5), kind(0.9)], "eps": kind(1e-6)}
        optimizer["groups"] = [{"match": "*bias", "lr": kind(0.1)}]
        return {"optimizer": optimizer, "lr_scheduler": {"name": "StepLR", "step_size": kind(1), "gamma": kind(0.5)}}

    quoted, plain = run(toy, settings(str)), run(toy, settings(lambda number: number), fresh=True)
    assert plain.folder == f"{quoted.folder}-2"
    assert history(quoted) == history(plain)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.lr", "0,003"),
        ("optimizer.lr", None),
        ("optimizer.lr", [0.1, 0.01]),
        ("optimizer.weight_decay", "small"),
        ("lr_scheduler.gamma", "1/2"),
    ],
)
def test_what_is_no_number_is_refused_by_its_key(toy, key, value):
    with pytest.raises(InputError, match=f"{key}: should be a number"):
        run(toy, {"lr_scheduler": {"name": "StepLR", "step_size": 1}, key: value})


@pytest.mark.parametrize(
    "name", ["tabular.", ".tabular", "tabular:", "tabular.Tabular", "a..b", "a:b:c", "my-net.Net", "os.nope.X", "."]
)
def test_a_misspelt_trainable_gets_a_line_and_no_traceback(toy, name):
    with pytest.raises(InputError, match=r"trainable: .*write my_file\.py:MyClass") as caught:
        run(toy, {"trainable": name})
    assert "Traceback" not in str(caught.value)
    assert ("Did you mean 'tabular'?" in str(caught.value)) == ("tabular" in name)


def test_a_module_whose_own_import_fails_keeps_its_traceback(toy):
    Path("project/broken.py").write_text("int('x')\n")
    with pytest.raises(InputError, match=r"(?s)importing broken failed.*line 1"):
        run(toy, {"trainable": "project/broken.py:Net"})


@pytest.mark.parametrize("algorithm", ["grid", "random", "tpe"])
def test_a_key_may_depend_on_a_range_of_whole_numbers(toy, algorithm):
    space = {"model.width": {"int": [1, 4]}, "model.dropout": {"choice": [0.1, 0.2], "when": {"model.width": [3, 4]}}}
    result = sweep(toy, search(space, algorithm=algorithm, trials=9) | {"trainer.steps": 1})
    tried = {(trial["model.width"], trial["model.dropout"]) for trial in trials(result)}
    assert tried == {(1, None), (2, None), (3, 0.1), (3, 0.2), (4, 0.1), (4, 0.2)}
    space["model.dropout"]["when"] = {"model.width": 5}
    with pytest.raises(InputError, match="a whole number from 1 to 4, and never 5"):
        sweep(toy, search(space))


@pytest.mark.parametrize("fuse", [False, 2])
def test_latency_is_measured_when_an_objective_names_it_and_changes_no_training(toy, fuse):
    overrides = search({"optimizer.lr": [0.01, 0.1]}, fuse=fuse) | {"trainable": "project/toy.py:Toy"}
    overrides["model.dropout"] = 0.3
    goals = ["val/loss", "parameter_count", {"metric": "val/latency", "mode": "min"}]
    timed, plain = history(sweep(toy, overrides | {"objective": goals})), history(sweep(toy, overrides))
    latencies = [timed.pop(key) for key in list(timed) if key[2] == "val/latency"]
    assert timed == plain
    assert len(latencies) == sum(key[2] == "val/loss" for key in plain)
    assert min(latencies) > 0


def test_a_long_message_is_cut_between_words():
    assert shortened("alpha beta gamma delta epsilon zeta", 24) == "alpha beta [...] zeta"
    assert shortened("alpha beta", 24) == "alpha beta"


@pytest.mark.slow
def test_a_workers_segfault_is_named(toy):
    crashing = add_class(toy, "class Own(Toy):\n    def loss(self, *_):\n        __import__('ctypes').string_at(0)\n")
    result = run(toy, crashing | {"resources.retries": 0}, local=False)
    assert re.search(r": its process ended without a Python error\..*segfault", result.error)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("y + torch.special.bessel_j0(y.detach())", r"No ONNX function found for .*bessel_j0"),
        ("y if y.sum() > 0 else -y", r"(?s)data-dependent.*In toy\.py, line \d+: .*if y\.sum\(\) > 0"),
    ],
)
@pytest.mark.slow
def test_a_failed_onnx_export_gives_its_cause(toy, capfd, forward, cause):
    code = f"""
class Odd(torch.nn.Module):
    def forward(self, y):
        return {forward}

class Own(Toy):
    def model(self, settings, data):
        return torch.nn.Sequential(super().model(settings, data), Odd())
"""
    result = run(toy, add_class(toy, code))
    capfd.readouterr()
    with pytest.raises(InputError, match=cause):
        orchestration.export(result.folder, format="onnx")
    assert "def forward" not in capfd.readouterr().err


def test_an_export_gives_encode_only_the_callers_rows():
    Path("table.csv").write_text("a,y\n" + "".join(f"{row}.5,{row % 2}\n" for row in range(20)))
    Path("strict.py").write_text(
        "from trainables.tabular.trainable import Tabular\n"
        "class Strict(Tabular):\n"
        "    def encode(self, table, info, labelled):\n"
        "        with open('seen.txt', 'a') as seen:\n"
        "            print(table.to_pylist(), file=seen)\n"
        "        return super().encode(table, info, labelled)\n"
    )
    Path("e.yaml").write_text("trainable: strict.py:Strict\ndata: {path: table.csv, target: y}\nmlflow: {enabled: no}")
    model = mlflow.pyfunc.load_model(orchestration.export(run("e.yaml", {"trainer.steps": 1}).folder).path)
    predicted = model.predict(pd.DataFrame({"a": [1.5]}))
    assert Path("seen.txt").read_text() == "[{'a': 1.5}]\n"
    assert model.metadata.get_output_schema().input_names() == list(predicted)


def test_finding_many_columns_looks_at_each_name_once_or_twice(monkeypatch):
    looked, folded = [], tables._folded
    monkeypatch.setattr(tables, "_folded", lambda name: looked.append(name) or folded(name))
    table = pa.table({f"C{index}": [0] for index in range(500)})
    assert find_columns(table, [f"c{index}" for index in range(500)]) == table.column_names
    assert len(looked) == 1000
