"""Room on the cluster for the processes that work beside one worker group."""

from collections.abc import Callable
from typing import Any

from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestration.backends.ray.capacity import Helper
from orchestration.trial.runner import HelperContext

_RESERVE_SECONDS = 60


class HelperReservation:
    def __init__(
        self, helpers: tuple[Helper, ...], tag: int, variables: dict[str, str], shared_data: Callable[[], Any]
    ) -> None:
        self.helpers, self.variables, self.shared_data = helpers, variables, shared_data
        self.roles = [helper.role for helper in helpers]
        self.group = placement_group([helper.bundle | {"memory": tag} for helper in helpers])
        # A worker that waited for ever would keep its own room from whoever holds the rest.
        if not self.group.wait(_RESERVE_SECONDS):
            self.close()
            raise TimeoutError("Reserving room for the learner's helpers timed out.")

    def start(self, index: int, actor_class: Any, *arguments: Any) -> Any:
        _, cpus, gpus = self.helpers[index]
        place = PlacementGroupSchedulingStrategy(self.group, index)
        placed = actor_class.options(num_cpus=cpus, num_gpus=gpus, memory=1, scheduling_strategy=place)
        return placed.remote(*arguments, HelperContext(cpus, gpus, self.variables, self.shared_data))

    def close(self) -> None:
        remove_placement_group(self.group)
