"""A number means what its name says, and no command replaces a user's file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scans
from graph_files import train, write_tables
from sklearn.metrics import r2_score, roc_auc_score
from support import run, series, sweep, trials

import orchestration
from orchestration import InputError

OWN = """
import pathlib, pandas as pd, torch
import orchestration as o

class Coded(o.Trainable):
    class Data(o.DataSettings):
        path: o.Location

    def data(self, settings):
        frame = pd.read_csv(settings.path).dropna()
        return self.rows(frame, pd.factorize(frame.label)[0])

    def rows(self, frame, labels):
        return torch.utils.data.TensorDataset(torch.tensor(frame[["a", "b"]].values).float(), torch.tensor(labels))

    def model(self, settings, data):
        return torch.nn.Linear(2, 2)

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

class Signs(Coded):
    def data(self, settings):
        frame = pd.read_csv(settings.path)
        return o.Tasks({name: self.rows(frame, (frame[name].values > 0) * 1) for name in "ab"})

    def head(self, settings, data):
        return torch.nn.Linear(2, 2)

class Made(Coded):
    Data = o.DataSettings

    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.randn(50, 2), torch.arange(50) % 2)

class Vectors(Made):
    def data(self, settings):
        self.vectors, self.last = torch.randn(2, 2), torch.nn.Linear(2, 2)
        return super().data(settings)

    def model(self, settings, data):
        (first := torch.nn.Linear(2, 2, bias=False)).weight = torch.nn.Parameter(self.vectors)
        return torch.nn.Sequential(first, self.last)

class Summed(Made):
    def loss(self, model, batch):
        return model(batch[0]).square().sum()

ONLY_ONE = torch.nn.Linear(2, 2)

class Global(Made):
    def model(self, settings, data):
        return ONLY_ONE

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.frame = pd.read_csv(pathlib.Path(__file__).with_name("table.csv"))

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, row):
        assert pathlib.Path("own.py").exists()
        return torch.tensor([self.frame.a[row], self.frame.b[row]]).float(), int(self.frame.label[row] == "yes")

class Beside(Made):
    def data(self, settings):
        return Rows()
