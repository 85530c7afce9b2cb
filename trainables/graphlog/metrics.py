import torch
from torch import Tensor
from torchmetrics import Metric


class AccuracyBesideMajority(Metric):
    """`majority` is the score for always giving the commonest answer of the world's training split."""

    counts: Tensor

    def __init__(self, commonest: int) -> None:
        super().__init__()
        self.commonest = commonest
        self.add_state("counts", torch.zeros(3, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, answers: Tensor) -> None:
        self.counts += torch.stack([logits.argmax(1) == answers, answers == self.commonest, answers >= 0]).sum(1)

    def compute(self) -> dict[str, Tensor]:
        right, commonest, all_of_them = self.counts.double()
        return {"accuracy": right / all_of_them, "majority": commonest / all_of_them}
