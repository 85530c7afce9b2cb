"""table_qa as users meet it: its files, its training and its trained models."""

import csv
import json
import os
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from support import as_arguments, command, history, in_a_fresh_process, last_state, result_of, run, series

import orchestration
from orchestration import InputError
from orchestration.data import rules
from trainables.table_qa.data import load
from trainables.table_qa.generation import generate
from trainables.table_qa.programs import readable
from trainables.table_qa.reading import Reader
from trainables.table_qa.settings import QuestionSettings

TRAIN, DEV = "data/random-split-1-train.tsv", "data/random-split-1-dev.tsv"
BRIEF = {
    "data.generate": 100,
    "model.width": 16,
    "trainer": {"steps": 8, "batch_size": 16, "validate_every": "8 steps", "log_every": "4 steps"},
    "mlflow.enabled": False,
}
GUIDED = {"model.consistency": 10, "model.sketches": 3}
HEADER = "id\tutterance\tcontext\ttargetValue\n"
ORIGINAL_TABLE = {
    "name": "t_1_1",
    "row_ents": ["row_0", "row_1"],
    "props": ["r.city-string", "r.pop-string", "r.pop-number", "r.since-date"],
    "kg": {
        "row_0": {"r.city-string": ["oslo"], "r.pop-string": ["700"], "r.pop-number": [700.0]},
        "row_1": {"r.city-string": ["bergen"], "r.pop-number": [290.0], "r.since-date": ["1070-xx-xx"]},
    },
}
ORIGINAL_QUESTION = {
    "id": "nt-1",
    "question": "population of oslo?",
    "context": "t_1_1",
    "tokens": ["population", "of", "oslo", "?"],
    "answer": ["700 souls", "700.0"],
    "entities": [{"value": ["oslo"], "type": "string_list", "token_start": 2, "token_end": 3}],
}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8", newline="")
    return os.path.abspath(name)


def write_raw(root, count):
    """In the layout of WikiTableQuestions, with every fifth table for development."""
    lines = {TRAIN: HEADER, DEV: HEADER}
    for number, (table, asked) in enumerate(generate(count)):
        write(root / (context := f"csv/200-csv/{number}.csv"), "".join(",".join(row) + "\n" for row in table))
        for place, one in enumerate(asked):
            lines[TRAIN if number % 5 else DEV] += (
                f"nt-{number}-{place}\t{one['question']}\t{context}\t{one['answer']}\n"
            )
    for name, text in lines.items():
        write(root / name, text)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_raw(tmp_path_factory.mktemp("raw"), 1000)


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    trainer = {"steps": 100, "batch_size": 32, "validate_every": "100 steps", "log_every": "25 steps"}
    overrides = {"data.path": str(root), "model.width": 48, "optimizer.lr": 6e-3, "trainer": trainer}
    return run(
        "wikitablequestions", overrides | {"storage": str(tmp_path_factory.mktemp("runs")), "mlflow.enabled": False}
    )


@pytest.mark.slow
def test_programs_are_learned_from_answers_and_no_development_question_is_trained_on(root, trained):
    scores, clipped = trained.best.metrics, series(trained, "train/clip_frac")
    assert 0.8 < scores["val/accuracy"] < scores["val/oracle_accuracy"]
    assert clipped[25] > 0.5 > 0.2 > clipped[100]
    first, second = last_state(trained)["actors"]["buffers"]
    assert sorted([*first, *second]) == sorted(pd.read_csv(root / TRAIN, sep="\t")["id"])


@pytest.mark.slow
def test_evaluate_predict_and_the_exports_agree(root, trained):
    recorded, asked = trained.best.metrics, pd.read_csv(root / DEV, sep="\t", dtype=str)
    assert orchestration.evaluate(trained.folder).metrics == recorded
    assert orchestration.evaluate(trained.folder, data=root / DEV).metrics["data/accuracy"] == recorded["val/accuracy"]

    asked.drop(columns="targetValue").to_csv("new.csv", sep=";", index=False)
    orchestration.predict(trained.folder, "new.csv", "out.parquet")
    found = pd.read_parquet("out.parquet")
    assert list(found["id"]) == list(asked["id"])
    assert (found["answer"] == asked["targetValue"]).mean() == pytest.approx(recorded["val/accuracy"])
    assert found["program"][asked["utterance"].str.contains("difference")].str.contains(r"\(diff v").all()

    tables = [(root / name).read_text() for name in asked["context"]]
    pd.DataFrame({"question": asked["utterance"], "table": tables}).to_parquet("new.parquet")
    orchestration.export(trained.folder, "model")
    served = in_a_fresh_process("model", "pd.read_parquet('new.parquet')")
    pd.testing.assert_frame_equal(served.drop(columns="id"), found.drop(columns=["row", "id"]))
    weights = safetensors.torch.load_file(orchestration.export(trained.folder, "model.safetensors").path)
    torch.testing.assert_close(weights, dict(last_state(trained)["model"]), rtol=0, atol=0)
    with pytest.raises(InputError, match="an interpreter runs the program"):
        orchestration.export(trained.folder, "model.onnx")


