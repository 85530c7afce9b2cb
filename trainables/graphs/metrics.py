"""The metrics of `tabular`, and the errors that serve as a metric whatever the loss is."""

from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanMetric, MeanSquaredError, Metric

from trainables.common.metrics import classification_metrics, regression_metrics
from trainables.graphs.encoding import Info


class _NegativeLogLikelihood(MeanMetric):
    def update(self, probabilities: Tensor, target: Tensor) -> None:  # type: ignore[override]
        super().update(-probabilities.gather(1, target[:, None]).clamp(min=1e-30).log())


def metrics_for(info: Info) -> dict[str, Metric]:
    if "classes" in info:
        return classification_metrics(len(info["classes"])) | {"nll": _NegativeLogLikelihood("disable")}
    return regression_metrics() | {"mse": MeanSquaredError(), "mae": MeanAbsoluteError()}
