"""The modes that a trial runs in: torch's switches, reduced precision, and evaluation."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from orchestration.config.experiment import Experiment

_REDUCED = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Their `from_pretrained` returns a model in eval mode.
_HUB_LIBRARIES = ("transformers", "diffusers", "peft", "sentence_transformers", "huggingface_hub")


@contextmanager
def torch_settings(experiment: Experiment) -> Iterator[None]:
    """Process-wide switches for one trial. They don't outlast it, and nor do those that its code sets."""
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    was_benchmarking, trainer = torch.backends.cudnn.benchmark, experiment.trainer
    torch.set_num_threads(max(1, int(experiment.resources.cpus)))
    torch.backends.cudnn.benchmark = not trainer.deterministic  # it chooses kernels by timing them
    if trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with float32_precision(trainer.precision), torch.enable_grad(), warnings.catch_warnings():
            # A fused step, or one that fp16 skips, is a step all the same.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            yield
    finally:
        torch.set_num_threads(before[0])
        if torch.are_deterministic_algorithms_enabled() != before[1]:
            torch.use_deterministic_algorithms(before[1])
        torch.set_default_dtype(before[2])
        torch.backends.cudnn.benchmark = was_benchmarking


@contextmanager
def float32_precision(precision: str) -> Iterator[None]:
    """TF32 only if the file or the user's code asks for it. torch would use it for convolutions unasked."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    # torch has an older and a newer set of switches. It refuses to read an older one that the newer contradict.
    switches = (backends, cudnn, matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul)
    before, cudnn_before = [switch.fp32_precision for switch in switches], cudnn.conv.fp32_precision == "tf32"
    matmul_before = "highest"
    with suppress(RuntimeError):
        matmul_before = torch.get_float32_matmul_precision()
    if precision == "tf32":
        matmul.allow_tf32 = True
    cudnn.allow_tf32 = matmul.fp32_precision == "tf32"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_before)
        cudnn.allow_tf32 = cudnn_before
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


def autocast(name: str, device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    return (lambda: torch.autocast(device.type, _REDUCED[name])) if name in _REDUCED else nullcontext


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back: a frozen batch norm stays frozen.

    Batch norm has its statistics back too, in case the code inside has called `train()`, to sample dropout.
    """
    modes = {module: module.training for module in model.modules()}
    norms = (module for module in modes if isinstance(module, nn.modules.batchnorm._BatchNorm))
    statistics = [
        (buffer, buffer.clone()) for norm in norms for buffer in norm.buffers() if not nn.parameter.is_lazy(buffer)
    ]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        _set_modes(modes)
        for buffer, before in statistics:
            buffer.copy_(before)


@contextmanager
def noting_eval_calls() -> Iterator[set[nn.Module]]:
    """Collects the modules that are put in eval mode inside, other than by a library that has just loaded them."""
    chosen, usual = set[nn.Module](), nn.Module.train

    def train(module: nn.Module, mode: bool = True) -> nn.Module:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(frame for frame in frames if frame.f_code.co_name not in ("train", "eval"))
        if mode:
            chosen.discard(module)
        elif not _is_from_a_hub(caller.f_globals.get("__name__", "")):
            chosen.add(module)
        return usual(module, mode)

    nn.Module.train = train  # type: ignore[method-assign, assignment]
    try:
        yield chosen
    finally:
        nn.Module.train = usual  # type: ignore[method-assign]


def _is_from_a_hub(module_name: str) -> bool:
    return module_name.partition(".")[0] in _HUB_LIBRARIES


def for_training(model: nn.Module, chosen: set[nn.Module]) -> nn.Module:
    """Parts in eval mode stay so, unless that is all of it, or a downloaded part that learns and wasn't `chosen`."""
    idle = {module for module in model.modules() if not module.training}
    if not model.training:
        idle &= set() if model in chosen else chosen
    for module in list(idle):
        is_downloaded = hasattr(module, "save_pretrained") or _is_from_a_hub(type(module).__module__)
        if is_downloaded and any(parameter.requires_grad for parameter in module.parameters()):
            idle -= set(module.modules()) - chosen
    model.train()
    _set_modes({module: module.training and module not in idle for module in model.modules()})
    return model


def switches_of(model: nn.Module) -> dict[str, bool]:
    """The flags that a step may change and no state_dict holds: modules' modes, and `requires_grad`."""
    modes = {name: module.training for name, module in model.named_modules()}
    return modes | {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def switched_since(first: dict[str, bool], model: nn.Module) -> dict[str, bool]:
    """The flags that have changed. Only these are saved, so that a run with other settings keeps its own."""
    return {name: on for name, on in switches_of(model).items() if on != first.get(name)}


def set_switches(model: nn.Module, changes: dict[str, bool]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(changes.get(name, parameter.requires_grad))
    _set_modes({module: changes.get(name, module.training) for name, module in model.named_modules()})


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Sets each module's mode, parents first. It calls `train`, which a model may override to merge adapters."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
