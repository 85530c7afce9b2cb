"""A model's first weights: its own, a named initialisation, or another model's."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from orchestration.data import files
from orchestration.errors import SettingError
from orchestration.training.checkpointing import checkpoints
from orchestration.training.trainable import Trainable

Weights = dict[str, torch.Tensor]
_KEY = "trainer.pretrained"
_WRAPPERS = ("module.", "_orig_mod.", "model.", "shared.")  # from DDP, torch.compile, Lightning and our export
_FACTS = ("info", "tasks", "heads", "exposure")
_INITIALISED = (nn.Linear, nn.modules.conv._ConvNd)


class Donor(NamedTuple):
    """Weights to start from, with the `Splits.info` that they were trained with, if we saved them."""

    weights: Weights
    info: dict[str, Any] | None


class Fit(NamedTuple):
    loaded: list[str]
    total: int
    misfits: str

    def __str__(self) -> str:
        return f"{len(self.loaded)} of {self.total} tensors.\n  loaded: {some(self.loaded)}{self.misfits}"


@torch.no_grad()
def initialise(model: nn.Module, scheme: str) -> None:
    for module in model.modules():
        if isinstance(module, _INITIALISED) and any(one.requires_grad for one in _sources_of_weight(module)):
            # A pruned or normalised weight is computed from other tensors.
            weight = getattr(module, "weight_orig", getattr(module, "weight_v", module.weight))
            getattr(nn.init, f"{scheme}_")(weight)
            if parametrize.is_parametrized(module, "weight"):
                module.weight = weight
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def _sources_of_weight(module: nn.Module) -> list[nn.Parameter]:
    return [one for name, one in module.named_parameters() if name.startswith(("weight", "parametrizations.weight"))]


def freeze(model: nn.Module) -> None:
    """Stops a module from learning, and its batch norm from updating its statistics."""
    for module in model.requires_grad_(False).modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


def load_pretrained(model: nn.Module, donor: Donor, trainable: Trainable, info: dict[str, Any]) -> Fit:
    """Loads the tensors whose names and shapes fit."""
    current = _tensors(model.state_dict())
    spellings = [_within(donor.weights, prefix, keep_rest=True) for prefix in ("", *_WRAPPERS)]
    saved = in_file = max(spellings, key=lambda weights: len(weights.keys() & current.keys()))
    if donor.info is not None:
        with torch.random.fork_rng(devices=[]):
            saved = trainable.adapt(saved, model, donor.info, info)
    fitting = {name: saved[name] for name in current if name in saved and saved[name].shape == current[name].shape}
    misfits = {
        "other shape": [
            f"{name} {list(saved[name].shape)}, not {list(current[name].shape)}"
            for name in current
            if name in saved and name not in fitting
        ],
        "for other classes or inputs": [name for name in current if name in in_file and name not in saved],
        "not in the file": [name for name in current if name not in in_file and name not in saved],
        "not in the model": [name for name in saved if name not in current],
    }
    model.load_state_dict(fitting, strict=False)
    return Fit(
        list(fitting), len(current), "".join(f"\n  {why}: {some(names)}" for why, names in misfits.items() if names)
    )


def load_whole_model(model: nn.Module, location: str, trainable: Trainable, info: dict[str, Any]) -> str:
    """Loads weights into the model, or into the part that tasks share. Returns a line on what fitted."""
    weights, facts = _read(location)
    weights = {name: value for name, value in weights.items() if not (facts.get("tasks") and name.startswith("heads."))}
    fit, current = load_pretrained(model, Donor(weights, facts.get("info")), trainable, info), model.state_dict()
    if not any(current[name].is_floating_point() for name in fit.loaded):
        raise SettingError(_KEY, f"none of its {len(weights)} tensors fits the model.{fit.misfits}")
    return f"Pretrained weights fit {fit}"


def head_donors(location: str) -> dict[str, Callable[[], Donor]]:
    """The pretrained model's heads, by task. Each is read when it is needed, since there may be many."""
    weights, facts = _read(location)
    beside = (facts.get("heads") or {}).get("files")

    def donor(task: str) -> Donor:
        head_weights = (
            checkpoints.load_head(location, beside[task])["model"] if beside else _within(weights, f"heads.{task}.")
        )
        return Donor(_tensors(head_weights), facts["tasks"][task]["info"])

    return {task: functools.partial(donor, task) for task in facts.get("tasks", ())}


def saved_facts(location: str) -> tuple[dict[str, Any] | None, str | None]:
    """The `Splits.info` that weights were trained with, and the file of rows they have seen, if we saved them."""
    facts = (
        _metadata(location) if files.name_of(location).endswith(".safetensors") else _facts(checkpoints.read(location))
    )
    return facts.get("info"), facts.get("exposure")


def some(names: list[str], most: int = 40) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if len(names) > most else "")


def _read(location: str) -> tuple[Weights, dict[str, Any]]:
    """The weights in a file, and any facts that we saved with them."""
    if files.name_of(location).endswith(".safetensors"):
        import safetensors.torch

        try:
            return safetensors.torch.load(files.read(location)), _metadata(location)
        except safetensors.SafetensorError as error:
            raise SettingError(_KEY, f"is not a safetensors file: {error}") from None
    content = checkpoints.load(location)
    if not isinstance(content, Mapping):
        raise SettingError(_KEY, f"holds a {type(content).__name__}, and not a state_dict.")
    inner = (content.get(name) for name in ("evaluation_model", "model", "state_dict", "model_state_dict"))
    weights = next((found for found in inner if isinstance(found, Mapping)), content)
    return _tensors(weights), _facts(content)


def _facts(content: Any) -> dict[str, Any]:
    is_ours = isinstance(content, Mapping) and "progress" in content
    return {name: content[name] for name in _FACTS if is_ours and name in content}


def _metadata(location: str) -> dict[str, Any]:
    with files.open_file(location) as file, contextlib.suppress(ValueError, LookupError, OverflowError):
        header = json.loads(file.read(min(file.size(), int.from_bytes(file.read(8), "little"))))["__metadata__"]
        return {"info": dict(json.loads(header["info"])), "tasks": json.loads(header.get("tasks", "{}"))}
    return {}


def _tensors(state: Mapping[str, Any]) -> Weights:
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _within(weights: Weights, prefix: str, keep_rest: bool = False) -> Weights:
    return {name.removeprefix(prefix): one for name, one in weights.items() if keep_rest or name.startswith(prefix)}
