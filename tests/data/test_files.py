"""Files as people save them, and the limits on them. Tables that train are in test_tabular.py."""

import datetime
import gzip
import json
import unicodedata
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run

import orchestration
from orchestration import InputError, find_column, read_table, stream
from orchestration.config.document import read_document
from orchestration.data import json_lines, tables, workbooks
from orchestration.planning.outline import read_outline

CLEAN = {"id": ["a", "b", "c"], "size": [1200.5, -3.25, 10], "count": [1, 2, 3]}


def table(content, name="table.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(name)


@pytest.mark.parametrize(
    "text",
    [
        "id,size,count\na,1200.5,1\nb,-3.25,2\nc,10,3\n\nTotal,1207.25,6\n,,\n",
        'id,size,count\na,"1,200.5",1\nb,\N{MINUS SIGN}3.25,2\nc,10,3\n',
        "id;size;count\na;1.200,5;1\nb;-3,25;2\nc;10;3\nSumme;1.207,25;\n",
        "id\tsize\tcount\na\t1\xa0200,5\t1\nb\t-3,25\t2\nc\t10\t3\n",
        "Unnamed: 0,id,size,count\n0,a,1200.5,1\n1,b,-3.25,2\n2,c,10,3\n",
    ],
)
def test_a_spreadsheets_habits_change_nothing(text):
    assert table(text).to_pydict() == CLEAN


def test_truth_values_and_times_read_alike_however_they_are_written():
    found = table("ok,at\nTRUE,2024-01-01T01:00:00.5+01:00\nfalse,2024-01-01 00:00:00.5Z\n").to_pydict()
    assert found == {"ok": [True, False], "at": [datetime.datetime(2024, 1, 1, 0, 0, 0, 500_000, datetime.UTC)] * 2}


def test_another_column_can_prove_a_decimal_comma():
    assert table("ph;dose\n7,125;0,5\n6,250;1\n")["ph"].to_pylist() == [7.125, 6.25]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id,x\na,1\nb,2\nAverage,1.5\n", "'Average', looks like a summary"),
        ("a.csv", "id,x,y\na,1,2\nb,2,3\nSource: our survey,,\n", "looks like a note"),
        ("a.csv", 'x,note\n1,fine\n2,"5 inch\n3,lost\n', "the quote before '5 inch' is never closed"),
        ("a.csv", "0.5,0.1,0.7\n1,2,3\n", "line 1: holds only numbers, so the file seems to have no header"),
        ("a.tsv", "count\tprice\n1.200\t0,5\n950\t1\n", "'1.200' may have a decimal mark or a thousands separator"),
        ("a.csv", 'count,price\n1.200,"0,5"\n950,1\n', "'1.200' may have"),
        ("a.json", '[\n {"x": 1}\n]', "line 1: begins a JSON array"),
        ("a.jsonl", '{"x": 1}\n\n{"x": 2,}\n', "line 3: is not valid JSON"),
        ("a.jsonl", '{"x": 1}\n{"x": "n/a"}\n', "key 'x': .* such as 1 and \"n/a\""),
        ("a.jsonl", '{"x": "e"}\n{"x": "é"}\n'.encode("latin-1"), "line 2: is not UTF-8"),
        ("a.jsonl", '{"x": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested"),
        ("a.xlsx", "x,y\n1,2\n", "can't be read as an Excel workbook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_could_be_misread_is_refused_with_its_cause(name, content, expected):
    with pytest.raises(InputError, match=expected):
        table(content, name)


def test_data_that_only_resembles_a_fault_is_kept():
    assert table("surgery,age\ntotal,30\npartial,30\ntotal,60\n").num_rows == 3
    assert table('x,note\n1,"two\nlines"\n')["note"].to_pylist() == ["two\nlines"]
    assert table("2021,2022,2023\n1,2,3\n").column_names == ["2021", "2022", "2023"]
    assert table("team,gold\na,1\nb,2\nTotal,3\n").num_rows == 2
    assert read_table("table.csv", text=True)["team"].to_pylist() == ["a", "b", "Total"]


def test_separators_inside_quoted_cells_are_text():
    inner = "a;b\n1;2\n3;4\n5;6"
    assert read_table(f'name,table\nx,"{inner}"\n'.encode()).to_pylist() == [{"name": "x", "table": inner}]


def test_a_columns_name_matches_however_its_accents_are_encoded():
    written = unicodedata.normalize("NFD", "Größe\xa0cm")
    assert find_column(pa.table({written: [1]}), "größe cm") == written


def test_json_lines_may_change_type_late_and_in_columns_that_are_not_used(monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 16)
    rows = [{"x": 1, "y": None}] * 3 + [{"x": 1.5, "y": "late"}]
    assert table("\n".join(map(json.dumps, rows)), "a.jsonl").to_pylist() == rows
    assert [row for piece in tables.stream_table("a.jsonl") for row in piece.to_pylist()] == rows
    Path("b.jsonl").write_text('{"text": "a", "meta": 1}\n{"text": "b", "meta": {"c": []}}\n')
    assert [row["text"] for row in map(stream("b.jsonl", columns=["text"]).__getitem__, range(2))] == ["a", "b"]


def test_a_workbook_is_read_from_its_first_visible_sheet_with_values(monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["lookup"])
    book.active.sheet_state = "hidden"
    book.create_sheet("empty")
    sheet = book.create_sheet("data")
    for row in [["Survey"], [], list(CLEAN), *zip(*CLEAN.values(), strict=True), ["Total", None, 6]]:
        sheet.append(row)
    sheet["XFD9"].number_format = "0.0"
    book.active = 2
    book.save("book.xlsx")
    monkeypatch.setattr(workbooks, "MOST_CELLS", 18)
    assert read_table("book.xlsx").to_pydict() == CLEAN
    with pytest.raises(LookupError, match="Only a workbook's first sheet"):
        find_column(read_table("book.xlsx"), "label")
    monkeypatch.setattr(workbooks, "MOST_CELLS", 17)
    with pytest.raises(InputError, match="over 17 cells"):
        read_table("book.xlsx")


def test_new_data_gets_the_same_predictions_after_a_spreadsheet_has_saved_it():
    rows = [(f"00{n % 3}", ["true", "false"][n % 2], ["café", "tea shop"][n // 7 % 2], n % 2) for n in range(40)]
    Path("a.csv").write_text("zip,member,place,label\n" + "".join("{},{},{},{}\n".format(*row) for row in rows))
    resaved = Path("a.csv").read_text().upper().replace("00", "").replace(" ", "\xa0")
    Path("b.csv").write_text(unicodedata.normalize("NFD", resaved))
    Path("a.yaml").write_text("trainable: tabular\ndata: {path: a.csv, target: label, categorical: zip}")
    folder = run("a.yaml", {"trainer.epochs": 1, "mlflow.enabled": False}).folder
    for name in "ab":
        orchestration.predict(folder, f"{name}.csv", f"{name}.parquet")
    first, second = (pq.read_table(f"{name}.parquet").columns[-1].to_pylist() for name in "ab")
    assert first == second
    assert len(set(first)) > 6


def test_a_table_that_cant_fit_in_memory_is_refused_before_it_is_parsed(monkeypatch):
    with open("vast.csv", "wb") as file:
        file.truncate(2**42)  # takes no room
    with pytest.raises(InputError, match="half of the memory here"):
        read_table("vast.csv")
    monkeypatch.setattr(tables, "MOST_OF_MEMORY", 10**5 / tables.memory_limit())
    Path("packed.csv.gz").write_bytes(gzip.compress(b"x\n" * 10**6))
    pq.write_table(pa.table({"x": ["x" * 10**6]}), "packed.parquet", compression="zstd")
    for name in ("packed.csv.gz", "packed.parquet"):
        assert Path(name).stat().st_size < 10**4
        with pytest.raises(InputError, match="half of the memory here"):
            read_table(name)
    monkeypatch.setattr(workbooks, "MOST_BYTES", 10**5)
    with zipfile.ZipFile("packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 10**6)
    with pytest.raises(InputError, match="unpacks to over"):
        read_table("packed.xlsx")


CONDITIONS = "".join(f"model.a{n}: [0, 1], model.b{n}: {{choice: [0], when: {{model.a{n}: 0}}}}, " for n in range(40))
MERGES = "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}], b{n}: 1}}\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 200_001, "longer than 200,000 characters"),
        ("model: " + "[" * 40 + "]" * 40, "more than 32 levels"),
        ("model: " + "{a: " * 1000, "more than 32 levels"),
        ("a0: &a0 {b: 1}\n" + MERGES, "a0: is not a known key"),
        (f"search: {{space: {{seed: {{int: [0, {10**30}]}}}}}}", "the limit is 1,000,000"),
        (f"search: {{space: {{{CONDITIONS}}}}}", "over 10,000 combinations"),
        ("trainer: {clip_norm: 1,5}", "decimal point"),
        ("data: {{a: {b: 1}}}", "doubled braces"),
        ("trainer: {epochs:3}", "a colon and a space"),
    ],
    ids=lambda value: value[:20],
)
def test_an_experiment_file_past_a_limit_or_mistyped_is_refused(text, expected):
    Path("a.yaml").write_text(f"trainable: digits\n{text}")
    with pytest.raises(InputError, match=expected):
        read_outline("a.yaml", (), searching=None)


def test_an_experiment_file_means_what_its_writer_meant():
    Path("a.yaml").write_text(
        "name: 007\ntrainable:\xa0digits\nseed: 010\n"
        "optimizer:\n\xa0\xa0amsgrad: no\n\xa0\xa0groups: [{match: a, amsgrad: Off}]\n"
    )
    _, outline = read_outline("a.yaml", ["tags.note=run #2"], searching=None)
    assert (outline.name, outline.trainable, outline.seed, outline.tags) == ("007", "digits", 10, {"note": "run #2"})
    assert outline.optimizer.arguments == outline.optimizer.groups[0].model_extra == {"amsgrad": False}
    assert read_document("a.yaml", ["model.sizes=[1] # small"]).values["model"] == {"sizes": [1]}
