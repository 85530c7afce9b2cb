"""Optimizers and their parameter groups, from settings."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestration.config import experiment as settings
from orchestration.errors import SettingError, suggest
from orchestration.training.factories import check_arguments, find_class

_HAVE_FUSED_KERNELS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def optimizer_class(key: str, chosen: settings.Optimizer) -> Any:
    factory = find_class(key, chosen.name, torch.optim, Optimizer)
    check_arguments(key, factory, chosen.arguments, ("name", "groups"))
    for index, group in enumerate(chosen.groups):
        check_arguments(f"{key}.groups.{index}", factory, group.model_extra or {}, ("match",))
    return factory


def build_optimizers(
    experiment: settings.Experiment, model: nn.Module, parameters: Mapping[str, Iterable[nn.Parameter]]
) -> dict[str, Optimizer]:
    for name in set(experiment.optimizers) - set(parameters):
        problem = f"is not one of the trainable's optimizers. {suggest(name, parameters)}"
        raise SettingError(f"optimizers.{name}", problem)
    names = {parameter: name for name, parameter in model.named_parameters()}
    has_sparse_gradients = any(getattr(module, "sparse", False) is True for module in model.modules())
    optimizers = {}
    for name, own in parameters.items():
        key = f"optimizers.{name}" if name in experiment.optimizers else "optimizer"
        chosen = experiment.optimizers.get(name, experiment.optimizer)
        own = list(own)
        if any(parameter not in names for parameter in own):
            raise ValueError(f"Optimizer '{name}' has a parameter outside the model, which would not be saved.")
        groups = _groups(key, chosen, {names[parameter]: parameter for parameter in own})
        can_fuse = not has_sparse_gradients and all(parameter.is_floating_point() for parameter in own)
        optimizers[name] = build_optimizer(key, chosen, groups, can_fuse)
    return optimizers


def build_optimizer(key: str, chosen: settings.Optimizer, groups: Any, can_fuse: bool = False) -> Optimizer:
    factory = optimizer_class(key, chosen)
    arguments = {name: tuple(value) if name == "betas" else value for name, value in chosen.arguments.items()}
    if can_fuse and factory in _HAVE_FUSED_KERNELS and not {"fused", "foreach", "differentiable"} & set(arguments):
        arguments["fused"] = True
    try:
        return factory(groups, **arguments)
    except (ValueError, TypeError) as error:
        raise SettingError(key, f"{factory.__name__} refused {chosen.arguments}: {error}") from None


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # Fused kernels assume, without checking, that state is laid out in memory as its parameter is.
    for parameter, own in optimizer.state.items():
        for name, value in own.items():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim() > 1:
                own[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _groups(key: str, chosen: settings.Optimizer, remaining: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
    """Each parameter goes to the first group that matches its name. The rest come first, with the defaults."""
    every_name = list(remaining)
    groups = []
    for index, group in enumerate(chosen.groups):
        matched = [name for name in remaining if any(_matches(name, pattern) for pattern in group.match)]
        if not matched:
            problem = f"matches no parameter that is left. Patterns may use *. {suggest('', every_name)}"
            raise SettingError(f"{key}.groups.{index}.match", problem)
        groups.append({"params": [remaining.pop(name) for name in matched], **(group.model_extra or {})})
    return [{"params": list(remaining.values())}, *groups] if remaining else groups


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name.startswith(pattern + ".")
