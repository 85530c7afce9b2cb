"""Tables that spaces divide read as their CSV does, and text with spaces in it stays whole."""

import gzip
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from support import run

import orchestration
from orchestration import InputError, find_column, read_table
from orchestration.data import rules, spaced
from orchestration.data.tables import stream_table

CLEAN = b'power,doors,weight,name\n18.5,4,3504.0,red van\n?,2,-2130.0,"5"" wheel"\n9.25,5,980.0,bus\n'
ROWS = '18.5 4 3504. "red van"\n? 2 -2130. "5"" wheel"\n9.25 5 980. bus\n'
HEADER = "power doors weight name\n"
ALIGNED = '  18.5   4   3504.\t"red van"\n  ?      2  -2130.\t"5"" wheel"\n  9.25   5    980.\t"bus"\n'


def read(name, text, **options):
    Path(name).write_bytes(text.encode())
    return read_table(name, **options)


@pytest.mark.parametrize("name", ["cars.data", "cars.DAT", "cars.txt", "cars.csv"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "\ufeff" + (HEADER + ROWS).replace("\n", "  \r\n\r\n"),
        (HEADER + ROWS).replace("\n", "\r").rstrip(),
        f"Cars of the year\n\n{HEADER}{ROWS}",
        f"# weighed, in 1970\n# {HEADER}{ROWS}",
        '"power" "doors" "weight" "name"\n' + "".join(f'"{n}" {row}\n' for n, row in enumerate(ROWS.splitlines(), 1)),
    ],
    ids=["plain", "windows", "old mac", "title", "numpy", "R"],
)
def test_spaces_read_as_commas_do(name, text):
    assert read(name, text) == read_table(CLEAN)


@pytest.mark.parametrize("name", ["cars.data", "cars.txt"])
def test_spaces_and_tabs_may_be_mixed(name):
    assert read(name, HEADER + ALIGNED) == read_table(CLEAN)
    assert read(name, "# cars\n" + ALIGNED, header=False) == read_table(CLEAN.partition(b"\n")[2], header=False)
    assert read(name, "a\tb\n1\t\t2\n3\t4\n").to_pydict() == {"a": [1, 3], "b": [2, 4]}
    assert read(name, "a b\n1,5 2,5\n3,5 4,25\n").to_pydict() == {"a": [1.5, 3.5], "b": [2.5, 4.25]}


def test_the_ending_says_how_much_proof_is_needed():
    words, one_number = "town land\nOslo Norway\nLund Sweden\n", "town people\nOslo 700\nLund 90\n"
    widths = [[read(f"a.{end}", text).num_columns for end in ("dat", "txt", "csv")] for text in (words, one_number)]
    assert widths == [[2, 1, 1], [2, 2, 1]]
    with pytest.raises(LookupError, match=r"read as one column, .* name the file \.dat"):
        find_column(read_table("a.csv"), "people")
    with pytest.raises(LookupError, match="put the header in double quotes"):
        find_column(read_table("a.txt"), "town people")
    assert read("a.txt", '"town people"\nOslo 700\nLund 90\n')["town people"].to_pylist() == ["Oslo 700", "Lund 90"]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.data"])
@pytest.mark.parametrize(
    "text",
    [
        "text\nthe cat sat\nthe dog ran\nthe hen ate\n",
        "text\nroom 1\nroom 2\nroom 3\n",
        "review text\nworth 5 stars\nworth 2 stars\nworth 3 stars\n",
        "review text\nvery good\nit broke on the first day\nnot at all bad\n",
        "pixels\n1 2 3 4\n5 6 7 8\n",
        "sale date\n2020-01-01 10:00\n2020-01-02\n2020-01-03\n",
        "full name,age\nAnn Lee,30\nBo Ek,41\n",
        "a, b, c\n1, 2, 3\n4, 5, 6\n",
        "a | b | c\n1 | 2 | 3\n4 | 5 | 6\n",
        "pixels,kind\n1 2 3 4,cat\n5 6 7 8,dog\n",
        "pixels\tkind\n1 2 3 4\tcat\n5 6 7 8\tdog\n",
        "date of birth\tage\n12 Jan 1990\t30\n3 May 1981\t41\n",
        "net pay\tage\n1 200\t30\n3 400\t41\n",
        "a\tb\tc\n1\t\t3\n\t5\t6\n7\t8\t\n",
    ],
)
def test_spaces_inside_cells_stay_there(name, text):
    with rules.following(1):  # which knows no spaces as separators
        before = read(name, text)
    assert read_table(name) == before


def test_a_folder_of_the_first_release_reads_its_file_as_it_did():
    with rules.following(1):
        assert read("a.txt", "sale month\nMay 2020\nJune 2021\n").column_names == ["sale month"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEADER + ROWS + "\n7.5   1200. cab\n", "line 6: has 3 cells where the table has 4 columns: .* write \\? for"),
        (HEADER + ROWS.replace("bus", "old bus"), "line 4: has 5 cells .* in double quotes"),
        (HEADER + ROWS * 20 + '1 2 3 "old bus\n', "line 62: has 5 cells"),
        ("engine " + HEADER + ROWS, "line 1: has 5 names where the rows have 4 cells"),
        (" 0.5  18.0  2.31\n 0.2   0.0  7.07\n", "line 1: holds only numbers, so the file seems to have no header"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_could_be_misread_is_refused_with_its_cause(text, expected):
    for name in ("a.data", "a.txt"):
        with pytest.raises(InputError, match=expected):
            read(name, text)


def test_a_compressed_file_is_streamed_in_blocks(monkeypatch):
    monkeypatch.setattr(spaced, "_BLOCK_CELLS", 4)
    Path("a.data.gz").write_bytes(gzip.compress((HEADER + ROWS * 1000).encode()))
    pieces = list(stream_table("a.data.gz"))
    assert [len(piece) for piece in pieces] == [1024, 1024, 952]
    assert pa.concat_tables(pieces) == read_table("a.data.gz") == pa.concat_tables([read_table(CLEAN)] * 1000)


def test_a_spaced_file_trains_and_predicts_as_its_csv():
    rows = [(n % 7 + 0.5, "?" if n == 3 else n % 5, f'"make {n % 3}"', 2 * (n % 7) + n / 50) for n in range(40)]
    Path("a.data").write_text("".join("{:6} {:>4}\t{}  {}\n".format(*row) for row in rows))
    Path("a.csv").write_text("".join("{},{},{},{}\n".format(*row) for row in rows))
    Path("a.yaml").write_text("trainable: tabular\ndata: {path: a.csv, header: false, target: -1}")
    for name in ("a.data", "a.csv"):
        folder = run("a.yaml", {"data.path": name, "trainer.epochs": 1, "mlflow.enabled": False}).folder
        orchestration.predict(folder, name, f"{name}.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("a.data.parquet"), pd.read_parquet("a.csv.parquet"))
