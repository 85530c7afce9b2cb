"""The cluster's nodes: those that are up, and those that its autoscaler may start."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import psutil
import ray
from ruamel.yaml import YAML

from orchestration.backends.ray.capacity import NodeKind, Nodes

UNLIMITED = 10_000


def nodes_up() -> Nodes:
    return Counter(_kind(node["Resources"]) for node in ray.nodes() if node["Alive"])


def nodes_possible() -> Nodes | None:
    """Empty for a fixed cluster. None if its autoscaler is out of sight, as KubeRay's is.

    Ray doesn't publish the autoscaler's node types, so they come from the file that it was started with.
    """
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if ours in words and any("autoscaler" in word and word.endswith("monitor.py") for word in words):
            flag = "--autoscaling-config="
            file = next((word.removeprefix(flag) for word in words if word.startswith(flag)), None)
            return _node_types(Path(file).expanduser()) if file else Counter()
    return None


def _node_types(file: Path) -> Nodes:
    config = YAML(typ="safe").load(file)
    most = config.get("max_workers", UNLIMITED)
    nodes: Nodes = Counter()
    for name, kind in config.get("available_node_types", {}).items():
        is_head = name == config.get("head_node_type")
        workers = min(most, kind.get("max_workers", 0 if is_head else most))
        nodes[_kind(kind.get("resources", {}))] += workers + is_head
    return +nodes


def _kind(resources: Mapping[str, float]) -> NodeKind:
    return NodeKind(resources.get("CPU", 0), resources.get("GPU", 0))
