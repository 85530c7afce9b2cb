from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, cast

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import (
    Experiment,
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
from trainables.tabular import defaults
from trainables.tabular.data import encode_new, encode_splits, table_schema
from trainables.tabular.ensemble import Ensemble, head_for
from trainables.tabular.giveaways import telling_columns
from trainables.tabular.mlp import Mlp, last_layer
from trainables.tabular.raw import FromRawColumns
from trainables.tabular.reading import FileSettings, TableSettings, read_file
from trainables.tabular.settings import NetworkSettings
from trainables.tabular.transfer import adapted

_MOST_NAMED = 5


class Target(nn.Module):
    """What the loss and the predictions need to know. A module, so that it follows its model to the device."""

    penalty: Tensor | None

    def __init__(self, data: Splits) -> None:
        super().__init__()
        self.fit, self.labels = data.info.get("target_fit"), data.info.get("labels")
        self.register_buffer("penalty", data.loss_weights, persistent=False)


class Constant(nn.Module):
    """Gives each class its share of the training rows, or predicts the mean of their targets."""

    output: Tensor

    def __init__(self, data: Splits) -> None:
        super().__init__()
        if classes := data.info.get("classes"):
            counts = data.labels.bincount(minlength=len(classes)) + 1e-3  # a class may be in no training row
            output = (counts if data.loss_weights is None else counts * data.loss_weights).log()
        else:
            fit = data.info["target_fit"]
            output = (data.train.tensors[-1].mean(0, keepdim=True) - fit["mean"]) / fit["scale"]
        self.register_buffer("output", output.float())

    def forward(self, numeric: Tensor, categorical: Tensor) -> Tensor:
        return self.output.expand(len(numeric), -1)


class Tabular(Trainable):
    Data: ClassVar[type[TableSettings]] = FileSettings
    Model = NetworkSettings
    val_batch_size = 4096
    loss_is_per_sample = True
    search_space = defaults.SEARCH_SPACE

    def data(self, settings: Any) -> Splits | Tasks:
        table = read_file(settings.path, settings)
        return encode_splits(table, settings.path, settings, self.fitted, self.inherited)

    @classmethod
    def defaults(cls, data: Any, model: Any) -> Mapping[str, Any]:
        # A subclass's own methods expect one output for each row.
        is_as_shipped = all(getattr(cls, name) is getattr(Tabular, name) for name in ("model", "head", "loss", "step"))
        return defaults.for_network(model, is_as_shipped) if isinstance(model, NetworkSettings) else {}

    def default_training(self, data: Splits, experiment: Experiment) -> Mapping[str, Any]:
        return defaults.for_training(data, experiment)

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.target = Target(data)
        return (Ensemble if settings.network == "ensemble" else Mlp)(settings, data.info)

    def head(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        layer = (head_for if settings.network == "ensemble" else last_layer)(settings, data.info)
        layer.target = Target(data)
        return layer

    def adapt(self, weights: Weights, model: Any, old: dict[str, Any], new: dict[str, Any]) -> Weights:
        return adapted(weights, model, old, new) if "kinds" in old else weights  # else, another trainable's

    def _target(self, model: Any) -> Target:
        return cast(Target, model.head.target if isinstance(model, Multitask) else self.target)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Output:
        numeric, categorical, target = batch
        output, about = model(numeric, categorical), self._target(model)
        weight = None if about.penalty is None else about.penalty[target].sum()
        if output.dim() == 3:  # each member of an ensemble learns by itself
            output, target = output.flatten(0, 1), target.repeat(len(output))
        if about.fit is None:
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

    def baseline(self, data: Splits) -> nn.Module | None:
        return Constant(data) if self._is_encoded_by_us(data) else None

    def warnings(self, data: Splits) -> Iterator[str]:
        if self._is_encoded_by_us(data) and (found := list(telling_columns(data.train.tensors, data.info))):
            names = ", ".join(f"'{name}'" for name in found[:_MOST_NAMED]) + (
                " and others" if found[_MOST_NAMED:] else ""
            )
            yield (
                f"Warning: {'the column' if len(found) == 1 else 'each of the columns'} {names} gives "
                f"'{data.info['target']}' away, since it alone predicts it almost without error. If such a column "
                "isn't known at the time of a prediction, name it in data.drop."
            )

    def _is_encoded_by_us(self, data: Splits) -> bool:
        """A subclass may make its own data, or give its network other inputs."""
        is_ours = type(self).loss is Tabular.loss and type(self).model is Tabular.model
        return is_ours and "kinds" in data.info and len(getattr(data.train, "tensors", ())) == 3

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
