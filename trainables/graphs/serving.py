"""What an exported model takes: a row for each graph under MLflow, and tensors in ONNX."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from orchestration import Graph, InputError
from trainables.graphs import encoding
from trainables.graphs.collection import Collection, from_arrays
from trainables.graphs.encoding import Info
from trainables.graphs.losses import Loss
from trainables.graphs.structure import structure_of

_GRID = pa.list_(pa.list_(pa.float64()))


def request_schema(info: Info) -> pa.Schema:
    kinds = {"x": _GRID} if info["numbers"] else {}
    kinds |= {"categories": pa.list_(pa.list_(pa.string()))} if info["categories"] else {}
    if info["nodes"]:
        kinds["matrices"] = pa.list_(_GRID)
    else:
        kinds |= {} if kinds else {"num_nodes": pa.int64()}
        kinds["edge_index"] = pa.list_(pa.list_(pa.int64()))
        kinds |= {"edge_weight": _GRID} if info["is_weighted"] else {}
    return pa.schema(pa.field(name, kind, nullable=False) for name, kind in kinds.items())


def from_request(table: pa.Table, info: Info) -> Collection:
    graphs = table.to_pylist()
    for graph in graphs if info["categories"] else ():
        graph["num_nodes"] = len(graph["categories"])
    found = from_arrays(graphs, "The input", info["level"])
    if names := list(info["categories"]):
        cells = [node for graph in graphs for node in graph["categories"]]
        if len(cells) != found.sizes.sum() or any(len(node) != len(names) for node in cells):
            raise InputError(f"The input: categories should have a row for each node, with {', '.join(names)}.")
        found.categories = {
            name: pa.chunked_array([column]) for name, column in zip(names, np.array(cells).T, strict=True)
        }
    return found


class _FromRawTensors(nn.Module):
    def __init__(self, network: nn.Module, loss: Loss, info: Info) -> None:
        super().__init__()
        self.network, self.loss, self.info = network, loss, info

    def forward(self, **raw: Any) -> dict[str, Tensor]:
        info = self.info
        if info["nodes"]:
            nodes = raw["matrices"].shape[0] * info["nodes"]
            raw |= {name: raw[name].flatten(0, 1) for name in ("x", "categories") if name in raw}
        else:
            nodes = next(raw[name] for name in ("x", "categories", "batch") if name in raw).shape[0]
            raw.setdefault("edge_weight", torch.ones(raw["edge_index"].shape[1], 1))
        batch = raw | encoding.unscaled(raw, nodes, info)
        batch["x"] = encoding.scaled(batch["x"], raw.get("categories"), info)
        chosen = [torch.arange(nodes)] if info["level"] == "node" else []
        prediction = self.loss.prediction(self.network(structure_of(batch), *chosen))
        if self.loss.classes:
            return {"prediction": prediction.argmax(1), "probabilities": prediction}
        return {"prediction": prediction}


def onnx_graph(network: nn.Module, loss: Loss, info: Info) -> Graph:
    generator, size = torch.Generator().manual_seed(0), info["nodes"]
    shape = (3, size) if size else (7,)
    inputs: dict[str, Tensor] = {}
    if info["numbers"]:
        inputs["x"] = info["mean"] + info["scale"] * torch.rand(*shape, info["numbers"], generator=generator)
    if info["categories"]:
        inputs["categories"] = torch.zeros(*shape, len(info["categories"]), dtype=torch.int64)
    if size:
        inputs["matrices"] = torch.rand(3, info["channels"], size, size, generator=generator)
        return Graph(_FromRawTensors(network, loss, info), inputs, {name: {0: "graphs"} for name in inputs})
    if info["level"] == "graph" or not inputs:
        inputs["batch"] = torch.tensor([0, 0, 0, 1, 1, 2, 2])
    varying = {name: {0: "nodes"} for name in inputs} | {"edge_index": {1: "edges"}}
    inputs["edge_index"] = torch.tensor([[0, 1, 1, 2, 3, 4, 5, 6], [1, 0, 2, 1, 4, 3, 6, 5]])
    if info["is_weighted"]:
        inputs["edge_weight"], varying["edge_weight"] = (
            torch.rand(8, info["channels"], generator=generator),
            {0: "edges"},
        )
    if info["level"] == "graph":
        inputs["sizes"], varying["sizes"] = torch.tensor([3, 2, 2]), {0: "graphs"}
    return Graph(_FromRawTensors(network, loss, info), inputs, varying)
