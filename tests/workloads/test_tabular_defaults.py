"""What `tabular` does with a table and no further settings: its ensemble, the split by time, and the checks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets, dummy, metrics
from support import history, last_state, run, search, sweep, trials

import orchestration
from orchestration import DataSettings, InputError, split_rows


def experiment(frame, **data):
    frame.to_csv("table.csv", index=False)
    data = {"path": "table.csv", "target": "target"} | data
    return {"name": "table", "trainable": "tabular", "data": data, "mlflow": {"enabled": False}}


def mixed(rows=300):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"size": generator.lognormal(size=rows), "soil": generator.choice(["sand", "clay"], rows)})
    frame["depth"] = np.where(generator.random(rows) < 0.1, np.nan, generator.normal(size=rows))
    return frame.assign(target=np.where(np.log(frame["size"]) + generator.normal(size=rows) > 0.5, "iris", "rose"))


def settings_of(result):
    return last_state(result)["settings"]


BRIEF = {"trainer.steps": 20}


def test_a_small_table_gets_enough_steps_to_be_learnt(capsys):
    result = run(experiment(datasets.load_iris(as_frame=True).frame, test=0.2))
    assert trials(result)[0]["total_steps"] == 400
    assert result.best.metrics["test/accuracy"] >= 0.9
    assert "away" not in capsys.readouterr().out


def test_keys_of_the_plain_mlp_keep_it_and_its_training():
    table = experiment(mixed())
    for key in ({"model.hidden": [64, 64]}, {"model.norm": "layer"}, {"model.network": "mlp"}):
        result = run(table, key)
        assert "layers.0.weight" in last_state(result)["model"]
        assert (settings_of(result)["lr_scheduler"], trials(result)[0]["total_steps"]) == (None, 40)
    searched = sweep(table, search({"model.hidden": [[64, 64], [4]]}))
    assert history(searched, 0) == history(run(table, {"model.hidden": [64, 64]}), 0)
    assert orchestration.evaluate(searched.folder).metrics == searched.best.metrics
    with pytest.raises(InputError, match="has members, which is a key of the network 'ensemble'"):
        run(table, {"model.hidden": [4], "model.members": 2})


def test_what_the_file_sets_is_kept():
    written = {"optimizer": {"name": "SGD", "lr": 0.1}, "lr_scheduler": None, "trainer.epochs": 2, "model.dropout": 0}
    found = settings_of(run(experiment(mixed()), written))
    assert found["optimizer"] == {"name": "SGD", "lr": 0.1, "groups": []}
    assert (found["lr_scheduler"], found["trainer"]["steps"], found["model"]["dropout"]) == (None, None, 0)


def test_a_folders_own_file_repeats_the_training():
    result = run(experiment(mixed()), BRIEF)
    assert history(run(f"{result.folder}/experiment.yaml", fresh=True)) == history(result)


@pytest.mark.parametrize("target", ["target", "size"])
def test_fused_ensembles_equal_single_ones(target):
    table = experiment(mixed(), target=target)
    space = {"optimizer.lr": [0.01, 0.003], "model.dropout": [0.1, 0.3]}
    fused, single = (sweep(table, BRIEF | search(space, fuse=fuse) | {"storage": str(fuse)}) for fuse in (4, False))
    assert {trial["cohort_width"] for trial in trials(fused)} == {4}
    losses = [{key: value for key, value in history(one).items() if "loss" in key[2]} for one in (fused, single)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_a_search_without_a_space_gets_the_trainables_own_but_for_what_the_file_sets():
    table = experiment(mixed()) | {"model": {"dropout": 0.2}}
    result = sweep(table, BRIEF | {"search.budget": 2})
    assert set(result.best.params) == {"optimizer.lr", "optimizer.weight_decay"}


def test_a_few_enormous_values_do_not_hide_a_column():
    generator = np.random.default_rng(0)
    signal = generator.normal(size=400)
    frame = pd.DataFrame({"x": np.where(np.arange(400) % 50, signal, 1e13), "target": signal > 0})
    assert run(experiment(frame), {"trainer.steps": 60}).best.metrics["val/accuracy"] > 0.9


@pytest.mark.parametrize("columns", [["size"], ["soil"]])
def test_one_kind_of_column_is_enough_and_exports(columns):
    pytest.importorskip("onnxruntime")
    result = run(experiment(mixed()[[*columns, "target"]]), BRIEF)
    assert Path(orchestration.export(result.folder, format="onnx").path).exists()  # which compares it with torch


def test_the_baseline_is_scikit_learns_and_stands_beside_the_winner(capsys):
    frame = mixed()
    result = run(experiment(frame, test=0.2), BRIEF)
    held = pd.read_parquet(f"{result.folder}/splits.parquet")
    train, test = frame.drop(held.row), frame.loc[held.query("split == 'test'").row]
    guess = dummy.DummyClassifier().fit(train, train.target)
    assert result.baseline["test/accuracy"] == pytest.approx(guess.score(test, test.target))
    assert result.baseline["test/loss"] == pytest.approx(metrics.log_loss(test.target, guess.predict_proba(test)), 1e-4)

    idle = run(experiment(frame, target="size"), {"trainer.steps": 1, "optimizer.lr": 0.5})
    val = frame["size"][pd.read_parquet(f"{idle.folder}/splits.parquet").row]
    mean = frame["size"].drop(val.index).mean()
    assert idle.baseline["val/rmse"] == pytest.approx(np.sqrt(np.square(val - mean).mean()), 1e-4)
    pages = [Path(orchestration.report(one.folder)).read_text() for one in (result, idle)]
    assert all("val/loss of a constant guess" in page for page in pages)
    assert ["no better than a constant guess" in page for page in pages] == [False, True]


def test_with_folds_the_baseline_is_their_mean():
    table = experiment(mixed(), target="size")
    each = [run(table, {"trainer.steps": 1, "data.val": {"fold": fold, "of": 2}}).baseline for fold in range(2)]
    both = run(table, {"trainer.steps": 1, "replicates": {"folds": 2, "seeds": 2}}).baseline
    assert both["val/rmse"] == pytest.approx(np.mean([one["val/rmse"] for one in each]))


def test_an_array_is_predicted_like_its_dataframe():
    frame = mixed()
    model = orchestration.load(run(experiment(frame), {"trainer.steps": 1}).folder)
    features = frame.drop(columns="target")
    assert model.predict(features.to_numpy()).equals(model.predict(features))
    with pytest.raises(InputError, match="a column for each of size, soil, depth"):
        model.predict(frame.to_numpy())


@pytest.mark.parametrize(
    ("target", "make"),
    [
        ("target", lambda frame: frame.target.map({"iris": "<b>", "rose": "r"})),
        ("target", lambda frame: (frame.target == "iris") * 10 + frame["size"].clip(0, 5)),
        ("target", lambda frame: frame["size"].where(frame.target == "iris")),
        ("target", lambda frame: frame.target.where(frame.index % 10 > 0)),
        ("target", lambda frame: ("note " + frame.index.astype(str)).where(frame.target == "rose")),
        ("size", lambda frame: frame["size"].where(frame.index % 10 > 0)),
        ("size", lambda frame: np.log(frame["size"]).round(2)),
    ],
)
def test_a_column_that_gives_the_target_away_is_named_before_training_and_in_the_report(target, make, capsys):
    frame = mixed()
    result = run(experiment(frame.assign(**{"<i>leak": make(frame)}), target=target), {"trainer.steps": 1})
    assert f"the column '<i>leak' gives '{target}' away" in capsys.readouterr().out
    assert "the column &#39;&lt;i&gt;leak&#39; gives" in Path(orchestration.report(result.folder)).read_text()


def test_a_name_for_each_row_of_a_sorted_table_gives_nothing_away(capsys):
    frame = mixed().sort_values("target").assign(name=[f"plant {row:03}" for row in range(300)])
    run(experiment(frame), {"trainer.steps": 1})
    assert "away" not in capsys.readouterr().out


def daily(rows=300):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(1).permutation(rows) // 3, "D")
    return mixed(rows).assign(day=days)


def test_the_latest_rows_are_held_out_and_the_time_is_no_feature():
    frame = daily()
    result = run(experiment(frame, time="DAY", test=0.1), BRIEF | {"refit": True})
    held = pd.read_parquet(f"{result.folder}/splits.parquet")
    train, (test, val) = frame.day.drop(held.row), (frame.day[part.row] for _, part in held.groupby("split"))
    assert (len(train), len(val), len(test)) == (210, 60, 30)
    assert train.max() < val.min() and val.max() < test.min()
    assert len(orchestration.load(result.folder).predict(frame[["size", "soil", "depth"]])) == 300

    mean = torch.load(result.refit.checkpoint)["info"]["numeric"]["size"]["mean"]
    assert mean == pytest.approx(frame["size"][frame.day < test.min()].mean())


def test_dates_that_a_dataframe_holds_as_text_are_dates():
    table = experiment(daily().assign(other=lambda frame: frame.day), time="day")
    from_file, frame = run(table, BRIEF), pd.read_csv("table.csv", float_precision="round_trip")
    assert history(run(table | {"data": table["data"] | {"path": frame}}, BRIEF)) == history(from_file)
    frame.to_parquet("new.parquet")
    for name in ("new.parquet", "table.csv"):
        orchestration.predict(from_file.folder, name, f"from {name}.parquet")
    assert pd.read_parquet("from new.parquet.parquet").probability_iris.equals(
        pd.read_parquet("from table.csv.parquet").probability_iris
    )


def test_each_fold_trains_only_on_what_came_before_it():
    times = np.arange(40)[::-1] // 2
    folds = [split_rows(40, DataSettings(val={"fold": fold, "of": 3}), times=times) for fold in range(3)]
    assert [(sorted(set(times[rows.train])), sorted(set(times[rows.val]))) for rows in folds] == [
        (list(range(end)), list(range(end, end + 5))) for end in (5, 10, 15)
    ]


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        (lambda day: day.dt.strftime("%d/%m/%Y"), {}, "column 'day': holds text"),
        (lambda day: day.where(day.index != 4), {}, "row 5: has no time"),
        (lambda day: day[0], {}, "leaves none"),
        (lambda day: day, {"val": "table.csv"}, "data.val: begins at 2024-01-01.*goes on until 2024-04-09"),
        (lambda day: day, {"group": "soil"}, "has both time and group"),
    ],
)
def test_times_that_can_not_order_the_rows_are_refused(change, data, message):
    frame = daily()
    with pytest.raises(InputError, match=message):
        run(experiment(frame.assign(day=change(frame.day)), time="day", **data))
