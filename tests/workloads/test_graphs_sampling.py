"""Large graphs: training on sampled neighbours, and scores from all of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from graph_files import citations, experiment, train, write_npz, write_tu
from serving.test_using import predicted
from support import assert_same_training, last_state, run, search, sweep, trials
from training.test_fusion import assert_equal_within_rounding

import orchestration
from orchestration import InputError
from orchestration.data import rules
from trainables.graphs import GraphSettings, neighbourhoods, sampling
from trainables.graphs.blocks import LargeGraph
from trainables.graphs.collection import tidy_edges
from trainables.graphs.neighbourhoods import AllNeighbours, SampledTrees
from trainables.graphs.networks import build_network
from trainables.graphs.settings import NetworkSettings
from trainables.graphs.structure import EdgeList

NETWORKS = ["gcn", "gat", "gin", "sage", "appnp"]
SAMPLED = {"model.neighbours": [3, 2]}
THEIRS = {"network": "torch_geometric.nn.models.GraphSAGE", "args": {"hidden_channels": 8, "num_layers": 2}}


def awkward_graph(nodes, channels):
    """Directed, with loops and negative weights. Node 0 is a hub, and nothing leads to the last two."""
    generator = np.random.default_rng(0)
    everyone = np.arange(nodes)
    edges = np.hstack([generator.integers(0, nodes - 2, (2, 3 * nodes)), [everyone, 0 * everyone], [[3, 4], [3, 4]]])
    edges, weights = tidy_edges(edges, generator.uniform(-0.5, 2, (edges.shape[1], channels)), directed=True)
    x = generator.normal(size=(nodes, 5)).astype(np.float32)
    return {name: torch.tensor(part) for name, part in {"x": x, "edge_index": edges, "edge_weight": weights}.items()}


def network_for(channels=1, **settings):
    torch.manual_seed(0)
    info = {"level": "node", "features": 5, "channels": channels, "is_weighted": True, "classes": list("abc")}
    network = build_network(NetworkSettings(dropout=0, **settings), info)
    for parameter in network.parameters():  # biases start at zero
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_scores_and_embeddings_in_blocks_equal_those_of_the_full_batch(name, channels, monkeypatch):
    monkeypatch.setattr(neighbourhoods, "_EDGES_IN_A_BLOCK", 16)
    monkeypatch.setattr(neighbourhoods, "_VALUES_IN_A_BLOCK", 7 * 256)
    graph, nodes, embeddings = awkward_graph(60, channels), torch.tensor([59, 0, 3, 17, 58, 4]), []
    network = network_for(channels, network=name, hidden=[8, 4], norm="batch").eval()
    network.embedding.register_forward_hook(lambda *call: embeddings.append(call[-1]))

    torch.testing.assert_close(network(AllNeighbours(LargeGraph(graph), nodes), nodes), network(EdgeList(graph), nodes))
    torch.testing.assert_close(*embeddings)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("name", NETWORKS)
def test_trees_with_room_for_all_neighbours_give_the_gradients_of_the_full_batch(name, channels):
    graph, roots = awkward_graph(14, channels), torch.arange(14).flip(0)
    network = network_for(channels, network=name, hidden=[8, 4], hops=3)
    trees = SampledTrees(LargeGraph(graph), roots, roots, [14, 15, 14])

    sampled, full = (network(graphs, roots) for graphs in (trees, EdgeList(graph)))
    gradients = [torch.autograd.grad(scores.square().mean(), list(network.parameters())) for scores in (sampled, full)]
    torch.testing.assert_close((sampled, gradients[0]), (full, gradients[1]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "neighbours"), [({"hidden": []}, [4]), ({"network": "appnp", "hops": 3}, [3, 1, 1])]
)
@torch.no_grad()
def test_a_hubs_sampled_scores_are_right_on_average(settings, neighbours):
    graph, network, hub = awkward_graph(30, 1), network_for(**settings), torch.zeros(20_000, dtype=torch.int64)
    drawn = network(SampledTrees(LargeGraph(graph), hub, torch.arange(len(hub)), neighbours), hub)

    error, standard_error = drawn.mean(0) - network(EdgeList(graph), hub[:1])[0], drawn.std(0) / len(hub) ** 0.5
    assert (error.abs() < 4 * standard_error).all()
    assert standard_error.min() > 1e-4


def test_a_tree_depends_on_its_seed_and_not_on_its_batch():
    graph, roots, seeds = LargeGraph(awkward_graph(60, 1)), torch.tensor([5, 0, 0]), torch.tensor([1, 2, 2**32 - 1])
    leaves = SampledTrees(graph, roots, seeds, [4, 2]).levels[2].view(3, 8)
    assert torch.equal(leaves[2], SampledTrees(graph, roots[2:], seeds[2:], [4, 2]).levels[2])
    assert not torch.equal(leaves[1], leaves[2])


def test_a_large_graph_is_sampled_by_default_unless_its_folder_is_from_before_that(monkeypatch, capsys):
    small = train(write_npz(), {"storage": "small"})
    assert "sampled neighbours" not in "".join(capsys.readouterr())
    monkeypatch.setattr(sampling, "_MOST_NODES_IN_A_FULL_BATCH", 59)
    large = train("graph.npz", {"storage": "large"})
    assert "with sampled neighbours" in "".join(capsys.readouterr())
    refused = train("graph.npz", {"data.sample_neighbours": False})

    assert [last_state(result)["progress"]["step"] for result in (small, large)] == [4, 16]
    assert_same_training(small, refused)
    with rules.following(1):
        assert not sampling.is_sampled(GraphSettings(), "node", {"x": torch.ones(60)})


def test_a_continued_run_equals_an_unbroken_one_and_epochs_draw_anew(monkeypatch):
    longer = SAMPLED | {"trainer.epochs": None, "trainer.steps": 16}
    first = train(write_npz(), longer | {"trainer.steps": 7})  # within an epoch
    continued = train("graph.npz", longer | {"trainer.resume_from": first.folder})
    seeds, usual = [], SampledTrees.__init__
    monkeypatch.setattr(SampledTrees, "__init__", lambda *given: seeds.extend(given[3].tolist()) or usual(*given))
    unbroken = train("graph.npz", longer)

    torch.testing.assert_close(last_state(continued)["model"], last_state(unbroken)["model"], rtol=0, atol=0)
    assert len(set(seeds)) == 4 * 30


@pytest.mark.slow
def test_two_workers_train_as_one_does():
    settings = SAMPLED | {
        "model.dropout": 0,
        "optimizer.name": "SGD",
        "trainer.batch_size": 7,
        "data.weighted_loss": True,
    }
    one = train(write_npz(), settings | {"storage": "one"})
    two = train("graph.npz", settings | {"resources.workers": 2}, local=False)
    assert trials(two)[0]["workers"] == 2
    assert_same_training(one, two, 1e-5)


@pytest.mark.slow
def test_fused_trials_equal_single_ones():
    path, settings = experiment(write_npz()), SAMPLED | search({"optimizer.lr": [0.01, 0.02], "seed": [0, 1]})
    settings |= {"optimizer.name": "SGD", "checkpoint.keep": 9}
    settings |= {"trainer": {"steps": 160, "batch_size": 10, "validate_every": "80 steps"}}
    fused, single = sweep(path, settings | {"search.fuse": 4}), sweep(path, settings | {"storage": "single"})
    assert {trial["cohort_width"] for trial in trials(fused)} == {4}
    assert_equal_within_rounding(fused, single)


@pytest.mark.parametrize("model", [{"hidden": [8]}, THEIRS], ids=["gcn", "own"])
def test_every_split_and_new_data_are_scored_as_the_full_batch_scores_them(model):
    watching = {"inference": {"split": "train", "every": "2 epochs"}, "trainer.validate_every": "4 epochs"}
    sampled = train(write_npz(), {"model": model | {"neighbours": [2, 2]}} | watching)
    frozen = {"model": model, "trainer.pretrained": sampled.folder, "optimizer.lr": 0}
    full = train("graph.npz", frozen | {"trainer.epochs": 1})

    for split in ("train", "val", "test"):
        ours, expected = (orchestration.evaluate(one.folder, split=split).metrics for one in (sampled, full))
        assert ours == pytest.approx(expected, abs=1e-5)
    assert sampled.best.metrics["val/loss"] == pytest.approx(full.best.metrics["val/loss"])
    watched = pd.read_parquet(max(Path(sampled.folder).glob("artifacts/*/predictions/*")))
    np.testing.assert_allclose(
        watched["probability_0"], predicted(full.folder, "graph.npz")["probability_0"][:30], atol=1e-6
    )
    new = write_npz("new.npz", **citations(45, seed=1) | {"y": None})
    pd.testing.assert_frame_equal(predicted(sampled.folder, new), predicted(full.folder, new), atol=1e-6)


def test_regression_with_all_neighbours_in_one_batch_trains_as_the_full_batch_does():
    settings = {"model.dropout": 0, "trainer.batch_size": 30}
    full = train(write_npz(y=citations()["y"] * 1.5 + 1e6), settings)
    assert_same_training(train("graph.npz", settings | {"model.neighbours": 20}), full, 1e-4)


@pytest.mark.parametrize("network", ["sage", "gat", "appnp"])
def test_samples_and_blocks_work_in_bf16(network):
    settings = SAMPLED | {"model.network": network, "model.hops": 2, "trainer.epochs": 2}
    exact, reduced = train(write_npz(), settings), train("graph.npz", settings | {"trainer.precision": "bf16"})
    assert reduced.best.metrics["val/loss"] == pytest.approx(exact.best.metrics["val/loss"], rel=0.05)


def test_the_example_learns_from_samples():
    settings = {"mlflow.enabled": False, "data.sample_neighbours": True, "data.balanced_sampling": True}
    assert run("communities", settings | {"trainer.epochs": 50}).best.metrics["test/accuracy"] > 0.9


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (write_tu, SAMPLED, "is for a task on nodes"),
        (write_npz, {"model.neighbours": [5, 5, 5]}, "has 3 numbers, and the network makes 2 hops"),
        (write_npz, {"model.neighbours": 10, "model.network": "appnp"}, "would draw over 20,000 nodes"),
    ],
)
def test_what_cannot_be_sampled_is_refused(write, settings, message):
    with pytest.raises(InputError, match=message):
        train(write(), settings)


@pytest.mark.parametrize(
    ("model", "message"),
    [(THEIRS, "is needed to sample for a network of your own"), ({"consistency": 1}, "without sampled neighbours")],
)
def test_a_model_that_does_not_suit_sampling_says_so(model, message, capsys):
    assert train(write_npz(), {"model": model, "data.sample_neighbours": True}).best is None
    assert message in "".join(capsys.readouterr())
