"""Parts of Ray's core that have no public form."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from ray._private import auto_init_hook, ray_constants, utils
from ray._private.state import state
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from orchestration.patching import replaced


def cpus_in_container() -> float:
    return float(utils.get_num_cpus(override_docker_cpu_warning=True))


def without_dashboard_agent() -> AbstractContextManager[None]:
    """Told that the dashboard's libraries are missing, Ray's node agent starts without its metrics and job server."""
    return replaced(utils, "get_dashboard_dependency_error", ImportError)


def on_loopback_only() -> AbstractContextManager[None]:
    """Ray reads the variable for this when it is imported, which the caller may have done already."""
    return replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def auto_init_with(connect: Callable[[], None]) -> AbstractContextManager[None]:
    """Ray calls this, in place of a bare `ray.init()`, before each operation that needs a cluster."""
    return replaced(auto_init_hook, "auto_init_ray", connect)


def nodes_draining() -> set[str]:
    """Those with a preemption notice. The public call is for Train's workers, and is a barrier among their ranks."""
    return set(state.get_draining_nodes())


def drain_node(node: str, why: str, seconds: float) -> None:
    reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
    internal_kv_get_gcs_client().drain_node(node, reason, why, int(1000 * (time.time() + seconds)))
