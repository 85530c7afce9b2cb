"""Every workload against every feature. docs/features.md shows the table."""

import re
from pathlib import Path

import graph_files
import numpy as np
import pandas as pd
import pytest
import scans
from pretrained import DISTILGPT2, MINILM, pretrained
from support import REPOSITORY, command

import orchestration

pytestmark = pytest.mark.slow


def table(**targets):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"size": generator.normal(size=300), "soil": generator.choice(["sand", "clay"], 300)})
    frame.assign(kind=np.where(frame["size"] > 0, "iris", "rose"), height=2 * frame["size"]).to_csv(
        "t.csv", index=False
    )
    Path("t.yaml").write_text("trainable: tabular\ndata: {path: t.csv}\nmodel: {dropout: 0}\n")
    return "t.yaml", {f"data.{key}": value for key, value in targets.items()}, None


def own_model():
    np.save("images.npy", np.ones((5, 1, 8, 8), np.float32))
    return "own_model", {"model.dropout": 0}, "images.npy"


def graphs():
    return graph_files.experiment(graph_files.write_tu()), {"model.dropout": 0}, None


def imaging():
    scans.segmentation_set()
    return *scans.experiment(), None


def language_model():
    Path("books").mkdir()
    for number, name in enumerate(("grimm", "austen", "darwin")):
        Path(f"books/{name}.txt").write_text("".join(f"{name} line {row * number}\n" for row in range(1500)))
    Path("lines.txt").write_text("grimm line\nausten\n")
    stages = {f"curriculum.{index}.duration": "2 steps" for index in range(3)}
    return "books", stages | {"data.path": "books", "model.width": 12, "model.layers": 1}, "lines.txt"


def tiny(name, kind, **sizes):
    """A folder with a real tokenizer, and a model of random weights without dropout."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(pretrained(name), **sizes)
    getattr(transformers, kind).from_config(config).save_pretrained("tiny")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("tiny")
    rows = {"text": [f"{row} is {'very ' * (row % 3)}nice" for row in range(40)], "label": ["even", "odd"] * 20}
    pd.DataFrame(rows).to_csv("t.csv", index=False)


def answers():
    tiny(DISTILGPT2, "AutoModelForCausalLM", n_embd=8, n_head=2, n_layer=1, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    data = "{path: t.csv, prompt: text, answer: label, answer_tokens: 2}"
    Path("t.yaml").write_text(f"trainable: language_model\ndata: {data}\nmodel: {{name: ./tiny, lora: true}}\n")
    return "t.yaml", {}, None


def text_classifier():
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    tiny(MINILM, "AutoModel", **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    Path("t.yaml").write_text("trainable: text_classifier\ndata: {path: t.csv}\nmodel: {name: ./tiny}\n")
    return "t.yaml", {}, None


def graphlog():
    Path("graph.jsonl").write_text('{"edges": [[0, 1, "R_1_+"], [1, 2, "R_2_+"]], "query": [0, 2]}\n')
    sizes = {"train": 100, "valid": 20, "test": 20}
    return (
        "graphlog",
        {"data.generate": sizes, "data.worlds": 2, "model.layers": 2, "tasks.turn": "1 step"},
        "graph.jsonl",
    )


def balance():
    np.save("states.npy", np.zeros((5, 4), np.float32))
    return "balance", {}, "states.npy"


def table_qa():
    Path("questions.csv").write_text('question,table\nhow many teams are there?,"team,wins\nReds,3\nBlues,4"\n')
    return "table_questions", {"data.generate": 100, "model.width": 16, "trainer.batch_size": 8}, "questions.csv"


WORKLOADS = {
    "your own model": own_model,
    "`tabular`": lambda: table(target="kind"),
    "`tabular`, several targets": lambda: table(target=["kind", "height"]),
    "`graphs`": graphs,
    "`imaging`": imaging,
    "`language_model`, with a curriculum": language_model,
    "`language_model`, with answers and LoRA": answers,
    "`text_classifier`": text_classifier,
    "`graphlog`": graphlog,
    "actors (`balance`)": balance,
    "`table_qa`": table_qa,
}


def documented(workload):
    """The refusals of a row of the manual's table, each with words of its reason."""
    page = (REPOSITORY / "docs/features.md").read_text()
    row = re.search(rf"^\| {re.escape(workload)} \|(.*)\|$", page, re.MULTILINE)[1]
    return dict(re.findall(r"([a-z][\w ]+): \"(.*?)\"", row))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_feature_works_or_is_refused_as_the_manual_says(workload):
    experiment, overrides, data = WORKLOADS[workload]()
    cells = list(orchestration.check_all(experiment, overrides, data=data))

    refusals = documented(workload)
    print(*cells, sep="\n")
    assert len(cells) == 12
    for feature, outcome, detail in cells:
        assert outcome == ("refused" if feature in refusals else "works"), f"{feature}: {detail}"
        assert refusals.get(feature, "") in detail


def test_a_trainable_that_forgets_state_fails_from_the_command_line(toy):
    printed = command("check", toy, "trainable=project/forgetful.py:Counting", "--all", status=1).stdout

    assert re.search(r"kill and resume +failed: It differs", printed)
    assert re.search(r"predict +not tried", printed)
    assert not Path("runs").exists()
