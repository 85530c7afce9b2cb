from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, cast

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import (
    Figure,
    Graph,
    Multitask,
    Output,
    Splits,
    Tasks,
    Trainable,
    class_columns,
    confusion_matrix,
)
from trainables.common.by_name import Weights
from trainables.tabular.data import FileSettings, TableSettings, encode_new, encode_splits, read_file, table_schema
from trainables.tabular.network import Mlp, MlpSettings, Target, last_layer
from trainables.tabular.raw import FromRawColumns
from trainables.tabular.transfer import with_own_categories, with_own_target


class Tabular(Trainable):
    Data: ClassVar[type[TableSettings]] = FileSettings
    Model = MlpSettings
    val_batch_size = 4096
    loss_is_per_sample = True

    def data(self, settings: Any) -> Splits | Tasks:
        table = read_file(settings.path, settings)
        return encode_splits(table, settings.path, settings, self.fitted, self.inherited)

    def model(self, settings: MlpSettings, data: Splits) -> nn.Module:
        self.target = Target(data)
        return Mlp(settings, data.info)

    def head(self, settings: MlpSettings, data: Splits) -> nn.Module:
        layer = last_layer(settings, data.info)
        layer.target = Target(data)
        return layer

    def adapt(self, weights: Weights, model: Any, old: dict[str, Any], new: dict[str, Any]) -> Weights:
        if "kinds" not in old or not isinstance(model, Mlp | nn.Linear):  # another trainable's, or a subclass's own
            return weights
        if isinstance(model, nn.Linear):
            return with_own_target(weights, model, "", old, new)
        weights, last = with_own_categories(weights, old, new), len(model.layers) - 1
        return (
            with_own_target(weights, cast(nn.Linear, model.layers[last]), f"layers.{last}.", old, new)
            if "target" in new
            else weights
        )

    def _target(self, model: Any) -> Target:
        return cast(Target, model.head.target if isinstance(model, Multitask) else self.target)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Output:
        numeric, categorical, target = batch
        output, about = model(numeric, categorical), self._target(model)
        if about.fit is None:
            weight = None if about.penalty is None else about.penalty[target].sum()
            return Output(F.cross_entropy(output, target, about.penalty), output, target, weight)
        # The network and its loss work on a standardised target, and the metrics on the user's own scale.
        mean, scale = about.fit["mean"], about.fit["scale"]
        loss = F.mse_loss(output[:, 0].float(), ((target - mean) / scale).float())
        return Output(loss, output[:, 0].double() * scale, target - mean)

    def evaluate(self, model: nn.Module, batch: list[Tensor]) -> Output:
        output = self.loss(model, batch)
        return (
            output if self._target(model).fit else output._replace(prediction=output.prediction.float().softmax(dim=1))
        )

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        from trainables.common.metrics import classification_metrics, regression_metrics

        return classification_metrics(len(data.info["classes"])) if "classes" in data.info else regression_metrics()

    def figures(self, model: nn.Module, data: Splits, batches: Iterable[list[Tensor]]) -> list[Figure]:
        if not self.target.labels:
            return []
        predicted, true = zip(*((model(*batch[:2]).argmax(1), batch[2]) for batch in batches), strict=True)
        return confusion_matrix(torch.cat(predicted), torch.cat(true), data.info["classes"])

    def predict(self, model: nn.Module, batch: list[Tensor]) -> Mapping[str, Any]:
        output, about = model(*batch[:2]), self._target(model)
        if about.fit:
            return {"prediction": output[:, 0].double() * about.fit["scale"] + about.fit["mean"]}
        return class_columns(output.float().softmax(1), about.labels)

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        return table_schema(info, labelled)

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        return encode_new(table, info, labelled)

    def graph(self, model: nn.Module, info: dict[str, Any]) -> Graph:
        module = FromRawColumns(model, info)
        return Graph(module, module.example())
