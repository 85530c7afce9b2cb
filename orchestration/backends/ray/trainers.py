"""The TorchTrainer behind each worker group."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.placement_group import PlacementGroup, remove_placement_group

from orchestration.backends.ray.cluster import KEEP_FREED_MEMORY
from orchestration.backends.ray.rendezvous import FileRendezvous, NetworkRendezvous
from orchestration.backends.ray.worker import WorkerSetup, serve
from orchestration.data.order import derive_seed
from orchestration.ranks import LONGEST_WAIT
from orchestration.ray_internals.train import LeanTorchTrainer
from orchestration.trial.runner import RunnerPlan

_MOST_SHARED_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Trainers:
    setup: WorkerSetup
    pip: list[str]
    scratch: str  # Train's own files; nothing of ours is kept there

    def make(self, group: int) -> TorchTrainer:
        needs, name = self.setup.needs, f"group-{group}"
        backend = "nccl" if needs.gpus == 1 and needs.workers > 1 else "gloo"  # NCCL ranks can't share a card
        through_file = FileRendezvous(backend, path=f"{self.scratch}/{name}.ranks")
        over_tcp = NetworkRendezvous(backend, timeout_s=int(LONGEST_WAIT.total_seconds()))
        # A lost group's trials go to whichever group is free, so Train itself retries nothing.
        no_retries: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0}
        environment: dict[str, Any] = {
            "worker_runtime_env": {
                "env_vars": KEEP_FREED_MEMORY | self.setup.variables,
                **({"pip": self.pip} if self.pip else {}),
            }
        }
        return LeanTorchTrainer(
            serve,
            train_loop_config={"setup": self.setup, "group": group, "tag": self._tag(group)},
            scaling_config=ScalingConfig(
                num_workers=needs.workers,
                use_gpu=needs.gpus > 0,
                resources_per_worker=needs.bundle | {"memory": self._tag(group)},
            ),
            torch_config=through_file if self.setup.is_private else over_tcp,
            run_config=RunConfig(name, self.scratch, failure_config=FailureConfig(**no_retries), **environment),
        )

    def release(self, group: int) -> None:
        """A controller that was killed has left its reservations, which would last as long as the job."""
        job = ray.get_runtime_context().get_job_id()
        for name, reservation in ray.util.placement_group_table().items():
            is_ours = name.endswith(job) and reservation["bundles"][0].get("memory") == self._tag(group)
            if is_ours and reservation["state"] != "REMOVED":
                remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))

    def _tag(self, group: int) -> int:
        """Train's reservations have no name, so each asks for a token amount of memory that is its own."""
        return 1 + derive_seed(self.scratch) % 2**20 + group


def share(runner: RunnerPlan) -> Any:
    """Puts data that is all in memory in Ray's object store, so that it is read once, and held once per node."""
    stores = [node["Resources"].get("object_store_memory", 0) for node in ray.nodes() if node["Alive"]]
    if runner.shared_bytes > min(min(stores) / 4, _MOST_SHARED_BYTES):
        return None
    try:
        return ray.put(runner.shared_data)
    except TypeError, RuntimeError:  # it holds something that can't be sent, such as an open file
        return None
