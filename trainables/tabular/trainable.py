from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

import pyarrow as pa
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import (
    Figure,
    Graph,
    Output,
    Settings,
    Splits,
    Trainable,
    class_columns,
    confusion_matrix,
    read_table,
)
from trainables.tabular.data import FileSettings, TableSettings, encode_new, encode_splits, table_schema
from trainables.tabular.raw import FromRawColumns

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
    loss_is_per_sample = True

    def data(self, settings: Any) -> Splits:
        return encode_splits(read_table(settings.path, text=settings.categorical), settings.path, settings, self.fitted)

    def model(self, settings: MlpSettings, data: Splits) -> nn.Module:
        self.target_fit, self.labels = data.info.get("target_fit"), data.info.get("labels")
        self.cross_entropy = nn.CrossEntropyLoss(data.loss_weights)
        return Mlp(settings, data.info)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Output:
        numeric, categorical, target = batch
        output = model(numeric, categorical)
        if self.target_fit is None:
            penalty = self.cross_entropy.weight
            weight = None if penalty is None else penalty[target].sum()
            return Output(F.cross_entropy(output, target, penalty), output, target, weight)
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

    def figures(self, model: nn.Module, data: Splits, batches: Iterable[list[Tensor]]) -> list[Figure]:
        if not self.labels:
            return []
        predicted, true = zip(*((model(*batch[:2]).argmax(1), batch[2]) for batch in batches), strict=True)
        return confusion_matrix(torch.cat(predicted), torch.cat(true), data.info["classes"])

    def predict(self, model: nn.Module, batch: list[Tensor]) -> Mapping[str, Any]:
        output = model(*batch[:2])
        if self.target_fit:
            return {"prediction": output[:, 0].double() * self.target_fit["scale"] + self.target_fit["mean"]}
        return class_columns(output.float().softmax(1), self.labels)

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        return table_schema(info, labelled)

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        return encode_new(table, info, labelled)

    def graph(self, model: nn.Module, info: dict[str, Any]) -> Graph:
        module = FromRawColumns(model, info)
        return Graph(module, module.example())
