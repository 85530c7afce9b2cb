"""Metrics as scikit-learn defines them. With two classes, recall and F1 are those of the later class.

One that the rows leave undefined is left out.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanSquaredError, Metric, R2Score
from torchmetrics.classification import BinaryAUROC, MulticlassAUROC, MulticlassStatScores
from torchmetrics.utilities import dim_zero_cat


class _CountScores(MulticlassStatScores):
    """Several scores from one pass over the predictions."""

    score_names = ("accuracy", "balanced_accuracy", "recall", "f1")  # so the driver needn't train a batch to learn them

    def compute(self) -> dict[str, Tensor]:  # type: ignore[override]
        hits, false_alarms, _, misses, support = super().compute().double().T
        f1 = 2 * hits / (2 * hits + false_alarms + misses)
        return {
            "accuracy": hits.sum() / support.sum(),
            "balanced_accuracy": (hits / support).nanmean(),
            "recall": (hits / support)[1].nan_to_num() if len(f1) == 2 else (hits / support).nanmean(),
            "f1": f1[1].nan_to_num() if len(f1) == 2 else f1.nanmean(),
        }


class _TwoClassAuroc(BinaryAUROC):
    def update(self, probabilities: Tensor, target: Tensor) -> None:
        super().update(probabilities[:, 1], target)

    def compute(self) -> Any:
        return super().compute() if len(dim_zero_cat(self.target).unique()) > 1 else {}


class _Auroc(MulticlassAUROC):
    """The mean over the classes that are there; torchmetrics would count an absent one as 0."""

    def compute(self) -> Any:
        present = dim_zero_cat(self.target).unique()
        with warnings.catch_warnings(action="ignore"):
            return super().compute()[present].mean() if len(present) > 1 else {}


class R2(R2Score):
    """torchmetrics takes sums of squares below 1e-4 for zero, and so small targets for a perfect fit."""

    def __init__(self) -> None:
        super().__init__()
        self.set_dtype(torch.float64)

    def compute(self) -> Any:
        spread = self.sum_squared_error - self.sum_error**2 / self.total
        return (1 - self.residual / spread).mean() if (spread > 1e-9 * self.sum_squared_error).all() else {}

    def update(self, prediction: Tensor, target: Tensor) -> None:
        super().update(prediction.double(), target.double())


def classification_metrics(classes: int) -> dict[str, Metric]:
    auroc = _TwoClassAuroc(validate_args=False) if classes == 2 else _Auroc(classes, None, validate_args=False)
    return {"": _CountScores(classes, average=None, validate_args=False), "auroc": auroc}


def regression_metrics() -> dict[str, Metric]:
    return {"rmse": MeanSquaredError(squared=False), "r2": R2()}
