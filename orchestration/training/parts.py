"""Particular modules of a model: one that a setting names, batch norm, and one on a device of its own."""

import torch
from torch import nn

from orchestration import devices
from orchestration.config.roles import Auxiliary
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


def auxiliary_device(auxiliary: Auxiliary | None, main: torch.device) -> torch.device | None:
    """None where the learner is on the CPU, and so is everything else."""
    if not auxiliary or main.type == "cpu":
        return None
    if not auxiliary.gpus:
        return torch.device("cpu")
    if not (second := devices.next_gpu(main)):
        raise SettingError("resources.auxiliary", "asks for a second GPU, and there is one. Set its gpus to 0.")
    return second


def set_apart(module: nn.Module, own: torch.device, main: torch.device) -> None:
    """Its inputs follow it and its outputs come back, so the code that calls it still knows of one device."""
    module.to(own)
    module.register_forward_pre_hook(lambda _, *inputs: to_device(inputs, own), with_kwargs=True)
    module.register_forward_hook(lambda _, __, output: to_device(output, main))
