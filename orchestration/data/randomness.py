"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class Generator(NamedTuple):
    seed: Callable[[int], Any]
    get: Callable[[], Any]  # a plain value that compares with ==
    set: Callable[[Any], Any]


def _numpy_state() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, np.asarray(keys).tobytes(), *rest


def torch_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator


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
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def capture(device: torch.device) -> dict[str, torch.Tensor]:
    """Every generator's state as tensors, which load without unpickling."""
    _, python, python_gauss = random.getstate()
    _, keys, position, has_gauss, gauss = np.random.get_state()
    states = {
        "python": torch.tensor(np.array([*python, *([] if python_gauss is None else [python_gauss])], float)),
        "numpy": torch.tensor(np.append(keys, [position, has_gauss, gauss])),
        "cpu": torch.get_rng_state(),
    }
    return states | {device.type: torch_generator(device).get_state()}


def restore(states: dict[str, torch.Tensor], device: torch.device) -> None:
    python, numpy = states["python"].numpy(), states["numpy"].numpy()
    random.setstate((3, tuple(python[:625].astype(int).tolist()), float(python[625]) if len(python) > 625 else None))
    np.random.set_state(("MT19937", numpy[:624].astype(np.uint32), int(numpy[624]), int(numpy[625]), numpy[626]))
    torch.set_rng_state(states["cpu"])
    if device.type in states:
        torch_generator(device).set_state(states[device.type])


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Whatever draws random numbers inside leaves no trace outside."""
    states = capture(device)
    try:
        yield
    finally:
        restore(states, device)
