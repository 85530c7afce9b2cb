"""The `tabular` trainable, and the table reader under it."""

import gzip
import json
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from sklearn import metrics
from support import history, last_state, run

from orchestration import DataSettings, InputError, read_table, split_rows
from trainables.tabular import Tabular

CLEAN = "size,colour,label\n1.5,red,0\n,dark blue,1\n-20,,1\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("1.5", "1,5"),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",red", ', "red"'),
        "Survey,,\n\n" + CLEAN + "\n  \n,,\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n,", "\n?,").replace(",,", ",NA,"),
        ",size,colour,label\n0,1.5,red,0\n1,,dark blue,1\n2,-20,,1\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(text):
    Path("table.CSV").write_bytes(text.encode())
    expected = {"size": [1.5, None, -20], "colour": ["red", "dark blue", None], "label": [0, 1, 1]}
    assert read_table("table.CSV").to_pydict() == expected


def train(content, **overrides):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    Path("table.yaml").write_text(
        "trainable: tabular\ndata: {path: table.csv, target: label}\noptimizer: {lr: 1e-2}\n"
        "trainer: {epochs: 5}\nmlflow: {enabled: false}"
    )
    return run("table.yaml", overrides)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "is empty"),
        ("a,label\n", "has no rows"),
        ("a,a,label\n1,2,0\n", "two columns named 'a'"),
        ("a,label\n1,0\n2,1,7\n3,0\n", "line 3: has 3 cells"),
        ("a,label\né,0\n".encode("latin-1"), "line 2: is not UTF-8"),
        ('a,label\n"1,234",0\n"12,500",1\n7,1\n', "decimal mark or a thousands separator"),
        ("a,label\n1,0\n2x,1\n3,1\n", "column 'a', row 2: '2x' is not a plain number"),
        ("a,label\n$1,0\n$2,1\n$3,1\n", "'\\$1' is not a plain number"),
        ("a,label\n01/02/2024,0\n03/04/2024,1\n", "holds dates"),
        ("a,label\n1.5 kg,0\n2.5 kg,1\n3 kg,1\n", "'1.5 kg' is not a plain number"),
        ("a,label\n-,0\n-,1\n-,0\n2,1\n3,1\n", "'-' is not a plain number"),
        ('a,label\n"Jan 3, 2024",0\n"Feb 1, 2024",1\n', "holds dates"),
        ("a,label\nred,0\nRed,1\nblue,1\n", "column 'a': has both 'Red' and 'red'"),
        ("a,label\n1,0\ninf,1\n3,1\n", "row 2: is infinite"),
        ("a,label\n1,0\n2,\n3,1\n", "row 2: has no target"),
        ("a,label\n1,yes\n2,Yes\n3,no\n", "both 'Yes' and 'yes'"),
        ("a,label\n1,0\n2,0\n", "only one class"),
        ("a,label\n" + "".join(f"1,{n}\n" for n in range(30)), "data.task: can't be inferred"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_its_cause(content, expected):
    with pytest.raises(InputError, match=expected):
        train(content)


def sample(rows=400, classes=3, seed=0):
    generator = np.random.default_rng(seed)
    size, colour = generator.normal(100, 10, rows).round(4), generator.integers(3, size=rows)
    signal = (size - 100) / 10 + colour
    label = np.digitize(signal + generator.normal(0, 0.3, rows), np.linspace(-1, 3, classes + 1)[1:-1])
    return pa.table(
        {
            "size": pa.array(size, mask=generator.random(rows) < 0.05),
            "colour": np.array(["red", "green", "blue"])[colour],
            "label": label if classes else 1e6 + 1000 * signal,
        }
    )


def as_csv(table):
    sink = pa.BufferOutputStream()
    pa.csv.write_csv(table, sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.slow
def test_every_format_trains_the_same():
    table = sample()
    expected = history(train(as_csv(table)))
    pa.parquet.write_table(table, "table.parquet")
    pa.feather.write_feather(table, "table.arrow")
    pa.csv.write_csv(table, "table.tsv", pa.csv.WriteOptions(delimiter="\t"))
    Path("table.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    Path("table.csv.gz").write_bytes(gzip.compress(as_csv(table)))
    for ending in ("parquet", "arrow", "tsv", "jsonl", "csv.gz"):
        assert history(run("table.yaml", {"data.path": f"table.{ending}", "data.target": "LABEL"})) == expected


def outputs_of(result):
    """The best checkpoint's outputs on the validation rows, and their targets."""
    trainable = Tabular()
    splits = trainable.data(Tabular.Data(path="table.csv", target="label"))
    model = trainable.model(Tabular.Model(network="ensemble"), splits).eval()
    model.load_state_dict(torch.load(result.best.checkpoint, weights_only=True)["model"])
    *inputs, target = splits.val.tensors
    return model(*inputs).detach(), target, splits.info


@pytest.mark.parametrize("classes", [2, 3])
def test_classification_metrics_equal_scikit_learns(classes):
    result = train(as_csv(sample(classes=classes)), **{"trainer.val_batch_size": 7})
    logits, target, _ = outputs_of(result)
    chances, guesses = logits.double().softmax(1), logits.argmax(1)
    expected = {
        "val/loss": metrics.log_loss(target, chances),
        "val/accuracy": metrics.accuracy_score(target, guesses),
        "val/balanced_accuracy": metrics.balanced_accuracy_score(target, guesses),
        "val/recall": metrics.recall_score(target, guesses, average="binary" if classes == 2 else "macro"),
        "val/f1": metrics.f1_score(target, guesses, average="binary" if classes == 2 else "macro"),
        "val/auroc": metrics.roc_auc_score(target, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
    }
    assert result.best.metrics == pytest.approx(expected, abs=1e-5)
    assert expected["val/accuracy"] > 0.75


def test_regression_metrics_are_on_the_targets_own_scale():
    result = train(as_csv(sample(classes=0)))
    output, target, info = outputs_of(result)
    guesses = output[:, 0].double() * info["target_fit"]["scale"] + info["target_fit"]["mean"]
    assert result.best.metrics["val/rmse"] == pytest.approx(metrics.root_mean_squared_error(target, guesses), rel=1e-4)
    assert result.best.metrics["val/r2"] == pytest.approx(metrics.r2_score(target, guesses), rel=1e-4)
    assert result.best.metrics["val/r2"] > 0.85


def test_preprocessing_is_fitted_on_training_rows_only_and_saved():
    Path("held out.csv").write_text("LABEL,colour,size,extra\n0,purple,9000,1\n1,red,,2\n")
    result = train(
        "size,colour,label\n1,red,0\n3,blue,1\n", **{"data.val": "held out.csv", "data.test": "held out.csv"}
    )
    assert last_state(result)["info"] == {
        "known_by": ["size", "colour"],
        "kinds": ANY,
        "quantiles": {"size": pytest.approx(np.linspace(1, 3, 17))},
        "labels": [0, 1],
        "target": "label",
        "numeric": {"size": {"mean": 2.0, "scale": 1.0, "flags_missing": False}},
        "categorical": {"colour": ["blue", "red"]},
        "classes": ["0", "1"],
    }
    assert result.best.metrics["test/loss"] == result.best.metrics["val/loss"]

    table = sample()
    rows = split_rows(400, DataSettings(), table["label"].to_numpy())
    fitted = last_state(train(as_csv(table)))["info"]["numeric"]["size"]["mean"]
    assert fitted == pytest.approx(np.nanmean(table["size"].to_numpy()[rows.train]), abs=1e-9)


def test_iso_dates_are_numbers():
    result = train("day,label\n2024-01-01,0\n2024-01-03,1\n", **{"data.val": "table.csv"})
    assert last_state(result)["info"]["numeric"]["day"]["scale"] == 86_400e6
    with pytest.raises(InputError, match="should hold dates"):
        Path("serial.csv").write_text("day,label\n45292,0\n")
        run("table.yaml", {"data.val": "serial.csv"})


def test_splits_are_stratified_disjoint_and_seeded():
    classes = np.array([0] * 900 + [1] * 100 + [2])
    rows = split_rows(1001, DataSettings(val=0.2, test="10%"), classes)
    assert [np.bincount(classes[part]).tolist() for part in rows] == [[630, 70, 1], [180, 20], [90, 10]]
    assert sorted(np.concatenate(rows)) == list(range(1001))
    assert np.array_equal(rows.test, split_rows(1001, DataSettings(val=0.3, test=0.1), classes).test)
    assert not np.array_equal(rows.test, split_rows(1001, DataSettings(test=0.1, split_seed=1), classes).test)


def test_a_users_trainable_may_return_a_table():
    Path("mine.py").write_text(
        "import torch, orchestration\n"
        "class Line(orchestration.Trainable):\n"
        "    def data(self, settings): return orchestration.read_table('line.csv')\n"
        "    def model(self, settings, data): return torch.nn.LazyLinear(1)\n"
        "    def loss(self, model, batch):\n"
        "        assert len(batch['name']) == len(batch['x'])\n"
        "        return (model(batch['x'][:, None])[:, 0] - batch['y']).square().mean()\n"
    )
    Path("line.csv").write_text("name,x,y\n" + "".join(f"p{n},{n / 50},{3 * n / 50 + 1}\n" for n in range(50)))
    Path("line.yaml").write_text("{trainable: mine.Line, optimizer: {name: SGD, lr: 0.5}, mlflow: {enabled: false}}")
    weights = last_state(run("line.yaml", {"trainer.epochs": 200}))["model"]
    assert [weights["weight"].item(), weights["bias"].item()] == pytest.approx([3, 1], abs=0.01)
