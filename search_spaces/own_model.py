"""A small CNN on handwritten digits. Put your own data, model and loss in their place."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import Accuracy, Metric

from orchestration import DataSettings, Output, Settings, Splits, Trainable


class SmallCnn(Trainable):
    class Model(Settings):  # the keys of `model:`; a Data class does the same for `data:`
        channels: int = 16
        dropout: float = 0.1

    def data(self, settings: DataSettings) -> Splits:  # split by `data.val` and `data.test`
        digits = load_digits()
        images, labels = torch.tensor(digits.images[:, None]).float(), torch.tensor(digits.target)
        return Splits(TensorDataset(images, labels), labels=labels)  # with labels, the splits are stratified

    def model(self, settings: Model, data: Splits) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, settings.channels, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.channels * 4 * 4, 10),
        )

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> Output:
        images, labels = batch
        logits = model(images / 16)  # scaled here, so that `predict` and `export` take raw pixels
        return Output(nn.functional.cross_entropy(logits, labels), logits, labels)

    def metrics(self, data: Splits) -> dict[str, Metric]:
        return {"accuracy": Accuracy("multiclass", num_classes=10)}
