"""The TorchTrainer behind each worker group."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.util.placement_group import PlacementGroup, remove_placement_group

from orchestration.cluster.capacity import Needs
from orchestration.cluster.group import serve
from orchestration.cluster.rendezvous import FileRendezvous, NetworkRendezvous
from orchestration.cluster.site import KEEP_FREED_MEMORY
from orchestration.data.order import derive_seed
from orchestration.training.ranks import LONGEST_WAIT
from orchestration.training.workload import Job, Workload

_MOST_SHARED_BYTES = 4 * 2**30


class _QuietScaling(FixedScalingPolicy):
    """The pool tells the autoscaler what it needs. Train would start one more process to do the same."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Each of two callbacks would start a process, and no Ray data set is used.

        Train's cleaner also needs the dashboard, and without one outlives a killed job for good. See `release`.
        """
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]  # the stubs are of the older Train
        unwanted = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        return [callback for callback in callbacks if type(callback).__name__ not in unwanted]

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        parts["scaling_policy"] = _QuietScaling(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts)  # type: ignore[misc]


@dataclass(frozen=True)
class Trainers:
    exchange: Any
    job: Job
    workload: Any  # a reference to the driver's, if workers can share it
    needs: Needs
    variables: dict[str, str]
    pip: list[str]
    scratch: str  # Train's own files; nothing of ours is kept there
    is_private: bool

    def make(self, group: int) -> TorchTrainer:
        needs, name = self.needs, f"group-{group}"
        backend = "nccl" if needs.gpus == 1 and needs.workers > 1 else "gloo"  # NCCL ranks can't share a card
        through_file = FileRendezvous(backend, path=f"{self.scratch}/{name}.ranks")
        over_tcp = NetworkRendezvous(backend, timeout_s=int(LONGEST_WAIT.total_seconds()))
        # A lost group's trials go to whichever group is free, so Train itself retries nothing.
        no_retries: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0}
        environment: dict[str, Any] = {
            "worker_runtime_env": {
                "env_vars": KEEP_FREED_MEMORY | self.variables,
                **({"pip": self.pip} if self.pip else {}),
            }
        }
        return _Trainer(
            serve,
            train_loop_config={
                "exchange": self.exchange,
                "group": group,
                "job": self.job,
                "workload": self.workload,
                "variables": self.variables,
                "needs": needs,
                "is_private": self.is_private,
                "mark": self._mark(group),
            },
            scaling_config=ScalingConfig(
                num_workers=needs.workers,
                use_gpu=needs.gpus > 0,
                resources_per_worker=needs.bundle | {"memory": self._mark(group)},
            ),
            torch_config=through_file if self.is_private else over_tcp,
            run_config=RunConfig(name, self.scratch, failure_config=FailureConfig(**no_retries), **environment),
        )

    def release(self, group: int) -> None:
        """A controller that was killed has left its reservations, which would last as long as the job."""
        job = ray.get_runtime_context().get_job_id()
        for name, reservation in ray.util.placement_group_table().items():
            is_ours = name.endswith(job) and reservation["bundles"][0].get("memory") == self._mark(group)
            if is_ours and reservation["state"] != "REMOVED":
                remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))

    def _mark(self, group: int) -> int:
        """Train's reservations have no name, so each asks for a token amount of memory that is its own."""
        return 1 + derive_seed(self.scratch) % 2**20 + group


def share(workload: Workload) -> Any:
    """Puts data that is all in memory in Ray's object store, so that it is read once, and held once per node."""
    stores = [node["Resources"].get("object_store_memory", 0) for node in ray.nodes() if node["Alive"]]
    if workload.nbytes > min(min(stores) / 4, _MOST_SHARED_BYTES):
        return None
    try:
        return ray.put(workload)
    except TypeError, RuntimeError:  # the trainable holds something that can't be sent, such as an open file
        return None
