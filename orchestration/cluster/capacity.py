"""How many trials a cluster can run at once: now, and once it has scaled up."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from orchestration.config.experiment import Resources
from orchestration.errors import SettingError


class NodeKind(NamedTuple):
    cpus: float
    gpus: float


Nodes = Counter[NodeKind]


@dataclass(frozen=True)
class Needs:
    """One trial's."""

    workers: int
    cpus: float
    gpus: float

    @classmethod
    def on(cls, resources: Resources, *clusters: Nodes) -> "Needs":
        """Settles `gpus: auto`, and refuses a request that none of the clusters can meet."""
        has_gpus = any(kind.gpus for nodes in clusters for kind in nodes)
        needs = cls(resources.workers, resources.cpus, float(has_gpus) if resources.gpus == "auto" else resources.gpus)
        if not any(needs.slots(nodes) for nodes in clusters):
            largest = max(clusters, key=lambda nodes: (needs.places(nodes), nodes.total()))
            arithmetic = "; ".join(
                f"{count} x ({kind.cpus:g} CPU, {kind.gpus:g} GPU) holds {needs.places(Counter({kind: count}))}"
                for kind, count in largest.items()
            )
            raise SettingError(
                "resources",
                f"a trial needs {needs}, or {needs.workers * needs.cpus:g} CPU and {needs.workers * needs.gpus:g} GPU "
                f"in all. The cluster can hold {needs.places(largest)} of its workers at most: {arithmetic}. "
                "Lower resources.workers, cpus or gpus.",
            )
        return needs

    def __str__(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers > 1)} x ({self.cpus:g} CPU, {self.gpus:g} GPU)"

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {})}

    def places(self, nodes: Nodes) -> int:
        """How many workers fit. A share of a GPU can't span two cards."""

        def fits(supply: float, demand: float) -> int:
            return math.floor(supply / demand + 1e-6)

        return sum(
            count * min(fits(kind.cpus, self.cpus), int(kind.gpus) * fits(1, self.gpus) if self.gpus else 10**9)
            for kind, count in nodes.items()
        )

    def slots(self, nodes: Nodes) -> int:
        return self.places(nodes) // self.workers
