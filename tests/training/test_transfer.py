"""A run that starts from a pretrained model is scored on rows that it hasn't met, and keeps what it has learnt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scans
import tokenizers
import torch
from graph_files import molecules, train, write_tu
from support import last_state, run, search, series, sweep, trials

import orchestration
from orchestration import InputError
from orchestration.data.row_hashes import hash_rows

OWN = """
import pandas as pd, torch
import orchestration as o
from pathlib import Path

class Rows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.rows = pd.read_csv(path)[["x", "y"]].values.tolist()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return (torch.tensor(self.rows[row]),)

class Plain(o.Trainable):
    class Data(o.DataSettings):
        path: Path

    def data(self, settings):
        return Rows(settings.path)

    def model(self, settings, data):
        return torch.nn.Linear(2, 1)

    def loss(self, model, batch):
        return model(batch[0]).square().mean()

class Wrapper(torch.utils.data.Dataset):
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, row):
        return self.base[row]

class Nested(Plain):
    def data(self, settings):
        samples = [(torch.tensor(row), 0) for row in Rows(settings.path).rows]
        return Wrapper(torch.utils.data.ConcatDataset([samples[:9], samples[9:]]))

class Tensors(Plain):
    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.tensor(Rows(settings.path).rows))
"""
DATA = {"tabular": {"target": "label"}, "own.py:Plain": {}, "own.py:Nested": {}, "own.py:Tensors": {}}


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(500, 2)).round(4), columns=["x", "y"])
    Path("own.py").write_text(OWN)
    return frame.assign(label=generator.choice(["a", "b", "c"], 500))


def trained(frame, start=None, trainable="tabular", **changes):
    frame.to_csv(path := f"{len(list(Path().glob('*.csv')))}.csv", index=False)
    settings = {"trainable": trainable, "data": DATA[trainable] | {"path": path}, "mlflow": {"enabled": False}}
    trainer = {"epochs": 1, "pretrained": start and start.folder}
    Path("e.yaml").write_text(json.dumps(settings | {"trainer": trainer, "optimizer": {"lr": 0 if start else 0.05}}))
    return run("e.yaml", {key.replace("__", "."): value for key, value in changes.items()})


def held_out(result, split="val"):
    return set(pd.read_parquet(f"{result.folder}/splits.parquet").query("split == @split").row)


@pytest.mark.parametrize("trainable", DATA)
@pytest.mark.slow
def test_data_that_has_grown_is_scored_on_what_the_model_has_not_met(table, trainable):
    first = trained(table[:400], None, trainable, data__test=0.2)
    second = trained(table, first, trainable, data__test=0.2)
    new = set(range(400, 500))
    assert held_out(second, "test") <= new | held_out(first, "test")
    assert held_out(second) <= new | held_out(first, "test") | held_out(first)
    assert (len(held_out(second)), len(held_out(second, "test"))) == (100, 100)

    more = {"trainer.pretrained": None, "trainer.resume_from": second.folder, "trainer.epochs": 2, "data.test": 0.2}
    shutil.rmtree(first.folder)
    assert held_out(run("e.yaml", more)) == held_out(second)
    assert orchestration.evaluate(second.folder, split="val").metrics["val/loss"] == second.best.metrics["val/loss"]


def test_rows_are_remembered_along_a_chain_of_models_and_for_another_target(table):
    first = trained(table[:300])
    second = trained(table[300:], first)
    third = trained(table.assign(label=table.label[::-1].values), second)
    assert held_out(third) == held_out(first) | {300 + row for row in held_out(second)}


@pytest.mark.parametrize("change", [{"x": "X"}, {"x": "renamed"}, {"spare": "added"}])
def test_rows_are_known_though_columns_are_renamed_or_added(table, change):
    first = trained(table[:400])
    grown = table.assign(spare=table.x**2) if "spare" in change else table
    assert held_out(trained(grown.rename(columns=change), first)) <= held_out(first) | set(range(400, 500))


def test_a_sweeps_winner_is_known_by_its_own_split(table):
    trained(table)
    first = sweep("e.yaml", search(space := {"data.split_seed": [5, 6], "optimizer.lr": [0.05]}))
    for trial in trials(first):
        own = trained(table, data__split_seed=trial["data.split_seed"])
        second = trained(table, trainer__pretrained=f"{first.folder}/{trial['last_checkpoint']}")
        assert held_out(second) == held_out(own)
    joined = sweep("e.yaml", {"trainer.pretrained": None} | search(space, start_from=first.folder))
    winner = trained(table, data__split_seed=joined.best.params["data.split_seed"])
    assert held_out(trained(table, joined)) == held_out(winner)


def test_columns_of_any_type_can_be_hashed():
    values = pd.Series([1.0, 2, 1])
    frame = pd.DataFrame({"cut": pd.cut(values, 2), "period": pd.to_datetime(values, unit="D").dt.to_period("D")})
    for column in [*pa.table(frame).columns, pa.array([[1], [], [1]]), np.array(["a", "b", "a"], "T")]:
        first, second, third = hash_rows(3, [column])
        assert first == third != second


def test_new_rows_of_a_subject_that_the_model_knows_stay_in_training(table):
    table = table.assign(subject=np.arange(500) % 50)
    first = trained(table[:400], data__group="subject")
    second = trained(table, first, data__group="subject", data__split_seed=1)
    assert set(table.subject[list(held_out(second))]) == set(table.subject[list(held_out(first))])


def test_scores_on_known_rows_are_refused_unless_the_weights_come_alone(table):
    first = trained(table)
    for change in ({"replicates__folds": 3}, {"data__val": 0.5}, {"data__test": 0.1}):
        with pytest.raises(InputError, match="would score it on rows that it knows"):
            trained(table, first, **change)
    weights = orchestration.export(first.folder, "w.safetensors").path
    assert len(held_out(trained(table, trainer__pretrained=weights, data__val=0.5))) == 250


def test_other_data_splits_as_without_the_model_though_its_rows_repeat_by_chance(table):
    table = table.round()
    first = trained(table[:250])
    assert held_out(trained(table[250:], first)) == held_out(trained(table[250:]))


def test_images_and_graphs_are_known_by_their_contents():
    scans.value_set([0, 1] * 5)
    first = run(*scans.experiment())
    scans.value_set([0, 1] * 7)
    second = run(*scans.experiment(trainer__pretrained=first.folder))
    assert held_out(second) <= held_out(first) | set(range(10, 14))

    first = train(write_tu())
    assert held_out(train("tu", {"trainer.pretrained": first.folder, "data.split_seed": 1})) == held_out(first)
    other = write_tu("other", molecules(seed=1))
    assert held_out(train(other, {"trainer.pretrained": first.folder})) == held_out(train(other))


def test_stored_hashes_stay_the_same():
    columns = [torch.tensor([[1.5, 2], [0, 3]]), np.array([True, False]), ["é", None], pa.array([7, None])]
    assert hash_rows(2, columns).tolist() == [-7204908784798545033, 7282635875187591764]


def predictions(result, frame):
    frame.to_csv("new.csv", index=False)
    orchestration.predict(result.folder, "new.csv", out := f"{Path(result.folder).name}.parquet")
    return pd.read_parquet(out)


# Of an average over several members, the odds of two classes change with the third.
@pytest.mark.parametrize("network", [{"model__network": "mlp"}, {"model__members": 1}])
def test_categories_and_classes_keep_their_weights_by_name(table, network):
    old = table[:250].assign(colour=["red", "green"] * 125)
    new = table[250:].assign(colour=["blue", "red"] * 125).replace({"label": {"a": "d"}})
    first = trained(old, **network)
    second = trained(new, first, **network)
    before, after = (predictions(result, new.drop(columns="label")) for result in (first, second))
    odds = [(own.probability_b / own.probability_c).tolist() for own in (before, after)]
    assert odds[1] == pytest.approx(odds[0], rel=1e-4)


def test_a_regression_starts_from_the_pretrained_models_own_predictions(table):
    table = table.assign(label=3 * table.x).sort_values("x")
    first = trained(table[:250])
    before, after = (predictions(result, table[["x", "y"]]) for result in (first, trained(table[250:], first)))
    assert after.prediction.tolist() == pytest.approx(before.prediction.tolist(), abs=1e-5)


def test_words_keep_their_embeddings_on_other_questions():
    def trained_on(word, trainer):
        rows = [(f"what is the {word} score?", f"name,score\np,{n}\n", n) for n in range(20)]
        pd.DataFrame(rows, columns=["question", "table", "answer"]).to_csv("questions.csv", index=False)
        settings = {"trainable": "table_qa", "data": {"path": "questions.csv", "search": 1}, "model": {"width": 8}}
        Path("e.yaml").write_text(json.dumps(settings | {"trainer": trainer, "optimizer": {"lr": 0}}))
        result = run("e.yaml", {"mlflow.enabled": False, "seed": len(word)})
        state = last_state(result)
        words = state["info"]["vocabulary"]
        return result, dict(
            zip(words, state["model"]["encoder.embedding.embedding.weight"][-len(words) :].tolist(), strict=True)
        )

    first, before = trained_on("top", {"steps": 1})
    _, after = trained_on("best", {"steps": 1, "pretrained": first.folder})
    assert before.items() < after.items()


@pytest.mark.parametrize(("exported", "network"), [(False, {"model__network": "mlp"}), (True, {"model__members": 1})])
def test_heads_keep_their_classes_and_their_scale(table, exported, network, capsys):
    table, targets = table.assign(price=3 * table.x).sort_values("x"), {"data__target": ["label", "price"]} | network
    first = trained(table[:250], **targets)
    start = orchestration.export(first.folder, "w.safetensors").path if exported else first.folder
    second = trained(table[250:].replace({"label": {"a": "d"}}), first, trainer__pretrained=start, **targets)
    before, after = (predictions(result, table[["x", "y"]]) for result in (first, second))

    assert after.price_prediction.tolist() == pytest.approx(before.price_prediction.tolist(), abs=1e-5)
    odds = [(own.label_probability_b / own.label_probability_c).tolist() for own in (before, after)]
    assert odds[1] == pytest.approx(odds[0], rel=1e-4)
    assert "The weights of the heads label; price fit whole." in capsys.readouterr().out
    with pytest.raises(InputError, match="would keep random weights: those of other are new"):
        trained(
            table.assign(other=table.label),
            first,
            data__target=["other"],
            data__drop=["label", "price"],
            tasks__freeze="heads",
            **network,
        )


@pytest.mark.parametrize("model", [{}, {"model.network": "gin", "model.hidden": [2, 16]}])
def test_graphs_keep_their_scale_categories_and_classes(model):
    def nodes(folder, seed, atoms, youngest):
        generator = np.random.default_rng(seed)
        frame = pd.DataFrame(
            {"id": range(90), "atom": atoms * (90 // len(atoms)), "age": generator.uniform(youngest, 99, 90)}
        )
        Path(folder).mkdir()
        frame.assign(label=generator.choice(["p", "q"], 90)).to_csv(f"{folder}/nodes.csv", index=False)
        Path(folder, "edges.csv").write_text("source,target\n0,1\n")
        return folder

    first = train(nodes("old", 0, ["C", "N", "O"], 0), model | {"data.classes": ["q", "p"]})
    second = train(
        nodes("new", 1, ["N", "O", "S"], 60),
        model | {"trainer.pretrained": first.folder, "optimizer.lr": 0},
    )
    nodes("common", 2, ["N", "O"], 0)
    before, after = (orchestration.evaluate(own.folder, data="common").metrics["data/loss"] for own in (first, second))
    assert after == pytest.approx(before, rel=1e-5)


def test_images_keep_their_channels_brightness_and_classes():
    def manifest(first, header):
        rows = []
        for number in range(first, first + 6):
            image, mask = scans.scan(number, (16, 16))
            own = {"Channel_0": image // (1 + first), "Channel_1": 255 - image, "Label": mask}
            rows.append([scans.save(f"{name}/{number}.png", own[name]) for name in header])
        scans.write_manifest("train.csv", rows, header)

    manifest(0, ["Channel_0", "Channel_1", "Label"])
    first = run(*scans.experiment(data__classes=[0, 2, 1]))
    manifest(6, ["Channel_1", "Channel_0", "Label"])
    second = run(*scans.experiment(trainer__pretrained=first.folder, optimizer__lr=0))
    before, after = (orchestration.evaluate(own.folder, data="train.csv").metrics for own in (first, second))
    assert after == pytest.approx(before, rel=1e-5)


def test_tokens_keep_their_weights_under_another_numbering():
    def trained_with(words, **trainer):
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<eos>")
        )
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save("words.json")
        data = {"path": "text.txt", "tokenizer_file": "words.json", "sequence_length": 4}
        settings = {"trainable": "language_model", "data": data, "model": {"width": 8, "layers": 1}}
        Path("e.yaml").write_text(json.dumps(settings | {"trainer": {"steps": 5} | trainer}))
        return run("e.yaml", {"mlflow.enabled": False})

    Path("text.txt").write_text("a b c a\n" * 100)
    first = trained_with(["<eos>", "a", "b", "c"])
    second = trained_with(["c", "a", "<eos>", "b"], pretrained=first.folder, validate_first=True)
    assert series(second, "val/loss")[0] == pytest.approx(first.best.metrics["val/loss"])
