"""The device that a process trains on: choosing it, and its share of the memory."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from orchestration.config.roles import Auxiliary
from orchestration.errors import ExperimentError, SettingError

CPU = torch.device("cpu")
GPU_TYPE = "cuda"  # the tests put a stand-in here, so code asks `gpu_module()` and not `torch.cuda`

_NVIDIA_DRIVER = "/dev/nvidiactl"


def gpu_module() -> Any:
    return torch.get_device_module(GPU_TYPE)


def best_device() -> torch.device:
    gpu = gpu_module()
    return torch.device(GPU_TYPE, gpu.current_device()) if gpu.is_available() else CPU


def next_gpu(device: torch.device) -> torch.device | None:
    """None if this process sees only one."""
    count = len(gpu_module().default_generators)
    return torch.device(GPU_TYPE, ((device.index or 0) + 1) % count) if count > 1 else None


def auxiliary_device(auxiliary: Auxiliary | None, main: torch.device) -> torch.device | None:
    """None where the learner is on the CPU, and so is everything else."""
    if not auxiliary or main.type == "cpu":
        return None
    if not auxiliary.gpus:
        return CPU
    if not (second := next_gpu(main)):
        raise SettingError("resources.auxiliary", "asks for a second GPU, and there is one. Set its gpus to 0.")
    return second


def why_no_gpu() -> str | None:
    """The reason that torch can't compute on a GPU here, if it can't. If it can, this initialises CUDA."""
    try:
        torch.ones(1, device=GPU_TYPE).sum().item()
    except (RuntimeError, AssertionError) as error:  # the second is how a CPU build refuses
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f', and CUDA_VISIBLE_DEVICES is "{visible}"'
        return f'torch {torch.__version__} says "{cause}"{hidden}'
    return None


def require_gpu(place: str = "here") -> None:
    if why := why_no_gpu():
        raise ExperimentError(f"The GPU can't be used {place}: {why}. To train on the CPU, set resources.gpus to 0.")


def note_on_unused_gpu() -> str:
    """For `gpus: auto`, once it has chosen the CPU: a sentence if the machine has a GPU after all."""
    why = os.path.exists(_NVIDIA_DRIVER) and why_no_gpu()
    return f" This machine's GPU can't be used: {why}." if why else ""


@contextmanager
def memory_share(device: torch.device, share: float) -> Iterator[None]:
    """With a share of a GPU, torch runs out of memory there, and leaves the rest to the other trials."""
    if device == CPU or not 0 < share < 1:
        yield
        return
    gpu = gpu_module()
    before = gpu.get_per_process_memory_fraction(device)
    gpu.set_per_process_memory_fraction(float(share), device)
    try:
        yield
    finally:
        gpu.set_per_process_memory_fraction(before, device)


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on a GPU."""
    gpu = gpu_module()
    free, total = gpu.mem_get_info(device)
    limit = min(free + gpu.memory_reserved(device), total * gpu.get_per_process_memory_fraction(device))
    return int(limit - gpu.memory_allocated(device))


@functools.cache
def side_stream(device: torch.device, purpose: str) -> Any:
    """One for each purpose, since every stream keeps memory of its own."""
    return gpu_module().Stream(device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory leaves the host free to go on."""
    can_pin = tensor.is_cpu and tensor.layout == torch.strided
    return (pinnable(tensor).pin_memory() if can_pin else tensor).to(device, non_blocking=True)


def pinnable(part: Any) -> Any:
    """torch refuses to pin an expanded tensor."""
    is_expanded = isinstance(part, torch.Tensor) and part.layout == torch.strided and 0 in part.stride()
    return part.contiguous() if is_expanded else part


def scalar_on(device: torch.device, value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A number as a tensor. `torch.as_tensor` would wait for the GPU."""
    if isinstance(value, torch.Tensor) and not (value.is_cpu and device != CPU):
        return value.detach().reshape(()).to(device, dtype)
    return torch.full((), value.item() if hasattr(value, "item") else value, dtype=dtype, device=device)
