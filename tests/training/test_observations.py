"""Predictions, embeddings and histograms written during training."""

import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import as_arguments, assert_same_training, command, last_state, run, search, sweep, trials
from tracking import runs_of

from orchestration import InputError

NOISY = {"data.augment": True, "model.dropout": 0.3, "model.batch_norm": True, "trainer.epochs": 2}
OBSERVED = {
    "inference": {"start": "7 steps", "every": "11 steps", "embeddings": "2"},
    "trainer.histograms_every": "10 steps",
}
ODD_MODELS = """
import torch
from torch import nn
from toy import Toy

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.memory, self.spare = nn.Linear(6, 4), nn.GRU(1, 3, batch_first=True), nn.Linear(1, 1)
        self.whole, self.last = nn.Identity(), nn.Linear(3, 2)

    def forward(self, inputs):
        hidden = nn.functional.dropout(self.first(inputs).relu_(), 0.5, training=True)
        self.whole(hidden.mean(0, keepdim=True))
        return self.last(self.memory(hidden[:, : 1 + len(inputs) % 3, None])[0][:, -1])

class Odd(Toy):
    def model(self, settings, data):
        return Net()
"""


def written(result, trial=0, replicate=""):
    home = Path(result.folder, f"artifacts/trial-{trial:04d}", replicate)
    return {path.relative_to(home).as_posix(): pq.read_table(path) for path in sorted(home.glob("*/*.parquet"))}


def column(table, name):
    return torch.tensor(table[name].to_pylist())


@pytest.fixture
def odd(toy):
    toy.with_name("odd.py").write_text(ODD_MODELS)
    return {"trainable": "project/odd.py:Odd", "trainer.epochs": 1}


@pytest.mark.parametrize("split", ["val", "train"])
def test_they_come_at_their_steps_and_leave_training_as_it_was(toy, split):
    observed = run(toy, NOISY | OBSERVED | {"inference.split": split})

    assert_same_training(observed, run(toy, NOISY))
    assert list(written(observed)) == [
        *(f"histograms/step-{step:07d}.parquet" for step in (10, 20, 30, 40)),
        *(f"predictions/step-{step:07d}.parquet" for step in (7, 18, 29, 40)),
    ]
    rows = written(observed)["predictions/step-0000007.parquet"]["row"].to_pylist()
    assert rows == list(range(101 if split == "val" else 160))


def test_they_hold_what_the_model_of_that_step_gives(toy):
    result = run(toy, OBSERVED | {"trainer.epochs": 2})
    from toy import points

    weights, found = last_state(result)["model"], written(result)
    predictions, histograms = (found[f"{kind}/step-0000040.parquet"] for kind in ("predictions", "histograms"))
    hidden = (points(101, 1)[0] @ weights["0.weight"].T + weights["0.bias"]).tanh()
    torch.testing.assert_close(column(predictions, "embedding"), hidden)
    probabilities = (hidden @ weights["4.weight"].T + weights["4.bias"]).softmax(1)
    torch.testing.assert_close(column(predictions, "probability_1"), probabilities[:, 1])
    by_name = {(row["parameter"], row["kind"]): row for row in histograms.to_pylist()}
    assert set(by_name) == {(name, kind) for name in weights for kind in ("weight", "gradient")}
    counts, edges = np.histogram(weights["0.weight"].double(), 64)
    assert by_name["0.weight", "weight"]["counts"] == counts.tolist()
    assert by_name["0.weight", "weight"]["edges"] == pytest.approx(edges)


