from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import Output, Settings, Splits, Trainable, read_table
from trainables.tabular.data import FileSettings, TableSettings, encode_splits

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
_NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class MlpSettings(Settings):
    hidden: list[PositiveInt] = Field([64, 64])
    dropout: float = Field(0.0, ge=0, lt=1)
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    norm: Literal["none", "batch", "layer"] = "none"
    embedding: PositiveInt = 8  # the width of each categorical column


class Mlp(nn.Module):
    def __init__(self, settings: MlpSettings, info: dict[str, Any]) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(
            nn.Embedding(len(known) + 1, settings.embedding) for known in info["categorical"].values()
        )
        for weight in self.embeddings.parameters():
            nn.init.zeros_(weight[0])  # a category that training never saw says nothing
        width = sum(1 + fit["flags_missing"] for fit in info["numeric"].values())
        width += settings.embedding * len(self.embeddings)
        layers: list[nn.Module] = []
        for size in settings.hidden:
            layers.append(nn.Linear(width, size))
            layers += [_NORMS[settings.norm](size)] if settings.norm in _NORMS else []
            layers += [_ACTIVATIONS[settings.activation](), nn.Dropout(settings.dropout)]
            width = size
        self.layers = nn.Sequential(*layers, nn.Linear(width, len(info.get("classes", [0]))))

    def forward(self, numeric: Tensor, categorical: Tensor) -> Tensor:
        if len(self.embeddings):
            embedded = [embedding(categorical[:, index]) for index, embedding in enumerate(self.embeddings)]
            numeric = torch.cat([numeric, *embedded], dim=1)
        return self.layers(numeric)


class Tabular(Trainable):
    Data: ClassVar[type[TableSettings]] = FileSettings
    Model = MlpSettings
    val_batch_size = 4096

    def data(self, settings: Any) -> Splits:
        return encode_splits(read_table(settings.path, text=settings.categorical), settings.path, settings)

    def model(self, settings: MlpSettings, data: Splits) -> nn.Module:
        self.target_fit = data.info.get("target_fit")
        return Mlp(settings, data.info)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Output:
        numeric, categorical, target = batch
        output = model(numeric, categorical)
        if self.target_fit is None:
            return Output(F.cross_entropy(output, target), output, target)
        # The network and its loss work on a standardised target, and the metrics on the user's own scale.
        mean, scale = self.target_fit["mean"], self.target_fit["scale"]
        loss = F.mse_loss(output[:, 0].float(), ((target - mean) / scale).float())
        return Output(loss, output[:, 0].double() * scale, target - mean)

    def evaluate(self, model: nn.Module, batch: list[Tensor]) -> Output:
        output = self.loss(model, batch)
        return output if self.target_fit else output._replace(prediction=output.prediction.float().softmax(dim=1))

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        from trainables.tabular.metrics import classification_metrics, regression_metrics

        return classification_metrics(len(data.info["classes"])) if "classes" in data.info else regression_metrics()
