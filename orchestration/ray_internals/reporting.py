"""Points `report` and `get_checkpoint`, of Ray Train and of Ray Tune, at one of our trials.

Train's own `report` waits on a queue that its controller polls every two seconds, and would upload the checkpoint too.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray.train
import ray.tune
from ray.train._internal import session as tune_sessions
from ray.train.v2._internal.execution import train_fn_utils
from ray.train.v2.api.context import DistributedTrainContext
from ray.train.v2.torch import train_loop_utils

from orchestration.patching import replaced


class _Context(DistributedTrainContext):
    """For `--local`, where no Train worker gives one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get_experiment_name(self) -> str:
        return self.name

    def get_world_size(self) -> int:
        return 1

    def get_world_rank(self) -> int:
        return 0

    get_local_world_size, get_local_rank, get_node_rank = get_world_size, get_world_rank, get_world_rank


class _Reporter:
    """In place of Train's `TrainFnUtils`, and of Tune's session."""

    def __init__(self, trial: Any, ranks: Any, context: Any, name: str, number: int) -> None:
        self.trial, self.ranks, self.context = trial, ranks, context
        self.experiment_name, self.trial_name, self.trial_id = name, f"trial-{number:04d}", f"{number:05d}"
        self.world_rank, self.world_size = ranks.rank, ranks.size  # with a rank, Train's calls are allowed too

    def report(self, metrics: dict[str, Any], checkpoint: Any = None, **how_to_upload: Any) -> None:
        with checkpoint.as_directory() if checkpoint else contextlib.nullcontext() as folder:
            self.trial.report(metrics, folder)

    def get_checkpoint(self) -> Any:
        return ray.train.Checkpoint.from_directory(path) if (path := self.trial.checkpoint) else None

    @property
    def loaded_checkpoint(self) -> Any:
        return ray.tune.Checkpoint.from_directory(path) if (path := self.trial.checkpoint) else None

    @property
    def trial_dir(self) -> str:
        return str(self.trial.folder)

    def get_context(self) -> Any:
        return self.context

    def get_dataset_shard(self, dataset_info: Any) -> None:
        raise NotImplementedError("An experiment has no Ray data sets to share out. Read the data in the function.")

    def get_preemption_info(self) -> None:
        """`report` ends a trial whose node is being taken away."""

    def report_health(self, metrics: dict[str, float], step: int | None) -> None:
        """No controller of Train's would read them."""

    def barrier(self) -> None:
        self.ranks.gather(None)

    def broadcast_from_rank_zero(self, data: Any) -> Any:
        return self.ranks.from_first(data)


@contextlib.contextmanager
def reporting_to(trial: Any, ranks: Any, name: str, number: int) -> Iterator[None]:
    on_worker = train_fn_utils._train_fn_utils
    reporter = _Reporter(trial, ranks, on_worker.get_context() if on_worker else _Context(name), name, number)
    with (
        replaced(train_fn_utils, "_train_fn_utils", reporter),
        replaced(tune_sessions, "_session", reporter),
        replaced(train_loop_utils, "get_devices_distributed", lambda: [ranks.device]),
    ):
        yield
