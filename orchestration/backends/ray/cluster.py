"""Which Ray to use, and the environment that it needs. This doesn't import Ray."""

import json
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from orchestration.backends.ray.forkserver import ForkServer
from orchestration.backends.ray.head import PrivateHead
from orchestration.config.experiment import Experiment
from orchestration.errors import InputError
from orchestration.records.tracking import python_path

# By default glibc hands a step's large temporaries back to the system, and faults them in again the next step.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(64 * 2**20),
}
_QUIET_LIBRARIES = {
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the pool watches, once for all groups
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray listen on loopback only
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once in a process
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "64",  # they are forked, which takes little of a core
}
# With any of these in a job's runtime environment, Ray chooses the Python for its workers.
_OTHER_PYTHONS = {"pip", "uv", "conda", "container", "image_uri", "py_executable"}


@dataclass(frozen=True)
class Cluster:
    address: str | None  # None for a private Ray; "" for the one that the caller is connected to
    fork_server: ForkServer | None = None
    head: PrivateHead | None = None

    @property
    def environment(self) -> dict[str, str]:
        return _QUIET_LIBRARIES | (_PRIVATE | {"PYTHONPATH": python_path()} if self.address is None else {})


def joined_cluster(address: str | None) -> Cluster | None:
    """The cluster that this process is on, or is pointed to."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return Cluster("")
    if (address := address or os.environ.get("RAY_ADDRESS")) and address != "local":
        _require_reachable(address)
        return Cluster(address)
    return None


@contextmanager
def choose_cluster(address: str | None, experiment: Experiment) -> Iterator[Cluster]:
    """Starts what it can at once, to be ready when the driver has made its plan."""
    cluster = joined_cluster(address) or Cluster(None)
    environment = os.environ | cluster.environment
    with ExitStack() as stack:
        if cluster.address != "" and _workers_can_fork(experiment):
            threads = {"OMP_NUM_THREADS": str(max(1, int(experiment.resources.cpus)))}
            for_workers = threads | KEEP_FREED_MEMORY | environment | {"PYTHONPATH": python_path()}
            fork_server = ForkServer(for_workers, detached=cluster.address is not None)
            cluster = replace(cluster, fork_server=stack.enter_context(closing(fork_server)))
        if cluster.address is None:
            head = PrivateHead(environment, cluster.fork_server.python if cluster.fork_server else sys.executable)
            cluster = replace(cluster, head=stack.enter_context(closing(head)))
        yield cluster


def _workers_can_fork(experiment: Experiment) -> bool:
    of_job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    return sys.platform == "linux" and not (experiment.environment.pip or _OTHER_PYTHONS & of_job.keys())


def _require_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if "://" in address:
        raise InputError(
            f"{address} is a job server or Ray client address, and the command has to run on the cluster. Use: "
            "ray job submit --working-dir . -- python -m orchestration ... Or train here, with --address local."
        )
    try:
        if address != "auto":
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 6379), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"There is no Ray cluster at {address}: {error}. Check --address and RAY_ADDRESS.") from None
