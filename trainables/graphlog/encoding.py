"""Graphs as padded tensors, so that a batch is one index operation."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestration import InputError, suggest

MOST_EDGES = 1000  # in a question; all of a split are padded to its largest
PADDING = -1

Placed = tuple[str, Any]  # where a value came from, for messages, and the value


def parsed(place: str, text: str | bytes | None) -> Placed:
    try:
        return place, json.loads(text or "")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: isn't valid JSON: {error}.") from None


class Encoder:
    def __init__(self, labels: list[str]) -> None:
        self.numbers = {label: number for number, label in enumerate(labels)}

    def questions(self, records: Iterable[Placed], labelled: bool = True) -> TensorDataset:
        """Edges as rows of (from, to, relation), the two nodes in question, and the answer."""
        rows = [self._question(place, record, labelled) for place, record in records]
        edges = np.full((len(rows), max((len(graph) for graph, _ in rows), default=0)), PADDING, np.int16)
        for padded, (graph, _) in zip(edges, rows, strict=True):
            padded[: len(graph)] = graph
        queries = torch.tensor([query for _, query in rows], dtype=torch.int64).view(-1, 3)
        return TensorDataset(torch.from_numpy(edges).unflatten(1, (-1, 3)), queries[:, :2], queries[:, 2])

    def world_graph(self, place: str, record: Any) -> Tensor:
        return torch.tensor(list(self._edges(place, record, {})), dtype=torch.int32).view(-1, 3)

    def _question(self, place: str, record: Any, labelled: bool) -> tuple[list[int], list[int]]:
        nodes: dict[Any, int] = {}
        if len(edges := list(self._edges(place, record, nodes))) > 3 * MOST_EDGES:
            raise InputError(f"{place}: has more than {MOST_EDGES:,} edges.")
        match record.get("query"):
            case [int() | str() as source, int() | str() as sink, *answer] if labelled <= len(answer) <= 1:
                for node in {source, sink} - nodes.keys():
                    raise InputError(f"{place}: the query's node {node!r} is in no edge.")
                return edges, [nodes[source], nodes[sink], self._relation(place, answer[0]) if labelled else 0]
        raise InputError(f'{place}: should have a "query" such as [0, 2, "RELATION"].')

    def _edges(self, place: str, record: Any, nodes: dict[Any, int]) -> Iterator[int]:
        """Flat. Nodes are numbered as they first appear."""
        if not (isinstance(record, dict) and isinstance(edges := record.get("edges"), list) and edges):
            raise InputError(f'{place}: should be an object with "edges", such as [[0, 1, "RELATION"]].')
        for edge in edges:
            match edge:
                case [int() | str() as start, int() | str() as end, relation]:
                    yield nodes.setdefault(start, len(nodes))
                    yield nodes.setdefault(end, len(nodes))
                    yield self._relation(place, relation)
                case _:
                    raise InputError(f'{place}: an edge should be like [0, 1, "RELATION"], not {edge!r:.60}.')

    def _relation(self, place: str, name: Any) -> int:
        if (number := self.numbers.get(str(name))) is None:
            raise InputError(f"{place}: label2id.json has no relation {name!r:.60}. {suggest(str(name), self.numbers)}")
        return number