def test_a_new_questions_own_table_comes_before_one_of_the_same_name_in_the_training_data(trained):
    write("csv/200-csv/0.csv", "ship,votes\nKon|Tiki,90\nFram,20\n")
    write("new.jsonl", json.dumps({"question": "Which ship had the most votes?", "context": "csv/200-csv/0.csv"}))
    orchestration.predict(trained.folder, "new.jsonl", "out.csv")
    [found] = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (found["answer"], found["program"]) == (r"Kon\pTiki", "(argmax all_rows [votes:number]) (hop v0 [ship])")


@pytest.mark.slow
def test_on_ray_with_an_encoder_server_equals_one_process():
    local = run("table_questions", BRIEF | GUIDED)
    served = result_of("run", "table_questions", *as_arguments(BRIEF | GUIDED | {"actors.server": "encoder"}))
    assert min(series(served, "train/server_batch").values()) >= 1
    for metric in ("train/loss", "train/sketch_loss", "val/loss"):
        assert series(served, metric) == pytest.approx(series(local, metric), rel=1e-3)
    assert last_state(served)["actors"]["buffers"] == last_state(local)["actors"]["buffers"]


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one():
    overrides = BRIEF | GUIDED | {"model.parser": "sketch_first"}
    assert "bit-identical" in command("check", "table_questions", *as_arguments(overrides), "--resume").stdout


@pytest.mark.slow
def test_each_option_changes_what_is_learned():
    options = [{}, {"model.method": "mapo"}, {"model.explore_by": "beam"}, *({key: own} for key, own in GUIDED.items())]
    results = [run("table_questions", BRIEF | {"trainer.steps": 16} | option) for option in options]
    assert len({series(result, "val/loss")[16] for result in results}) == len(options)
    assert [bool(last_state(result)["actors"]["cache"]) for result in results] == [False, False, False, True, False]
    sketch_loss = series(results[-1], "train/sketch_loss")
    assert sketch_loss[16] < sketch_loss[4]


def test_categories_get_weights_and_a_share_of_the_tables_is_held_out(root):
    asked = pd.read_csv(root / TRAIN, sep="\t", dtype=str)[:100]
    asked.assign(Category=["real", "made"] * 50).to_parquet("asked.parquet")
    data = {"path": os.path.abspath("asked.parquet"), "tables": str(root)}
    splits, _ = load(QuestionSettings(**data))
    assert (len(splits.train), len(splits.val)) == (80, 20)
    assert not {one.table for one in splits.train} & {one.table for one in splits.val}

    overrides = {key: own for key, own in BRIEF.items() if key != "data.generate"}
    result = run("wikitablequestions", overrides | GUIDED | {"data": data, "actors.psi": {"every": 2}})
    assert history(result, 0)[8, "train/psi/real"] != 0.5
    state = last_state(result)["actors"]
    assert {*state["cache"], *state["buffers"][0], *state["buffers"][1]} <= {one.id for one in splits.train}


def test_the_originals_shards_and_saved_programs_are_read():
    write("set/tables.jsonl", json.dumps(ORIGINAL_TABLE))
    for name, number in (("train_split_shard_90-0", 1), ("train_split_shard_90-1", 2), ("dev_split", 3)):
        own = {"id": f"nt-{number}", "question": "population of oslo" + "?" * number}
        write(f"set/data_split_1/{name}.jsonl", json.dumps(ORIGINAL_QUESTION | own) + "\n")
    right, wrong = (f"( filter_str_contain_any all_rows v4 v0 ) ( hop v5 {column} ) <END>" for column in ("v2", "v0"))
    saved = {"nt-1": [wrong, right, "( hop v9 ) <END>", "( first"], "nt-3": [right]}
    settings = QuestionSettings(path=os.path.abspath("set"), programs=write("saved.json", json.dumps(saved)), search=0)
    splits, prepared = load(settings)
    assert ([one.id for one in splits.train], [one.id for one in splits.val]) == (["nt-1", "nt-2"], ["nt-3"])
    shown = {
        name: [readable(splits.train[0], bytes.fromhex(one)) for one in own] for name, own in prepared.programs.items()
    }
    assert shown == {"nt-1": ['(filter_str_contain_any all_rows ["oslo"] [city]) (hop v0 [pop:number])'], "nt-2": []}

    write("saved.json", json.dumps({"nt-1": [wrong]}))
    with pytest.raises(InputError, match="fit only the files they were made from"):
        load(settings)
    write("set/data_split_2/train_split_shard_90-0.jsonl", json.dumps(ORIGINAL_QUESTION | {"id": "nt-3"}))
    with pytest.raises(InputError, match="should choose one split"):
        load(settings)


