"""The modes that a trial runs in: torch's switches, reduced precision, and evaluation."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from orchestration.config.experiment import Experiment

_REDUCED = {"bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def torch_settings(experiment: Experiment) -> Iterator[None]:
    """Process-wide switches for one trial. They don't outlast it, and nor do those that its code sets."""
    before = (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
    )
    torch.set_num_threads(max(1, int(experiment.resources.cpus)))
    if experiment.trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            # A fused step, or one that fp16 skips, is a step all the same.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            yield
    finally:
        torch.set_num_threads(before[0])
        if torch.are_deterministic_algorithms_enabled() != before[1]:
            torch.use_deterministic_algorithms(before[1])
        torch.set_default_dtype(before[2])
        torch.set_float32_matmul_precision(before[3])


def autocast(name: str, device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    return (lambda: torch.autocast(device.type, _REDUCED[name])) if name in _REDUCED else nullcontext


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back: a frozen batch norm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
