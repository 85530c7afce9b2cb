"""A model's first weights: its own, a named initialisation, or another model's."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from orchestration.data import files
from orchestration.errors import SettingError
from orchestration.training import checkpoints

Weights = dict[str, torch.Tensor]
_KEY = "trainer.pretrained"
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # prefixes from DDP, torch.compile and Lightning
_INITIALISED = (nn.Linear, nn.modules.conv._ConvNd)


def initialise(model: nn.Module, scheme: str) -> None:
    for module in model.modules():
        if isinstance(module, _INITIALISED) and module.weight.requires_grad:
            getattr(nn.init, f"{scheme}_")(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def freeze(model: nn.Module) -> None:
    """Batch norm's statistics stand still too."""
    for module in model.requires_grad_(False).modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


def load_pretrained(model: nn.Module, location: str, adapt: Callable[[Weights], Weights] = dict) -> str:
    """Loads the tensors whose names and shapes fit. Returns an account of what did and didn't."""
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    saved = _read_weights(location)
    spellings = [{name.removeprefix(prefix): value for name, value in saved.items()} for prefix in ("", *_WRAPPERS)]
    saved = adapt(max(spellings, key=lambda weights: len(weights.keys() & own.keys())))
    fitting = {name: saved[name] for name in own if name in saved and saved[name].shape == own[name].shape}
    misfits = {
        "other shape": [
            f"{name} {list(saved[name].shape)}, not {list(own[name].shape)}"
            for name in own
            if name in saved and name not in fitting
        ],
        "not in the file": [name for name in own if name not in saved],
        "not in the model": [name for name in saved if name not in own],
    }
    account = "".join(f"\n  {why}: {_some(names)}" for why, names in misfits.items() if names)
    if not any(value.is_floating_point() for value in fitting.values()):
        raise SettingError(_KEY, f"none of its {len(saved)} tensors fits the model.{account}")
    model.load_state_dict(fitting, strict=False)
    return f"Pretrained weights fit {len(fitting)} of {len(own)} tensors.\n  loaded: {_some(list(fitting))}{account}"


def info_beside(location: str) -> dict[str, Any] | None:
    """The `Splits.info` that weights were trained with, if we saved them."""
    if not files.name_of(location).endswith(".safetensors"):
        content = checkpoints.load(location)
        return content.get("info") if isinstance(content, Mapping) and "progress" in content else None
    with files.open_file(location) as file, contextlib.suppress(ValueError, LookupError, OverflowError):
        header = file.read(min(file.size(), int.from_bytes(file.read(8), "little")))
        return dict(json.loads(json.loads(header)["__metadata__"]["info"]))
    return None


def _read_weights(location: str) -> Weights:
    content: Any
    if files.name_of(location).endswith(".safetensors"):
        import safetensors.torch

        try:
            content = safetensors.torch.load(files.read(location))
        except safetensors.SafetensorError as error:
            raise SettingError(_KEY, f"is not a safetensors file: {error}") from None
    else:
        content = checkpoints.load(location)
    if not isinstance(content, Mapping):
        raise SettingError(_KEY, f"holds a {type(content).__name__}, and not a state_dict.")
    inner = (content.get(name) for name in ("evaluation_model", "model", "state_dict", "model_state_dict"))
    weights = next((found for found in inner if isinstance(found, Mapping)), content)
    return {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}


def _some(names: list[str], most: int = 40) -> str:
    return "; ".join(names[:most]) + f"; and {len(names) - most} more" * (len(names) > most)
