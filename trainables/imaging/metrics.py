"""Scores of whole masks on their files' own grid, and of predicted values."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from monai.metrics import DiceHelper, compute_hausdorff_distance
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric

from trainables.common.metrics import R2
from trainables.imaging.datasets import Whole

_DICE = DiceHelper(ignore_empty=False)


def dice(predicted: Tensor, true: Tensor) -> float:
    return float(_DICE.compute_channel(predicted, true))


def hausdorff95(predicted: Tensor, true: Tensor, spacing: list[float]) -> float:
    """A structure that is missed, or made up, is as far off as the image's diagonal."""
    if not (predicted.any() and true.any()):
        return math.hypot(*(side * step for side, step in zip(true.shape, spacing, strict=True)))
    ours, theirs = (mask[None, None].cpu() for mask in (predicted, true))
    return float(compute_hausdorff_distance(ours, theirs, include_background=True, percentile=95, spacing=spacing))


def foreground(predicted: Tensor, true: Tensor, members: Any) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each class after the background that is in either mask: its number, and where it is in both."""
    masks = predicted.int(), true.int()
    for number, covers in enumerate(torch.tensor(members[1:], device=true.device)):
        ours, theirs = (covers[mask] for mask in masks)
        if ours.any() or theirs.any():
            yield number, ours, theirs


class MaskScores(Metric):
    """Means over the pairs of a row and a foreground class, and for each class over the rows."""

    sums: Tensor
    counts: Tensor

    def __init__(self, info: dict[str, Any], name: str) -> None:
        super().__init__()
        self.name, self.classes, self.members = name, info["classes"][1:], info["members"]
        for state in ("sums", "counts"):
            self.add_state(state, torch.zeros(len(self.classes), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, masks: list[Tensor], batch: list[Whole]) -> None:
        for mask, sample in zip(masks, batch, strict=True):
            assert sample.truth is not None
            for number, *pair in foreground(mask, sample.truth, self.members):
                is_dice = self.name == "dice"
                self.sums[number] += dice(*pair) if is_dice else hausdorff95(pair[0], pair[1], sample.placement.spacing)
                self.counts[number] += 1

    def compute(self) -> dict[str, Any]:
        each = zip(self.classes, self.sums, self.counts, strict=True)
        by_class = {label: total / count for label, total, count in each if count}
        # With nothing to find and nothing found, the masks agree.
        overall = self.sums.sum() / self.counts.sum() if self.counts.any() else float(self.name == "dice")
        return {"": overall} | by_class


def value_metrics() -> dict[str, Metric]:
    return {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError(), "r2": R2()}
