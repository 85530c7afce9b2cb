"""Particular modules of a model: one that a setting names, batch norm, and one on a device of its own."""

import torch
from torch import nn

from orchestration.data.transfer import to_device
from orchestration.errors import SettingError, suggest


def named_module(key: str, model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if not name or name not in modules:
        raise SettingError(key, f"is not a module of the model. {suggest(name, filter(None, modules))}")
    return modules[name]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def has_cudnn_dropout(model: nn.Module) -> bool:
    """On a GPU, an RNN's own dropout has a random state that torch's generator only seeds."""
    return any(isinstance(module, nn.RNNBase) and module.dropout for module in model.modules())


def place_on_device(module: nn.Module, device: torch.device, main: torch.device) -> None:
    """Moves a module to another device. Hooks move its inputs and outputs, so its callers need no change."""
    module.to(device)
    module.register_forward_pre_hook(lambda _, *inputs: to_device(inputs, device), with_kwargs=True)
    module.register_forward_hook(lambda _, __, output: to_device(output, main))
