"""Weights against class imbalance, from the rows or voxels of the training split."""

from typing import NamedTuple

import torch
from torch import Tensor


class ClassWeights(NamedTuple):
    """One number for each class. A class with no examples gets 0 throughout, and doesn't affect the rest."""

    counts: Tensor
    frequency: Tensor  # its share of the examples
    penalty: Tensor  # the inverse frequency, scaled to add up to 1
    sampling: Tensor  # the chance that a balanced draw is of this class

    @classmethod
    def of_rows(cls, labels: Tensor, classes: int) -> ClassWeights:
        """A row is drawn in proportion to its class's penalty, so every class that has rows is equally likely."""
        weights = cls.of_voxels(labels.bincount(minlength=classes))
        present = (weights.counts > 0).double()
        return weights._replace(sampling=present / present.sum())

    @classmethod
    def of_voxels(cls, counts: Tensor) -> ClassWeights:
        """A patch is centred on a class in proportion to its penalty."""
        counts = counts.double()
        inverse = torch.where(counts > 0, 1 / counts, 0)
        return cls(counts, counts / counts.sum(), inverse / inverse.sum(), inverse / inverse.sum())

    @classmethod
    def pooled(cls, each: list[ClassWeights]) -> ClassWeights:
        """The weights for one loss over several sources. Each source is still sampled by its own weights."""
        counts = torch.nn.utils.rnn.pad_sequence([weights.counts for weights in each]).sum(1)
        return cls.of_voxels(counts)._replace(sampling=each[0].sampling)

    def as_lists(self) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in self._asdict().items()}
