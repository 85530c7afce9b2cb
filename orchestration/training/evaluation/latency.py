"""`val/latency`, which is measured only if an objective names it."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from orchestration.training.model.modes import evaluating
from orchestration.training.trainable import Trainable

LATENCY = "latency"
_REPEATS = 5


def seconds_for_batch(
    trainable: Trainable, model: nn.Module, batch: Any, device: torch.device, autocast: Callable[[], Any]
) -> float:
    """The median of a few passes, with the batch already on the device."""
    times = []
    with evaluating(model), autocast():
        for _ in range(_REPEATS):
            unchanged = copy.deepcopy(batch)  # the trainable may work in place
            torch.get_device_module(device).synchronize()
            began = time.perf_counter()
            trainable.evaluate(model, unchanged)
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter() - began)
    return statistics.median(times)
