"""Streamed files, and the language model on them."""

import json
import math
import os
import struct
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
from support import assert_same_training, history, in_a_fresh_process, run, series, trials

import orchestration
from orchestration import DataSettings, InputError, stream
from orchestration.data.mixtures import Mixture
from orchestration.data.order import ENDLESS, Order
from orchestration.data.streams import blocks
from orchestration.data.streams import stream as streams

LINES = [f"liné {row} " + "ab" * (row % 7) + "\n" for row in range(1000)]
TINY = (
    "trainable: language_model\ndata: {path: book.txt, sequence_length: 16}\nmodel: {width: 16, layers: 1, heads: 2}\n"
    "optimizer: {lr: 0.01}\ntrainer: {steps: 30, batch_size: 8}\nmlflow: {enabled: false}\n"
)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "TEXT_BLOCK_BYTES", 500)
    monkeypatch.setattr(streams, "WINDOW_BYTES", 2000)


@pytest.fixture
def book():
    Path("book.txt").write_text("".join(LINES))
    Path("tiny.yaml").write_text(TINY)
    return "tiny.yaml"


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("ORCHESTRATION_TEST_DATA", "absent"))
    if not (folder / "mds").is_dir():
        pytest.skip("set ORCHESTRATION_TEST_DATA to an absolute folder that holds mds/ and text/")
    return folder


def write_mds(folder, cells, encoding="str", codec=None):
    """A hundred samples to a shard, each with one column of varying size."""
    Path(folder).mkdir()
    shards = []
    for start in range(0, len(cells), 100):
        samples = [struct.pack("<I", len(cell)) + cell for cell in cells[start : start + 100]]
        offsets = 4 * (len(samples) + 2) + np.cumsum([0, *map(len, samples)])
        content = struct.pack("<I", len(samples)) + offsets.astype("<u4").tobytes() + b"".join(samples)
        raw = {"basename": f"shard.{start:05d}.mds", "bytes": len(content), "hashes": {}}
        zipped = codec and {"basename": f"{raw['basename']}.gz"}
        Path(folder, (zipped or raw)["basename"]).write_bytes(pa.compress(content, "gzip") if codec else content)
        columns = {"column_names": ["text"], "column_encodings": [encoding], "column_sizes": [None]}
        shards.append(
            columns
            | {"format": "mds", "samples": len(samples), "compression": codec, "raw_data": raw, "zip_data": zipped}
        )
    Path(folder, "index.json").write_text(json.dumps({"version": 2, "shards": shards}))


def written(kind):
    table = pa.table({"text": LINES})
    if kind == "parquet":
        Path(kind).mkdir()
        for part in (0, 1):
            pq.write_table(table[500 * part : 500 * part + 500], f"parquet/{part}.parquet", row_group_size=64)
        Path("parquet/_SUCCESS").touch()
    elif kind == "file.arrow":
        pa.feather.write_feather(table, kind, chunksize=64)
    elif kind == "stream.arrow":
        with pa.ipc.new_stream(kind, table.schema) as writer:
            writer.write_table(table, 64)
    elif kind.startswith("mds"):
        write_mds(kind, [line.encode() for line in LINES], codec="gz:6" if "gz" in kind else None)
    else:
        text = "".join(json.dumps({"text": line}) + "\n\n" for line in LINES) if "jsonl" in kind else "".join(LINES)
        Path(kind).write_text(
            text, "utf-8-sig" if "windows" in kind else "utf-8", newline="\r\n" if "windows" in kind else "\n"
        )
    return kind


def texts(data, rows=None):
    return data.take(torch.arange(len(data)) if rows is None else rows)["text"]


def test_shards_under_a_merged_index_are_read_once():
    Path("merged").mkdir()
    write_mds("merged/0", [line.encode() for line in LINES])
    Path("merged/index.json").write_text(Path("merged/0/index.json").read_text().replace('ame": "', 'ame": "0/'))
    assert texts(stream("merged")) == LINES


