"""Files as people have them are read right, or refused with the cause."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import in_a_fresh_process, run

import orchestration
from orchestration import DataSettings, InputError, read_table, split_rows
from orchestration.data import memory_limit


def tabular(path, **data):
    settings = {"trainable": "tabular", "data": {"path": path, **data}, "trainer": {"epochs": 1}}
    Path("table.yaml").write_text(json.dumps(settings | {"mlflow": {"enabled": False}}))
    return run("table.yaml")


@pytest.fixture
def flowers():
    frame = pd.DataFrame(np.random.default_rng(3).uniform(1, 7, (40, 2)).round(1), columns=["length", "width"])
    frame.insert(0, "kind", np.where(frame.length > 4, "long", "short"))
    return frame.assign(plot=["01", "1", "02", "2"] * 10)


def test_a_table_without_a_header_trains_and_predicts_as_one_with(flowers):
    flowers.to_csv("named.csv", index=False)
    flowers.to_csv("plain.data", index=False, header=False)
    flowers.drop(columns="kind").to_csv("new.data", index=False, header=False)
    named = tabular("named.csv", target="kind", categorical="plot")
    assert tabular("named.csv", target=0, categorical=-1).best.metrics == named.best.metrics
    plain = tabular("plain.data", header=False, target=0, categorical=-1)
    assert plain.best.metrics == named.best.metrics
    for folder, file in [(named.folder, "named.csv"), (plain.folder, "plain.data"), (plain.folder, "new.data")]:
        orchestration.predict(folder, file, f"{file}.parquet")
        assert pd.read_parquet(f"{file}.parquet").probability_long.equals(
            pd.read_parquet("named.csv.parquet").probability_long
        )


def test_a_first_row_of_data_never_becomes_the_header(flowers):
    flowers[["length", "width", "kind"]].to_csv("plain.csv", index=False, header=False)
    with pytest.raises(InputError, match="seems to have no header"):
        read_table("plain.csv")
    Path("plain.csv").write_text("5.5,1.5,rare\n" + Path("plain.csv").read_text())
    with pytest.raises(InputError, match=r"data\.header"):
        tabular("plain.csv", target=-1)
    assert read_table(b",,a\n1,2,b\n", header=False).to_pydict() == {"0": [None, 1], "1": [None, 2], "2": ["a", "b"]}
    assert read_table(b"400.5,402.1,kind\n1,2,a\n3,4,b\n").column_names == ["400.5", "402.1", "kind"]


@pytest.mark.parametrize(
    ("written", "start"),
    [
        ("1950-04", (1950, 4, 1)),
        ("1950/4", (1950, 4, 1)),
        ("1950M04", (1950, 4, 1)),
        ("1950Q2", (1950, 4, 1)),
        ("2021-W01", (2021, 1, 4)),
    ],
)
def test_months_quarters_and_weeks_are_dates(written, start):
    assert read_table(f"when,x\n{written},1\n,2\n".encode())["when"].to_pylist() == [datetime(*start), None]


@pytest.mark.parametrize("form", ["%b %Y", "%m/%Y", "%b-%y"])
def test_months_in_other_forms_do_not_pass_for_categories(form):
    months = pd.date_range("1990-01-01", periods=30, freq="MS").strftime(form)
    pd.DataFrame({"month": months, "sales": np.arange(30) / 3}).to_csv("sales.csv", index=False)
    with pytest.raises(InputError, match="holds dates"):
        tabular("sales.csv", target="sales")


def test_a_row_of_totals_is_left_out_with_one_line(capsys):
    Path("medals.csv").write_text("team,gold\na,1\nb,2\nTotal,3\n")
    assert [read_table(Path("medals.csv").absolute()).num_rows for _ in range(2)] == [2, 2]
    assert capsys.readouterr().err.count("'Total', adds up the others, and is left out") == 1


@pytest.mark.parametrize("sizes", [[400] + [1] * 600, [150, 150, 100] + [3] * 200, list(range(1, 45))])
def test_the_share_held_out_is_of_the_rows_however_large_the_groups(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    for seed in range(10):
        rows = split_rows(len(groups), DataSettings(val=0.2, test=0.1, split_seed=seed), groups % 3, groups)
        assert [len(rows.val), len(rows.test)] == pytest.approx([0.2 * len(groups), 0.1 * len(groups)], rel=0.055)
        assert sum(len(set(groups[own])) for own in rows) == len(sizes)
        assert set(groups[rows.train] % 3) == set(groups[rows.val] % 3) == {0, 1, 2}


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/pod/own", "pod/memory.max"), ("4:memory:/docker/own", "memory/memory.limit_in_bytes")],
)
def test_a_table_is_refused_by_the_containers_limit(monkeypatch, membership, file):
    monkeypatch.setattr(memory_limit, "CONTROL_GROUPS", Path("groups"))
    monkeypatch.setattr(memory_limit, "MEMBERSHIPS", Path("cgroup"))
    Path("cgroup").write_text(membership + "\n")
    Path("rows.csv").write_text("x\n" + "1\n" * 5000)
    assert read_table("rows.csv").num_rows == 5000
    Path("groups", file).parent.mkdir(parents=True)
    Path("groups", file).write_text("10000\n")
    with pytest.raises(InputError, match="half of the memory here"):
        read_table("rows.csv")


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
def test_a_photo_is_turned_as_its_tag_says(ending):
    pytest.importorskip("monai")
    import PIL.Image
    from pyarrow import fs

    from trainables.imaging.images import Source, read_image

    upright = np.kron([[0, 80, 160], [240, 40, 120]], np.ones((8, 8))).astype(np.uint8)
    (exif := PIL.Image.Exif())[0x0112] = 6
    PIL.Image.fromarray(np.rot90(upright)).save(path := Path(f"photo.{ending}").absolute(), exif=exif, quality=100)
    np.testing.assert_allclose(read_image(Source(str(path), fs.LocalFileSystem())).voxels[0], upright, atol=1)


@pytest.mark.slow
def test_an_export_takes_the_training_file_as_pandas_reads_it(flowers):
    flowers.assign(
        plot=[11, 12, None, 13] * 10,
        watered=[True, None, False, True] * 10,
        sown=["2020-01", "2020-03"] * 20,
        width=flowers.width.round().astype(int).astype(object).where(flowers.index > 0, 2.5),
    ).to_csv("flowers.csv", index=False)
    folder = tabular("flowers.csv", target="kind", categorical="plot").folder
    orchestration.predict(folder, "flowers.csv", "expected.parquet")
    served = in_a_fresh_process(orchestration.export(folder, "model").path, "pd.read_csv('flowers.csv', skiprows=[1])")
    np.testing.assert_allclose(
        served.probability_long, pd.read_parquet("expected.parquet").probability_long[1:], rtol=1e-5
    )
