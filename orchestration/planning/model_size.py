"""Keeps a large model out of the driver, and estimates the memory and disk that an experiment needs."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_parameter_registration_hook

from orchestration.config.experiment import Experiment
from orchestration.config.values import is_uri
from orchestration.data.transfer import tensors_in
from orchestration.training.loading.workload import Workload
from orchestration.training.model.frozen import FEWEST_FROZEN_BYTES
from orchestration.training.run import Run
from orchestration.training.trainable import build_model

_KEPT_BY_AN_UNFINISHED_RUN = 4
_KEPT_BY_A_LEADER = 2


class TooLarge(BaseException):
    """It isn't an Exception, so that the code that builds the model doesn't catch it."""


@contextmanager
def at_most(parameters: float) -> Iterator[None]:
    """Stops a model as it is being built. A new layer has taken no memory yet, and nor has a downloaded model."""
    sizes: dict[tuple[nn.Module, str], int] = {}
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        size = 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        total += size - sizes.get((module, name), 0)
        sizes[module, name] = size
        if total > parameters:
            raise TooLarge

    with register_module_parameter_registration_hook(count):
        yield


class Sizes(NamedTuple):
    """One run's, in bytes."""

    parameters: int  # their number
    trained: int
    frozen: int
    optimizer: int
    activations: int | None  # None if no batch was run

    @classmethod
    def of(cls, run: Run, activations: int) -> Sizes:
        state = _bytes(tensors_in([list(optimizer.state.values()) for optimizer in run.optimizers.values()]))
        return cls._of_model(run.model)._replace(optimizer=state, activations=activations)

    @classmethod
    def without_weights(cls, experiment: Experiment, workload: Workload) -> Sizes:
        """Builds the model on the meta device, and takes the optimizer's state to be Adam's."""

        def on_meta(module: nn.Module, name: str, one: nn.Parameter) -> Any:
            return one if one.is_meta or nn.parameter.is_lazy(one) else nn.Parameter(one.to("meta"), one.requires_grad)

        with register_module_parameter_registration_hook(on_meta):
            trainable, cpu = workload.new_trainable(), torch.device("cpu")
            return cls._of_model(build_model(trainable, experiment.model, workload.splits, cpu, lambda model: model))

    @classmethod
    def _of_model(cls, model: nn.Module) -> Sizes:
        parameters = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
        trained = _bytes(parameter for parameter in parameters if parameter.requires_grad)
        return cls(sum(map(Tensor.numel, parameters)), trained, _bytes(parameters) - trained, 2 * trained, None)


@contextmanager
def counting_activations() -> Iterator[dict[int, int]]:
    """The bytes of each tensor that a module gives as its output in a training step."""
    sizes: dict[int, int] = {}
    outputs: list[Tensor] = []  # alive, so that no id is used twice

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in (tensor for tensor in tensors_in(output) if tensor.requires_grad):
            sizes[id(tensor)] = _bytes([tensor])
            outputs.append(tensor)

    with register_module_forward_hook(note):
        yield sizes


def describe_memory(sizes: Sizes, experiment: Experiment, process_bytes: int) -> str:
    workers, trainer = experiment.resources.workers, experiment.trainer
    shards = workers if trainer.strategy == "fsdp" else 1
    parts = {
        "weights": (sizes.trained + sizes.frozen) / shards,
        "gradients": sizes.trained / shards,
        "optimizer": sizes.optimizer / shards,
        "activations": (sizes.activations or 0) / workers / trainer.micro_batches,
    }
    each = ", ".join(f"{name} {_shown(size)}" for name, size in parts.items() if size)
    unknown = " and its activations" if sizes.activations is None else ""
    return (
        f"about {_shown(sum(parts.values()))} for a trial on each worker ({each}), "
        f"beside {_shown(process_bytes)} for Python and the data{unknown}"
    )


def describe_disk(sizes: Sizes, experiment: Experiment) -> str:
    search = experiment.search
    stores_frozen_once = sizes.frozen >= FEWEST_FROZEN_BYTES and experiment.trainer.strategy != "fsdp"
    weights = sizes.trained + sizes.frozen
    checkpoint = sizes.optimizer + (sizes.trained if stores_frozen_once else weights)
    leaders = min(experiment.checkpoint.keep, search.trial_limit() if search else 1) * experiment.replicates.count
    at_the_end = _KEPT_BY_A_LEADER * leaders * checkpoint + experiment.mlflow.enabled * weights
    at_the_end += 2 * sizes.frozen if stores_frozen_once else 0  # once for all, and once in the winner's checkpoint
    unfinished = _KEPT_BY_AN_UNFINISHED_RUN * checkpoint
    line = f"up to {_shown(at_the_end)} at the end, and {_shown(unfinished)} for each unfinished trial"
    if is_uri(storage := str(experiment.storage)):
        return line
    free = shutil.disk_usage(next(folder for folder in [Path(storage), *Path(storage).parents] if folder.exists())).free
    return f"{line}; {'only ' if free < at_the_end else ''}{_shown(free)} is free"


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _shown(size: float) -> str:
    unit, name = next(((unit, name) for unit, name in [(1e9, "GB"), (1e6, "MB")] if size >= unit), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"
