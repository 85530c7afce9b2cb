"""A trained model as an MLflow model, with its signature, its requirements and all of its code."""

import importlib.metadata
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa

import orchestration
from orchestration.config.source import Source
from orchestration.data import files, layout
from orchestration.errors import ExperimentError
from orchestration.records.folder import Folder
from orchestration.records.summary import MLFLOW_LINK
from orchestration.records.tracking import MLFLOW_DEFAULTS, mirroring
from orchestration.serving import pyfunc
from orchestration.serving.inputs import from_arrays
from orchestration.serving.model import Blueprint, TrainedModel, side_by_side
from orchestration.training.checkpointing import checkpoints

for _name, _value in (MLFLOW_DEFAULTS | {"MLFLOW_LOGGING_LEVEL": "ERROR"}).items():
    os.environ.setdefault(_name, _value)

import mlflow  # noqa: E402
from mlflow.models import ModelSignature  # noqa: E402
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema, TensorSpec  # noqa: E402

from orchestration.records.mlflow_client import time_to_upload  # noqa: E402

_ALWAYS = (
    "mlflow",
    "torch",
    "numpy",
    "pandas",
    "pyarrow",
    "pydantic",
    "ruamel.yaml",
    "psutil",
    "safetensors",
    "lazy-loader",
)
_TYPES = {
    pa.types.is_boolean: DataType.boolean,
    pa.types.is_integer: DataType.long,
    pa.types.is_float32: DataType.float,
    pa.types.is_floating: DataType.double,
    pa.types.is_temporal: DataType.datetime,
    pa.types.is_binary: DataType.binary,
}


def save_mlflow(blueprint: Blueprint, models: dict[str, TrainedModel], path: Path, origin: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        bundle = Path(scratch, "trained")
        files.write(str(bundle / pyfunc.STATE), checkpoints.encode(blueprint.state), durable=False)
        for name, content in blueprint.source.files.items():
            files.write(str(bundle / pyfunc.SOURCE / name), content, durable=False)
        # The project isn't in a package index, where its name could be anyone's. So its code goes along.
        packages = {"orchestration", "trainables"} & {*sys.modules}
        home = Path(orchestration.__file__).parents[1]
        ignored = shutil.ignore_patterns("__pycache__")
        mlflow.pyfunc.save_model(
            path,
            loader_module=pyfunc.__name__,
            data_path=str(bundle),
            code_paths=[str(shutil.copytree(home / name, Path(scratch, name), ignore=ignored)) for name in packages],
            signature=_signature(models),
            pip_requirements=_requirements(blueprint.source, next(iter(models.values())), home),
            metadata=origin,
        )


def register_model(path: Path, name: str, folder: Folder, uri: str, origin: dict[str, str]) -> str:
    def fail(problem: str) -> None:
        raise ExperimentError(f"The model is in {path}, but isn't registered. {problem.splitlines()[0]}")

    if folder.read_json(MLFLOW_LINK).get("uri") != files.without_credentials(uri) or not _run_id(folder):
        with mirroring(folder, uri, fail):
            pass
    try:
        client, run_id = mlflow.MlflowClient(uri, uri), _run_id(folder)
        place = f"models/trial-{origin['trial']}/{path.parent.name}"
        with time_to_upload(sum(file.stat().st_size for file in path.rglob("*"))):
            client.log_artifacts(run_id, str(path), place)
        try:
            client.create_registered_model(name)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(
            name, f"{client.get_run(run_id).info.artifact_uri}/{place}", run_id, origin
        )
    except mlflow.MlflowException as error:
        fail(files.without_credentials(error.message))
    return f"models:/{name}/{version.version}"


def _run_id(folder: Folder) -> Any:
    return folder.read_json(MLFLOW_LINK).get("run_id")


def _signature(models: dict[str, TrainedModel]) -> ModelSignature:
    """The outputs are learnt from made-up tensors. No raw row is made up, since `encode` may refuse or remember it."""
    model = next(iter(models.values()))
    if model.has("encode"):
        schema = model.trainable.schema(model.info, False)
        inputs = Schema([ColSpec(_input_type(field.type), field.name, required=not field.nullable) for field in schema])
        try:
            outputs = side_by_side({task: _made_up_predictions(task_model) for task, task_model in models.items()})
        except Exception:  # its batches aren't plain tensors, or the model refuses these
            return ModelSignature(inputs)
    else:
        names, parts = model.inputs, layout.made_up(model.layout, 2)
        example = {name: parts[name].numpy() for name in names}
        specs: list[Any] = []
        for name, array in example.items():
            shape = [-1 if axis in layout.free_axes(model.layout, name) else n for axis, n in enumerate(array.shape)]
            specs.append(TensorSpec(array.dtype, shape, name if len(names) > 1 else None))
        inputs, outputs = Schema(specs), pyfunc.ServedModel(models).table(example)
    return ModelSignature(inputs, Schema([ColSpec(_type(field.type), field.name) for field in outputs.schema]))


def _made_up_predictions(model: TrainedModel) -> pa.Table:
    arrays = {name: part.numpy() for name, part in layout.made_up(model.layout, 2).items()}
    return model.table(from_arrays(model, arrays), lambda file: file.content)


def _input_type(kind: pa.DataType) -> Any:
    """pandas types a column by the rows at hand, and MLflow would refuse whole numbers as `double` or as text."""
    return _type(kind) if pa.types.is_nested(kind) or pa.types.is_binary(kind) else AnyType()


def _type(kind: pa.DataType) -> Any:
    if pa.types.is_nested(kind):
        return Array(_type(kind.value_type))
    return next((ours for matches, ours in _TYPES.items() if matches(kind)), DataType.string)


def _requirements(source: Source, model: TrainedModel, home: Path) -> list[str]:
    """What the trainable's code imports, at the versions installed here."""
    imported = source.imports()
    for kind in type(model.trainable).__mro__:
        if (parts := kind.__module__.split("."))[0] == "trainables":
            code_files = [
                file for name in (f"{parts[1]}/**/*", parts[1]) for file in home.glob(f"trainables/{name}.py")
            ]
            code = "".join(file.read_text("utf-8") for file in code_files)
            code_files += [file for file in home.glob("trainables/common/*.py") if f"common.{file.stem} " in code]
            imported |= Source(
                files={file.relative_to(home).as_posix(): file.read_bytes() for file in code_files}
            ).imports()
    providers = importlib.metadata.packages_distributions()
    names = {*_ALWAYS, *(name for module in imported for name in providers.get(module, ()))} - {"orchestration"}
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in sorted(names)]
