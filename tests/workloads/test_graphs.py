"""Graph networks: their arithmetic, their training, and their use afterwards."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from graph_files import brains, citations, experiment, molecules, train, write_npz, write_subjects, write_tu
from serving.test_using import in_a_fresh_process, predicted
from sklearn.metrics import accuracy_score, log_loss, mean_absolute_error
from support import assert_same_training, history, last_state, run, search, sweep, trials
from torch.nn import functional as F
from training.test_fusion import assert_equal_within_rounding

import orchestration
from orchestration import InputError, Named
from trainables.graphs.layers import Gat, Gcn, Gin, Sage
from trainables.graphs.losses import Loss
from trainables.graphs.structure import Compressed, EdgeList, Matrices, WholeGraph

WRITERS = {"nodes": write_npz, "molecules": write_tu, "subjects": write_subjects}
OWN = """
import torch
from torch import nn

class FromMatrices(nn.Module):
    def __init__(self, in_channels, out_channels, num_nodes, width):
        super().__init__()
        self.first, self.last = nn.Linear(in_channels, width), nn.Linear(num_nodes * width, out_channels)

    def forward(self, x, adj):
        hidden = (adj[:, 0] @ self.first(x)).flatten(1)
        return self.last(hidden), hidden

class FromData(nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, data):
        return super().forward(data.x)

class Doubled(nn.CrossEntropyLoss):
    def forward(self, scores, target):
        return 2 * super().forward(scores, target)
