"""Message passing on a flat list of edges, from an edge's start to its end."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SLOPE = 0.2


class Edges(NamedTuple):
    start: Tensor
    end: Tensor
    relation: Tensor

    def with_loops(self, nodes: int, relation: int = 0) -> Edges:
        loops = torch.arange(nodes, device=self.start.device)
        more = (loops, loops, torch.full_like(loops, relation))
        return Edges(*(torch.cat(parts) for parts in zip(self, more, strict=True)))


def summed(values: Tensor, into: Tensor, rows: int) -> Tensor:
    total = values.new_zeros(rows, values.shape[1])
    if torch.compiler.is_exporting():  # index_add becomes ScatterND, whose threads race on repeated rows
        return total.scatter_add(0, into[:, None].expand_as(values), values)
    return total.index_add_(0, into, values)


def softmax_by_node(scores: Tensor, node: Tensor, nodes: int) -> Tensor:
    lowest = scores.new_full((nodes, scores.shape[1]), -torch.inf)
    highest = lowest.scatter_reduce(0, node[:, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - highest.index_select(0, node)).exp()
    return weights / summed(weights, node, nodes).index_select(0, node)


class Attention(nn.Module):
    """The mean over heads of what a node gathers: its neighbours, and beside them their edges' relations if given."""

    def __init__(self, width: int, heads: int, dropout: float, sees_relations: bool) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.project = nn.Linear(width, heads * width, bias=False)
        nn.init.xavier_uniform_(self.project.weight)
        self.score_ends = nn.Parameter(nn.init.xavier_uniform_(torch.empty(2 * heads, width)).view(2, heads, width))
        self.score_relation = nn.Linear(width, heads, bias=False) if sees_relations else None

    def forward(self, nodes: Tensor, edges: Edges, relations: Tensor | None) -> Tensor:
        count = nodes.shape[0]
        # a . (W x) as (a W) . x, which spares a product for every node, head and feature
        scorers = torch.einsum("ehd,hdk->ehk", self.score_ends, self.project.weight.unflatten(0, (self.heads, -1)))
        as_start, as_end = (F.linear(nodes, scorer) for scorer in scorers)
        scores = as_start.index_select(0, edges.start) + as_end.index_select(0, edges.end)
        if self.score_relation:
            scores = scores + self.score_relation(relations).index_select(0, edges.relation)
        weights = softmax_by_node(F.leaky_relu(scores, _SLOPE), edges.end, count)
        weights = F.dropout(weights, self.dropout, self.training) / self.heads
        sent = self.project(nodes).index_select(0, edges.start).unflatten(1, (self.heads, -1))
        messages = (weights[:, :, None] * sent).sum(1)
        if relations is not None:
            along = weights.sum(1, keepdim=True) * relations.index_select(0, edges.relation)
            messages = torch.cat([messages, along], 1)
        return summed(messages, edges.end, count)


class GatedAttention(nn.Module):
    """Layers of attention, with one GRU for all of them. With relations, this is E-GAT."""

    def __init__(self, width: int, layers: int, heads: int, dropout: float, sees_relations: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Attention(width, heads, dropout, sees_relations) for _ in range(layers))
        self.update = nn.GRUCell(width * (1 + sees_relations), width)
        self.biases = nn.Parameter(torch.zeros(layers, width)) if sees_relations else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, nodes: Tensor, edges: Edges, relations: Tensor | None = None) -> Tensor:
        edges = edges.with_loops(nodes.shape[0], 0 if relations is None else len(relations))
        relations = None if relations is None else F.pad(relations, (0, 0, 0, 1))  # a loop's is zero
        for number, layer in enumerate(self.layers):
            nodes = self.dropout(F.elu(nodes) if number else nodes)
            nodes = self.update(layer(nodes, edges, relations), nodes)
            if self.biases is not None:
                nodes = nodes + self.biases[number]
        return nodes


class Gcn(nn.Module):
    """With symmetric normalisation, and loops of weight 2."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, nodes: Tensor, edges: Edges) -> Tensor:
        scale = (2 + summed(nodes.new_ones(len(edges.end), 1), edges.end, len(nodes))).rsqrt()
        for number, layer in enumerate(self.layers):
            sent = scale * (nodes.relu() if number else nodes)
            nodes = layer(scale * (2 * sent + summed(sent.index_select(0, edges.start), edges.end, len(nodes))))
        return nodes


class Rgcn(nn.Module):
    """A relation's vector mixes a basis of matrices into the one that its edges apply."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.bases = nn.Parameter(torch.randn(layers, width, width, width) / width)
        self.roots = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, nodes: Tensor, edges: Edges, relations: Tensor) -> Tensor:
        kinds, width = relations.shape
        chosen = edges.start * kinds + edges.relation
        for number, (basis, root) in enumerate(zip(self.bases, self.roots, strict=True)):
            nodes = nodes.relu() if number else nodes
            by_every_relation = nodes @ torch.einsum("rk,kio->iro", relations, basis).flatten(1)
            messages = by_every_relation.view(-1, width).index_select(0, chosen)
            nodes = root(nodes) + summed(messages, edges.end, nodes.shape[0])
        return nodes