@pytest.mark.parametrize(
    "kind",
    ["parquet", "file.arrow", "stream.arrow", "a.jsonl", "windows.jsonl", "a.txt", "windows.txt", "mds", "mds-gz"],
)
def test_every_format_gives_the_same_rows(small_blocks, kind):
    data = stream(written(kind))
    assert len(data.sizes) >= 10
    assert texts(data) == LINES
    assert texts(data, torch.tensor([999, 0, 500, 1])) == [LINES[row] for row in (999, 0, 500, 1)]


def test_an_epoch_has_each_row_once_and_reads_each_block_about_once_and_a_resume_seeks(small_blocks):
    parts = stream(written("a.txt")).split(DataSettings(val=0.1, test=0.05))
    assert sorted(line for part in parts.values() for line in texts(part)) == sorted(LINES)
    assert [len(parts[name]) for name in ("val", "test")] == [100, 50]

    data = parts["train"]
    order = Order(len(data), 10, 0, shuffler=data)
    data.block.cache_clear()
    first, second = (
        [line for draw in order.draws(start, start + 85) for line in texts(data, draw.rows)] for start in (0, 85)
    )
    assert data.block.cache_info().misses <= 2 * 1.3 * len(data.sizes)  # a batch may span two windows
    assert data.block.cache_info().maxsize == 5
    assert sorted(first) == sorted(second) == sorted(texts(data))
    assert first != second

    data.block.cache_clear()
    assert texts(data, next(order.draws(160, 170)).rows) == second[750:760]
    assert data.block.cache_info().misses <= 8


