"""Fashion-MNIST as a user's own trainables."""

from pathlib import Path

import networks
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from orchestration import DataSettings, Output, Settings, Splits, Trainable


class Mlp(Trainable):
    class Data(DataSettings):
        path: Path

    class Model(Settings):
        hidden: list[int] = [128]  # noqa: RUF012
        dropout: float = 0.0

    flat = True

    def data(self, settings: Data) -> Splits:
        tensors = networks.fashion_mnist(settings.path, self.flat)
        return Splits(TensorDataset(*tensors[:2]), TensorDataset(*tensors[2:]))

    def model(self, settings: Model, data: Splits) -> nn.Module:
        return networks.mlp(784, settings.hidden, 10, settings.dropout)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Output:
        logits = model(batch[0])
        return Output(nn.functional.cross_entropy(logits, batch[1]), logits, batch[1])

    def metrics(self, data: Splits) -> dict:
        from torchmetrics import Accuracy

        return {"accuracy": Accuracy("multiclass", num_classes=10)}


class Cnn(Mlp):
    flat = False

    def model(self, settings: Mlp.Model, data: Splits) -> nn.Module:
        return networks.cnn()