@pytest.mark.parametrize(("action", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGTERM", 143)])
@pytest.mark.slow
def test_a_resumed_run_has_the_files_of_an_unbroken_one(toy, strike, action, status):
    unbroken = run(toy, NOISY | OBSERVED | {"storage": "unbroken"})
    strike(28 if action == "SIGTERM" else 32, action)
    command("run", toy, "--local", *as_arguments(NOISY | OBSERVED), status=status)
    resumed = run(toy, NOISY | OBSERVED)

    assert len(written(resumed)) == 8
    assert written(resumed) == written(unbroken)


def test_fused_trials_have_the_files_of_single_ones_and_mlflow_gets_them(toy):
    settings = OBSERVED | search({"optimizer.lr": [0.01, 0.003, 0.03]}) | {"replicates.seeds": 2, "model.dropout": 0.2}
    settings |= {"trainable": "project/toy.py:Toy", "trainer.epochs": 1, "trainer.clip_norm": 0.1}
    fused = sweep(toy, settings | {"search.fuse": 6, "mlflow.enabled": True})
    single = sweep(toy, settings | {"replicates.fuse": False, "storage": "single"})

    assert [trial["cohort_width"] for trial in trials(fused) + trials(single)] == [6] * 3 + [1] * 3
    client, _, children = runs_of(fused)
    for trial, replicate in ((trial, replicate) for trial in range(3) for replicate in ("", "replicate-1/")):
        ours, theirs = written(fused, trial, replicate), written(single, trial, replicate)
        assert len(ours) == 4
        for name in theirs:
            part = "edges" if "histograms" in name else "embedding"
            torch.testing.assert_close(column(ours[name], part), column(theirs[name], part), rtol=1e-3, atol=1e-4)
            assert pq.read_table(client.download_artifacts(children[trial].info.run_id, replicate + name)) == ours[name]


def test_an_embedding_is_what_the_module_gave_even_if_changed_later_or_in_a_tuple_or_ragged(toy, odd):
    before_relu = run(toy, odd | {"inference.embeddings": "first"})
    assert column(written(before_relu)["predictions/step-0000020.parquet"], "embedding").min() < 0

    [ragged] = written(run(toy, odd | {"inference.embeddings": "memory", "trainer.val_batch_size": 99})).values()
    assert [np.shape(ragged["embedding"][row].as_py()) for row in (0, 100)] == [(1, 3), (3, 3)]


def test_batches_of_predictions_may_differ_in_their_inferred_types(toy):
    (toy.parent / "sparse.py").write_text(
        "from toy import Toy\nclass Sparse(Toy):\n  def predict(self, model, batch):\n"
        "    return {'words': [['late'] * (row > 99) for row in batch[2].tolist()]}\n"
    )
    overrides = {"trainable": "project/sparse.py:Sparse", "trainer.epochs": 1, "inference.every": "1 epoch"}
    [table] = written(run(toy, overrides)).values()
    assert table["words"].to_pylist() == [[]] * 100 + [["late"]]


def test_a_model_that_is_random_in_evaluation_is_shown_as_it_was_validated(toy, odd):
    result = run(toy, odd | {"inference.every": "1 epoch"})
    from toy import points

    chances = column(written(result)["predictions/step-0000020.parquet"], "probability_1")
    loss = torch.nn.functional.binary_cross_entropy(chances, points(101, 1)[1].float())
    assert loss.item() == pytest.approx(result.best.metrics["val/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"inference.embeddings": "frist"}, "Did you mean 'first'"),
        ({"inference.embeddings": "spare"}, "is never called"),
        ({"inference.embeddings": "whole"}, r"has shape \[1, 4\], for 8 predictions"),
        ({"inference.split": "val", "data.val_rows": 0, "data.val": 0, "objective": "train/loss"}, "no validation"),
    ],
)
def test_settings_that_would_write_nothing_are_refused_before_training(toy, odd, settings, expected):
    with pytest.raises(InputError, match=expected):
        run(toy, odd | settings)
    assert not list(Path().glob("runs/*/*"))


def test_a_start_after_the_end_is_pointed_out(toy, capsys):
    assert not written(run(toy, {"inference.start": "4 epochs"}))
    assert "inference starts after the last step, 60" in "".join(capsys.readouterr())


def test_a_diverged_model_has_histograms_that_count_what_is_not_finite(toy):
    result = run(toy, {"model.nan_at": 3, "trainer.histograms_every": "10 steps", "inference.every": "10 steps"})

    first = written(result)["histograms/step-0000010.parquet"].to_pylist()[0]
    assert (first["parameter"], sum(first["counts"]), first["not_finite"]) == ("0.weight", 0, 96)
    assert "val/loss is nan" in trials(result)[0]["error"]