def test_the_originals_rows_are_in_the_order_of_their_numbers():
    kg = {f"row_{n}": {"r.town-string": [f"town {n}"], "r.size-number": [float(n * 5 % 12)]} for n in range(12)}
    table = {"name": "t_1_1", "props": ["r.size-number", "r.town-string"], "kg": kg}
    asked = ORIGINAL_QUESTION | {"answer": ["town 11", "town 11"], "entities": []}
    write("set/train_split_shard_90-0.jsonl", json.dumps(asked))
    write("set/dev_split.jsonl", json.dumps(asked | {"id": "nt-2", "question": "the last town?"}))
    saved = {"nt-1": [f"( {end} all_rows ) ( hop v2 v1 ) <END>" for end in ("first", "last")]}
    settings = QuestionSettings(path=os.path.abspath("set"), programs=write("saved.json", json.dumps(saved)), search=0)

    def read(order):
        write("set/tables.jsonl", json.dumps(table | {"row_ents": [f"row_{n}" for n in order]}))
        splits, prepared = load(settings)
        [question] = splits.train
        kept = [readable(question, bytes.fromhex(one)) for one in prepared.programs["nt-1"]]
        return [[value for [value] in column.cells] for column in question.table.columns], kept

    shuffled = [11, 3, 10, 0, 2, 1, 9, 4, 8, 5, 7, 6]
    with rules.following(1):  # for folders of the first release; its warm start mustn't be used again below
        (_, towns), kept = read(shuffled)
    assert (towns, kept) == ([f"town {n}" for n in shuffled], ["(first all_rows) (hop v0 [town])"])
    expected = [[n * 5 % 12 for n in range(12)], [f"town {n}" for n in range(12)]], ["(last all_rows) (hop v0 [town])"]
    assert read(shuffled) == read(range(12)) == expected


def test_test_questions_never_choose_the_checkpoint(tmp_path):
    root = write_raw(tmp_path, 100)
    data = {"path": str(root), "test": str(root / DEV)}
    with pytest.raises(InputError, match="and so has the validation data"):
        load(QuestionSettings(**data))

    def trained():
        overrides = {"data.generate": None, "data": data | {"val": 0.2}, "trainer.validate_every": "4 steps"}
        return run("wikitablequestions", BRIEF | overrides)

    first = trained()
    pd.read_csv(root / DEV, sep="\t").assign(targetValue="nobody").to_csv(root / DEV, sep="\t", index=False)
    second = trained()
    assert first.best.metrics["test/oracle_accuracy"] > second.best.metrics["test/oracle_accuracy"] == 0
    assert (first.best.step, series(first, "val/loss")) == (second.best.step, series(second, "val/loss"))


def test_mml_is_the_default_unless_a_key_of_mapo_is_set():
    def trained(**model):
        result = run("table_questions", BRIEF | {"trainer.steps": 1} | {f"model.{key}": model[key] for key in model})
        return result.folder, last_state(result)["settings"]["model"]["method"]

    mml, mapo = trained(method="mml"), trained(method="mapo")
    assert (trained(), trained(policy_samples=1)) == (mml, mapo)
    # So a folder of the first release, where MAPO was the default, is never carried on with MML.
    assert "model.method" not in json.loads(Path(mapo[0], "manifest.json").read_text())["identity"]["settings"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("csv/1-csv/2.csv", '"Song","Note"\n"\\"Hey\\"","a|b\nc\\\\d"\n'),
        ("csv/1-csv/2.tsv", 'Song\tNote\n"""Hey"""\ta\\pb\\nc\\\\d\n'),
        ("songs.csv", '\ufeffSong;Note\r\n"“Hey”";"a|b\nc\\d"\r\n'),
    ],
)
def test_escapes_and_quotes_are_undone(name, text):
    write(name, text)
    file = write("data/asked.tsv", f'\ufeff{HEADER}\r\nq\t"Hey" is what?\t{name}\ta\\pb\\nc\\\\d|"Hey"\r\n\r\n')
    [question] = Reader().questions(file)
    assert question.text == '"Hey" is what?'
    assert question.answer.accepts([column.cells[0][0] for column in question.table.columns])


