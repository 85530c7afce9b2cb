"""`refit: true`: the winner's settings, trained again on training and validation data."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import history, journal, last_state, run, search, sweep

import orchestration
from orchestration import InputError

TABLE = {
    "name": "table",
    "trainable": "tabular",
    "data": {"path": "all.csv", "target": "y", "test": 0.2},
    "model": {"hidden": [8]},
    "optimizer": {"lr": 0.01},
    "lr_scheduler": "cosine",
    "trainer": {"epochs": 4, "batch_size": 16},
    "mlflow": {"enabled": False},
}
REFIT = {"refit": True}
OWN = """
import os, torch, orchestration
class Rows(torch.utils.data.Dataset):
    def __init__(self, first, last, width=1):
        self.rows, self.width = range(first, last), width
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, row):
        return torch.full([self.width], float(self.rows[row]))
class Own(orchestration.Trainable):
    def data(self, settings):
        return orchestration.Splits(Rows(0, 6), Rows(6, 9))
    def model(self, settings, data):
        return torch.nn.Linear(1, 1)
    def loss(self, model, batch):
        if model.training:
            print("rows", sorted(map(int, batch)))
            assert len(batch) == 6 or not os.path.exists("broken"), "no room"
        return model(batch).square().mean()
class Same(Own):
    def data(self, settings):
        return orchestration.Splits(Rows(0, 6), Rows(6, 9), Rows(6, 9))
class Twice(Own):
    def data(self, settings):
        rows = orchestration.split_rows(20, settings.model_copy(update={"test": 0.0}))
        return orchestration.Splits(*(torch.utils.data.Subset(Rows(0, 20), part) for part in rows[:2]))
class Picky(Own):
    def data(self, settings):
        assert len(orchestration.split_rows(20, settings).val)
        return super().data(settings)
class Whole(Own):
    def data(self, settings):
        return orchestration.Splits(Rows(0, 1), Rows(1, 2) if len(orchestration.split_rows(9, settings).val) else None)
class Wider(Own):
    def data(self, settings):
        return orchestration.Splits(Rows(0, 6), Rows(6, 9, width=2))
