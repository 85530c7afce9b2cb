"""Updates metrics so that their result doesn't depend on the batch size.

torchmetrics takes scores that all lie in [0, 1] for probabilities, and any others for logits, and decides anew for
each batch. Here it is decided once, for all batches on all ranks.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from orchestration.ranks import Ranks

_ENOUGH_TO_TELL = 2**22  # so many scores, all in [0, 1], are probabilities


class MetricFeed:
    def __init__(self, metrics: Iterable[nn.Module]) -> None:
        self.metrics: list[tuple[Any, str | None]] = [part for metric in metrics for part in _by_activation(metric)]
        self.guessing = [(metric, activation) for metric, activation in self.metrics if activation]
        self.are_logits: bool | None = None
        self.held: list[tuple[Tensor, Any]] = []
        self.scores_held = 0

    def update(self, prediction: Any, target: Any) -> None:
        has_scores = isinstance(prediction, Tensor) and prediction.is_floating_point() and target is not None
        for metric, activation in self.metrics:
            if not (activation and has_scores):
                metric.update(*(prediction,) if target is None else (prediction, target))
        if not (self.guessing and has_scores):
            return
        if not self.are_logits and ((prediction < 0) | (prediction > 1)).any():
            self.are_logits = True
        elif self.are_logits is None and self.scores_held > _ENOUGH_TO_TELL:
            self.are_logits = False
        if self.are_logits is None:
            self.held.append((prediction.clone(), target))
            self.scores_held += prediction.numel()
        else:
            self.held.append((prediction, target))
            self._release()

    def finish(self, ranks: Ranks) -> None:
        """Every rank has to call this."""
        if self.guessing:
            self.are_logits = any(ranks.gather(self.are_logits))
            self._release()

    def _release(self) -> None:
        for scores, target in self.held:
            for metric, activation in self.guessing:
                if not self.are_logits or (activation == "softmax" and scores.dim() <= target.dim()):
                    metric.update(scores, target)
                else:
                    metric.update(scores.softmax(1) if activation == "softmax" else scores.sigmoid(), target)
        self.held.clear()


def _by_activation(metric: Any) -> Iterator[tuple[Any, str | None]]:
    """The metric with what it would apply to logits. A collection of unlike metrics is taken apart."""
    leaves = [part for part in metric.modules() if hasattr(part, "update") and not list(part.children())]
    activations = {_activation(leaf) for leaf in leaves if not isinstance(leaf, nn.ModuleDict | nn.ModuleList)}
    if len(activations) > 1 and isinstance(metric, nn.ModuleDict):
        for member in metric.children():
            yield from _by_activation(member)
    else:
        yield metric, activations.pop() if len(activations) == 1 else None


def _activation(metric: torch.nn.Module) -> str | None:
    if not type(metric).update.__module__.startswith("torchmetrics.classification"):  # type: ignore[attr-defined]
        return None
    return "softmax" if any(kind.__name__.startswith("Multiclass") for kind in type(metric).__mro__) else "sigmoid"
