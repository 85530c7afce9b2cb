"""The cluster's nodes, as Ray and its autoscaler know them."""

from collections import Counter
from collections.abc import Mapping

import ray
from ray._private.state import state

from orchestration.cluster.capacity import NodeKind, Nodes

_UNLIMITED = 10_000


def nodes_up() -> Nodes:
    return Counter(_kind(node["Resources"]) for node in ray.nodes() if node["Alive"])


def nodes_possible() -> Nodes:
    """All that an autoscaler may start; empty without one. Ray has no public call for this."""
    nodes: Nodes = Counter()
    for group in config.node_group_configs if (config := state.get_cluster_config()) else ():
        nodes[_kind(group.resources)] += _UNLIMITED if group.max_count < 0 else group.max_count
    return +nodes


def _kind(resources: Mapping[str, float]) -> NodeKind:
    return NodeKind(resources.get("CPU", 0), resources.get("GPU", 0))
