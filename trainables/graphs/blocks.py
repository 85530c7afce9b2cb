"""One hop of a large graph: some target nodes, and the edges into them.

A layer on a block gathers before it projects, since there are many more sources than targets.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.graphs.sparse import weighted_sums
from trainables.graphs.structure import Batch, EdgeList


class LargeGraph(nn.Module):
    """The one graph of a task on nodes, in compressed rows. It isn't part of the model, and isn't saved."""

    def __init__(self, graph: Batch) -> None:
        """The edges are in the order of their targets."""
        super().__init__()
        x, (sources, targets), listed = graph["x"], graph["edge_index"], EdgeList(graph)
        self.x = nn.Buffer(x)
        self.starts = nn.Buffer(torch.searchsorted(targets, torch.arange(len(x) + 1)))
        # A spare edge at the end, so that a last node without edges has something to point at.
        self.sources = nn.Buffer(F.pad(sources.int(), (0, 1)))
        self.weights = nn.Buffer(F.pad(graph["edge_weight"], (0, 0, 0, 1)))
        self.degree, self.lacks_loop, self.scale = map(nn.Buffer, (listed.degree, listed.lacks_loop, listed.scale))

    def edge_range(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Each node's first edge, and its number of edges."""
        first = self.starts.index_select(0, nodes)
        return first, self.starts.index_select(0, nodes + 1) - first

    def as_edge_list(self) -> EdgeList:
        edge_index = torch.stack([self.sources[:-1].long(), torch.repeat_interleave(self.starts.diff())])
        return EdgeList({"x": self.x, "edge_index": edge_index, "edge_weight": self.weights[:-1]})


class Block(ABC):
    """Values have the shape [nodes, channels or 1, width]. Degrees are those of the whole graph."""

    def __init__(self, graph: LargeGraph, targets: Tensor, sources: Tensor, weights: Tensor) -> None:
        self.graph, self.targets, self.sources, self.weights = graph, targets, sources, weights

    @abstractmethod
    def of_targets(self, values: Tensor) -> Tensor:
        """The targets' own rows."""

    @abstractmethod
    def _sums(self, values: Tensor, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def listed(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each edge but loops: its source's values, its target's place in the block, and its own weights."""

    @property
    def degree(self) -> Tensor:
        return self.graph.degree.index_select(0, self.targets)

    def gather(self, values: Tensor) -> Tensor:
        return self._sums(values, self.weights)

    def smooth(self, values: Tensor) -> Tensor:
        """As `Structure.smooth`."""
        graph = self.graph
        scale, lacks_loop = graph.scale.index_select(0, self.targets), graph.lacks_loop.index_select(0, self.targets)
        sums = self._sums(values, self.weights * graph.scale.index_select(0, self.sources)[:, :, 0])
        return torch.addcmul(sums, self.of_targets(values), scale * lacks_loop) * scale


class FullBlock(Block):
    """All edges into the targets. Values have a row for each node of the graph, and get no gradient."""

    def __init__(self, graph: LargeGraph, targets: Tensor) -> None:
        first, self.counts = graph.edge_range(targets)
        self.starts = F.pad(self.counts.cumsum(0), (1, 0))
        edges = (first - self.starts[:-1]).repeat_interleave(self.counts)
        edges += torch.arange(len(edges), device=edges.device)
        sources, weights = graph.sources.index_select(0, edges).long(), graph.weights.index_select(0, edges)
        super().__init__(graph, targets, sources, weights)

    def of_targets(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.targets)

    def _sums(self, values: Tensor, weights: Tensor) -> Tensor:
        # Channels lie side by side in the table, which is never copied.
        table, channels = values.flatten(0, 1), values.shape[1]
        places = (self.sources * channels + channel % channels for channel in range(weights.shape[1]))
        pairs = zip(places, weights.T.contiguous(), strict=True)
        return torch.stack([weighted_sums(table, rows, self.starts, factors) for rows, factors in pairs], 1)

    def listed(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        places = torch.repeat_interleave(self.counts)
        kept = (self.sources != self.targets[places]).nonzero()[:, 0]
        return values.index_select(0, self.sources[kept]), places[kept], self.weights[kept]


class SampledBlock(Block):
    """The upper levels of a batch's trees are the targets. Values have a row for each of those and their children."""

    def __init__(self, graph: LargeGraph, levels: list[Tensor], weights: list[Tensor], shares: list[Tensor]) -> None:
        """A drawn edge stands for its share of the target's edges, which is 0 where it only fills a place."""
        self.sizes = [level.shape[0] for level in levels]
        self.own_weights, self.shares = torch.cat(weights), torch.cat(shares)
        super().__init__(graph, torch.cat(levels[:-1]), torch.cat(levels[1:]), self.own_weights * self.shares[:, None])

    def of_targets(self, values: Tensor) -> Tensor:
        return values[: self.targets.shape[0]]

    def _sums(self, values: Tensor, weights: Tensor) -> Tensor:
        levels = zip(values.split(self.sizes)[1:], weights.split(self.sizes[1:]), self.sizes, strict=False)
        return torch.cat(
            [
                (children * factors[:, :, None]).unflatten(0, (parents, -1)).sum(1)
                for children, factors, parents in levels
            ]
        )

    def edges(self) -> tuple[Tensor, Tensor]:
        """An `edge_index` among the rows of the values, and weights. Neither has the edges that only fill a place."""
        device, parents, first = self.shares.device, [], 0
        for size, below in zip(self.sizes, self.sizes[1:], strict=False):
            parents.append(first + torch.arange(below, device=device) // (below // size))
            first += size
        kept = self.shares.nonzero()[:, 0]
        return torch.stack([kept + self.sizes[0], torch.cat(parents)[kept]]), self.own_weights[kept]

    def listed(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (children, parents), weights = self.edges()
        kept = (self.sources[children - self.sizes[0]] != self.targets[parents]).nonzero()[:, 0]
        return values.index_select(0, children[kept]), parents[kept], weights[kept]
