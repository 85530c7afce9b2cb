"""Apart from the trainable, since torchmetrics is slow to import and `predict` doesn't need it."""

from torch import Tensor
from torchmetrics import MeanMetric


class Perplexity(MeanMetric):
    def compute(self) -> Tensor:
        return super().compute().exp()
