"""A model's predictions for a batch, as named columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from orchestration.errors import InputError
from orchestration.training.trainable import File, Trainable, as_output, overrides

Predict = Callable[[Any], Mapping[str, Any]]


def predictor(trainable: Trainable, model: nn.Module, info: dict[str, Any]) -> Predict:
    if overrides(trainable, "predict"):
        return lambda batch: trainable.predict(model, batch)
    default, names = DefaultPrediction(trainable, model), info.get("classes")
    return lambda batch: with_class_names(default(batch), names)


def with_class_names(outputs: dict[str, Tensor], names: list[Any] | None) -> dict[str, Any]:
    if (probabilities := outputs.get("probabilities")) is None:
        return outputs
    return class_columns(probabilities, names if names and len(names) == probabilities.shape[1] else None)


def class_columns(probabilities: Tensor, names: list[Any] | None = None) -> dict[str, Any]:
    """`prediction`, as the class's own name, and `probability_NAME` for each class."""
    names = list(range(probabilities.shape[1])) if names is None else names
    predicted = pa.array(names).take(probabilities.argmax(1).cpu().numpy())
    return {"prediction": predicted} | {
        f"probability_{name}": column for name, column in zip(names, probabilities.T, strict=True)
    }


class DefaultPrediction(nn.Module):
    """What `evaluate` gives as the prediction, or else the model's output. Scores for classes become probabilities."""

    def __init__(self, trainable: Trainable, model: nn.Module) -> None:
        super().__init__()
        self.trainable, self.model = trainable, model
        self.are_logits: bool | None = None  # settled on the first batch

    def forward(self, batch: Any) -> dict[str, Tensor]:
        with capturing(self.model) as outputs:
            output = as_output(self.trainable.evaluate(self.model, batch))
        prediction = next(reversed(outputs), None) if output.prediction is None else output.prediction
        if not isinstance(prediction, Tensor):
            raise InputError("The trainable's prediction isn't a tensor. Give it a predict(model, batch) method.")
        target = output.target
        is_a_class = isinstance(target, Tensor) and target.dim() == 1 and not target.is_floating_point()
        if not (is_a_class and prediction.dim() == 2 and prediction.shape[1] > 1):
            return {"prediction": prediction}
        scores = prediction.float()
        if self.are_logits is None:
            self.are_logits = not bool((scores >= 0).all() and (scores.sum(1) - 1).abs().max() < 1e-2)
        return {"prediction": scores.argmax(1), "probabilities": scores.softmax(1) if self.are_logits else scores}


@contextmanager
def capturing(module: nn.Module) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield outputs


def as_table(columns: Mapping[str, Any], keep: Callable[[File], Any]) -> pa.Table:
    """`keep` stores a file, and returns what the table should hold in its place."""
    arrays = {name: _as_array(column, keep) for name, column in columns.items()}
    if len(lengths := {len(array) for array in arrays.values()}) > 1:
        raise InputError(f"The columns of a batch's predictions should be equally long, not {sorted(lengths)}.")
    return pa.table(arrays)


def joined_batches(tables: Iterable[pa.Table]) -> pa.Table:
    """Arrow infers each batch's types alone, and one batch may have only None, or be padded to another length."""
    return pa.concat_tables(tables, promote_options="permissive")


def _as_array(column: Any, keep: Callable[[File], Any]) -> pa.Array:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if not isinstance(column, Tensor):
        return pa.array([keep(cell) if isinstance(cell, File) else cell for cell in column])
    values = column.detach().cpu()
    array = pa.array((values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).flatten().numpy())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
