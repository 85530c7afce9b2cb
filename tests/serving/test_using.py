"""`evaluate`, `predict` and `export`, for a colleague who has only the folder."""

import csv
import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
from clusters import BIN
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss
from support import answers, command, end, free_port, in_a_fresh_process, run, search, sweep, wait_until

import orchestration
from orchestration import InputError

OFF = {"mlflow.enabled": False}
OWN_READER = """
from pathlib import Path
import numpy as np, torch
import orchestration as o

class Line(o.Trainable):
    class Data(o.DataSettings):
        path: Path

    def data(self, settings):
        rows = torch.tensor(np.loadtxt(settings.path, delimiter=",", skiprows=1)).float()
        return torch.utils.data.TensorDataset(rows[:, :2] / 10, rows[:, 2:])

    def model(self, settings, data):
        return torch.nn.Linear(len(data.train[0][0]), 1)

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
"""


def flowers(count, seed):
    generator = np.random.default_rng(seed)
    kind = generator.integers(0, 3, count)
    size = np.where(generator.random(count) < 0.1, np.nan, 100 + 10 * kind + 3 * generator.normal(size=count))
    return pd.DataFrame(
        {
            "id": [f"{row:05d}" for row in range(count)],
            "size": size,
            "petals": generator.integers(3, 9, count),
            "soil": np.array(["01", "02", "clay"])[(kind + (generator.random(count) < 0.2)) % 3],
            "picked": pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(0, 300, count), "D"),
            "kind": np.array(["iris", "=rose", "tulipé"])[kind],
        }
    )


@pytest.fixture
def table_project():
    flowers(300, 0).to_csv("flowers.csv", index=False)
    Path("flowers.yaml").write_text(
        "trainable: tabular\ndata: {path: flowers.csv, target: kind, drop: id, categorical: soil, test: 0.1}\n"
        "optimizer: {lr: 0.01}\ntrainer: {epochs: 8}\nobjective: val/accuracy\nmlflow: {enabled: false}\n"
    )
    return "flowers.yaml"


@pytest.fixture
def colleague(table_project):
    """A copy of the folder, and nothing else."""
    shutil.move(run(table_project).folder, "gift")
    for name in ("flowers.csv", "flowers.yaml"):
        Path(name).unlink()
    return "gift"


@pytest.fixture
def starter():
    from orchestration.cli.examples import copy_example

    names = copy_example("own_model")
    result = run("own_model.yaml", OFF | {"trainer.epochs": 3})
    for name in names:
        Path(name).unlink()
    return result


def predicted(folder, data, **options):
    orchestration.predict(folder, data, "out.parquet", overwrite=True, **options)
    return pd.read_parquet("out.parquet")


@pytest.mark.slow
def test_evaluate_reproduces_the_leaderboard_for_a_peak_in_mid_run_and_over_replicates(table_project):
    overrides = search({"optimizer.lr": [0.3, 1e-4]}, fuse=4) | {"replicates.folds": 2, "trainer.epochs": 30}
    result = sweep(table_project, overrides)
    val, test = (orchestration.evaluate("flowers", split=split) for split in ("val", "test"))

    assert val.metrics | test.metrics == pytest.approx(result.best.metrics, abs=1e-5)
    assert val.intervals["val/accuracy"] == pytest.approx(result.best.intervals["val/accuracy"])
    last = orchestration.evaluate("flowers", checkpoint="last", replicate=0)
    assert last.metrics == pytest.approx(last.recorded, abs=1e-5)
    assert last.checkpoints[0] not in val.checkpoints
    assert orchestration.evaluate("flowers", trial=1).metrics["val/accuracy"] < val.metrics["val/accuracy"]


@pytest.mark.slow
def test_evaluate_is_told_where_the_data_went_and_refuses_other_data(table_project):
    result = run(table_project)
    shutil.move("flowers.csv", "moved.csv")
    flowers(300, 1).to_csv("other.csv", index=False)

    assert "data.path=PATH" in command("evaluate", "flowers", status=2).stderr
    assert f"{result.best.metrics['val/loss']:.4g}" in command("evaluate", "flowers", "data.path=moved.csv").stdout
    with pytest.raises(InputError, match="is not the data that the experiment had"):
        orchestration.evaluate("flowers", {"data.path": "other.csv"})
    for choice, expected in [({"trial": 7}, "no trial 7"), ({"checkpoint": 3}, "It has steps")]:
        with pytest.raises(InputError, match=expected):
            orchestration.evaluate("flowers", **choice)


