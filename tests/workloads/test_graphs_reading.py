"""Graphs in each format give the same data, and bad files are named."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from graph_files import brains, citations, molecules, train, write_npz, write_subjects, write_tables, write_tu

from orchestration import InputError, read_table
from trainables.graphs import Graphs
from trainables.graphs.datasets import collate
from trainables.graphs.reading.plain import read_grid


def loaded(path, **settings):
    """Each split as one batch, and for nodes their graph."""
    trainable = Graphs()
    splits = trainable.data(Graphs.Data(path=str(path), **settings))
    batches = {name: collate([rows[n] for n in range(len(rows))]) for name, rows in splits.present().items()}
    return batches | ({"whole": dict(trainable.whole.named_buffers())} if hasattr(trainable, "whole") else {})


def rows_of(path, **settings):
    return {name: batch["rows"].tolist() for name, batch in loaded(path, **settings).items() if name != "whole"}


def replace_in(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


@pytest.mark.parametrize("ending", ["csv", "parquet", "xlsx"])
def test_tables_give_what_the_archive_does(ending):
    expected, folder = loaded(write_npz()), write_tables(ending=ending)
    torch.testing.assert_close(loaded(folder), expected)
    torch.testing.assert_close(loaded(f"{folder}/nodes.{ending}", edges=f"{folder}/edges.{ending}"), expected)


def test_archives_may_have_masks_one_hot_labels_both_directions_or_compressed_matrices():
    graph, expected = citations(), loaded(write_npz())
    masks = {f"{name}_mask": np.isin(np.arange(60), graph[f"{name}_idx"]) for name in ("train", "val", "test")}
    both = {"edge_index": np.hstack([graph["edge_index"], graph["edge_index"][::-1]]).T}
    both |= {"edge_weight": np.tile(graph["edge_weight"], 2), "y": np.eye(3)[graph["y"]]}
    without = dict.fromkeys(["train_idx", "val_idx", "test_idx"])
    torch.testing.assert_close(loaded(write_npz(**masks | both | without)), expected)

    sparse = {"attr": graph["x"], "adj": scipy.sparse.coo_array((graph["edge_weight"], graph["edge_index"]), (60, 60))}
    parts = {
        f"{name}_{part}": getattr(scipy.sparse.csr_array(matrix), part)
        for name, matrix in sparse.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    parts |= dict.fromkeys(["x", "edge_index", "edge_weight"]) | {"names": np.array([{"pickled": 1}])}
    torch.testing.assert_close(loaded(write_npz(**parts)), expected)


def test_edges_go_both_ways_unless_directed_and_repeated_weights_add_up():
    path = write_npz(edge_index=np.array([[0, 0, 1, 2], [1, 1, 2, 1]]), edge_weight=np.array([1, 2, 4, 8]))
    for directed, expected in [(True, {(0, 1): 3, (1, 2): 4, (2, 1): 8}), (False, {(1, 0): 3})]:
        whole = loaded(path, directed=directed)["whole"]
        found = dict(zip(map(tuple, whole["edge_index"].T.tolist()), whole["edge_weight"][:, 0].tolist(), strict=True))
        assert found == {(0, 1): 3, (1, 2): 4, (2, 1): 8} | expected


def test_the_files_own_split_is_followed_unless_folds_or_a_setting_replace_it():
    path, everyone = write_npz(), list(range(60))
    assert rows_of(path) == {"train": everyone[:30], "val": everyone[30:45], "test": everyone[45:]}
    folds = [rows_of(path, val={"fold": fold, "of": 3}) for fold in range(3)]
    assert sorted(row for fold in folds for row in fold["val"]) == everyone[:45]
    assert all(fold["test"] == everyone[45:] for fold in folds)
    assert list(map(len, rows_of(path, split=False, val=0.1).values())) == [54, 6]
    with pytest.raises(InputError, match=r"set data\.split to false"):
        loaded(path, val=0.1)

    unlabelled = write_npz(y=np.where(np.arange(60) < 20, -1, citations()["y"]))
    assert sorted(row for rows in rows_of(unlabelled, split=False).values() for row in rows) == everyone[20:]


def test_the_tu_format_reads_as_in_pytorch_geometric_and_as_tables_of_the_same_graphs():
    from torch_geometric.io import read_tu_data

    Path(write_tu(), "TOY_graph_attributes.txt").unlink()
    theirs, ours = read_tu_data("tu", "TOY")[0], loaded("tu", val=0)["train"]
    assert torch.equal(ours["x"], theirs.x) and torch.equal(ours["target"], theirs.y)
    starts = (ours["sizes"].cumsum(0) - ours["sizes"])[ours["batch"][ours["edge_index"][0]]]
    assert torch.equal((ours["edge_index"] - starts).flip(0), theirs.edge_index)
    by_bond = loaded("tu", val=0, channels=["edge_label_0", "edge_label_1"])["train"]
    assert torch.equal(by_bond["edge_weight"], theirs.edge_attr)

    graphs, folder = dict(enumerate(molecules())), Path("tables")
    folder.mkdir()
    nodes = [(g, n, "CNO"[atom]) for g, graph in graphs.items() for n, atom in enumerate(graph["atoms"])]
    interleaved = pd.DataFrame(nodes, columns=["graph", "id", "atom"]).sort_values("id", kind="stable")
    interleaved.to_csv(folder / "nodes.csv", index=False)
    edges = [(g, *bond) for g, graph in graphs.items() for bond in graph["bonds"]]
    pd.DataFrame(edges, columns=["graph", "src", "dst"]).to_parquet(folder / "edges.parquet")
    labels = pd.DataFrame([(g, graph["y"]) for g, graph in graphs.items()][::-1], columns=["graph", "y"])
    labels.to_csv(folder / "graphs.csv", index=False)
    torch.testing.assert_close(loaded(folder, val=0)["train"], ours)


def as_edge_list(path, matrix):
    path.write_text("".join(f"{i} {j} {matrix[i, j]}\n" for i, j in np.argwhere(np.triu(matrix))))


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ({"sheet": "ABIDE.xlsx"}, {}),
        ({"name": "data/sub-00{id}/sub-00{id}_{channel}.npy", "save": np.save}, {}),
        ({"name": "{id}_{channel}.csv", "save": lambda path, matrix: pd.DataFrame(matrix).to_csv(path)}, "patterns"),
        ({"name": "lists/{id}_{channel}.edgelist", "save": as_edge_list}, "patterns"),
    ],
)
def test_subjects_get_their_own_matrices_and_labels_however_the_folder_is_laid_out(layout, settings):
    folder = write_subjects(**layout)
    Path(folder, "LICENSE.txt").write_text("Free to use.")
    batch = loaded(folder, val=0, **{"channels": ["*_cov.*", "*_incov.*"]} if settings else {})["train"]

    _, matrices, diagnoses = map(np.array, zip(*brains(), strict=True))
    torch.testing.assert_close(batch["matrices"], torch.tensor(matrices).float())
    assert batch["target"].tolist() == (diagnoses - 1).tolist()


def test_channels_rows_weights_and_time_series_mean_what_the_settings_say():
    folder, matrices = write_subjects(), torch.tensor(next(brains())[1]).float()
    batch = loaded(folder, val=0, channels="*_incov_*", weights="shift", scaling="none", classes=[2, 1])["train"]
    torch.testing.assert_close(batch["matrices"][0, 0], matrices[1] + 1)
    torch.testing.assert_close(batch["x"][:6], matrices[1] + 1)
    assert batch["target"][:2].tolist() == [1, 0]
    sums = loaded(folder, weights="columns")["train"]["matrices"].abs().sum(2)
    torch.testing.assert_close(sums, torch.ones_like(sums))

    series = np.random.default_rng(0).normal(size=(20, 6))
    for subject, *_ in brains():
        np.savetxt(f"{folder}/{subject}/timeseries.txt", series)
    batch = loaded(folder, val=0, channels="*_cov_*", timeseries="*timeseries*", scaling="none")["train"]
    torch.testing.assert_close(batch["x"][:6], torch.tensor(np.corrcoef(series.T)).float())
    torch.testing.assert_close(batch["matrices"][0, 0], matrices[0])


def test_scaling_is_fitted_on_training_graphs_only():
    folder = write_subjects(save=lambda path, matrix: np.savetxt(path, 100 * matrix))
    before = loaded(folder)
    torch.testing.assert_close(before["train"]["x"].mean(0), torch.zeros(12))
    np.savetxt(f"{folder}/{50001 + before['val']['rows'][0]}/dos_cov_matrix.txt", np.full((6, 6), 1e6))
    torch.testing.assert_close(loaded(folder)["train"], before["train"])


def test_no_subject_or_group_is_in_two_splits():
    folder = write_subjects(name="sub-{id}_ses-{channel}.txt")
    for fold in range(4):
        rows = rows_of(folder, test={"fold": fold, "of": 4})
        assert sum(len({row // 2 for row in own}) for own in rows.values()) == 16
        rows = rows_of(folder, test={"fold": fold, "of": 4}, group="site_id")
        assert sum(len({(50001 + row // 2) // 2 % 4 for row in own}) for own in rows.values()) == 4


def test_split_lists_choose_the_subjects():
    folder = write_subjects()
    shutil.rmtree(f"{folder}/50016")
    Path("train.txt").write_text("\ufeff" + "".join(f"00{50001 + n}\r\n" for n in range(8)) + "\r\n")
    Path("val.txt").write_text("50010\n50009\n")
    lists = {"train": "train.txt", "val": "val.txt"}
    assert rows_of(folder, **lists) == {"train": list(range(8)), "val": [8, 9]}
    with pytest.raises(InputError, match=r"50009, who is also in data\.val"):
        loaded(folder, **lists, test="val.txt")
    Path("val.txt").write_text("50010\n50016\n")
    with pytest.raises(InputError, match="has no matrix for 50016"):
        loaded(folder, **lists)


@pytest.mark.parametrize(
    ("damage", "expected", "can_skip"),
    [
        (lambda: replace_in("subjects/labels.csv", "50007,site3,1", "50007,site3,"), "no label for 50007", True),
        (lambda: replace_in("subjects/labels.csv", "50007,site3,1,3.5\n", ""), "no label for 50007", True),
        (lambda: shutil.rmtree("subjects/50007"), "no matrix for 50007", True),
        (lambda: Path("subjects/50007/dos_cov_matrix.txt").unlink(), "50007 has no file like 'dos_cov", True),
        (lambda: replace_in("subjects/labels.csv", "50007", "50008"), "has subject 50008 twice", False),
        (lambda: np.savetxt("subjects/50001/dos_cov_matrix.txt", np.eye(5)), "50001: .* 5 x 5, .* be 6 x 6", False),
        (lambda: np.savetxt("subjects/50002/dos_cov_matrix.txt", np.full((6, 6), np.nan)), "50002.*1: is nan", False),
        (lambda: replace_in("subjects/50003/dos_cov_matrix.txt", " ", " x"), "50003.*line 1: 'x.*not a number", False),
        (lambda: Path("subjects/50004/dos_cov_matrix.txt").write_text(""), "50004.*is empty", False),
    ],
)
def test_a_subject_with_something_wrong_is_named(damage, expected, can_skip):
    write_subjects()
    damage()
    with pytest.raises(InputError, match=expected):
        loaded("subjects")
    if can_skip:
        assert len(rows_of("subjects", val=0, skip_incomplete=True)["train"]) == 15


@pytest.mark.parametrize(
    ("make", "damage", "expected"),
    [
        (lambda: write_npz(edge_index=np.array([[0], [60]]), edge_weight=None), (), "edge 0 ends at 60"),
        (lambda: write_npz(val_idx=np.array([3])), (), "node 3 is in both train and val"),
        (lambda: write_npz(y=np.zeros((60, 2))), (), r"y should hold 60 labels"),
        (lambda: write_npz(y=None), (), "has no labels"),
        (lambda: write_npz(x=np.array([None])), (), "plain arrays"),
        (write_tables, ("tables/nodes.csv", ",001,", ",002,"), "has node 002 twice"),
        (write_tables, ("tables/edges.csv", "weight\n", "weight\n1,002,1\n"), "'source', row 1: 1 is not in"),
        (write_tables, ("tables/nodes.csv", "Validation", "holdout"), "row 31: 'holdout' should be train"),
        (write_tables, ("tables/nodes.csv", "label", "topic"), "data.target: is needed"),
        (write_tu, ("tu/TOY_A.txt", "1, 2", "1, 20"), "line 1: joins nodes of two graphs"),
        (write_tu, ("tu/TOY_graph_labels.txt", "-1\n", ""), "has 39 lines, for 40 graphs"),
        (lambda: write_subjects(name="{id}_{channel}.txt"), (), "data.channels: is needed"),
    ],
)
def test_bad_files_are_refused_with_the_place(make, damage, expected):
    path = make()
    if damage:
        replace_in(*damage)
    with pytest.raises(InputError, match=expected):
        loaded(path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff 1.5\t-2 \r\n\r\n3e0  4\r\n",
        "# a comment\n1.5, -2,\n3, 4,\n",
        "1,5;-2\n3;4\n",
        "1,5\t-2\n3\t4\n",
        '"","left","right"\n"left",1.5,-2\n"right",3,4\n',
        "left right\n1.5 -2\n3 4\n",
    ],
)
def test_a_grid_of_numbers_reads_as_people_save_it(text):
    Path("grid.txt").write_bytes(text.encode())
    assert read_grid("grid.txt").tolist() == [[1.5, -2], [3, 4]]


def test_a_header_of_numbers_is_no_data_and_a_spreadsheets_error_is_no_comment():
    pd.DataFrame(np.ones((9, 4))).to_csv("series.csv", index=False)
    assert read_grid("series.csv").tolist() == [[1] * 4] * 9
    Path("edges.csv").write_text("0,1,5\n#REF!,2,5\n")
    with pytest.raises(InputError, match="line 2: '#REF!' is not a number"):
        read_grid("edges.csv")


def test_an_edge_list_with_more_nodes_than_the_others_is_named():
    write_subjects(name="{id}/{channel}.edgelist", save=as_edge_list)
    as_edge_list(Path("subjects/50005/cov.edgelist"), np.eye(8))
    with pytest.raises(InputError, match="50005 has 8 nodes, and most have 6"):
        loaded("subjects")
    assert loaded("subjects", nodes=8)["train"]["matrices"].shape[1:] == (2, 8, 8)


def test_a_workbook_reads_as_its_csv_would():
    import openpyxl

    book = openpyxl.Workbook()
    for row in [["Our cohort"], [], [" id", "age", "seen", "site"], ["007", 8.5, pd.Timestamp("2024-01-31"), "A, b"]]:
        book.active.append(row)
    book.active.append([12, "NA"])
    book.create_sheet("notes").append(["ignored"])
    book.save("cohort.xlsx")
    Path("cohort.csv").write_text('id,age,seen,site\n007,8.5,2024-01-31,"A, b"\n12,,,\n')
    assert read_table("cohort.xlsx", ["id"]) == read_table("cohort.csv", ["id"])
    Path("cohort.xlsx").write_text("id,age\n")
    with pytest.raises(InputError, match="can't be read as an Excel workbook"):
        read_table("cohort.xlsx")


@pytest.mark.parametrize("changes", [{"data.test": 0.2}, {"replicates.folds": 2}, {}])
def test_the_saved_split_numbers_all_nodes_and_is_the_one_that_was_trained_on(changes):
    unlabelled = np.where(np.arange(60) < 10, -1, citations()["y"])
    path = write_npz(y=unlabelled, train_idx=np.arange(25, 60), val_idx=np.arange(10, 25), test_idx=None)
    saved = pd.read_parquet(f"{train(path, changes | {'trainer.epochs': 1}).folder}/splits.parquet")
    settings = {"val": {"fold": 0, "of": 2}} if "replicates.folds" in changes else {"test": changes.get("data.test")}
    used = {name: rows for name, rows in rows_of(path, **settings).items() if name != "train"}
    assert saved[saved.fold == 0].groupby("split").row.apply(list).to_dict() == used


def test_a_row_of_totals_is_no_node():
    nodes = Path(write_tables(), "nodes.csv")
    table = pd.read_csv(nodes, dtype={"id": str})
    expected = loaded("tables")
    pd.concat([table, pd.DataFrame([{"id": "Total", **table.filter(like="w").sum()}])]).to_csv(nodes, index=False)
    torch.testing.assert_close(loaded("tables"), expected)
