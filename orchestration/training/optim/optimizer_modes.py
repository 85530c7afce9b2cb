"""Optimizers with `train()` and `eval()`, such as schedule-free ones, whose `eval()` swaps in averaged weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


@contextmanager
def evaluation_weights(optimizers: Iterable[Any]) -> Iterator[None]:
    """Swapping back rounds, so the training weights return from a copy: looking at a run doesn't change it."""
    modal = list(filter(has_modes, optimizers))
    kept = [
        (parameter, parameter.detach().clone())
        for one in modal
        for group in one.param_groups
        for parameter in group["params"]
    ]
    for optimizer in modal:
        optimizer.eval()
    try:
        yield
    finally:
        for optimizer in modal:
            optimizer.train()
        with torch.no_grad():
            for parameter, before in kept:
                parameter.copy_(before)
