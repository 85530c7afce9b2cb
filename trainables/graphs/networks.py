"""The networks. Each gives scores for the graphs or the chosen nodes, and has a module named `embedding`."""

import functools
import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import SettingError
from trainables.graphs.blocks import Block
from trainables.graphs.encoding import Info
from trainables.graphs.layers import Dense, Features, Gat, Gcn, Gin, Sage, drop_out
from trainables.graphs.neighbourhoods import Neighbourhoods, UpToLastHop
from trainables.graphs.own_network import OwnNetwork
from trainables.graphs.settings import NETWORKS, NetworkSettings
from trainables.graphs.structure import Structure

_NORMS = {"none": nn.Identity, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


def build_network(settings: NetworkSettings, info: Info) -> nn.Module:
    outputs = len(info.get("classes", [0]))
    if settings.network not in NETWORKS:
        return OwnNetwork(settings, info, outputs)
    if settings.network == "connectome":
        return Connectome(settings, info, outputs)
    return (NodeNetwork if info["level"] == "node" else GraphNetwork)(settings, info, outputs)


class _Stack(nn.Module):
    def __init__(self, settings: NetworkSettings, info: Info) -> None:
        super().__init__()
        self.settings, self.channels, self.is_weighted = settings, info["channels"], info["is_weighted"]
        widths = [info["features"], *settings.hidden]
        self.width = widths[-1]
        self.layers = nn.ModuleList(self.layer(*pair, settings.heads) for pair in itertools.pairwise(widths))
        self.norms = nn.ModuleList(_NORMS[settings.norm](width) for width in settings.hidden)
        self.embedding = nn.Identity()

    def layer(self, inputs: int, outputs: int, heads: int) -> nn.Module:
        match self.settings.network:
            case "gat":
                return Gat(inputs, outputs, self.channels if self.is_weighted else None, heads)
            case "gin":
                return Gin(inputs, outputs, self.channels, max(outputs, min(inputs, self.width)))
            case "appnp":
                return Dense(inputs, outputs)
        return (Gcn if self.settings.network == "gcn" else Sage)(inputs, outputs, self.channels)

    def hidden(self, graphs: Structure, dropout: float) -> Features:
        is_gat = self.settings.network == "gat"
        x = drop_out(graphs.x if is_gat else graphs.features, self.settings.input_dropout, self.training)
        for index in range(len(self.layers)):
            x = self.activated(index, dropout, x, graphs)
        return x

    def activated(self, index: int, dropout: float, x: Features, graphs: Structure | Block | None = None) -> Tensor:
        activation = F.elu if self.settings.network == "gat" else F.relu
        return F.dropout(activation(self.norms[index](self.layers[index](x, graphs))), dropout, self.training)

    def diffuse(self, start: Tensor, graphs: Structure) -> Tensor:
        """APPNP's personalised PageRank."""
        values = start = start[:, None].expand(-1, self.channels, -1)
        for _ in range(self.settings.hops):
            values = torch.lerp(graphs.smooth(values).to(start.dtype), start, self.settings.teleport)
        return values.mean(1)


class NodeNetwork(_Stack):
    def __init__(self, settings: NetworkSettings, info: Info, outputs: int) -> None:
        super().__init__(settings, info)
        self.output = self.layer(self.width, outputs, heads=1)

    def forward(self, graphs: Structure | Neighbourhoods, nodes: Tensor) -> Tensor:
        if isinstance(graphs, Neighbourhoods):
            embeddings, last_hop = graphs.up_to_last_hop(self, functools.partial(self._up_to_last_hop, graphs))
            if not self.training:
                self.embedding(graphs.of_batch(embeddings))
            return graphs.last_hop(last_hop)
        hidden = self.hidden(graphs, self.settings.dropout)
        if not self.training:
            self.embedding((hidden if isinstance(hidden, Tensor) else graphs.x).index_select(0, nodes))
        scores = self.output(hidden, graphs)
        return (self.diffuse(scores, graphs) if self.settings.network == "appnp" else scores).index_select(0, nodes)

    def _up_to_last_hop(self, near: Neighbourhoods) -> UpToLastHop:
        settings = self.settings
        x = F.dropout(near.x, settings.input_dropout, self.training)
        for index in range(len(self.layers)):
            layer = functools.partial(self.activated, index, settings.dropout)
            x = near.by_node(layer, x) if settings.network == "appnp" else near.hop(functools.partial(layer, x))
        if settings.network != "appnp":
            return x, functools.partial(self.output, x)

        def diffused(values: Tensor, block: Block) -> Tensor:
            return torch.lerp(block.smooth(values).to(start.dtype), block.of_targets(start), settings.teleport)

        values = start = near.by_node(functools.partial(self.output, graphs=None), x)[:, None]
        for _ in range(settings.hops - 1):
            values = near.hop(functools.partial(diffused, values))
        return x, lambda block: diffused(values, block).mean(1)


class GraphNetwork(_Stack):
    def __init__(self, settings: NetworkSettings, info: Info, outputs: int) -> None:
        super().__init__(settings, info)
        self.head = nn.Sequential(nn.Linear(self.width, self.width), nn.ReLU(), nn.Dropout(settings.dropout))
        self.output = nn.Linear(self.width, outputs)

    def forward(self, graphs: Structure) -> Tensor:
        hidden = self.hidden(graphs, dropout=0.0)
        assert isinstance(hidden, Tensor)
        hidden = self.diffuse(hidden, graphs) if self.settings.network == "appnp" else hidden
        return self.output(self.head(self.embedding(graphs.pool(hidden, self.settings.pool))))


class Connectome(nn.Module):
    """Two convolutions give one number for each region. Regions mean the same in every subject, so none is pooled."""

    def __init__(self, settings: NetworkSettings, info: Info, outputs: int) -> None:
        super().__init__()
        if not info["nodes"]:
            raise SettingError("model.network", "is connectome, which needs a matrix for each subject.")
        self.nodes, self.input_dropout, (width, head) = info["nodes"], settings.input_dropout, settings.hidden
        self.first, self.second = Gcn(info["features"], width, info["channels"]), Gcn(width, 1, info["channels"])
        self.norm, self.takes_root = nn.BatchNorm1d(self.nodes), settings.divide_by == "deviation"
        self.embedding = nn.Identity()
        self.head = nn.Sequential(nn.Linear(self.nodes, head), nn.LeakyReLU(), nn.Dropout(settings.dropout))
        self.output = nn.Linear(head, outputs)
        for linear in (module for module in self.modules() if isinstance(module, nn.Linear)):
            nn.init.xavier_normal_(linear.weight)
            if linear.bias is not None:
                nn.init.normal_(linear.bias)

    def forward(self, graphs: Structure) -> Tensor:
        hidden = F.leaky_relu(self.first(F.dropout(graphs.x, self.input_dropout, self.training), graphs))
        hidden = self.norm(hidden.unflatten(0, (-1, self.nodes))).flatten(0, 1)
        regions = F.leaky_relu(self.second(hidden, graphs)).reshape(-1, self.nodes)
        variance = regions.var(1, keepdim=True) + 1e-10
        regions = (regions - regions.mean(1, keepdim=True)) / (variance.sqrt() if self.takes_root else variance)
        return self.output(self.head(self.embedding(regions)))