"""


@pytest.fixture
def table():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)).round(3) * [1, 9], columns=["a", "b"])
    frame["label"] = np.where(frame.a > 0, "yes", "no")
    frame.to_csv("table.csv", index=False)
    Path("own.py").write_text(OWN)
    settings = {"trainable": "tabular", "data": {"path": "table.csv", "target": "label"}, "optimizer": {"lr": 0.03}}
    Path("e.yaml").write_text(json.dumps(settings | {"trainer": {"epochs": 4}, "mlflow": {"enabled": False}}))
    return frame


def own(name, **data):
    Path("own.yaml").write_text(json.dumps({"trainable": f"own.py:{name}", "data": data}))
    return run("own.yaml", {"optimizer.lr": 0.1, "trainer.epochs": 6, "mlflow.enabled": False})


def test_predict_and_report_replace_only_what_they_wrote():
    scans.segmentation_set()
    folder = run(*scans.experiment(trainer__epochs=1)).folder
    before = {path: path.read_bytes() for path in [*Path("masks").iterdir(), Path("train.csv")]}
    with pytest.raises(InputError, match="masks, which holds other files"):
        orchestration.predict(folder, "train.csv", "masks.csv", overwrite=True)
    with pytest.raises(InputError, match="isn't a report"):
        orchestration.report(folder, "train.csv")
    assert {path: path.read_bytes() for path in before} == before
    for _ in range(2):
        assert orchestration.predict(folder, "train.csv", "found.csv", overwrite=True) == 6
        assert orchestration.report(folder, "page.html").endswith("page.html")


def test_changed_data_gets_a_new_folder_below_the_storage_and_in_a_sheet_that_no_setting_names():
    nodes = pd.read_csv(f"{write_tables()}/nodes.csv", dtype={"id": str})
    nodes.drop(columns="label").to_csv("tables/nodes.csv", index=False)
    folders = set()
    for labels in (nodes.label, nodes.label[::-1].values):
        nodes.assign(label=labels)[["id", "label"]].to_csv("tables/labels.csv", index=False)
        folders.add(train("tables/nodes.csv", {"data.edges": "tables/edges.csv"}).folder)
    for value in (2, 3):
        nodes.drop(columns="label").assign(w00=value).to_csv("tables/nodes.csv", index=False)
        folders.add(train("tables", {"storage": "."}).folder)
    assert len(folders) == 4


def test_evaluate_gives_the_nested_test_score_and_not_the_overall_winners(table):
    table.assign(label=np.random.default_rng(1).permutation(table.label)).to_csv("table.csv", index=False)
    search = {"search.space": {"model.hidden": [[width] for width in range(3, 11)]}, "trainer.epochs": 1}
    result = sweep("e.yaml", search | {"replicates.test_folds": 3})
    scored = orchestration.evaluate(result.folder, split="test")
    assert len({Path(checkpoint).parent.name.split("-")[1][:4] for checkpoint in scored.checkpoints}) > 1
    assert scored.metrics["test/loss"] == pytest.approx(result.best.metrics["test/loss"])


def test_metrics_leave_out_absent_classes_and_tasks(table):
    table = table.assign(label=np.digitize(table.a, [-0.5, 0.5]))
    table.to_csv("table.csv", index=False)
    folder = run("e.yaml", {"data.target": ["label", "b"]}).folder
    (two := table[table.label < 2].assign(b=None)).to_csv("two.csv", index=False)
    orchestration.predict(folder, "two.csv", "out.csv", task="label")
    each = [roc_auc_score(two.label == n, pd.read_csv("out.csv")[f"probability_{n}"]) for n in (0, 1)]
    metrics = orchestration.evaluate(folder, data="two.csv").metrics
    assert (metrics["data/auroc"], "data/b/loss" in metrics) == (pytest.approx(np.mean(each), abs=1e-3), False)
    table[:1].to_csv("one.csv", index=False)
    assert not {"data/auroc", "data/r2"} & set(orchestration.evaluate(folder, data="one.csv").metrics)


def test_masks_without_a_background_have_every_label_scored():
    rows = [
        [f"s{n}", scans.save(f"{n}.nii", image), scans.save(f"m{n}.nii", (mask > 0).astype(np.uint8) + 1)]
        for n, (image, mask) in enumerate(map(scans.scan, range(5)))
    ]
    scans.write_manifest("train.csv", rows)
    assert {"val/dice/1", "val/dice/2"} <= set(run(*scans.experiment(trainer__epochs=1)).best.metrics)


def test_new_data_that_an_own_reader_would_misread_is_refused(table):
    folder = own("Coded", path="table.csv").folder
    table[(table.label != table.label[0]).argmax() :].to_csv("later.csv", index=False)
    with pytest.raises(InputError, match="would fit its preprocessing again"):
        orchestration.evaluate(folder, data="later.csv")
    table.assign(b=table.b.where(table.index != 3)).to_csv("gap.csv", index=False)
    with pytest.raises(InputError, match="makes 199 samples of 200 rows"):
        orchestration.predict(folder, "gap.csv", "out.csv")
    Path("ids.csv").write_text("id,a,b\n101,1,0\n")
    with pytest.raises(InputError, match="has 3 columns, and the model takes 2"):
        orchestration.predict(own("Made").folder, "ids.csv", "out.csv")


def test_each_task_is_scored_on_its_own_labels_in_new_data(table):
    folder = own("Signs", path="table.csv").folder
    table.to_csv("new.csv", index=False)
    trained, held_out = (orchestration.evaluate(folder, split=split).metrics for split in ("train", "val"))
    expected = 0.8 * trained["train/b/loss"] + 0.2 * held_out["val/b/loss"]
    assert orchestration.evaluate(folder, data="new.csv").metrics["data/b/loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("exported", [False, True])
def test_a_pretrained_model_gets_its_columns_as_it_knows_them(table, exported):
    first = run("e.yaml")
    start = orchestration.export(first.folder, "w.safetensors").path if exported else first.folder
    table[["b", "a", "label"]].to_csv("table.csv", index=False)
    second = run("e.yaml", {"trainer.pretrained": start, "optimizer.lr": 0.0, "trainer.epochs": 1})
    assert second.best.metrics["val/loss"] == first.best.metrics["val/loss"]
    Path(start if exported else first.best.checkpoint).unlink()
    assert orchestration.evaluate(second.folder).metrics["val/loss"] == first.best.metrics["val/loss"]


def test_an_earlier_best_stands_only_on_the_same_data_and_crowns_no_diverged_trial(table):
    table.assign(a=table.a + 1e-3).to_csv("same.csv", index=False)
    table.assign(a=-table.a).to_csv("flipped.csv", index=False)
    same = {"sources.other.path": "same.csv", "objective": "val/accuracy"}
    more = same | {"trainer.resume_from": (first := run("e.yaml", same)).folder, "trainer.epochs": 5}
    assert run("e.yaml", more | {"sources.other.path": "flipped.csv"}).best.metrics["val/accuracy"] < 0.6
    best = sweep("e.yaml", more | {"search.space": {"optimizer.lr": [100.0, 0.0]}}).best
    assert (best.step, best.params) == (first.best.step, {"optimizer.lr": 0.0})


def test_scores_of_different_things_get_no_verdict(table):
    first, second = (run("e.yaml", {"trainer.val_batches": most, "replicates.seeds": 2}) for most in (None, 1))
    assert "trainer.val_batches differs" in orchestration.compare(first.folder, second.folder).verdict
    with pytest.raises(InputError, match="a winner of PBT has been through several"):
        sweep("e.yaml", {"search": {"trials": 4, "scheduler": "pbt", "confirm": 2, "space": {"seed": [0, 1]}}})


def test_trials_share_no_beginning_if_a_later_stage_changes_the_first_source(table):
    table.assign(a=5 * table.a + 3).to_csv("other.csv", index=False)
    stages = [{"duration": "1 epoch", "data": "other"}] * 2
    settings = {"sources.other.path": "other.csv", "curriculum": stages, "trainer": {}, "search.fuse": False}
    settings |= {"search.space": {"curriculum.1.data": ["other", "data"]}}
    shared, alone = (sweep("e.yaml", settings | {"search.share": share}, fresh=True) for share in (True, False))
    scores = (pd.read_parquet(f"{result.folder}/trials.parquet")["val/loss"].tolist() for result in (shared, alone))
    assert next(scores) == next(scores)


def test_no_trial_inherits_anothers_weights_or_validates_in_other_batches(table):
    def losses(name, space, **changes):
        Path("own.yaml").write_text(json.dumps({"trainable": f"own.py:{name}", "search": {"space": space}}))
        result = sweep("own.yaml", {"search.fuse": False, "mlflow.enabled": False, "trainer.epochs": 2} | changes)
        return [trial["val/loss"] for trial in trials(result)]

    first, second = losses("Vectors", {"trainer.min_delta": [0, 1]})
    assert first == second
    first, second = losses("Summed", {"trainer.batch_size": [2, 8]}, optimizer={"lr": 0.0})
    assert first == second
    assert losses("Global", {"trainer.min_delta": [0, 1]})[1] is None
    with pytest.raises(InputError, match="changes what val/loss means"):
        sweep("e.yaml", {"search.space": {"data.weighted_loss": [False, True]}})


@pytest.mark.slow
def test_a_file_that_only_the_code_names_is_found_on_ray_and_by_evaluate_and_an_edit_to_it_is_noticed(table):
    Path("own.yaml").write_text("{trainable: own.py:Beside, trainer: {epochs: 1}, mlflow: {enabled: false}}")
    first = run("own.yaml", local=False)
    assert orchestration.evaluate(first.folder).metrics["val/loss"] == first.best.metrics["val/loss"]
    folders = {first.folder, run("own.yaml").folder}
    for row in (1, 2, 3):
        table.assign(
            label=table.label.where(table.index != row, "other" if table.label[row] == "yes" else "yes")
        ).to_csv("table.csv", index=False)
        folders.add(run("own.yaml").folder)
    assert len(folders) == 4


def test_overrides_leave_nothing_of_the_file_that_contradicts_them(table):
    search = {"trials": 2, "space": {"optimizer.lr": {"loguniform": [1e-5, 1e-4]}, "seed": [0, 1]}}
    settings = json.loads(Path("e.yaml").read_text()) | {"search": search}
    Path("e.yaml").write_text(json.dumps(settings | {"objective": {"metric": "val/accuracy", "mode": "max"}}))
    result = sweep("e.yaml", {"objective.metric": "val/loss", "search.space.optimizer.lr.loguniform": [0.01, 0.1]})
    assert result.best.metrics["val/loss"] == min(trial["val/loss"] for trial in trials(result))
    assert result.best.params["optimizer.lr"] >= 0.01
    assert list(sweep("e.yaml", {"optimizer": {"name": "SGD", "lr": 0.5}}).best.params) == ["seed"]


def test_one_cycle_peaks_at_the_optimizers_rate(table):
    result = run("e.yaml", {"lr_scheduler": "OneCycleLR", "trainer": {"steps": 10, "log_every": "1 step"}})
    assert max(series(result, "train/lr").values()) == pytest.approx(0.03)
    with pytest.raises(InputError, match="has no effect beside"):
        sweep("e.yaml", {"lr_scheduler": {"name": "OneCycleLR", "max_lr": 1}, "search.space.optimizer.lr": [1, 2]})


def test_r2_holds_on_a_tiny_scale(table):
    (table := table.assign(label=1e-6 * np.sin(table.a * table.b))).to_csv("table.csv", index=False)
    orchestration.predict(folder := run("e.yaml").folder, "table.csv", "out.parquet")
    expected = r2_score(table.label, pd.read_parquet("out.parquet").prediction)
    assert orchestration.evaluate(folder, data="table.csv").metrics["data/r2"] == pytest.approx(expected, abs=1e-5)
