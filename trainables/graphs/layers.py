"""Graph layers. Each channel of edge weights has weights of its own, and the channels' results add up.

With one channel, the first three equal PyTorch Geometric's. They are written on `Structure` so that they take
sparse features and dense matrices, fuse, and keep no message for each edge of a large graph.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.graphs.blocks import Block
from trainables.graphs.sparse import Sparse
from trainables.graphs.structure import Structure

Features = Tensor | Sparse


def drop_out(x: Features, rate: float, training: bool) -> Features:
    return (
        replace(x, values=F.dropout(x.values, rate, training))
        if isinstance(x, Sparse)
        else F.dropout(x, rate, training)
    )


def sum_channels(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)


class Dense(nn.Module):
    """Ignores the edges. The others build on it. On a whole graph they project first, since layers mostly narrow."""

    def __init__(self, inputs: int, outputs: int, channels: int = 1) -> None:
        super().__init__()
        self.channels = channels
        self.linear = nn.Linear(inputs, channels * outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def project(self, x: Features) -> Tensor:
        projected = x @ self.linear.weight.T if isinstance(x, Sparse) else self.linear(x)
        return projected.unflatten(1, (self.channels, -1))

    def project_gathered(self, values: Tensor) -> Tensor:
        """From [nodes, channels, inputs] to the sum over the channels, with the bias."""
        weight = self.linear.weight.unflatten(0, (self.channels, -1)).transpose(0, 1).flatten(1)
        return F.linear(values.flatten(1), weight, self.bias)

    def forward(self, x: Features, graphs: Any) -> Tensor:
        return sum_channels(self.project(x)) + self.bias


class Gcn(Dense):
    def __init__(self, inputs: int, outputs: int, channels: int) -> None:
        super().__init__(inputs, outputs, channels)
        nn.init.xavier_uniform_(self.linear.weight)

    def forward(self, x: Any, graphs: Structure | Block) -> Tensor:
        if isinstance(graphs, Block):
            return self.project_gathered(graphs.smooth(x[:, None]))
        return sum_channels(graphs.smooth(self.project(x))) + self.bias


class Sage(Dense):
    def __init__(self, inputs: int, outputs: int, channels: int) -> None:
        super().__init__(inputs, outputs, channels + 1)  # the last is for the node itself

    def forward(self, x: Any, graphs: Structure | Block) -> Tensor:
        degree = torch.where(graphs.degree > 0, graphs.degree, 1)
        if isinstance(graphs, Block):
            x = x[:, None]
            return self.project_gathered(torch.cat([graphs.gather(x) / degree, graphs.of_targets(x)], 1))
        projected = self.project(x)
        return sum_channels(graphs.gather(projected[:, :-1]) / degree) + projected[:, -1] + self.bias


class Gin(Dense):
    def __init__(self, inputs: int, outputs: int, channels: int, width: int) -> None:
        super().__init__(inputs, width, channels)
        self.second = nn.Linear(width, outputs)

    def forward(self, x: Any, graphs: Structure | Block) -> Tensor:
        if isinstance(graphs, Block):
            x = x[:, None]
            return self.second(self.project_gathered(graphs.of_targets(x) + graphs.gather(x)).relu())
        projected = self.project(x)
        return self.second((sum_channels(projected + graphs.gather(projected)) + self.bias).relu())


class Gat(nn.Module):
    """Edge weights are features for the attention."""

    def __init__(self, inputs: int, outputs: int, channels: int | None, heads: int) -> None:
        from torch_geometric.nn import GATConv  # slow to import

        super().__init__()
        self.attention = GATConv(inputs, outputs // heads, heads, add_self_loops=False, edge_dim=channels)

    def forward(self, x: Tensor, graphs: Structure | Block) -> Tensor:
        if isinstance(graphs, Block):
            return self._on_block(x, graphs)
        # The layer's own way of giving each node one loop, of weight 1, can't be traced for ONNX.
        edge_index, weights = graphs.edges
        kept = (edge_index[0] != edge_index[1]).nonzero()[:, 0]
        edge_index = torch.cat([edge_index[:, kept], torch.arange(x.shape[0], device=x.device).expand(2, -1)], 1)
        weights = torch.cat([weights[kept], weights.new_ones(x.shape[0], weights.shape[1])])
        torch._check(edge_index.shape[1] > 0)
        return self.attention(x, edge_index, weights if self.attention.edge_dim else None)

    def _on_block(self, x: Tensor, block: Block) -> Tensor:
        targets, (sources, places, weights) = block.of_targets(x), block.listed(x)
        places = torch.cat([places, torch.arange(len(targets), device=x.device)])
        edge_index = torch.stack([torch.arange(len(places), device=x.device), places])
        weights = F.pad(weights, (0, 0, 0, len(targets)), value=1.0)
        ends = torch.cat([sources, targets]), targets
        return self.attention(ends, edge_index, weights if self.attention.edge_dim else None)
