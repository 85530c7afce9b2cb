"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from orchestration import devices


class Generator(NamedTuple):
    seed: Callable[[int], Any]
    get: Callable[[], Any]  # a plain value that compares with ==
    set: Callable[[Any], Any]


def _numpy_state() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, np.asarray(keys).tobytes(), *rest


def torch_generator(device: torch.device) -> torch.Generator:
    if device == devices.CPU:
        return torch.default_generator
    devices.gpu_module().init()
    return devices.gpu_module().default_generators[device.index or 0]


def _gpu_generators(device: torch.device) -> dict[str, torch.Generator]:
    """The device's own, and that of the GPU that `resources.auxiliary` would use."""
    if device == devices.CPU:
        return {}
    generator, second = torch_generator(device), devices.next_gpu(device)
    return {device.type: generator} | ({"auxiliary": torch_generator(second)} if second else {})


# NumPy and torch would make the same stream from the same seed.
GENERATORS = {
    "python": Generator(random.seed, random.getstate, random.setstate),
    "numpy": Generator(
        lambda seed: np.random.seed((seed ^ 0x9E3779B9) % 2**32),
        _numpy_state,
        lambda state: np.random.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:])),
    ),
    "cpu": Generator(
        torch.default_generator.manual_seed,
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
}


def seed_all(seed: int) -> None:
    for generator in GENERATORS.values():
        generator.seed(seed)
    if (gpu := devices.gpu_module()).is_initialized():
        gpu.manual_seed_all(seed)


def capture(device: torch.device) -> dict[str, torch.Tensor]:
    """Every generator's state as tensors, which load without unpickling."""
    _, python, python_gauss = random.getstate()
    _, keys, position, has_gauss, gauss = np.random.get_state()
    states = {
        "python": torch.tensor(np.array([*python, *([] if python_gauss is None else [python_gauss])], float)),
        "numpy": torch.tensor(np.append(keys, [position, has_gauss, gauss])),
        "cpu": torch.get_rng_state(),
    }
    return states | {name: generator.get_state() for name, generator in _gpu_generators(device).items()}


def restore(states: dict[str, torch.Tensor], device: torch.device) -> None:
    python, numpy = states["python"].numpy(), states["numpy"].numpy()
    random.setstate((3, tuple(python[:625].astype(int).tolist()), float(python[625]) if len(python) > 625 else None))
    np.random.set_state(("MT19937", numpy[:624].astype(np.uint32), int(numpy[624]), int(numpy[625]), numpy[626]))
    torch.set_rng_state(states["cpu"])
    for name, generator in _gpu_generators(device).items():
        # Setting a state, even the same one, makes cuDNN seed the dropout of its RNNs afresh.
        if name in states and not torch.equal(states[name], generator.get_state()):
            generator.set_state(states[name])


@contextmanager
def drawing_from(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """For functions such as dropout, which take no generator. On the CPU, the default one is left changed."""
    default = torch_generator(device)
    if device == devices.CPU:
        default.set_state(generator.get_state())
        yield
        generator.set_state(default.get_state())
        return
    usual = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(usual)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Whatever draws random numbers inside leaves no trace outside."""
    states = capture(device)
    try:
        yield
    finally:
        restore(states, device)