"""


def structures(matrices, x):
    target, source = matrices.abs().sum(0).T.nonzero().T
    graph = {"x": x, "edge_index": torch.stack([source, target]), "edge_weight": matrices[:, source, target].T}
    return EdgeList(graph), Compressed(WholeGraph(graph)), Matrices({"x": x, "matrices": matrices[None]})


def with_gradient(output, weight):
    return output, torch.autograd.grad(output.square().sum(), weight)[0]


@pytest.mark.parametrize("kind", ["gcn", "sage", "gin", "gat"])
def test_layers_equal_pytorch_geometrics_on_lists_compressed_rows_and_matrices(kind):
    from torch_geometric import nn as geometric

    torch.manual_seed(0)
    x, matrix = (torch.rand(12, 30) < 0.07) * torch.rand(12, 30), (torch.rand(1, 12, 12) < 0.3).float()
    matrix[:, :, 5] = 0  # the graph is directed, has some loops, and has a node that nothing leads to
    views = structures(matrix * torch.rand(12, 12) if kind in ("gcn", "gat") else matrix, x)
    edge_index, weights = views[0].edges
    if kind == "gat":
        ours, theirs = Gat(30, 4, 1, 2), geometric.GATConv(30, 2, 2, edge_dim=1, fill_value=1.0)
        theirs.load_state_dict(ours.attention.state_dict())
        torch.testing.assert_close([ours(x, view) for view in views], [theirs(x, edge_index, weights)] * 3)
        return
    if kind == "gcn":
        ours, theirs = Gcn(30, 4, 1), geometric.GCNConv(30, 4)
        theirs.lin.weight = ours.linear.weight
        expected = theirs(x, edge_index, weights[:, 0])
    elif kind == "sage":
        ours, theirs = Sage(30, 4, 1), geometric.SAGEConv(30, 4, bias=False)
        tied = dict(zip(("lin_l.weight", "lin_r.weight"), ours.linear.weight.chunk(2), strict=True))
        expected = torch.func.functional_call(theirs, tied, (x, edge_index))
    else:
        ours = Gin(30, 4, 1, 8)
        expected = geometric.GINConv(torch.nn.Sequential(ours.linear, torch.nn.ReLU(), ours.second))(x, edge_index)

    expected = with_gradient(expected, ours.linear.weight)
    assert not torch.is_tensor(views[1].features)
    for view in views:
        torch.testing.assert_close(with_gradient(ours(view.features, view), ours.linear.weight), expected)


def test_each_channel_has_its_own_weights_and_negative_edges_stay_finite():
    torch.manual_seed(0)
    x, matrices, layer = torch.randn(7, 3), torch.randn(2, 7, 7), Gcn(3, 4, 2)
    scales = matrices.abs().sum(1).rsqrt()
    normalised = scales[:, :, None] * matrices.mT * scales[:, None]
    expected = (normalised @ x @ layer.linear.weight.view(2, 4, 3).mT).sum(0)
    for view in structures(matrices, x):
        torch.testing.assert_close(layer(x, view), expected)


def test_the_connectome_model_follows_its_formula():
    settings = {"model": {"network": "connectome"}, "data.weights": "shift", "data.node_features": "constant"}
    result = train(write_subjects(), settings | {"data.channels": "*_cov_*", "inference.embeddings": "embedding"})
    weights = last_state(result)["model"]
    found = pd.read_parquet(max(Path(result.folder).glob("artifacts/*/predictions/*"))).iloc[0]

    matrix = torch.tensor({str(name): own for name, own, _ in brains()}[found["id"]][0]).float() + 1
    smooth = matrix / matrix.sum(0).sqrt() / matrix.sum(0).sqrt()[:, None]
    hidden = F.leaky_relu(smooth @ torch.ones(6, 1) @ weights["first.linear.weight"].T + weights["first.bias"])
    norm = (weights[f"norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
    hidden = F.batch_norm(hidden[None], *norm)[0]
    regions = F.leaky_relu(smooth @ hidden @ weights["second.linear.weight"].T + weights["second.bias"])[:, 0]
    regions = (regions - regions.mean()) / (regions.var() + 1e-10)
    torch.testing.assert_close(torch.tensor(found["embedding"]), regions, rtol=1e-2, atol=1e-2)
    assert (weights["first.linear.weight"].shape, weights["head.0.weight"].shape) == ((40, 1), (50, 6))


@pytest.mark.parametrize("network", ["gcn", "gat", "gin", "sage", "appnp"])
@pytest.mark.parametrize("data", ["nodes", "subjects"])
@pytest.mark.slow
def test_every_network_learns(data, network):
    settings = {"model": {"network": network, "hidden": [16], "dropout": 0}, "objective": "train/loss"}
    result = train(WRITERS[data](), settings | {"trainer.epochs": 30, "trainer.validate_every": "10 epochs"})
    assert result.best.metrics["train/loss"] < 0.45


@pytest.mark.parametrize(
    ("data", "model"),
    [
        ("nodes", {"input_dropout": 0.2}),
        ("nodes", {"network": "appnp", "hops": 2, "consistency": 1}),
        ("molecules", {"network": "gin"}),
        ("subjects", {"network": "sage"}),
    ],
)
@pytest.mark.slow
def test_fused_trials_equal_single_ones(data, model):
    path = experiment(WRITERS[data]())
    space = {"optimizer.lr": [0.01, 0.02]} | ({} if data == "molecules" else {"seed": [0, 1]})
    settings = search(space) | {"model": {"hidden": [8]} | model, "optimizer.name": "SGD", "checkpoint.keep": 9}
    settings |= {"trainer": {"steps": 160 if data == "nodes" else 12, "batch_size": 8, "validate_every": "80 steps"}}
    fused, single = sweep(path, settings | {"search.fuse": 4}), sweep(path, settings | {"storage": "single"})

    assert {trial["cohort_width"] for trial in trials(fused)} == {2 ** len(space)}
    assert_equal_within_rounding(fused, single)


@pytest.mark.slow
def test_two_workers_train_on_batches_of_graphs_as_one_does():
    settings = {"model": {"network": "gin", "dropout": 0}, "data.weighted_loss": True, "trainer.batch_size": 7}
    settings |= {"optimizer.name": "SGD", "data.test": 0.1, "inference.embeddings": "embedding"}
    one = train(write_tu(graphs=molecules(41)), settings | {"storage": "one"})
    two = train("tu", settings | {"resources.workers": 2}, local=False)

    assert trials(two)[0]["workers"] == 2
    assert_same_training(one, two, 1e-4)
    first, second = (pd.read_parquet(max(Path(r.folder).glob("artifacts/*/predictions/*"))) for r in (one, two))
    assert first["id"].tolist() == second["id"].tolist()
    np.testing.assert_allclose(np.stack(first["embedding"]), np.stack(second["embedding"]), atol=1e-4)


def test_a_continued_run_equals_an_unbroken_one():
    settings = {"model.input_dropout": 0.3}
    first, unbroken = train(write_npz(), settings), train("graph.npz", settings | {"trainer.epochs": 8})
    continued = train("graph.npz", settings | {"trainer.epochs": 8, "trainer.resume_from": first.folder})
    torch.testing.assert_close(last_state(continued)["model"], last_state(unbroken)["model"], rtol=0, atol=0)


def test_consistency_adds_the_distance_to_sharpened_predictions_to_the_training_loss_only():
    still = {"model.dropout": 0, "optimizer.lr": 0}
    plain, consistent = train(write_npz(), still), train("graph.npz", still | {"model.consistency": 3})
    chances = predicted(plain.folder, "graph.npz").filter(like="probability").to_numpy()
    distance = np.square(chances - chances**2 / (chances**2).sum(1, keepdims=True)).sum(1).mean()

    added = {name: history(consistent, 0)[4, name] - history(plain, 0)[4, name] for name in ("train/loss", "val/loss")}
    assert added == pytest.approx({"train/loss": 3 * distance, "val/loss": 0}, rel=1e-3)


@pytest.mark.parametrize("settings", [{}, {"model.consistency": 1}, {"model.neighbours": 3}], ids=str)
def test_labels_outside_the_training_split_do_not_reach_the_weights(settings):
    y = citations()["y"]
    other = write_npz("other.npz", y=np.append(y[:30], y[:29:-1]))
    first, second = train(write_npz(), settings), train(other, settings)
    torch.testing.assert_close(last_state(first)["model"], last_state(second)["model"], rtol=0, atol=0)
    assert first.best.metrics["val/loss"] != second.best.metrics["val/loss"]


def test_losses_get_the_form_that_they_take():
    scores, target = torch.randn(9, 3, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 3
    one_hot, penalty, classes = F.one_hot(target).float(), torch.tensor([0.6, 0.3, 0.1]), {"classes": list("abc")}
    for chosen, weights, expected in [
        ({"name": "NLLLoss"}, penalty, F.cross_entropy(scores, target, penalty)),
        ({"name": "CrossEntropyLoss", "weight": penalty.tolist()}, None, F.cross_entropy(scores, target, penalty)),
        ({"name": "BCEWithLogitsLoss"}, None, F.binary_cross_entropy_with_logits(scores, one_hot)),
        ({"name": "bce"}, None, F.binary_cross_entropy_with_logits(scores, one_hot)),
        ({"name": "torch.nn.SmoothL1Loss", "beta": 0.5}, None, F.smooth_l1_loss(scores, one_hot, beta=0.5)),
    ]:
        torch.testing.assert_close(Loss(Named(**chosen), classes, weights)(scores, target)[0], expected)
    numbers = {"target_fit": {"mean": 5.0, "scale": 2.0}}
    found = Loss(Named(name="L1Loss"), numbers, None)(scores[:, :1], target)[0]
    torch.testing.assert_close(found, F.l1_loss(scores[:, 0], (target - 5) / 2))
    with pytest.raises(InputError, match="is for classes"):
        Loss(Named(name="BCELoss"), numbers, None)


def test_a_network_and_a_loss_of_ones_own_are_named_by_path():
    Path("nets.py").write_text(OWN)
    dense = {"model": {"network": "nets.py:FromMatrices", "args": {"width": 5}}, "inference.embeddings": "embedding"}
    result = train(write_subjects(), dense)
    assert len(pd.read_parquet(max(Path(result.folder).glob("artifacts/*/predictions/*")))["embedding"][0]) == 30

    pooled = train(write_tu(), {"model": {"network": "nets.py:FromData", "loss": "nets.py:Doubled"}})
    assert pooled.best.metrics["val/loss"] == pytest.approx(2 * pooled.best.metrics["val/nll"])
    with pytest.raises(InputError, match="missing a required argument: 'width'"):
        train("subjects", dense | {"model.args": {}})
    Path("nets.py").unlink()
    assert len(predicted(result.folder, "subjects")) == 16

    theirs = {"network": "torch_geometric.nn.models.GCN", "args": {"hidden_channels": 8, "num_layers": 2}}
    weighted, plain = (train(path, {"model": theirs}) for path in (write_npz(), write_npz("b.npz", edge_weight=None)))
    assert last_state(weighted)["model"]["network.convs.1.lin.weight"].shape == (3, 8)
    assert history(weighted) != history(plain)


def test_pretrained_weights_go_from_seven_classes_to_three_with_a_fresh_optimizer(capsys):
    source = train(write_npz("seven.npz", **citations(70, 7)))
    before = torch.load(source.best.checkpoint, weights_only=True)
    capsys.readouterr()
    frozen = {"trainer.pretrained": source.folder, "optimizer.groups": [{"match": "layers", "lr": 0}]}
    state = last_state(train(write_npz(), frozen | {"trainer.epochs": 1}))

    said = "".join(capsys.readouterr())
    assert "loaded: layers.0.bias; layers.0.linear.weight" in said
    assert "other shape: output.bias [7], not [3]; output.linear.weight [7, 8], not [3, 8]" in said
    assert torch.equal(state["model"]["layers.0.linear.weight"], before["model"]["layers.0.linear.weight"])
    assert {int(own["step"]) for own in state["optimizers"]["main"]["state"].values()} == {1}
    torch.testing.assert_close(torch.load(source.best.checkpoint, weights_only=True)["model"], before["model"])
    with pytest.raises(InputError, match="none of its 4 tensors fits"):
        train("graph.npz", frozen | {"model.hidden": [5]})


def in_onnx(folder, **inputs):
    session = onnxruntime.InferenceSession(orchestration.export(folder, format="onnx", out="model.onnx").path)
    return session.run(None, inputs)[-1]


@pytest.mark.parametrize("network", ["gcn", "gat"])
@pytest.mark.slow
def test_a_node_model_predicts_scores_and_serves_another_graph(network):
    result, new = train(write_npz(), {"model.network": network}), citations(45, seed=1)
    assert orchestration.evaluate(result.folder).metrics["val/loss"] == pytest.approx(result.best.metrics["val/loss"])
    Path("graph.npz").unlink()
    found = predicted(result.folder, write_npz("new.npz", **new | {"y": None}))
    chances = found.filter(like="probability").to_numpy()

    assert found["id"].tolist() == list(range(45))
    scored = orchestration.evaluate(result.folder, data=write_npz("labelled.npz", **new)).metrics
    assert scored["data/accuracy"] == pytest.approx(accuracy_score(new["y"], found["prediction"]))
    assert scored["data/loss"] == pytest.approx(log_loss(new["y"], chances), abs=1e-5)
    edges, weights = np.hstack([new["edge_index"], new["edge_index"][::-1]]), np.tile(new["edge_weight"], 2)[:, None]
    ours = in_onnx(result.folder, x=new["x"], edge_index=edges, edge_weight=weights.astype(np.float32))
    np.testing.assert_allclose(ours, chances, atol=1e-5)
    with pytest.raises(InputError, match="has 39 numbers for each node, and the model takes 40"):
        predicted(result.folder, write_npz("narrow.npz", x=citations()["x"][:, 1:]))


@pytest.mark.slow
def test_a_regression_on_molecules_keeps_its_scale_and_its_atoms_meaning_everywhere():
    settings = {"data.target": "graph_attributes", "model": {"network": "gin", "pool": "sum", "dropout": 0}}
    result = train(write_tu(), settings | {"trainer.epochs": 80, "optimizer.lr": 0.003, "objective": "val/mae"})
    everything = predicted(result.folder, "tu")["prediction"]
    error = mean_absolute_error(np.loadtxt("tu/TOY_graph_attributes.txt"), everything)
    assert orchestration.evaluate(result.folder, data="tu").metrics["data/mae"] == pytest.approx(error, abs=1e-4)
    assert error < 0.5

    chosen = {row: graph for row, graph in enumerate(molecules()) if graph["atoms"].min() > 0}
    expected, graphs = everything[list(chosen)], list(chosen.values())
    np.testing.assert_allclose(predicted(result.folder, write_tu("some", graphs))["prediction"], expected, atol=1e-4)
    request = [{"categories": [[str(n)] for n in g["atoms"]], "edge_index": g["bonds"].T.tolist()} for g in graphs]
    served = in_a_fresh_process(orchestration.export(result.folder, out="model").path, f"pd.DataFrame({request})")
    np.testing.assert_allclose(served["prediction"], expected, atol=1e-4)
    sizes = np.array([len(graph["atoms"]) for graph in graphs])
    inputs = {
        "categories": np.concatenate([graph["atoms"] for graph in graphs])[:, None],
        "edge_index": np.vstack([g["bonds"] + n for g, n in zip(graphs, sizes.cumsum() - sizes, strict=True)]).T,
        "batch": np.repeat(np.arange(len(sizes)), sizes),
    }
    np.testing.assert_allclose(in_onnx(result.folder, **inputs, sizes=sizes), expected, atol=1e-3)


@pytest.mark.slow
def test_a_connectome_model_predicts_a_lone_new_subject_and_exports():
    result = train(write_subjects(), {"model": {"network": "connectome"}, "data.weights": "shift"})
    everyone = predicted(result.folder, "subjects").set_index("id")
    shutil.copytree("subjects/50004", "new/patient")
    shutil.rmtree("subjects")

    [lone] = predicted(result.folder, "new").to_dict("records")
    assert (lone["id"], lone["prediction"]) == ("patient", everyone["prediction"]["50004"])
    assert lone["probability_2"] == pytest.approx(everyone["probability_2"]["50004"], abs=1e-4)
    matrices = np.stack([own for _, own, _ in brains()]).astype(np.float32)
    np.testing.assert_allclose(in_onnx(result.folder, matrices=matrices)[:, 1], everyone["probability_2"], atol=1e-3)

    from safetensors.torch import load_file

    weights = load_file(orchestration.export(result.folder, format="safetensors", out="model.safetensors").path)
    torch.testing.assert_close(weights, dict(torch.load(result.best.checkpoint, weights_only=True)["model"]))
    np.savetxt("new/patient/dos_cov_matrix.txt", np.eye(7))
    with pytest.raises(InputError, match=r"patient: .* is 7 x 7, and should be 6 x 6"):
        predicted(result.folder, "new")


def test_the_example_needs_no_download_and_its_edges_help():
    result = run("communities", {"mlflow.enabled": False})
    alone = run("communities", {"mlflow.enabled": False, "model.network": "appnp", "model.teleport": 1})
    assert result.best.metrics["test/accuracy"] > 0.9 > 0.75 > alone.best.metrics["test/accuracy"]


@pytest.mark.parametrize(
    ("name", "folder", "least"),
    [("cora", "cora", 0.75), ("mutag", "mutag", 0.7), ("connectomes", "mouse_connectomes", 0.5)],
)
@pytest.mark.slow
def test_the_shipped_files_read_their_data(name, folder, least):
    path = Path(os.environ.get("ORCHESTRATION_TEST_DATA", "absent"), folder)
    if not path.is_absolute() or not path.exists():
        pytest.skip(f"set ORCHESTRATION_TEST_DATA to an absolute folder that holds {folder}")
    short = {"replicates": {}, "trainer.epochs": {"cora": 200, "mutag": 30, "connectomes": 15}[name]}
    result = run(name, short | {"data.path": str(path), "mlflow.enabled": False})
    info = last_state(result)["info"]
    assert (len(info["classes"]), info["features"]) == {"cora": (7, 1433), "mutag": (2, 7), "connectomes": (4, 332)}[
        name
    ]
    assert result.best.metrics["val/accuracy"] >= least
