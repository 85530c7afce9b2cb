"""No held-out row reaches training, whichever source, task or file it comes through."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scans
from graph_files import molecules, train, write_npz, write_tables, write_tu
from support import last_state, run

from orchestration import InputError
from orchestration.planning.outline import read_outline
from orchestration.planning.plan import make_plan

OWN = """
import numpy as np, pandas as pd, torch
import orchestration as o

class Windows(o.Trainable):
    class Data(o.DataSettings):
        sequence_length: int = 8

    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.arange(512.0).view(-1, settings.sequence_length))

    def model(self, settings, data):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return model(batch[0][:, :1]).sum()

class Labels(Windows):
    def data(self, settings):
        tasks = {}
        for name, rows in {"all": np.arange(300), "again": np.arange(300), "some": np.arange(0, 300, 3)}.items():
            labels = np.random.randint(2, size=len(rows))
            data = pd.DataFrame({"label": labels, "x": rows})
            tasks[name] = o.Splits(data, labels=labels)
        return o.Tasks(tasks)

    def loss(self, model, batch):
        return model(batch["x"][:, None].float()).sum()
"""
TABLE = {"trainable": "tabular", "data": {"path": "all.csv", "target": "label", "test": 0.2}}
EASY_FIRST = [{"duration": "1 epoch", "data": "easy"}, {"duration": "1 epoch"}]


def written(settings):
    Path("own.py").write_text(OWN)
    Path("e.yaml").write_text(json.dumps({"mlflow": {"enabled": False}} | settings))
    return "e.yaml"


def sources_of(settings):
    return make_plan(*read_outline(written(settings), (), False)).workload.sources


def assert_apart(sources, values_of):
    """Returns what each source has in each split."""
    found = {
        name: {split: set(values_of(rows)) for split, rows in source.splits.present().items()}
        for name, source in sources.items()
    }
    splits = [set().union(*(own.get(split, ()) for own in found.values())) for split in ("train", "val", "test")]
    assert splits[1] and sum(map(len, splits)) == len(set().union(*splits))
    return found


def first_numbers(rows):
    return rows.tensors[0][:, 0].tolist()


@pytest.fixture
def table():
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=400), "label": ["a", "b"] * 200})
    frame.to_csv("all.csv", index=False)
    frame[frame.x > 0].to_csv("easy.csv", index=False)
    return frame


@pytest.mark.parametrize("own", [{}, {"val": 0, "test": 0}, {"val": 0.5}])
def test_rows_that_two_sources_share_stay_in_the_first_ones_split(table, own):
    sources = sources_of(TABLE | {"sources": {"easy": {"path": "easy.csv"} | own}, "curriculum": EASY_FIRST})
    found = assert_apart(sources, first_numbers)
    everything = set(np.concatenate([first_numbers(rows) for rows in sources["data"].splits.present().values()]))
    easy = set(sorted(everything)[-(table.x > 0).sum() :])
    assert found["easy"] == {split: found["data"][split] & easy for split in found["easy"]}
    assert [len(rows) for rows in found["data"].values()] == [240, 80, 80]


def test_one_loss_is_weighted_by_all_sources_and_a_mixture_is_the_same_in_any_order(table):
    table[table.label == "a"][:100].assign(x=lambda own: own.x + 9).to_csv("easy.csv", index=False)
    settings = TABLE | {"sources": {"easy": {"path": "easy.csv"}}}
    first, second = (
        run(
            written(settings | {"curriculum": [{"duration": "3 steps", "data": data}]}),
            {"data.weighted_loss": True},
            fresh=True,
        )
        for data in ({"easy": 1, "data": 1}, {"data": 1, "easy": 1})
    )
    assert last_state(first)["class_weights"]["counts"] == [120 + 60, 120]
    assert first.best.metrics == second.best.metrics
    watched = run("e.yaml", {"data.weighted_loss": True, "curriculum.0.data": "data"})
    assert last_state(watched)["class_weights"]["counts"] == [120, 120]
    with pytest.raises(InputError, match="One loss serves all"):
        run("e.yaml", {"sources.easy.weighted_loss": True})


def test_a_search_around_test_folds_learns_nothing_from_them_by_default(table):
    settings = TABLE | {"search": {"trials": 2, "space": {"optimizer.lr": {"loguniform": [1e-4, 1]}}}}
    for changes, algorithm in (({}, "tpe"), ({"replicates.test_folds": 2, "data.test": None}, "random")):
        assert read_outline(written(settings), changes, True)[1].search.algorithm == algorithm


def test_a_subject_stays_in_one_split_though_the_sources_have_other_rows_of_it(table):
    table = table.assign(x=np.arange(400) % 40, subject=np.arange(400) % 40, other=np.arange(400))[::-1]
    table[:200].to_csv("all.csv", index=False)
    table[200:].query("subject < 30").to_csv("easy.csv", index=False)
    grouped = TABLE | {"data": TABLE["data"] | {"group": "subject"}}
    assert_apart(sources_of(grouped | {"sources": {"easy": {"path": "easy.csv"}}}), first_numbers)
    with pytest.raises(InputError, match="shares 30 values of 'subject'"):
        run(written(grouped), {"data.val": "easy.csv"})


def test_a_source_may_not_train_on_anothers_file_nor_take_all_of_its_validation_data(table):
    table[table.x < -1].to_csv("hard.csv", index=False)
    with pytest.raises(InputError, match=r"data trains on \d+% of hard.csv, which easy holds out"):
        run(written(TABLE), {"sources.easy": {"path": "easy.csv", "val": "hard.csv"}})
    with pytest.raises(InputError, match="has no val data left"):
        run("e.yaml", {"data.val": 0, "sources.easy": {"path": "easy.csv", "val": 0.2}})


def test_tasks_on_the_same_inputs_hold_out_the_same_ones():
    tasks = sources_of({"trainable": "own.py:Labels", "data": {"test": 0.1}})
    found = assert_apart(tasks, lambda rows: rows.tensors[1].tolist())
    assert found["again"] == found["all"]
    assert sum(map(len, found["some"].values())) == 100


def test_windows_that_were_held_out_at_random_cannot_change_their_length():
    stages = [{"duration": "1 epoch"}, {"duration": "1 epoch", "sequence_length": 32}]
    with pytest.raises(InputError, match="would overlap the new training rows"):
        run(written({"trainable": "own.py:Windows", "curriculum": stages}))


def test_streams_leave_out_held_out_files_and_cut_a_shared_file_alike():
    Path("text").mkdir()
    for place, name in enumerate(("a", "b", "valid")):
        tokens = np.arange(2000 * place, 2000 * (place + 1)).tolist()
        Path(f"text/{name}.jsonl").write_text(json.dumps({"tokens": tokens}))
    data = {"path": "text", "vocabulary": 6000, "sequence_length": 8}

    def inputs(rows):
        return [token for row in range(len(rows)) for token in rows[row][0].tolist()]

    settings = {"trainable": "language_model", "data": data | {"val": "text/valid.jsonl"}, "sources": {"same": {}}}
    assert max(assert_apart(sources_of(settings), inputs)["data"]["train"]) < 4000

    stages = [{"duration": "1 epoch", "data": "one", "sequence_length": 16}, {"duration": "1 epoch"}]
    settings |= {"data": data | {"held_out_tokens": 600}, "sources": {"one": {"files": "a.*"}}, "curriculum": stages}
    found = assert_apart(sources_of(settings), inputs)
    assert found["one"]["val"] == {token for token in found["data"]["val"] if token < 2000}


def test_manifests_follow_one_another_and_keep_a_subject_in_one_split():
    scans.segmentation_set("train", 10)
    scans.segmentation_set("easy", 7, first=5)
    settings = {"trainable": "imaging", "data": {"train": "train.csv", "val": 0.4}, "model": scans.TINY}
    settings |= {"sources": {"easy": {"train": "easy.csv"}}, "curriculum": EASY_FIRST}
    assert_apart(sources_of(settings), lambda rows: [entry.case.subject for entry in rows.entries])
    assert "val/easy/dice" in run("e.yaml").best.metrics
    with pytest.raises(InputError, match="differs from the first source in patch_size"):
        run("e.yaml", {"sources.easy.patch_size": [8]})


def test_an_image_stays_in_one_split_under_any_mask_or_spelling_of_its_path():
    scans.segmentation_set("train", 8)
    rows = [[f"images/{n}.nii.gz", f"masks/{(n + shift) % 8}.nii.gz"] for shift in (0, 1) for n in range(8)]
    scans.write_manifest("train.csv", rows, ["Image", "Label"])
    settings = {"trainable": "imaging", "data": {"train": "train.csv"}, "sources": {"same": {}}}
    assert_apart(sources_of(settings), lambda rows: [entry.case.channels[0].path for entry in rows.entries])
    scans.write_manifest("val.csv", [[f"./{path}" for path in rows[0]]], ["Image", "Label"])
    with pytest.raises(InputError, match="is in both the val and the train data"):
        run("e.yaml", {"data.val": "val.csv"})


def test_graphs_follow_one_another_but_nodes_cannot():
    write_tu("more", molecules(seed=1))
    result = train(write_tu(), {"sources.more.path": "more"})
    assert result.best.metrics["val/more/loss"] != result.best.metrics["val/data/loss"]
    with pytest.raises(InputError, match="can't go with node classification"):
        train(write_npz(), {"sources.more.path": write_npz("more.npz")})


def test_a_label_sheet_leaves_the_nodes_split_in_force_and_no_copy_of_its_labels_as_a_feature():
    expected = train(write_tables()).best.metrics
    nodes = pd.read_csv("tables/nodes.csv", dtype={"id": str})
    nodes[["id", "label"]].rename(columns={"label": "class"}).to_csv("tables/labels.csv", index=False)
    with pytest.raises(InputError, match="column 'label': repeats the labels"):
        train("tables")
    nodes.drop(columns="label").to_csv("tables/nodes.csv", index=False)
    assert train("tables").best.metrics == expected


def test_questions_about_one_inline_table_stay_together():
    rows = [(f"what is {n}?", f"name,score\np,{n // 4}\n", n // 4) for n in range(40)]
    (frame := pd.DataFrame(rows, columns=["question", "table", "answer"])).to_csv("all.csv", index=False)
    settings = {"trainable": "table_qa", "data": {"path": "all.csv", "search": 1}, "model": {"width": 8}}
    held_out = pd.read_parquet(run(written(settings), {"trainer.steps": 1}).folder + "/splits.parquet").row
    assert set((held_out // 4).value_counts()) == {4}
    frame[:4].to_csv("dev.csv", index=False)
    with pytest.raises(InputError, match="both in the training data and held out"):
        run("e.yaml", {"data.val": "dev.csv"})


def test_copies_of_a_row_stay_together_and_a_row_counter_is_no_feature(table):
    table = table[:100].assign(y=table.x[:100] ** 3 % 1)
    pd.concat([table] * 3).sort_values("label").assign(number=range(300)).to_csv("all.csv", index=False)
    assert_apart(sources_of(TABLE | {"sources": {"same": {}}}), first_numbers)
    assert list(sources_of(TABLE | {"sources": {"same": {}}})["data"].splits.info["numeric"]) == ["x", "y"]
    table.assign(x=table.x > 0, y=table.y > 0.5).to_csv("all.csv", index=False)
    assert len(sources_of(TABLE | {"sources": {"same": {}}})["data"].splits.val) == 20
