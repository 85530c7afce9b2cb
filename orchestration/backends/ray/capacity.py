"""How many trials a cluster can run at once: now, and once it has scaled up."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestration.config.experiment import Resources
from orchestration.config.roles import Auxiliary, Role
from orchestration.errors import SettingError

_ANY = 10**9
_SLACK = 1e-6


class NodeKind(NamedTuple):
    cpus: float
    gpus: float


Nodes = Counter[NodeKind]


class Helper(NamedTuple):
    """A process beside the learner."""

    role: str
    cpus: float
    gpus: float

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus, "memory": 1}  # Ray refuses a bundle of nothing


@dataclass(frozen=True)
class Needs:
    """One trial's."""

    workers: int
    cpus: float
    gpus: float
    helpers: tuple[Helper, ...] = ()
    auxiliary: Auxiliary | None = None

    @classmethod
    def on(cls, resources: Resources, *clusters: Nodes, roles: tuple[str, ...] = ()) -> Needs:
        """Settles each `auto`, and refuses a request that none of the clusters can meet."""
        has_gpus = any(kind.gpus for nodes in clusters for kind in nodes)
        gpus = float(has_gpus) if resources.gpus == "auto" else resources.gpus
        gpus = 2 if gpus and resources.auxiliary and resources.auxiliary.gpus else gpus
        needs = cls(resources.workers, resources.cpus, gpus, auxiliary=resources.auxiliary)
        largest = max(clusters, key=lambda nodes: (needs.places(nodes), nodes.total()))
        if not needs.slots(largest):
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
        return needs._with_helpers([(role, getattr(resources, role)) for role in roles], largest)

    def _with_helpers(self, wishes: list[tuple[str, Role]], nodes: Nodes) -> Needs:
        """With `cpus: auto`, each gets a core, or else an equal share of what is left."""
        stated = [wish.cpus for _, wish in wishes if wish.cpus != "auto"]
        spare = _total(nodes).cpus - self.workers * self.cpus - sum(stated)
        share = max(0.0, math.floor(100 * spare / max(1, len(wishes) - len(stated))) / 100)
        for cpus in (1.0, min(1.0, share), 0.0):
            helpers = [Helper(role, cpus if wish.cpus == "auto" else wish.cpus, wish.gpus) for role, wish in wishes]
            if (needs := replace(self, helpers=tuple(helpers))).slots(nodes):
                return needs
        cluster = ", ".join(f"{count} x ({kind.cpus:g} CPU, {kind.gpus:g} GPU)" for kind, count in nodes.items())
        fix = "Lower the cpus or gpus of resources.actors, evaluator or server."
        raise SettingError("resources", f"a trial needs {needs}, which doesn't fit on {cluster}. {fix}")

    def __str__(self) -> str:
        parts = [("worker" + ("s" if self.workers > 1 else ""), self.workers, self.cpus, self.gpus)]
        for (role, cpus, gpus), count in Counter(self.helpers).items():
            parts.append((role if count > 1 else role.removesuffix("s"), count, cpus, gpus))
        return ", ".join(f"{count} {name} x ({cpus:g} CPU, {gpus:g} GPU)" for name, count, cpus, gpus in parts)

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {})}

    @property
    def bundles(self) -> list[dict[str, float]]:
        return [self.bundle] * self.workers + [helper.bundle for helper in self.helpers]

    def places(self, nodes: Nodes) -> int:
        """How many workers fit. A share of a GPU can't span two cards."""

        def by_gpus(cards: float) -> int:
            return int(cards) * _fits(1, self.gpus) if self.gpus <= 1 else _fits(cards, self.gpus)

        return sum(
            count * min(_fits(kind.cpus, self.cpus), by_gpus(kind.gpus) if self.gpus else _ANY)
            for kind, count in nodes.items()
        )

    def slots(self, nodes: Nodes) -> int:
        """With helpers, an upper bound beyond the first: the pool finds out the rest by asking."""
        by_workers = self.places(nodes) // self.workers
        if not self.helpers:
            return by_workers
        demands = [NodeKind(bundle["CPU"], bundle.get("GPU", 0)) for bundle in self.bundles]
        by_totals = map(_fits, _total(nodes), _total(Counter(demands)))
        return min(by_workers, *by_totals) if _can_place(demands, nodes) else 0


def node_for(resources: Resources, has_gpus: bool) -> NodeKind:
    """The smallest that can hold any one process of a trial."""
    parts = (resources, resources.actors, resources.evaluator, resources.server)
    has_gpus |= any(part.gpus not in ("auto", 0) for part in parts)
    cards = has_gpus * (1 + (resources.auxiliary.gpus if resources.auxiliary else 0))
    return NodeKind(max(part.cpus for part in parts if part.cpus != "auto"), cards)


def _fits(supply: float, demand: float) -> int:
    return math.floor(supply / demand + _SLACK) if demand else _ANY


def _total(nodes: Nodes) -> NodeKind:
    return NodeKind(*(sum(kind[part] * count for kind, count in nodes.items()) for part in range(2)))


def _can_place(demands: list[NodeKind], nodes: Nodes) -> bool:
    """The largest first, each on the first node with room. A share of a GPU can't span two cards."""
    kinds = sorted(kind for kind, count in nodes.items() for _ in range(min(count, len(demands))))
    cores, cards = [kind.cpus for kind in kinds], [[1.0] * int(kind.gpus) for kind in kinds]
    for cpus, gpus in sorted(demands, key=lambda demand: demand[::-1], reverse=True):
        wanted = math.ceil(gpus)
        for node, room in enumerate(cards):
            roomy = [card for card, left in enumerate(room) if left + _SLACK > min(1, gpus)][:wanted]
            if cores[node] + _SLACK > cpus and len(roomy) == wanted:
                cores[node] -= cpus
                for card in roomy:
                    room[card] -= min(1, gpus)
                break
        else:
            return False
    return True
