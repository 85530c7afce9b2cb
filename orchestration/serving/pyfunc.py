"""What MLflow calls to load an exported model. The export carries a copy of this package, and unpickles nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orchestration.config.source import Source
from orchestration.serving.inputs import encoded, from_arrays
from orchestration.serving.model import Blueprint, TrainedModel
from orchestration.training import checkpoints
from orchestration.training.prediction import as_table

STATE, SOURCE = "state.pt", "source"


class ServedModel:
    def __init__(self, model: TrainedModel) -> None:
        self.model = model

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Takes a DataFrame of raw columns, or tensors; gives a DataFrame."""
        table = self.table(model_input)
        frame = table.to_pandas()
        for field in filter(lambda field: pa.types.is_nested(field.type), table.schema):
            frame[field.name] = table[field.name].to_pylist()  # arrays of arrays can't go into JSON
        return frame

    def table(self, given: Any) -> pa.Table:
        model = self.model
        if model.has("encode"):
            columns = {name: pa.array(given[name], from_pandas=True) for name in given}
            dataset = encoded(model, pa.table(columns), False, "The input")[0]
        else:
            arrays = given if isinstance(given, Mapping) else {model.inputs[0]: given}
            dataset = from_arrays(model, {name: np.asarray(array) for name, array in arrays.items()})
        batches = model.batches(dataset)
        return pa.concat_tables(as_table(model.predict(batch), lambda file: file.content) for batch, _ in batches)


def _load_pyfunc(path: str) -> ServedModel:
    root = Path(path, SOURCE)
    own = {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}
    blueprint = Blueprint(Source(files=own), checkpoints.load(str(Path(path, STATE))))
    return ServedModel(TrainedModel(blueprint, torch.device("cuda" if torch.cuda.is_available() else "cpu")))