def test_predictions_have_the_original_labels_and_agree_with_evaluate(colleague):
    new = flowers(200, 1)
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    new.drop(columns="kind").iloc[:, ::-1].rename(columns=str.upper).to_parquet("unlabelled.parquet")
    found, scores = predicted(colleague, "new.csv"), orchestration.evaluate(colleague, data="new.csv").metrics

    probabilities = found[[f"probability_{name}" for name in ("=rose", "iris", "tulipé")]]
    assert list(found["id"]) == list(new["id"])
    assert scores["data/accuracy"] == accuracy_score(new["kind"], found["prediction"]) > 0.8
    assert scores["data/loss"] == pytest.approx(log_loss(new["kind"], probabilities), abs=1e-5)
    pd.testing.assert_frame_equal(predicted(colleague, "unlabelled.parquet")[probabilities.columns], probabilities)


@pytest.mark.slow
def test_a_csv_of_predictions_runs_nothing_in_a_spreadsheet_and_replaces_nothing(colleague):
    flowers(50, 1).to_csv("new.csv", index=False)
    command("predict", colleague, "--data", "new.csv", "--out", "out.csv")
    with open("out.csv") as file:
        assert {row["prediction"] for row in csv.DictReader(file)} == {"iris", "'=rose", "tulipé"}
    for out in ("out.csv", "new.csv"):
        with pytest.raises(InputError, match="exists"):
            orchestration.predict(colleague, "new.csv", out, overwrite=out == "new.csv")


@pytest.mark.slow
def test_a_large_file_is_predicted_in_pieces_and_a_late_error_leaves_no_output(colleague):
    new = pd.concat([flowers(1000, 1)] * 250)
    new.to_csv("new.csv", index=False)
    found = predicted(colleague, "new.csv")
    assert list(found["row"]) == list(range(250_000))
    assert list(found["prediction"][-1000:]) == list(found["prediction"][:1000])

    with open("new.csv", "a") as file:
        file.write("1,large,4,01,2024-01-01,iris\n")
    with pytest.raises(InputError, match=r"'large' is not a plain number.* counted here from row"):
        orchestration.predict(colleague, "new.csv", "broken.parquet")
    assert not list(Path().glob("*broken*")) + list(Path().glob(".*draft"))


def test_numeric_labels_and_regression_come_back_on_their_own_scale(table_project):
    table = flowers(300, 0).dropna().assign(kind=lambda frame: frame["kind"].str.len() * 10)
    table.to_csv("flowers.csv", index=False)
    assert set(predicted(run(table_project).folder, "flowers.csv")["prediction"]) == {40, 50, 60}
    fitted = run(table_project, {"data.target": "size", "objective": "val/rmse", "trainer.epochs": 10})
    rmse = np.sqrt(np.mean((predicted(fitted.folder, "flowers.csv")["prediction"] - table["size"].to_numpy()) ** 2))
    assert orchestration.evaluate(fitted.folder, data="flowers.csv").metrics["data/rmse"] == pytest.approx(rmse)
    assert rmse < 5


@pytest.mark.slow
def test_every_export_of_a_table_model_predicts_as_predict_does(colleague):
    new = flowers(40, 1).assign(soil=lambda frame: frame["soil"].where(frame.index % 9 > 0))
    new.to_parquet("new.parquet")
    expected = predicted(colleague, "new.parquet").drop(columns=["row", "id", "kind"])
    for out in ("model", "model.onnx", "model.safetensors"):
        done = orchestration.export(colleague, out)
    torch.testing.assert_close(
        safetensors.torch.load_file("model.safetensors"), dict(torch.load(done.checkpoint)["model"])
    )
    shutil.rmtree(colleague)

    pd.testing.assert_frame_equal(in_a_fresh_process("model", "pd.read_parquet('new.parquet')"), expected)
    requirements = Path("model/requirements.txt").read_text()
    assert "torchmetrics==" in requirements
    assert "orchestration" not in requirements
    inputs = {
        "numeric": np.stack(
            [new["size"], new["petals"], new["picked"].astype("datetime64[us]").astype("int64")], axis=1
        ),
        "categorical": new["soil"].map({"01": 1, "02": 2, "clay": 3}).fillna(0).to_numpy("int64")[:, None],
    }
    [probabilities] = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(probabilities, expected.iloc[:, 1:], atol=1e-5)


