"""A batch's graphs as a layer sees them, whether they are edge lists, dense matrices or one large graph.

Values that go along edges have the shape [nodes, channels, width].
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainables.graphs.sparse import Pattern, Sparse

Batch = dict[str, Any]
_SPARSE_BELOW = 0.1  # the share of features that aren't zero


class Structure(ABC):
    def __init__(self, batch: Batch) -> None:
        self.parts = batch
        self.x: Tensor = batch["x"]
        self.features: Tensor | Sparse = self.x

    @abstractmethod
    def gather(self, values: Tensor) -> Tensor:
        """For each node, the weighted sum over the edges into it."""

    @property
    @abstractmethod
    def degree(self) -> Tensor:
        """The sum of those edges' absolute weights, since correlations may be negative."""

    @property
    @abstractmethod
    def lacks_loop(self) -> Tensor:
        """1 where a node has no edge to itself."""

    @property
    @abstractmethod
    def edges(self) -> tuple[Tensor, Tensor]:
        """PyTorch Geometric's `edge_index`, and weights of the shape [edges, channels]."""

    @property
    @abstractmethod
    def owners(self) -> Tensor:
        """Each node's graph."""

    @abstractmethod
    def pool(self, values: Tensor, how: str) -> Tensor:
        """From a row for each node to a row for each graph."""

    def smooth(self, values: Tensor) -> Tensor:
        """Kipf and Welling's D^-1/2 A D^-1/2, with a loop added where a node has none."""
        values = values * self.scale
        return torch.addcmul(self.gather(values), values, self.lacks_loop) * self.scale

    @cached_property
    def scale(self) -> Tensor:
        return (self.degree + self.lacks_loop).rsqrt()


class EdgeList(Structure):
    def gather(self, values: Tensor) -> Tensor:
        edge_index, weights = self.edges
        return self._into_targets(values.index_select(0, edge_index[0]) * weights[:, :, None])

    @cached_property
    def degree(self) -> Tensor:
        return self._into_targets(self.edges[1].abs()[:, :, None])

    @cached_property
    def lacks_loop(self) -> Tensor:
        edge_index, weights = self.edges
        loops = weights.abs() * (edge_index[0] == edge_index[1])[:, None]
        return (self._into_targets(loops[:, :, None]) == 0).float()

    @property
    def edges(self) -> tuple[Tensor, Tensor]:
        return self.parts["edge_index"], self.parts["edge_weight"]

    @property
    def owners(self) -> Tensor:
        return self.parts["batch"] if "batch" in self.parts else self.x.new_zeros(self.x.shape[0], dtype=torch.int64)

    def pool(self, values: Tensor, how: str) -> Tensor:
        sizes, places = self.parts["sizes"], self.owners[:, None].expand_as(values)
        if how == "max":
            return values.new_full((sizes.shape[0], values.shape[1]), -torch.inf).scatter_reduce(
                0, places, values, "amax"
            )
        sums = values.new_zeros(sizes.shape[0], values.shape[1]).scatter_add(0, places, values)
        return sums / sizes[:, None] if how == "mean" else sums

    def _into_targets(self, messages: Tensor) -> Tensor:
        targets = self.edges[0][1][:, None, None].expand_as(messages)
        return messages.new_zeros(self.x.shape[0], *messages.shape[1:]).scatter_add(0, targets, messages)


class Matrices(Structure):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.matrices: Tensor = batch["matrices"]
        self.size = self.matrices.shape[-1]

    def gather(self, values: Tensor) -> Tensor:
        by_channel = values.unflatten(0, (-1, self.size)).permute(0, 2, 3, 1)
        return (by_channel @ self.matrices).permute(0, 3, 1, 2).flatten(0, 1)

    @cached_property
    def degree(self) -> Tensor:
        return self._by_node(self.matrices.abs().sum(2))

    @cached_property
    def lacks_loop(self) -> Tensor:
        return self._by_node((self.matrices.flatten(2)[:, :, :: self.size + 1] == 0).float())

    @cached_property
    def edges(self) -> tuple[Tensor, Tensor]:
        graph, source, target = self.matrices.abs().sum(1).nonzero().unbind(1)
        weights = self.matrices.permute(0, 2, 3, 1)[graph, source, target]
        return torch.stack([source, target]) + graph * self.size, weights

    @property
    def owners(self) -> Tensor:
        return torch.arange(self.x.shape[0], device=self.x.device) // self.size

    def pool(self, values: Tensor, how: str) -> Tensor:
        return getattr(torch, "amax" if how == "max" else how)(values.unflatten(0, (-1, self.size)), 1)

    def _by_node(self, values: Tensor) -> Tensor:
        return values.transpose(1, 2).flatten(0, 1)[:, :, None]


class WholeGraph(nn.Module):
    """The one graph of a task on nodes, laid out once for all steps. It isn't part of the model, and isn't saved."""

    def __init__(self, graph: Batch) -> None:
        super().__init__()
        x, listed = graph["x"], EdgeList(graph)
        parts = graph | {"degree": listed.degree, "lacks_loop": listed.lacks_loop}
        self.adjacency = Pattern(graph["edge_index"][1], graph["edge_index"][0], (len(x), len(x)))
        self.filled = None
        if x.count_nonzero() < _SPARSE_BELOW * x.numel():
            rows, columns = x.nonzero().unbind(1)
            self.filled, parts["values"] = Pattern(rows, columns, (len(x), x.shape[1])), x[rows, columns]
        for name, tensor in parts.items():
            self.register_buffer(name, tensor)


class Compressed(EdgeList):
    """It holds nothing of the size edges x width."""

    def __init__(self, whole: WholeGraph) -> None:
        super().__init__(dict(whole.named_buffers(recurse=False)))
        self.adjacency = whole.adjacency
        self.degree, self.lacks_loop = self.parts["degree"], self.parts["lacks_loop"]
        if whole.filled:
            self.features = Sparse(whole.filled, self.parts["values"])

    def gather(self, values: Tensor) -> Tensor:
        weights = self.edges[1]
        if weights.shape[1] == 1:  # without copies
            return (Sparse(self.adjacency, weights[:, 0]) @ values.squeeze(1)).unsqueeze(1)
        channels = zip(weights.unbind(1), values.unbind(1), strict=True)
        return torch.stack([Sparse(self.adjacency, edge_weights) @ channel for edge_weights, channel in channels], 1)


def structure_of(batch: Batch) -> Structure:
    return Matrices(batch) if "matrices" in batch else EdgeList(batch)
