"""What MLflow calls to load an exported model. The export carries a copy of this package, and unpickles nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestration.config.source import Source
from orchestration.devices import best_device
from orchestration.serving.frames import as_table
from orchestration.serving.inputs import encoded, from_arrays
from orchestration.serving.model import Blueprint, TrainedModel, side_by_side, trained_models
from orchestration.training.checkpointing import checkpoints

STATE, SOURCE = "state.pt", "source"


class ServedModel:
    def __init__(self, models: dict[str, TrainedModel]) -> None:
        self.models = models

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Takes a DataFrame of raw columns, or tensors; gives a DataFrame."""
        table = self.table(model_input)
        frame = table.to_pandas()
        for field in filter(lambda field: pa.types.is_nested(field.type), table.schema):
            frame[field.name] = table[field.name].to_pylist()  # arrays of arrays can't go into JSON
        return frame

    def table(self, given: Any) -> pa.Table:
        return side_by_side(
            {
                task: model.table(_dataset(model, given), lambda file: file.content)
                for task, model in self.models.items()
            }
        )


def _dataset(model: TrainedModel, given: Any) -> Any:
    if model.has("encode"):
        return encoded(model, as_table(given, model.trainable.schema(model.info, False)), False, "The input")[0]
    given = given.to_numpy() if hasattr(given, "to_numpy") else given
    arrays = given if isinstance(given, Mapping) else {model.inputs[0]: given}
    return from_arrays(model, {name: np.asarray(array) for name, array in arrays.items()})


def _load_pyfunc(path: str) -> ServedModel:
    root = Path(path, SOURCE)
    code = {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}
    blueprint = Blueprint(Source(files=code), checkpoints.load(str(Path(path, STATE))))
    return ServedModel(trained_models(blueprint, best_device()))
