"""A network of the user's own. It gets what its arguments ask for, by PyTorch Geometric's names."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from orchestration import SettingError, resolve
from trainables.graphs.encoding import Info
from trainables.graphs.neighbourhoods import Neighbourhoods
from trainables.graphs.settings import NetworkSettings
from trainables.graphs.structure import Matrices, Structure

_KEY = "model.network"


def _as_data(graphs: Structure) -> Any:
    from torch_geometric.data import Data  # slow to import

    edge_index, weights = graphs.edges
    return Data(graphs.x, edge_index, weights, edge_weight=weights[:, 0], batch=graphs.owners)


def _adjacency(graphs: Structure) -> Tensor:
    if not isinstance(graphs, Matrices):
        raise SettingError(_KEY, "takes adj, which needs a matrix for each subject. Take edge_index.")
    return graphs.matrices.squeeze(1)


_INPUTS: dict[str, Callable[[Structure], Any]] = {
    "x": lambda graphs: graphs.x,
    "edge_index": lambda graphs: graphs.edges[0],
    "edge_weight": lambda graphs: graphs.edges[1][:, 0],
    "edge_attr": lambda graphs: graphs.edges[1],
    "batch": lambda graphs: graphs.owners,
    "adj": _adjacency,
    "data": _as_data,
}


class OwnNetwork(nn.Module):
    def __init__(self, settings: NetworkSettings, info: Info, outputs: int) -> None:
        super().__init__()
        factory = resolve(_KEY, settings.network)
        sizes = {"in_channels": info["features"], "out_channels": outputs, "num_nodes": info["nodes"]}
        sizes |= {"edge_dim": info["channels"], "dropout": settings.dropout}
        signature = inspect.signature(factory)
        arguments = {name: size for name, size in sizes.items() if name in signature.parameters} | settings.args
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise SettingError("model.args", f"don't suit {settings.network}{signature}: {error}.") from None
        self.network = factory(**arguments)
        if not isinstance(self.network, nn.Module):
            raise SettingError(_KEY, f"should make an nn.Module, not a {type(self.network).__name__}.")
        self.embedding, self.pool, self.outputs = nn.Identity(), settings.pool, outputs

        self.inputs = []
        for name, parameter in inspect.signature(self.network.forward).parameters.items():
            is_needed = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if is_needed and name not in _INPUTS:
                raise SettingError(
                    _KEY, f"its forward() takes '{name}'. Name its arguments from: {', '.join(_INPUTS)}."
                )
            if name in _INPUTS and (is_needed or info["is_weighted"] or name not in ("edge_weight", "edge_attr")):
                self.inputs.append(name)
        if (
            info["channels"] > 1
            and not {"edge_attr", "adj", "data"} & set(self.inputs)
            and "edge_weight" in self.inputs
        ):
            raise SettingError(_KEY, f"takes one edge_weight, and the data has {info['channels']}. Take edge_attr.")

    def forward(self, graphs: Structure | Neighbourhoods, nodes: Tensor | None = None) -> Tensor:
        if isinstance(graphs, Neighbourhoods):
            graphs, nodes = graphs.as_edge_list()
        given = {name: _INPUTS[name](graphs) for name in self.inputs}
        if "adj" in given and "x" in given:
            given["x"] = given["x"].unflatten(0, (-1, given["adj"].shape[-1]))
        returned = self.network(**given)
        scores, *embeddings = (
            self._by_example(part, graphs, nodes) for part in (returned[:2] if type(returned) is tuple else [returned])
        )
        if scores.shape[1:] != (self.outputs,):
            raise SettingError(_KEY, f"gives {list(scores.shape[1:])} scores each, and should give {self.outputs}.")
        self.embedding(embeddings[0] if embeddings else scores)
        return scores

    def _by_example(self, values: Tensor, graphs: Structure, nodes: Tensor | None) -> Tensor:
        values = values[:, None] if values.dim() == 1 else values.flatten(0, -2)
        if nodes is not None:
            return values.index_select(0, nodes)
        return graphs.pool(values, self.pool) if values.shape[0] == graphs.x.shape[0] else values
