"""Optimizers and their parameter groups, from settings."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestration.config import experiment as settings
from orchestration.errors import SettingError, suggest
from orchestration.training.checkpointing.checkpoints import without_numpy
from orchestration.training.optim.factories import check_arguments, find_class
from orchestration.training.optim.optimizer_modes import has_modes

# Fused SGD leaves its momentum uninitialised when fp16 skips the first step, and fails if a gradient first comes later.
_SOUND_WHEN_FUSED = (torch.optim.Adam, torch.optim.AdamW)


def optimizer_class(key: str, chosen: settings.Optimizer) -> Any:
    factory = find_class(key, chosen.name, torch.optim, Optimizer)
    if factory is torch.optim.LBFGS:
        raise SettingError(key, "can't be LBFGS, which computes the loss again and again within one step.")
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
    optimizers = {}
    for name, trained in parameters.items():
        key = f"optimizers.{name}" if name in experiment.optimizers else "optimizer"
        chosen = experiment.optimizers.get(name, experiment.optimizer)
        trained = list(trained)
        if any(parameter not in names for parameter in trained):
            raise ValueError(f"Optimizer '{name}' has a parameter outside the model, which would not be saved.")
        if are_shared := len(parameters) > 1 and chosen.groups == experiment.optimizer.groups:
            parameter_groups(
                "optimizer", chosen, dict(model.named_parameters())
            )  # a group may be for another optimizer
        groups = parameter_groups(key, chosen, {names[parameter]: parameter for parameter in trained}, are_shared)
        optimizers[name] = build_optimizer(key, chosen, groups, has_fusable_update(model, trained))
    return optimizers


def has_fusable_update(model: nn.Module, parameters: Iterable[nn.Parameter]) -> bool:
    has_sparse_gradients = any(getattr(module, "sparse", False) is True for module in model.modules())
    return not has_sparse_gradients and all(one.is_floating_point() and _is_dense(one) for one in parameters)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Fused kernels walk through memory, and so would silently update the wrong numbers of a slice."""
    if tensor.layout != torch.strided:
        return False
    return tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def build_optimizer(key: str, chosen: settings.Optimizer, groups: Any, can_fuse: bool = False) -> Optimizer:
    factory = optimizer_class(key, chosen)
    arguments = {name: tuple(value) if name == "betas" else value for name, value in chosen.arguments.items()}
    if can_fuse and factory in _SOUND_WHEN_FUSED and not {"fused", "foreach", "differentiable"} & set(arguments):
        arguments["fused"] = True
    try:
        optimizer = factory(groups, **arguments)
    except (ValueError, TypeError) as error:
        raise SettingError(key, f"{factory.__name__} refused {chosen.arguments}: {error}") from None
    if has_modes(optimizer):
        optimizer.train()
    return optimizer


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    state = optimizer.state_dict()
    return state | {"param_groups": without_numpy(state["param_groups"])}


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any], keeps_its_rates: bool = False) -> None:
    if keeps_its_rates:
        groups = optimizer.state_dict()["param_groups"]
        if [group["params"] for group in groups] != [group["params"] for group in state["param_groups"]]:
            raise ValueError("the optimizer's parameter groups differ")
        state = state | {"param_groups": groups}
    optimizer.load_state_dict(state)
    # Fused kernels assume, without checking, that state is laid out in memory as its parameter is.
    for parameter, parameter_state in optimizer.state.items():
        for name, value in parameter_state.items():
            if (
                isinstance(value, torch.Tensor)
                and value.shape == parameter.shape
                and value.dim() > 1
                and not value.is_sparse
                and value.stride() != parameter.stride()
            ):
                parameter_state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def move_state(optimizer: Optimizer) -> None:
    """Moves an optimizer's state to its parameters' device. Unless it is fused, step counts stay on the CPU."""
    for group in optimizer.param_groups:
        stays = "" if group.get("fused") or group.get("capturable") else "step"
        for parameter in group["params"]:
            parameter_state = optimizer.state.get(parameter, {})
            parameter_state |= {
                name: value.to(parameter.device)
                for name, value in parameter_state.items()
                if torch.is_tensor(value) and name != stays
            }


def parameter_groups(
    key: str, chosen: settings.Optimizer, parameters: dict[str, nn.Parameter], may_miss: bool = False
) -> list[dict[str, Any]]:
    """Each parameter goes to the first group that matches its name. The rest come first, with the defaults."""
    remaining, every_name = dict(parameters), list(parameters)
    groups = []
    for index, group in enumerate(chosen.groups):
        matched = [name for name in remaining if any(_matches(name, pattern) for pattern in group.match)]
        if not matched and may_miss:
            continue
        if not matched:
            problem = f"matches no parameter that is left. Patterns may use *. {suggest('', every_name)}"
            raise SettingError(f"{key}.groups.{index}.match", problem)
        groups.append({"params": [remaining.pop(name) for name in matched], **(group.model_extra or {})})
    return [{"params": list(remaining.values())}, *groups] if remaining else groups


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
