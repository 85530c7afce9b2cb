"""A representation gives a vector for each relation of a world. A composition answers a question with them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import Multitask, SettingError, Splits
from trainables.graphlog.encoding import PADDING
from trainables.graphlog.layers import Edges, GatedAttention, Gcn, Rgcn, summed
from trainables.graphlog.settings import NetworkSettings

_RANDOM_NODES = 100


class World(nn.Module):
    """A task's head: the part that it has to itself, and its world graph with each edge turned into a node."""

    kinds: Tensor  # of each node: 0, or 1 + the relation of the edge that it was
    arcs: Tensor
    penalty: Tensor | None

    def __init__(self, settings: NetworkSettings, data: Splits, parts_by_name: dict[str, nn.Module]) -> None:
        super().__init__()
        for name, part in parts_by_name.items():
            self.add_module(name, part)
        # These aren't saved, so that a head can move to another world.
        self.register_buffer("penalty", data.loss_weights, persistent=False)
        if settings.representation == "param":
            return
        if data.info["world_graph"] is None:
            raise SettingError("model.representation", "needs a meta_graph.jsonl in every world. Only param doesn't.")
        start, end, relation = data.info["world_graph"].long().T
        nodes = int(torch.maximum(start, end).max()) + 1
        middle = nodes + torch.arange(len(relation), device=relation.device)
        self.register_buffer("kinds", torch.cat([relation.new_zeros(nodes), relation + 1]), persistent=False)
        self.register_buffer("arcs", torch.stack([torch.cat([start, middle]), torch.cat([middle, end])]), False)


class Param(nn.Module):
    def __init__(self, settings: NetworkSettings, relations: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(relations, settings.width))

    def forward(self, world: World) -> Tensor:
        return self.vectors


class FromWorldGraph(nn.Module):
    """A relation's vector is the mean over its edges, and zero if the world has none."""

    def __init__(self, settings: NetworkSettings, relations: int) -> None:
        super().__init__()
        width, layers = settings.width, settings.representation_layers
        self.embedding = nn.Embedding(1 + relations, width)
        self.network = (
            Gcn(width, layers)
            if settings.representation == "gcn"
            else GatedAttention(width, layers, settings.attention_heads, settings.dropout, sees_relations=False)
        )

    def forward(self, world: World) -> Tensor:
        start, end = world.arcs
        nodes = self.network(self.embedding(world.kinds), Edges(start, end, torch.zeros_like(start)))
        return _means(nodes, world.kinds, self.embedding.num_embeddings)[1:]


class MarkedNodes(nn.Module):
    """Nodes start alike, but for a learned mark on each of the two in question."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.marks = nn.Parameter(torch.randn(2, width))

    def forward(self, numbers: Tensor, asked: Tensor) -> Tensor:
        return (numbers[:, None] == asked).to(self.marks.dtype) @ self.marks


class RandomNodes(nn.Module):
    """A random vector for each node number: new at each training step, and fixed in evaluation."""

    fixed: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("fixed", nn.init.xavier_uniform_(torch.empty(_RANDOM_NODES, width), 1.414))

    def forward(self, numbers: Tensor, asked: Tensor) -> Tensor:
        table = nn.init.xavier_uniform_(torch.empty_like(self.fixed), 1.414) if self.training else self.fixed
        return table.index_select(0, numbers % _RANDOM_NODES)


class Composition(nn.Module):
    def __init__(self, settings: NetworkSettings, relations: int) -> None:
        super().__init__()
        width = settings.width
        self.nodes = MarkedNodes(width) if settings.nodes == "marked" else RandomNodes(width)
        self.network = (
            Rgcn(width, settings.layers)
            if settings.composition == "rgcn"
            else GatedAttention(width, settings.layers, settings.attention_heads, settings.dropout, sees_relations=True)
        )
        sizes = [3 * width, *settings.hidden]
        hidden = (layer for n, size in enumerate(settings.hidden) for layer in (nn.Linear(sizes[n], size), nn.ReLU()))
        self.classifier = nn.Sequential(*hidden, nn.Linear(sizes[-1], relations))

    def forward(self, edges: Tensor, query: Tensor, relations: Tensor) -> Tensor:
        """The batch becomes one graph, without its padding."""
        edges, graphs = edges.long(), edges.shape[0]
        sizes = edges[:, :, :2].amax((1, 2)) + 1
        firsts = F.pad(sizes.cumsum(0), (1, 0))
        numbers = torch.arange(2 * edges.shape[1], device=edges.device)
        graph_of_node, number = _places(numbers < sizes[:, None])
        graph_of_edge, place = _places(edges[:, :, 0] != PADDING)
        start, end, relation = F.pad(edges, (0, 0, 0, 0, 0, 1))[graph_of_edge, place].T.contiguous()
        joined = Edges(start + firsts[graph_of_edge], end + firsts[graph_of_edge], relation)

        nodes = self.network(self.nodes(number, F.pad(query, (0, 0, 0, 1))[graph_of_node]), joined, relations)
        asked = nodes.index_select(0, (query + firsts[:-1, None]).flatten()).view(-1, 2 * nodes.shape[1])
        return self.classifier(torch.cat([_means(nodes, graph_of_node, graphs + 1)[:-1], asked], 1))


def _places(mask: Tensor) -> tuple[Tensor, ...]:
    """The row and column of each true cell.

    Counting them would wait for a GPU. There the list has a fixed length, and its rest is a spare row after the last.
    """
    if mask.is_cpu:
        return mask.nonzero().unbind(1)
    cells = mask.flatten().nonzero_static(size=mask.numel() + 1, fill_value=mask.numel())[:, 0]
    return cells // mask.shape[1], cells % mask.shape[1]


def _means(values: Tensor, into: Tensor, rows: int) -> Tensor:
    return summed(values, into, rows) / summed(torch.ones_like(values[:, :1]), into, rows).clamp(min=1)


def build_parts(settings: NetworkSettings, relations: int, per_world: bool) -> dict[str, nn.Module]:
    kinds = {"representation": Param if settings.representation == "param" else FromWorldGraph}
    return {
        name: kind(settings, relations)
        for name, kind in (kinds | {"composition": Composition}).items()
        if (name == settings.per_world) == per_world
    }


def answer(model: Multitask, edges: Tensor, query: Tensor) -> Tensor:
    """Logits, from each part wherever it lives."""
    parts = dict(model.shared.named_children()) | dict(model.head.named_children())
    return parts["composition"](edges, query, parts["representation"](model.head))


class Probabilities(nn.Module):
    def __init__(self, model: Multitask) -> None:
        super().__init__()
        self.model = model

    def forward(self, edges: Tensor, query: Tensor) -> dict[str, Tensor]:
        logits = answer(self.model, edges, query)
        return {"prediction": logits.argmax(1), "probabilities": logits.softmax(1)}