"""


@pytest.fixture(autouse=True)
def table():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=200), "z": generator.normal(size=200)})
    frame["y"] = np.where(frame.x + generator.normal(size=200) > 0, "high", "low")
    frame.to_csv("all.csv", index=False)
    frame[:50].to_csv("part.csv", index=False)
    Path("own.py").write_text(OWN)
    return frame


def weights(checkpoint):
    return torch.load(checkpoint, weights_only=True)["model"]


def own(name="Own"):
    return {"trainable": f"own.py:{name}", "refit": True, "trainer": {"epochs": 1}, "mlflow": {"enabled": False}}


@pytest.mark.parametrize("more", [{}, {"replicates.folds": 2, "search.confirm": 1}])
def test_a_refit_equals_a_run_without_validation_data_up_to_the_winners_best_epoch(more):
    rates = search({"optimizer.lr": [1e-5, 0.5]}) | {"objective": "val/accuracy"}
    plain = sweep(TABLE, rates | more)
    result = sweep(TABLE, rates | more | REFIT)
    assert (result.folder, result.best, plain.refit) == (plain.folder, plain.best, None)

    step = result.refit.step
    alone = run(TABLE, {"data.val": 0, "objective": "train/loss", "trainer.steps": step} | result.best.params)
    assert more or step == result.best.step // 8 * 10 < 40
    expected = weights(f"{alone.folder}/checkpoints/trial-0000/step-{step:07d}.pt")
    torch.testing.assert_close(weights(result.refit.checkpoint), expected, rtol=0, atol=0)
    assert {name.partition("/")[0] for _, _, name in history(result, replicate=-1)} == {"train", "test"}
    assert result.refit.metrics == orchestration.evaluate(alone.folder, split="test", checkpoint=step).metrics


def test_the_refit_is_the_model_to_use_and_is_never_scored_on_rows_that_it_has_trained_on(table):
    table[:120].to_csv("train.csv", index=False)
    table[120:160].to_csv("val.csv", index=False)
    table[160:].to_csv("test.csv", index=False)
    result = run(TABLE, REFIT | {"data.path": "train.csv", "data.val": "val.csv", "data.test": "test.csv"})
    assert result.refit.step == result.best.step // 8 * 10
    for choice, model in (({}, result.refit), ({"trial": 0}, result.best)):
        torch.testing.assert_close(
            orchestration.load(result.folder, **choice).module.state_dict(), weights(model.checkpoint)
        )
        assert orchestration.evaluate(result.folder, split="test", **choice).metrics.items() <= model.metrics.items()
    orchestration.predict(result.folder, "test.csv", "out.csv")
    assert (pd.read_csv("out.csv").prediction == table.y[160:].values).mean() == result.refit.metrics["test/accuracy"]

    assert orchestration.evaluate(result.folder).checkpoints == [result.best.checkpoint]
    with pytest.raises(InputError, match="which the refit has trained on"):
        orchestration.evaluate(result.folder, data="val.csv")
    with pytest.raises(InputError, match="rows that it knows"):
        run(TABLE, {"data.path": "val.csv", "trainer.pretrained": result.refit.checkpoint})
    assert "trained on training and validation data" in Path(orchestration.report(result.folder)).read_text()


def test_a_new_winner_gets_its_own_refit_and_a_lost_one_is_trained_again():
    space = search({"optimizer.lr": [1e-5, 0.02]}) | REFIT
    first = sweep(TABLE, space | {"search.trials": 1, "search.algorithm": "grid"})
    second = sweep(TABLE, space | {"search.trials": 2, "search.algorithm": "grid"})
    assert [Path(one.refit.checkpoint).parent.name for one in (first, second)] == ["trial-0000", "trial-0001"]

    before = weights(second.refit.checkpoint)
    os.remove(second.refit.checkpoint)
    assert sweep(TABLE, space | {"search.trials": 2, "search.algorithm": "grid"}).refit == second.refit
    torch.testing.assert_close(weights(second.refit.checkpoint), before, rtol=0, atol=0)
    assert [event["trial"] for event in journal() if event["event"] == "refit"] == [0, 1]


def test_a_trainables_own_validation_data_is_added_and_a_failed_refit_is_tried_again(capsys):
    Path("broken").touch()
    failed = run(own())
    assert (failed.state, failed.refit) == ("failed", None)
    assert failed.error == "The refit failed: AssertionError: no room"

    os.remove("broken")
    capsys.readouterr()
    assert run(own()).refit.step == 1
    assert [line for line in capsys.readouterr().out.splitlines() if "rows" in line] == [f"rows {list(range(9))}"]


def test_a_whole_graph_that_is_one_sample_is_not_split_again():
    assert run(own("Whole")).refit.step == 1


def test_a_sweep_that_takes_over_another_leaves_its_refit_behind():
    first = sweep(TABLE, search({"optimizer.lr": [0.02]}) | REFIT)
    second = sweep(TABLE, search({"optimizer.lr": [1e-5, 0.02]}, start_from=first.folder))
    assert (history(second, 0), second.refit) == (history(first, 0), None)


def test_a_model_that_starts_from_a_refit_is_not_validated_on_its_rows():
    result = run(TABLE, REFIT)
    assert last_state(run(TABLE, {"trainer.pretrained": result.best.checkpoint}))
    with pytest.raises(InputError, match="rows that it knows"):
        run(TABLE, {"trainer.pretrained": result.refit.checkpoint})


@pytest.mark.parametrize(
    ("settings", "changes", "reason"),
    [
        (TABLE, {"lr_scheduler": "plateau"}, "a plateau schedule"),
        (TABLE, {"replicates.test_folds": 2}, "test_folds"),
        (TABLE, {"data.val": 0, "objective": "train/loss"}, "no validation data"),
        (TABLE, {"data.val": "all.csv", "data.balanced_sampling": True}, "balanced sampling"),
        (TABLE, {"data.path": "part.csv", "data.val": "all.csv", "data.test": "all.csv"}, "75% of the test data"),
        (own("Same"), {}, "100% of the test data"),
        (own("Twice"), {"data.test": 0.2}, "other test rows"),
        (own("Picky"), {}, "gives no validation rows"),
        (own("Wider"), {}, "of another kind"),
        ({"command": "python own.py", "objective": "loss"}, {}, ""),
    ],
)
def test_what_can_not_be_refitted_is_refused_before_training(settings, changes, reason):
    with pytest.raises(InputError, match=f"refit: .*{reason}"):
        run(settings, changes | REFIT)
    assert not journal()


@pytest.mark.slow
def test_on_ray_it_is_the_same_and_mlflow_gets_its_weights_and_no_validation_scores():
    import mlflow

    changes = search({"optimizer.lr": [1e-5, 0.02]}) | REFIT
    local = sweep(TABLE, changes | {"storage": "local"})
    result = sweep(TABLE, changes | {"mlflow.enabled": True}, local=False)
    torch.testing.assert_close(weights(result.refit.checkpoint), weights(local.refit.checkpoint))
    assert result.refit.metrics == pytest.approx(local.refit.metrics)

    client = mlflow.MlflowClient(result.mlflow.uri)
    sent = client.download_artifacts(result.mlflow.run_id, "checkpoints/refit.pt", ".")
    torch.testing.assert_close(weights(sent), weights(result.refit.checkpoint))
    experiment = client.get_run(result.mlflow.run_id).info.experiment_id
    names = {name for found in client.search_runs([experiment]) for name in found.data.metrics}
    assert {name.split("/")[1] for name in names if name.startswith("refit/")} == {"train", "test"}