@pytest.mark.slow
def test_a_served_table_model_takes_json_with_gaps_and_fractions(colleague):
    new = flowers(20, 1).assign(petals=lambda frame: frame["petals"] + 0.5)
    new.to_parquet("new.parquet")
    orchestration.export(colleague, "model")
    port, rows = free_port(), json.loads(new.to_json(orient="split", index=False, date_format="iso"))
    serve = [BIN / "mlflow", "models", "serve", "-m", "model", "--env-manager=local", f"--port={port}"]
    server = subprocess.Popen(
        serve, env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}, stdout=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/ping") is not None)
        body = json.dumps({"dataframe_split": rows}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        served = pd.DataFrame(json.load(urllib.request.urlopen(request))["predictions"])
    finally:
        end(server)
    expected = predicted(colleague, "new.parquet")[served.columns]
    pd.testing.assert_frame_equal(served, expected, check_dtype=False, atol=1e-5)


@pytest.mark.slow
def test_a_users_own_model_is_used_and_exported_with_the_project_deleted(starter):
    digits = load_digits()
    np.save("images.npy", digits.images[:300])
    np.savez("labelled.npz", digits.images[:300], digits.target[:300])
    pd.DataFrame(digits.data[:300]).add_prefix("pixel").to_csv("pixels.csv", index=False)
    expected = predicted("own_model", "images.npy").drop(columns="row")

    assert orchestration.evaluate("own_model").metrics == pytest.approx(starter.best.metrics, abs=1e-5)
    accuracy = orchestration.evaluate("own_model", data="labelled.npz").metrics["data/accuracy"]
    assert accuracy == pytest.approx(accuracy_score(digits.target[:300], expected["prediction"]))
    assert accuracy > 0.7
    pd.testing.assert_frame_equal(predicted("own_model", "pixels.csv").drop(columns="row"), expected)
    np.save("wrong.npy", digits.images.reshape(-1, 4, 16))
    with pytest.raises(InputError, match=r"shape \[1, 8, 8\]"):
        predicted("own_model", "wrong.npy")

    for out in ("model", "model.onnx"):
        orchestration.export("own_model", out)
    shutil.rmtree("runs")
    pd.testing.assert_frame_equal(
        in_a_fresh_process("model", "np.load('images.npy')[:, None].astype('float32')"), expected
    )
    images = digits.images[:300, None].astype("float32")
    [probabilities] = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"input_0": images})
    np.testing.assert_allclose(probabilities, expected.iloc[:, 1:], atol=1e-5)


def test_a_users_own_reader_reads_new_data_unless_it_would_refit_to_it():
    rows = np.random.default_rng(0).normal(size=(60, 3))
    for name, part in (("old", rows[:40]), ("new", rows[40:])):
        np.savetxt(f"{name}.csv", part, delimiter=",", header="a,b,y")
    Path("line.yaml").write_text("trainable: line.py:Line\ndata: {path: old.csv}\nmlflow: {enabled: false}")
    Path("line.py").write_text(OWN_READER)
    plain = run("line.yaml")
    Path("line.py").write_text(OWN_READER.replace("rows[:, :2] / 10", "rows[:, :2] / rows.std()"))
    refitting = run("line.yaml")
    Path("old.csv").unlink()

    weights = torch.load(plain.best.checkpoint)["model"]
    expected = rows[40:, :2] / 10 @ weights["weight"].numpy().T + weights["bias"].numpy()
    np.testing.assert_allclose(np.stack(predicted(plain.folder, "new.csv")["prediction"]), expected, atol=1e-6)
    with pytest.raises(InputError, match="would fit its preprocessing again"):
        predicted(refitting.folder, "new.csv")


def test_averaged_weights_and_several_files_are_evaluated_as_in_training(sequences):
    result = run(sequences)
    for source in sequences.parent.rglob("*.py"):
        source.unlink()
    assert orchestration.evaluate(result.folder).metrics == result.best.metrics
