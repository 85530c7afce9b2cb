"""When a task on nodes trains on sampled neighbours, and in what batches."""

import random

from torch import Tensor
from torch.utils.data import Dataset

from orchestration import SettingError
from orchestration.data import rules
from trainables.graphs.collection import Level
from trainables.graphs.settings import GraphSettings
from trainables.graphs.structure import Batch

_MOST_NODES_IN_A_FULL_BATCH = 250_000
_MOST_EDGES_IN_A_FULL_BATCH = 5_000_000
_FEATURES_IN_A_BATCH = 2**17  # of the roots alone


class Roots(Dataset[tuple[int, int, int | float]]):
    """A sample is a training node, with the seed of its tree and its target."""

    def __init__(self, rows: Tensor, targets: Tensor) -> None:
        self.rows, self.targets = rows.numpy(), targets.numpy()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> tuple[int, int, int | float]:
        # The loop seeds this generator for each sample, by its place in the run.
        return self.rows.item(place), random.getrandbits(32), self.targets.item(place)


def is_large(graph: Batch) -> bool:
    edges = len(graph.get("edge_weight", ()))
    return len(graph["x"]) > _MOST_NODES_IN_A_FULL_BATCH or edges > _MOST_EDGES_IN_A_FULL_BATCH


def is_sampled(settings: GraphSettings, level: Level, graph: Batch) -> bool:
    if settings.sample_neighbours is None:
        return level == "node" and is_large(graph) and rules.current().apply_latest()
    if settings.sample_neighbours and level == "graph":
        problem = "is for a task on nodes, as model.neighbours is, and this data has a label for each graph."
        raise SettingError("data.sample_neighbours", problem)
    return settings.sample_neighbours


def batch_size(features: int) -> int:
    """A power of two, smaller for wide features."""
    return 2 ** min(10, max(6, (_FEATURES_IN_A_BATCH // features).bit_length() - 1))