@pytest.mark.parametrize("seed", range(10))
def test_a_mixture_keeps_its_shares_and_is_the_same_from_any_step(seed):
    generator = np.random.default_rng(seed)
    weights, size = generator.random(3).round(2) + 0.01, int(generator.integers(1, 9))
    mixture = Mixture([Order(count, size, count) for count in (3, 17, 40)], [0, 1, 2], weights.tolist(), size, seed)
    whole = [draw.rows for draw in mixture.draws(0, 200)]

    assert torch.cat([draw.rows for draw in mixture.draws(133, 200)]).equal(torch.cat(whole[133:]))
    rows = torch.cat(whole)
    assert (rows // ENDLESS).bincount(minlength=3).numpy() == pytest.approx(200 * size * weights / weights.sum(), abs=2)
    for part, count in enumerate((3, 17, 40)):
        uses = (rows[rows // ENDLESS == part] % ENDLESS).bincount(minlength=count)
        assert uses.max() - uses.min() <= 1


def test_what_cannot_be_streamed_is_named():
    write_mds("pickled", [b"cos\nsystem\n(S'touch sprung'\ntR."], "pkl")
    write_mds("cut", [b"abc"])
    Path("cut/shard.00000.mds").write_bytes(b"\1\0\0\0")
    Path("latin.txt").write_bytes("é".encode("latin-1"))
    Path("a.jsonl.gz").touch()
    Path("empty.txt").touch()
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": ')
    Path("parts").mkdir()
    Path("parts/1.jsonl").write_text('{"text": "a"}')
    Path("parts/1.jsonl.gz").touch()
    assert len(stream("parts")) == 1
    Path("parts/2.jsonl.gz").touch()
    problems = {
        "parts": "2.jsonl.gz: can't be streamed",
        "pickled": "is pickled",
        "cut": "size or its hash",
        "latin.txt": "not UTF-8",
        "a.jsonl.gz": "isn't compressed",
    }
    for name, expected in (
        problems | {"empty.txt": "no rows", "broken.jsonl": "line 2: is not valid JSON", ".": "several kinds"}
    ).items():
        with pytest.raises(InputError, match=expected):
            stream(name)[0]
    assert not Path("sprung").exists()


def test_real_mds_shards_hold_the_book_that_they_were_written_from(real_data):
    book = (real_data / "text/grimm.txt").read_text()
    paragraphs = stream(real_data / "mds/text").take(torch.arange(300))
    assert paragraphs["id"].tolist() == list(range(300))
    assert all(paragraph in book for paragraph in paragraphs["text"])

    arrays, raw = (stream(real_data / f"mds/{name}") for name in ("tokens-zstd", "tokens-bytes"))
    assert (len(arrays), len(raw)) == (500, 100)
    assert bytes(arrays[499]["tokens"]).decode(errors="ignore")[:30] in book
    assert np.frombuffer(raw[99]["tokens"], np.int64).tolist() == arrays[99]["tokens"]


def test_the_model_trains_on_real_shards_and_books(real_data, book):
    for name in ("text", "tokens-zstd", "tokens-bytes"):
        assert run(book, {"data.path": real_data / "mds" / name}).best.metrics["val/loss"] < 4
    brief = {f"curriculum.{index}.duration": "5k tokens" for index in range(3)} | {"mlflow.enabled": False}
    result = run("books", brief | {"data.path": real_data / "text", "trainer.val_batches": 1})
    assert list(series(result, "val/darwin/perplexity")) == [5, 10, 15]


def test_tokens_are_counted_and_a_stage_changes_the_sequence_length(book):
    stages = [{"duration": "1k tokens"}, {"duration": "2k tokens", "sequence_length": 32, "batch_size": 4}]
    result = run(book, {"trainer.steps": None, "curriculum": stages})

    assert series(result, "train/tokens") == {8: 8 * 8 * 16, 24: 8 * 8 * 16 + 16 * 4 * 32}
    assert result.best.metrics["val/perplexity"] == pytest.approx(math.exp(result.best.metrics["val/loss"]), rel=1e-4)
    assert (
        pq.read_table(f"{result.folder}/metrics.parquet", filters=[("metric", "=", "train/tokens_per_second")]).num_rows
        == 2
    )


def test_a_streamed_run_goes_on_exactly_and_a_new_file_in_the_folder_is_no_change(book, small_blocks):
    Path("shelf").mkdir()
    Path("book.txt").rename("shelf/first.txt")
    overrides = {"data.path": "shelf", "data.files": "first.txt", "data.val": 0.2, "trainer.validate_every": "15 steps"}
    first = run(book, overrides | {"trainer.steps": 15})
    Path("shelf/second.txt").write_text("other")
    longer = run(book, overrides | {"trainer.resume_from": first.folder})
    assert history(first) | history(longer) == history(run(book, overrides))

    Path("shelf/first.txt").write_text("".join(reversed(LINES)))
    with pytest.raises(InputError, match="other data"):
        run(book, overrides | {"trainer.resume_from": first.folder})


def test_documents_train_alike_from_any_format(book):
    pq.write_table(pa.table({"text": LINES}), "whole.parquet")
    assert_same_training(run(book, {"data.path": "whole.parquet"}), run(book, {"data.path": written("a.jsonl")}))


@pytest.mark.slow
def test_a_model_with_a_hugging_face_tokenizer_is_used_and_exported_without_its_files(book):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(LINES, vocab_size=280, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("tokenizer.json")
    result = run(book, {"data.tokenizer_file": "tokenizer.json", "trainer.steps": 80})
    assert trials(result)[0]["parameter_count"] == 280 * 33 + 3312
    assert orchestration.evaluate(result.folder).metrics == result.best.metrics
    Path("tokenizer.json").unlink()

    pd.DataFrame({"text": ["liné 12 abab", "zq!zq?", ""]}).to_parquet("new.parquet")
    orchestration.predict(result.folder, "new.parquet", "out.parquet")
    found = pd.read_parquet("out.parquet").drop(columns="row")
    assert found["loss"][0] < found["loss"][1]
    assert orchestration.evaluate(result.folder, data="book.txt").metrics["data/loss"] < found["loss"][1]
    for out in ("model", "model.onnx"):
        orchestration.export(result.folder, out)
    pd.testing.assert_frame_equal(in_a_fresh_process("model", "pd.read_parquet('new.parquet')"), found)
    tokens = np.array([tokenizer.encode("liné 12 abab").ids])
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"tokens": tokens[:, :-1]})
    assert torch.nn.functional.cross_entropy(torch.tensor(logits[0]), torch.tensor(tokens[0, 1:])) == pytest.approx(
        found["loss"][0], abs=1e-4
    )


def test_the_example_that_needs_no_download_runs():
    brief = {f"curriculum.{index}.duration": "10 steps" for index in range(3)}
    losses = series(run("sums", brief | {"mlflow.enabled": False}), "val/hard/loss")
    assert losses[30] < losses[10]
