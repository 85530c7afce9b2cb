"""A TorchTrainer without the extra processes that a pool of long-lived ones has no use for."""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

TorchBackend = _TorchBackend

# Each would start a process. The cleaner also needs the dashboard, and without one outlives a killed job for good.
UNWANTED_CALLBACKS = ("PlacementGroupCleanerCallback", "DatasetsCallback")


class QuietScaling(FixedScalingPolicy):
    """The pool tells the autoscaler what it needs. Train would start one more process to do the same."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class LeanTorchTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]  # the stubs are of the older Train
        return [callback for callback in callbacks if type(callback).__name__ not in UNWANTED_CALLBACKS]

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        parts["scaling_policy"] = QuietScaling(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts)  # type: ignore[misc]
