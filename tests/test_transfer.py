"""A run that starts from a pretrained model is scored on rows that it hasn't met, and keeps what it has learnt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scans
import torch
from graph_files import molecules, train, write_tu
from support import last_state, run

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

class Tensors(Plain):
    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.tensor(Rows(settings.path).rows))
"""
DATA = {"tabular": {"target": "label"}, "own.py:Plain": {}, "own.py:Tensors": {}}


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
    columns = [torch.tensor([[1.5, 2], [0, 3]]), np.array([True, False]), ["é", None], [7, None]]
    assert hash_rows(2, columns).tolist() == [-7204908784798545033, 7282635875187591764]


def predictions(result, frame):
    frame.to_csv("new.csv", index=False)
    orchestration.predict(result.folder, "new.csv", out := f"{Path(result.folder).name}.parquet")
    return pd.read_parquet(out)


def test_categories_and_classes_keep_their_weights_by_name(table):
    old = table[:250].assign(colour=["red", "green"] * 125)
    new = table[250:].assign(colour=["blue", "red"] * 125).replace({"label": {"a": "d"}})
    first = trained(old)
    before, after = (predictions(result, new.drop(columns="label")) for result in (first, trained(new, first)))
    odds = [(own.probability_b / own.probability_c).tolist() for own in (before, after)]
    assert odds[1] == pytest.approx(odds[0], rel=1e-4)


def test_a_regression_starts_from_the_pretrained_models_own_predictions(table):
    table = table.assign(label=3 * table.x).sort_values("x")
    first = trained(table[:250])
    before, after = (predictions(result, table[["x", "y"]]) for result in (first, trained(table[250:], first)))
    assert after.prediction.tolist() == before.prediction.tolist()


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
