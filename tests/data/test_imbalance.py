"""Class weights, the weighted loss and balanced sampling."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same_training, command, last_state, run, search, series, sweep

import orchestration
from orchestration import ClassWeights, InputError

BOTH = {"data.weighted_loss": True, "data.balanced_sampling": True}
OWN = """
import torch
import orchestration as o

class Skewed(o.Trainable):
    def data(self, settings):
        labels = (torch.arange(2000) % 20 == 0).long()
        return o.Splits(torch.utils.data.TensorDataset(torch.randn(2000, 2), labels), labels=labels)

    def model(self, settings, data):
        self.criterion = torch.nn.CrossEntropyLoss(data.loss_weights)
        return torch.nn.Linear(2, 2)

    def loss(self, model, batch):
        log = {"rare": batch[1].float().mean(), "weighted": float(self.criterion.weight is not None)}
        return o.Output(self.criterion(model(batch[0]), batch[1]), log=log)
"""


@pytest.fixture
def skewed():
    """90:10 in the training file, and 50:50 in the validation file."""
    generator = np.random.default_rng(0)
    for name, labels in {"train": np.arange(400) % 10 == 0, "val": np.arange(200) % 2 == 0}.items():
        table = pd.DataFrame({"x": generator.normal(1.5 * labels), "y": labels.astype(int)})
        table.to_csv(f"{name}.csv", index=False)
    Path("skewed.yaml").write_text(
        "trainable: tabular\ndata: {path: train.csv, val: val.csv, target: y}\nmodel: {hidden: [8]}\n"
        "optimizer: {lr: 0.02}\ntrainer: {epochs: 5, batch_size: 32}\nmlflow: {enabled: false}\n"
    )
    return "skewed.yaml"


def test_penalties_are_normalised_inverse_frequencies_and_an_absent_class_changes_nothing():
    labels = torch.tensor([0] * 60 + [1] * 30 + [3] * 10)
    weights = ClassWeights.of_rows(labels, 5)
    assert weights.frequency.tolist() == pytest.approx([0.6, 0.3, 0, 0.1, 0])
    assert weights.penalty.tolist() == pytest.approx([1 / 9, 2 / 9, 0, 6 / 9, 0])
    assert weights.sampling.tolist() == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3, 0])


def test_weights_come_from_training_rows_and_are_saved_and_logged(skewed):
    import mlflow

    result = run(skewed, {"data.weighted_loss": True, "mlflow.enabled": True})
    saved = json.loads(Path(result.folder, "class_weights.json").read_text())
    assert saved["counts"] == [360, 40] and saved["penalty"] == pytest.approx([0.1, 0.9])
    assert last_state(result)["class_weights"] == saved
    logged = mlflow.MlflowClient(result.mlflow.uri).download_artifacts(result.mlflow.run_id, "class_weights.json")
    assert json.loads(Path(logged).read_text()) == saved
    rescored = orchestration.evaluate(result.folder, data="val.csv").metrics
    assert rescored["data/loss"] == pytest.approx(result.best.metrics["val/loss"])


@pytest.mark.slow
def test_check_prints_the_rows_and_classes_of_each_split(skewed):
    said = command("check", skewed).stdout
    for line in ("400 train, 200 val", "train classes: 0: 360, 1: 40", "val classes: 0: 100, 1: 100"):
        assert line in said


def test_the_switches_are_separate_in_a_users_own_trainable():
    Path("own.py").write_text(OWN)
    Path("own.yaml").write_text("trainable: own.py:Skewed\ntrainer: {epochs: 1}\nmlflow: {enabled: false}\n")
    for weighted, balanced in [(False, False), (True, False), (False, True)]:
        result = run("own.yaml", {"data.weighted_loss": weighted, "data.balanced_sampling": balanced})
        assert series(result, "train/rare")[25] == pytest.approx(0.5 if balanced else 0.05, abs=0.04)
        assert series(result, "train/weighted")[25] == weighted
        assert result.best.metrics["val/rare"] == pytest.approx(0.05)
        assert last_state(result)["class_weights"]["counts"] == [1520, 80]


@pytest.mark.slow
def test_each_switch_raises_the_rare_classes_recall(skewed):
    plain, *others = (run(skewed, keys).best.metrics["val/recall"] for keys in [{}, *({key: True} for key in BOTH)])
    assert min(others) > plain + 0.2


def test_split_batches_and_fused_trials_train_the_same(skewed):
    keys = BOTH | {"optimizer.name": "SGD"}
    assert_same_training(run(skewed, keys), run(skewed, keys | {"trainer.micro_batches": 3}), 1e-5)
    space = {"optimizer.lr": [0.1, 0.2], "data.balanced_sampling": [False, True]}
    single, fused = (
        sweep(skewed, {"data.weighted_loss": True, "storage": f"fuse-{width}"} | search(space, fuse=width))
        for width in (False, 2)
    )
    assert_same_training(single, fused, 1e-4)


def test_a_class_that_is_only_in_validation_leaves_everything_finite(skewed):
    pd.DataFrame({"x": range(8), "y": [0, 1] * 3 + [2, 0], "site": [*"aabbcc", "d", "d"]}).to_csv(
        "train.csv", index=False
    )
    keys = BOTH | {"data.group": "site", "trainer.val_batch_size": 1, "trainer.epochs": 1}
    counts = []
    for fold in range(4):
        result = run(skewed, keys | {"data.val": {"fold": fold, "of": 4}})
        assert result.state == "finished" and np.isfinite(result.best.metrics["val/loss"])
        counts.append(last_state(result)["class_weights"]["counts"])
    assert [3, 3, 0] in counts


def test_a_switch_without_classes_is_refused(skewed):
    with pytest.raises(InputError, match=r"data\.balanced_sampling: needs classes"):
        run(skewed, {"data.target": "x", "data.balanced_sampling": True})


def test_a_weighted_loss_with_no_validation_class_in_training_is_refused(skewed):
    pd.DataFrame({"x": range(6), "y": [0, 0, 1, 1, 2, 2], "site": [*"aabbcc"]}).to_csv("train.csv", index=False)
    with pytest.raises(InputError, match=r"data\.weighted_loss: leaves no validation loss"):
        run(skewed, {"data.weighted_loss": True, "data.group": "site", "data.val": 0.3})
