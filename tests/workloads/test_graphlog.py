"""GraphLog's worlds, networks and modes."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
from support import history, in_a_fresh_process, last_state, run, series
from torch.nn import functional as F
from training.test_tasks import assert_same_tasks, last_heads

import orchestration
from orchestration import InputError, Multitask, Splits
from trainables.graphlog import GraphLog
from trainables.graphlog.__main__ import main
from trainables.graphlog.encoding import Encoder
from trainables.graphlog.generation import LABELS, generate, write_worlds
from trainables.graphlog.layers import Attention, Edges, Gcn, Rgcn
from trainables.graphlog.networks import answer
from trainables.graphlog.settings import Generation, NetworkSettings, WorldSettings

SIZES = {"train": 160, "valid": 40, "test": 40}
NAMES, SPLITS = ["rule_0", "rule_2", "rule_10", "rule_54"], ["train", "valid", "test"]
SMALL = {
    "data": {"generate": SIZES, "worlds": 2},
    "model": {"width": 8, "layers": 2},
    "trainer.epochs": 1,
    "mlflow.enabled": False,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_worlds(str(folder := tmp_path_factory.mktemp("worlds")), NAMES, Generation(**SIZES))
    return folder


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    storage = str(tmp_path_factory.mktemp("runs"))
    return run(
        "graphlog",
        SMALL | {"data": {"path": str(root), "worlds": 2}, "model.representation": "gat", "storage": storage},
    )


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def rules_of(world):
    return {(*rule["body"], rule["head"]) for rule in lines(world / "config.json")[0]["rules"]}


def questions(root):
    for world, split in itertools.product(root.glob("*/rule_*"), SPLITS):
        rules = rules_of(world)
        yield from ((rules, split, question) for question in lines(world / f"{split}.jsonl"))


def walks(edges, start, end):
    """The relations along every way from one node to another."""
    if start == end:
        return [()]
    return [(relation, *rest) for u, v, relation in edges if u == start for rest in walks(edges, v, end)]


def test_each_answer_and_no_other_follows_from_the_worlds_rules(root):
    checked = 0
    for rules, _, question in questions(root):
        heads, facts, known = {(a, b): c for a, b, c in rules}, set(map(tuple, question["edges"])), 0
        while known < (known := len(facts)):
            facts |= {(u, w, heads[a, b]) for u, v, a in facts for x, w, b in facts if v == x and (a, b) in heads}
        assert [list(fact) for fact in facts if list(fact[:2]) == question["query"][:2]] == [question["query"]]
        checked += 1
    assert checked == len(NAMES) * sum(SIZES.values())


def test_the_chain_is_the_only_path_and_no_shorter_one_goes_against_the_arrows(root):
    places = Counter()
    for _, _, question in questions(root):
        edges, (source, sink, _), chain = question["edges"], question["query"], question["descriptor"].split(",")
        assert walks(edges, source, sink) == [tuple(chain)]
        reached = {source}
        for _ in chain[1:]:
            reached |= {node for edge in edges if reached & set(edge[:2]) for node in edge[:2]}
        assert sink not in reached
        assert len(edges) >= len(chain) + 4
        places[source, edges[0][0] == source] += 1
    assert max(places.values()) < 0.15 * places.total()


def test_splits_share_no_chain_even_between_worlds_and_rules_overlap(root):
    chains = {split: set() for split in SPLITS}
    for _, split, question in questions(root):
        chains[split].add(question["descriptor"])
    assert all(not first & second for first, second in itertools.combinations(chains.values(), 2))
    assert [min(chain.count(",") + 1 for chain in own) for own in chains.values()] == [2, 3, 3]
    rules = [rules_of(next(root.glob(f"*/{name}"))) for name in NAMES]
    assert [len(rules[0] & own) for own in rules] == [20, 18, 10, 0]


def test_a_world_follows_from_its_seed_and_reads_back_as_it_was_made(root, monkeypatch):
    sizes = [f"--{name}={size}" for name, size in SIZES.items()]
    monkeypatch.setattr("sys.argv", ["graphlog", "new", "--worlds", "rule_54", *sizes])
    main()
    with pytest.raises(SystemExit):  # the folder is in use now
        main()
    assert Path("new/test/rule_54/test.jsonl").read_bytes() == (root / "test/rule_54/test.jsonl").read_bytes()
    assert generate("rule_0", Generation(**SIZES, seed=1)).rules != generate("rule_0", Generation(**SIZES)).rules

    assert list(GraphLog().data(WorldSettings(path=str(root))).tasks) == NAMES[:3]
    read, made = (
        GraphLog().data(WorldSettings(worlds="rule_54", **origin)).tasks["rule_54"]
        for origin in ({"path": str(root)}, {"generate": SIZES})
    )
    parts = ([own.info["world_graph"], *(split.tensors for split in own.present().values())] for own in (read, made))
    torch.testing.assert_close(*parts)


def test_layers_match_their_formulas():
    torch.manual_seed(0)
    nodes, relations = torch.randn(4, 6), torch.randn(3, 6)
    listed = [(0, 1, 2), (2, 1, 0), (3, 1, 1), (1, 2, 2), (0, 2, 1)]
    edges = Edges(*torch.tensor(listed).T)
    incoming = [(u, r) for u, v, r in listed if v == 1]

    attention, gathered = Attention(6, 2, 0, sees_relations=True), 0
    for head, weight in enumerate(attention.project.weight.chunk(2)):
        messages = torch.stack([torch.cat([weight @ nodes[u], relations[r]]) for u, r in incoming])
        as_start, as_end = attention.score_ends[:, head]
        scores = messages @ torch.cat([as_start, attention.score_relation.weight[head]]) + as_end @ weight @ nodes[1]
        gathered += F.leaky_relu(scores, 0.2).softmax(0) @ messages / 2
    torch.testing.assert_close(attention(nodes, edges, relations)[1], gathered)

    rgcn = Rgcn(6, 1)
    sent = sum(nodes[u] @ (relations[r, :, None, None] * rgcn.bases[0]).sum(0) for u, r in incoming)
    torch.testing.assert_close(rgcn(nodes, edges, relations)[1], sent + rgcn.roots[0](nodes[1]))

    gcn, adjacency = Gcn(6, 1), (2 * torch.eye(4)).index_put((edges.end, edges.start), torch.tensor(1.0))
    scale = adjacency.sum(1).rsqrt()
    torch.testing.assert_close(gcn(nodes, edges), gcn.layers[0](scale[:, None] * adjacency * scale @ nodes))


@pytest.mark.parametrize("representation", ["param", "gcn", "gat"])
@pytest.mark.parametrize(("composition", "nodes"), [("egat", "marked"), ("rgcn", "marked"), ("egat", "random")])
def test_an_answer_is_repeatable_and_owes_nothing_to_its_batch(root, representation, composition, nodes):
    settings = NetworkSettings(representation=representation, composition=composition, nodes=nodes, dropout=0.3)
    trainable, encoder, world = GraphLog(), Encoder(LABELS), root / "train/rule_0"
    data = Splits(None, info={"classes": LABELS})
    data.info["world_graph"] = encoder.world_graph("", lines(world / "meta_graph.jsonl")[0])
    model = Multitask(trainable.model(settings, data))
    model.set_task("rule_0", trainable.head(settings, data))
    records = [("", question) for question in lines(world / "test.jsonl")[:6]]

    trainable.loss(model, encoder.questions(records).tensors).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    together = answer(model.eval(), *encoder.questions(records).tensors[:2])
    alone = [answer(model, *encoder.questions([record]).tensors[:2]) for record in records]
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-4, atol=1e-4)


def test_a_supervised_run_answers_chains_that_it_has_not_seen():
    data = {"worlds": "rule_0", "generate": {"train": 3200, "valid": 100, "test": 200, "longest": 4, "noise": 2}}
    metrics = run("graphlog", SMALL | {"data": data, "model": {"layers": 4}, "trainer.epochs": 2}).best.metrics
    world = generate("rule_0", Generation(**data["generate"])).splits
    train, test = (Counter(question["query"][2] for question in world[split]) for split in ("train", "test"))
    assert metrics["test/majority"] == test[train.most_common(1)[0][0]] / 200
    assert metrics["test/accuracy"] > 0.6 > 2 * metrics["test/majority"]


@pytest.mark.parametrize("per_world", ["composition", "representation", "nothing"])
@pytest.mark.parametrize("order", ["rotation", "sequence"])
@pytest.mark.slow
def test_each_mode_keeps_its_part_for_each_world(per_world, order):
    overrides = {"model.per_world": per_world, "tasks.order": order, "trainer.epochs": None, "trainer.steps": 10}
    result = run("graphlog", SMALL | overrides | {"model.representation": "gcn", "data.weighted_loss": True})
    first, second = (head["model"] for head in last_heads(result).values())
    assert {name.partition(".")[0] for name in first} == {per_world} - {"nothing"}
    shared = {name.partition(".")[0] for name in last_state(result)["model"]}
    assert shared == {"composition", "representation"} - {per_world}
    assert any(not first[name].equal(second[name]) for name in first) == (per_world != "nothing")
    assert list(series(result, "val/forgetting")) == [5, 10] * (order == "sequence")


def test_files_train_as_the_generator_does_and_a_new_world_adapts(root, trained):
    again = run("graphlog", SMALL | {"data.worlds": NAMES[:2], "model.representation": "gat"})
    assert_same_tasks(again, trained)

    start = {"pretrained": trained.folder, "validate_first": True, "epochs": 1, "batch_size": 32}
    adapt = {"data": {"path": str(root), "worlds": "rule_54"}, "model.representation": "gat", "tasks.freeze": "shared"}
    adapted = run("graphlog", SMALL | adapt | {f"trainer.{key}": value for key, value in start.items()})
    assert history(adapted, 0)[5, "val/rule_54/loss"] < history(adapted, 0)[0, "val/rule_54/loss"]
    assert all(map(torch.equal, last_state(adapted)["model"].values(), last_state(trained)["model"].values()))


@pytest.mark.slow
def test_evaluate_predict_and_every_export_agree(root, trained):
    file, recorded = root / "train/rule_2/test.jsonl", trained.best.metrics
    assert orchestration.evaluate(trained.folder, split="test").metrics.items() <= recorded.items()
    scored = orchestration.evaluate(trained.folder, data=file, task="rule_2").metrics
    assert scored["data/loss"] == recorded["test/rule_2/loss"]

    unlabelled = [json.dumps({"edges": one["edges"], "query": one["query"][:2]}) for one in lines(file)]
    Path("new.jsonl").write_text("\r\n\r\n".join(unlabelled), "utf-8-sig")
    orchestration.predict(trained.folder, "new.jsonl", "out.parquet")
    found = pd.read_parquet("out.parquet").drop(columns="row")
    right = found["rule_2_prediction"] == [one["query"][2] for one in lines(file)]
    assert right.mean() == recorded["test/rule_2/accuracy"]

    pd.DataFrame({"graph": unlabelled}).to_parquet("new.parquet")
    orchestration.export(trained.folder, "model")
    pd.testing.assert_frame_equal(in_a_fresh_process("model", "pd.read_parquet('new.parquet')"), found)
    weights = safetensors.torch.load_file(orchestration.export(trained.folder, "model.safetensors").path)
    assert weights["heads.rule_2.composition.nodes.marks"].equal(
        last_heads(trained)["rule_2"]["model"]["composition.nodes.marks"]
    )
    graph = onnxruntime.InferenceSession(orchestration.export(trained.folder, "model.onnx", task="rule_2").path)
    edges, query, _ = Encoder(LABELS).questions(("", one) for one in lines(file)).tensors
    [probabilities] = graph.run(["probabilities"], {"edges": edges.long().numpy(), "query": query.numpy()})
    np.testing.assert_allclose(probabilities, found.filter(like="rule_2_probability"), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("rule_0/valid.jsonl", '\n{"edges": [[0, 1', r"valid.jsonl, line 2: isn't valid JSON"),
        ("rule_0/valid.jsonl", '{"edges": [[0, 1, "R_1+"]]}', r"no relation 'R_1\+'. Did you mean 'R_1_\+'"),
        ("rule_0/valid.jsonl", '{"edges": [[0, 1]]}', "an edge should be like"),
        ("rule_0/valid.jsonl", '{"edges": [[0, 1, "R_1_+"]], "query": [0, 1]}', 'should have a "query"'),
        ("rule_0/valid.jsonl", '{"edges": [[0, 1, "R_1_+"]], "query": [0, 7, "R_1_+"]}', "node 7 is in no edge"),
        ("rule_0/valid.jsonl", json.dumps({"edges": [[0, 1, "R_1_+"]] * 1001}), "more than 1,000 edges"),
        ("rule_0/valid.jsonl", "", "has no graphs"),
        ("rule_0/test.jsonl", None, "There is no file .*rule_0/test.jsonl"),
        ("rule_0/meta_graph.jsonl", None, "needs a meta_graph.jsonl"),
        ("label2id.json", '{"a": 0, "b": 2}', "should number the relations from 0"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named(root, file, text, expected):
    path = shutil.copytree(root, Path("copy")) / "train" / file
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(InputError, match=expected):
        run("graphlog", SMALL | {"data": {"path": "copy", "worlds": 1}, "model.representation": "gcn"})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"data.worlds": "rule_1, rule2"}, "Did you mean 'rule_2'"),
        ({"data.worlds": 52}, "there are 51"),
        ({"data.val": 0.2}, "each world has its own splits"),
        ({"replicates.folds": 3}, "each world has its own splits"),
        ({"data.path": "."}, "both path and generate"),
    ],
)
def test_unsound_settings_are_refused(overrides, expected):
    with pytest.raises(InputError, match=expected):
        run("graphlog", SMALL | overrides)