def test_questions_as_a_spreadsheet_saves_them():
    write("towns.csv", "town\nOslo\n")
    file = write("asked.tsv", 'Questions\t\t\n\nQuestion\tContext\tAnswer\n"which\ntown?"\ttowns.csv\tOslo\n')
    [question] = Reader().questions(file)
    assert (question.words, question.answer.accepts(["Oslo"])) == (["which", "town"], True)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (TRAIN, HEADER, "has no questions"),
        (TRAIN, HEADER + "a\twho?\tx.csv", "line 2: has 3 cells, and the header 4"),
        (TRAIN, HEADER + "a\twho?\tx.csv\tb", "line 2: there is no table 'x.csv'"),
        (TRAIN, HEADER + "a\t?\tcsv/200-csv/1.csv\tb", "has 0 words"),
        (TRAIN, HEADER + "a\twho?\tcsv/200-csv/1.csv\t", "its 'answer' is empty"),
        (TRAIN, "questoin\tcontext\nwho?\tcsv/200-csv/1.csv", "has no 'question'. Did you mean 'questoin'"),
        (TRAIN, HEADER + "a\twho?\tcsv/200-csv/1.csv\tb\n" * 2, "Two training questions have the id 'a'"),
        (DEV, None, "both in the training data and held out"),
        ("csv/200-csv/0.csv", "a,b\n1\n", "0.csv, row 1: has 1 cells where the header has 2"),
        ("csv/200-csv/0.csv", "a,b\n", "has 0 rows"),
        ("csv/200-csv/0.csv", "a\n" * 10_002, "should have 1 to 10,000"),
        ("csv/200-csv/0.csv", ("a," * 64 + "a\n") * 2, "has 65 columns"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_file_is_named(tmp_path, name, text, expected):
    write_raw(tmp_path, 20)
    write(name, Path(TRAIN).read_text() if text is None else text)
    with pytest.raises(InputError, match=expected):
        load(QuestionSettings(path=str(tmp_path)))


def test_the_warm_start_is_kept_until_a_training_table_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / ".cache"))
    settings = QuestionSettings(path=str(write_raw(tmp_path, 20)))
    before = load(settings)[1]
    [kept] = cache.rglob("*.json")
    written_at = kept.stat().st_mtime_ns
    assert (load(settings)[1], kept.stat().st_mtime_ns) == (before, written_at)
    write("csv/200-csv/1.csv", "a\nb\n")
    assert any(before.programs.values()) and not any(load(settings)[1].programs.values())


@pytest.mark.slow
def test_a_hugging_face_encoder_is_frozen_until_its_step():
    import transformers  # slow to import

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "which", "most", "year"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=8, max_position_embeddings=24, **sizes))
    bert.save_pretrained("bert")
    name = "encoder.embedding.pretrained.embeddings.word_embeddings.weight"
    for step, is_kept in ((8, True), (7, False)):
        overrides = {"model.encoder": os.path.abspath("bert"), "model.tune_after": step, "lr_scheduler": None}
        result = run("table_questions", BRIEF | GUIDED | overrides)
        assert last_state(result)["model"][name].equal(bert.embeddings.word_embeddings.weight) is is_kept
    assert orchestration.evaluate(result.folder).metrics == result.best.metrics


def test_wikitablequestions_is_read_whole():
    folder = Path(os.environ.get("ORCHESTRATION_TEST_DATA", "absent"), "wikitablequestions")
    if not folder.is_absolute() or not folder.exists():
        pytest.skip("set ORCHESTRATION_TEST_DATA to an absolute folder that holds wikitablequestions")
    reader = Reader()
    train, val = (reader.questions(str(folder / name)) for name in (TRAIN, DEV))
    assert (len(train), len(val)) == (11_321, 2_831)
    assert not {one.table for one in train} & {one.table for one in val}
    assert (val[3].text, len(val[3].answer.items)) == ("which players played the same position as ardo kreek?", 2)
