"""How a network goes through a large graph, hop by hop: on a sample for training, and on all of it for scores."""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from trainables.graphs.blocks import Block, FullBlock, LargeGraph, SampledBlock
from trainables.graphs.structure import EdgeList

Hop = Callable[[Block], Tensor]  # gives a row for each of the block's targets
UpToLastHop = tuple[Tensor, Hop]  # the nodes' embeddings, and the hop that gives their scores

_EDGES_IN_A_BLOCK = 2**17
_VALUES_IN_A_BLOCK = 2**22
_WORD = 2**32 - 1


def tree_size(neighbours: Sequence[int]) -> int:
    return sum(itertools.accumulate(neighbours, operator.mul, initial=1))


class Neighbourhoods(ABC):
    """Those of a batch's nodes. Tables, such as `x`, have a row for each node that the remaining hops may reach."""

    x: Tensor

    @abstractmethod
    def by_node(self, function: Callable[[Tensor], Tensor], table: Tensor) -> Tensor:
        """A new table, from a function that treats each row by itself."""

    @abstractmethod
    def hop(self, function: Hop) -> Tensor:
        """A new table, from any hop but the last."""

    @abstractmethod
    def last_hop(self, function: Hop) -> Tensor:
        """A row for each node of the batch."""

    @abstractmethod
    def of_batch(self, table: Tensor) -> Tensor:
        """The rows of the batch's nodes."""

    @abstractmethod
    def as_edge_list(self) -> tuple[EdgeList, Tensor]:
        """For a network that takes all hops at once: a graph, and the places of the batch's nodes in it."""

    def up_to_last_hop(self, model: nn.Module, compute: Callable[[], UpToLastHop]) -> UpToLastHop:
        return compute()


class SampledTrees(Neighbourhoods):
    """Each node of the batch is the root of a tree, which depends on its seed alone, and not on the rest of the batch.

    A node's edges are cut into as many runs as it may have children, and one edge is drawn from each run. It counts for
    the run's length, so sums are unbiased, and exact for a node with few edges. All trees have one shape, and nothing
    is read back from the device, so such steps can be fused, or replayed as CUDA graphs.
    """

    def __init__(self, graph: LargeGraph, roots: Tensor, seeds: Tensor, neighbours: Sequence[int]) -> None:
        self.graph, self.levels, self.weights, self.shares = graph, [roots], [], []
        for hop, count in enumerate(neighbours):
            first, degree = graph.edge_range(self.levels[-1])
            cuts = degree[:, None] * torch.arange(count + 1, device=roots.device) // count
            lengths = cuts.diff().flatten()
            places = torch.arange(tree_size(neighbours[:hop]), tree_size(neighbours[: hop + 1]), device=roots.device)
            chances = _hashed(seeds[:, None] ^ _hashed(places)).flatten()
            edges = (first[:, None] + cuts[:, :-1]).flatten() + chances * lengths // (_WORD + 1)
            self.levels.append(graph.sources.index_select(0, edges).long())
            self.weights.append(graph.weights.index_select(0, edges))
            self.shares.append(lengths.float())
        self.x = graph.x.index_select(0, torch.cat(self.levels))
        self.hops_left = len(neighbours)

    def by_node(self, function: Callable[[Tensor], Tensor], table: Tensor) -> Tensor:
        return function(table)

    def hop(self, function: Hop) -> Tensor:
        block = self._block()
        self.hops_left -= 1
        return function(block)

    last_hop = hop

    def of_batch(self, table: Tensor) -> Tensor:
        return table[: self.levels[0].shape[0]]

    def as_edge_list(self) -> tuple[EdgeList, Tensor]:
        edge_index, weights = self._block().edges()
        roots = torch.arange(len(self.levels[0]), device=self.x.device)
        return EdgeList({"x": self.x, "edge_index": edge_index, "edge_weight": weights}), roots

    def _block(self) -> SampledBlock:
        hops = self.hops_left
        return SampledBlock(self.graph, self.levels[: hops + 1], self.weights[:hops], self.shares[:hops])


def _hashed(numbers: Tensor) -> Tensor:
    """From 32 bits to 32 that look random, the same on any device. No product leaves int64."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> 16)) * 0x45D9F3B & _WORD
    return numbers ^ (numbers >> 16)


class Memo:
    """Spares the batches of one evaluation from each going through the whole graph."""

    def __init__(self) -> None:
        self.weights: list[Tensor] = []
        self.result: UpToLastHop | None = None

    def get(self, model: nn.Module, compute: Callable[[], UpToLastHop]) -> UpToLastHop:
        weights = [*model.parameters(), *model.buffers()]
        if self.result is None or not all(map(torch.equal, weights, self.weights)):
            self.result = None  # frees its memory first
            self.result, self.weights = compute(), [weight.clone() for weight in weights]
        return self.result


class AllNeighbours(Neighbourhoods):
    """One layer at a time for all nodes, in blocks. It holds a layer's input and output, and nothing for each edge."""

    def __init__(self, graph: LargeGraph, nodes: Tensor, memo: Memo | None = None) -> None:
        self.graph, self.nodes, self.x, self.memo = graph, nodes, graph.x, memo
        self.most_rows = max(1, _VALUES_IN_A_BLOCK // max(graph.x.shape[1], 256))

    def by_node(self, function: Callable[[Tensor], Tensor], table: Tensor) -> Tensor:
        return _joined(map(function, table.split(self.most_rows)), len(table))

    def hop(self, function: Hop) -> Tensor:
        return self._in_blocks(function, torch.arange(len(self.x), device=self.x.device))

    def last_hop(self, function: Hop) -> Tensor:
        return self._in_blocks(function, self.nodes)

    def of_batch(self, table: Tensor) -> Tensor:
        return table.index_select(0, self.nodes)

    def as_edge_list(self) -> tuple[EdgeList, Tensor]:
        return self.graph.as_edge_list(), self.nodes

    def up_to_last_hop(self, model: nn.Module, compute: Callable[[], UpToLastHop]) -> UpToLastHop:
        return self.memo.get(model, compute) if self.memo else compute()

    def _in_blocks(self, function: Hop, nodes: Tensor) -> Tensor:
        """A hub's edges stay in one block. They are never more than the graph has nodes."""
        costs = self.graph.edge_range(nodes)[1].clamp(min=max(1, _EDGES_IN_A_BLOCK // self.most_rows))
        sizes = (costs.cumsum(0) // _EDGES_IN_A_BLOCK).cpu().unique_consecutive(return_counts=True)[1]
        blocks = map(functools.partial(FullBlock, self.graph), nodes.split(sizes.tolist()))
        return _joined(map(function, blocks), len(nodes))


def _joined(parts: Iterable[Tensor], rows: int) -> Tensor:
    """`torch.cat` would hold everything twice. Under autocast, the table stays float32, as the edges' weights are."""
    table, done = torch.empty(0), 0
    for part in parts:
        table = table if done else part.new_empty(rows, *part.shape[1:], dtype=torch.float32)
        table[done : (done := done + len(part))] = part
    return table
