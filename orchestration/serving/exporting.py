"""`orchestrate export`."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel

from orchestration.config.document import absolute
from orchestration.config.values import is_uri
from orchestration.data import layout
from orchestration.data.fingerprints import digest
from orchestration.errors import InputError, suggest
from orchestration.records.tracking import tracking_uri_of
from orchestration.serving.model import NeedsData, trained_models
from orchestration.serving.saved import Choice, Saved

_NAMES = {"mlflow": "model", "safetensors": "model.safetensors", "onnx": "model.onnx", "huggingface": "huggingface"}
CPU = torch.device("cpu")


class Export(BaseModel):
    format: str
    path: str
    checkpoint: str
    registered: str | None = None  # a `models:/` URI


def export(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    register: str | None = None,
    **choice: Any,
) -> Export:
    """Writes an MLflow model, safetensors weights, an ONNX graph or a Hugging Face folder.

    The other keywords are those of `Choice`.
    """
    format = format or next((name for name in _NAMES if str(out).lower().endswith(f".{name}")), "mlflow")
    if format not in _NAMES:
        raise InputError(f"There is no format '{format}'. {suggest(format, _NAMES)}")
    if register and format != "mlflow":
        raise InputError("Only an MLflow model can be registered.")
    saved = Saved(folder, Choice(**choice))
    step, checkpoint = saved.checkpoint(saved.lead)
    is_ours = out is None and not is_uri(saved.folder.location)
    for_task = f"-{digest(saved.choice.task)[:8]}" if saved.choice.task else ""
    own_place = (
        saved.folder
        / f"export/{checkpoint.removeprefix('checkpoints/').removesuffix('.pt')}{for_task}/{_NAMES[format]}"
    )
    target = own_place if is_ours else absolute(os.fspath(out or _NAMES[format]))
    if is_uri(target):
        raise InputError("--out should be a local path.")
    if os.path.lexists(target) and not is_ours:
        raise InputError(f"{target} exists. Remove it, or choose another --out.")

    origin = {"experiment": saved.folder.manifest["name"], "trial": str(saved.trial.number), "step": str(step)}
    try:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder for {target} can't be made: {error.strerror}. Choose another --out.") from None
    with tempfile.TemporaryDirectory(dir=Path(target).parent, prefix=".export-") as scratch:
        draft = Path(scratch, Path(target).name)
        writers = {
            "mlflow": _as_mlflow,
            "safetensors": _as_safetensors,
            "onnx": _as_onnx,
            "huggingface": _as_huggingface,
        }
        writers[format](saved, draft, origin)
        shutil.rmtree(target, ignore_errors=True)
        for written in Path(scratch).iterdir():  # ONNX keeps large weights in a second file
            written.replace(Path(target).with_name(written.name))
    done = Export(format=format, path=target, checkpoint=saved.folder.shown(checkpoint))
    if register:
        from orchestration.serving.mlflow_model import register_model

        done.registered = register_model(Path(target), register, saved.folder, tracking_uri_of(saved.folder), origin)
    return done


def _as_safetensors(saved: Saved, path: Path, origin: dict[str, str]) -> None:
    state = saved.blueprint(saved.lead).state
    weights = state.get("evaluation_model", state["model"])
    if "heads" in state:
        parts = {"shared": weights} | {f"heads.{task}": head for task, head in state["heads"].items()}
        weights = {f"{prefix}.{name}": value for prefix, part in parts.items() for name, value in part.items()}
    tensors = {name: value.to_dense().contiguous().clone() for name, value in weights.items() if torch.is_tensor(value)}
    facts = {"model": _as_json(state["settings"]["model"]), "info": _as_json(state["info"])}
    if "tasks" in state:
        facts["tasks"] = _as_json({task: {"info": task_facts["info"]} for task, task_facts in state["tasks"].items()})
    safetensors.torch.save_file(tensors, path, origin | facts | {"format": "pt"})


def _as_onnx(saved: Saved, path: Path, origin: dict[str, str]) -> None:
    from orchestration.serving.onnx_model import save_onnx

    model, *others = (models := saved.models(saved.lead, CPU)).values()
    if others:
        raise InputError(f"An ONNX graph is for one task. Name it with --task. {suggest('', models)}")
    save_onnx(model, path, origin | {"info": _as_json(model.info)})


def _as_huggingface(saved: Saved, path: Path, origin: dict[str, str]) -> None:
    from orchestration.serving.huggingface import save_huggingface

    model, *others = (models := saved.models(saved.lead, CPU)).values()
    if others:
        raise InputError(f"A Hugging Face folder is for one task. Name it with --task. {suggest('', models)}")
    save_huggingface(model, path)


def _as_mlflow(saved: Saved, path: Path, origin: dict[str, str]) -> None:
    from orchestration.serving.mlflow_model import save_mlflow

    blueprint, models = saved.blueprint(saved.lead), saved.models(saved.lead, CPU)
    task, model = next(iter(models.items()))
    alone = trained_models(blueprint, CPU) if model.has_data else models
    if model.has_data and model.inputs:
        parts = layout.made_up(model.layout, 8)
        for ours, theirs in zip(
            *(candidate.predict_repeatably(parts).values() for candidate in (alone[task], model)), strict=True
        ):
            if torch.is_tensor(ours) and not torch.allclose(ours, theirs, equal_nan=True):
                raise NeedsData(
                    "The model predicts differently without its training data. Keep what it needs in Splits.info."
                )
    save_mlflow(blueprint, alone, path, origin)


def _as_json(value: Any) -> str:
    return json.dumps(value, default=lambda tensor: tensor.tolist())
