"""Decides, on the user's own model, which trials can be fused and how many at a time pay."""

import copy
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from orchestration import devices
from orchestration.data.batches import load
from orchestration.training.fusion.stacks import FUSABLE_OPTIMIZERS
from orchestration.training.fusion.stepper import FusedStepper
from orchestration.training.fusion.tracing import CannotFuse, Trace, trace
from orchestration.training.gpu.cuda_graphs import EAGER_STEPS
from orchestration.training.memory import free_share
from orchestration.training.model.ownership import has_tied_memory
from orchestration.training.run import Run
from orchestration.training.step import SingleStepper
from orchestration.trial.messages import Fusion

_WIDTHS = (2, 8, 32)
_WORTHWHILE = 0.85  # of a single trial's time
_TIMED_GPU_STEPS = 5
_MEMORY_SHARE = 0.5
_COPIES_OF_WEIGHTS = 12  # weights and two moments, stacked, unstacked and being saved; and gradients
_TOLERANCE = {"fp32": 1e-3, "tf32": 2e-2, "bf16": 0.1}


def next_batch(run: Run) -> tuple[Any, int]:
    draws = run.order.draws(run.progress.step, run.progress.step + 1)
    return next(load(run.workload.fetcher("train", run.ranks.device), [list(draws)], run.ranks.device))[0]


class Probe:
    """Collects runs whose step is the same as the first's."""

    def __init__(self, first: Run) -> None:
        if type(first.optimizers["main"]) not in FUSABLE_OPTIMIZERS:
            raise CannotFuse("only SGD, Adam and AdamW can be fused")
        if has_tied_memory(first.model):
            raise CannotFuse("some of the model's tensors are views of others")
        self.batches = {first.batch_key: next_batch(first)}
        self.runs, self.traces = [first], [self._trace(first)]
        self.trained = set(self.traces[0].gradients)

    def add(self, run: Run) -> bool:
        first = self.runs[0]
        if (run.progress.step, run.timeline, run.order.samples) != (
            first.progress.step,
            first.timeline,
            first.order.samples,
        ):
            return False
        traced = self._trace(run)
        if traced.operations != self.traces[0].operations:
            return False
        self.runs.append(run)
        self.traces.append(traced)
        return True

    def verify(self) -> None:
        """One fused step has to give every member the loss, gradients and buffers that it gets alone."""
        stepper = FusedStepper(self.runs, [traced.dropouts for traced in self.traces], self.trained)
        losses, gradients = stepper.gradients(
            {batch_key: copy.deepcopy(batch) for batch_key, batch in self.batches.items()}
        )
        tolerance = _TOLERANCE[self.runs[0].experiment.trainer.precision]
        for part, fused in (("loss", {"": losses}), ("gradients", gradients), ("buffers", stepper.buffers)):
            of_singles = [{"": traced.loss} if part == "loss" else getattr(traced, part) for traced in self.traces]
            alone = {name: torch.stack([member[name] for member in of_singles]) for name in fused}
            errors = {name: _sizes(fused[name].double() - alone[name].double()) for name in fused}
            sizes = {name: _sizes(alone[name]) for name in fused}
            # A gradient that should be zero, as a bias's is before batch norm, is all rounding error.
            floor = 1e-2 * sum(sizes.values())
            for name in fused:
                is_wrong = ~(errors[name] <= tolerance * (sizes[name] + floor)) & torch.as_tensor(floor).isfinite()
                if is_wrong.any():
                    raise CannotFuse(f"a fused step gave other {part} than a single one{f' ({name})' if name else ''}")

    def measure(self, spare: Run, most: int, seconds: float) -> Fusion:
        """Times copies of the first run. `spare` is another, to use up. A cohort should end within `seconds`."""
        first = self.runs[0]
        single = SingleStepper(spare)
        single.micro_batches = [(self.batches[first.batch_key], 1.0)]
        alone = self._time(lambda: single(spare.trainable.loss))
        steps = first.timeline.total - first.progress.step
        most = min(most, self.fitting_in_memory())
        costs: dict[int, float] = {}  # per member, against a single trial's
        for width in [*(width for width in _WIDTHS if width < most), most]:
            took = self._time_fused(width)
            if costs and took * steps > seconds:
                break
            best, costs[width] = min(costs.values(), default=math.inf), took / width / alone
            # Widening spreads a step's fixed cost. Once that is small, it only crowds the caches.
            if costs[width] > best / 1.75 or (took > 0.01 and costs[width] > 1.2):
                break
        paying = [width for width, cost in costs.items() if cost < _WORTHWHILE and width > 1]
        if not paying:
            why = f"fusing doesn't pay here: a fused trial takes {min(costs.values()):.0%} of the time of a single one"
            return Fusion(reason="two trials wouldn't fit in memory" if most < 2 else why)
        width = min(width for width in paying if costs[width] <= 1.1 * min(map(costs.__getitem__, paying)))
        return Fusion(width, narrowest=paying[0], speedup=1 / costs[width])

    def _time_fused(self, width: int) -> float:
        # As if each member had a dropout rate of its own.
        dropouts = [[one._replace(rate=one.rate * 0.999**n) for one in self.traces[0].dropouts] for n in range(width)]
        stepper = FusedStepper([self.runs[0]] * width, dropouts, self.trained)
        return self._time(lambda: stepper.learn_from(self.batches))

    def fitting_in_memory(self) -> int:
        first = self.runs[0]
        tensors = [*first.model.parameters(), *first.model.buffers()]
        weights = sum(tensor.nbytes for tensor in tensors if not first.frozen.is_shared(tensor))
        free = free_share(first.ranks.device, first.experiment.resources.cpus)
        return max(1, int(_MEMORY_SHARE * free / (_COPIES_OF_WEIGHTS * weights + 3 * self.traces[0].activation_bytes)))

    def _trace(self, run: Run) -> Trace:
        if run.batch_key not in self.batches:
            self.batches[run.batch_key] = next_batch(run)
        return trace(run, copy.deepcopy(self.batches[run.batch_key][0]))

    def _time(self, step: Callable[[], Any]) -> float:
        with warnings.catch_warnings(action="ignore"):
            return _cpu_seconds(step) if self.runs[0].ranks.device == devices.CPU else _gpu_seconds(step)


def _cpu_seconds(step: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 0.1):
        began = time.thread_time()  # other processes may be starting on this core
        step()
        times.append(time.thread_time() - began)
    return min(times[1:])


def _gpu_seconds(step: Callable[[], Any]) -> float:
    """As in training: once there is a CUDA graph, and with no wait between steps."""

    def seconds(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            step()
        devices.gpu_module().synchronize()
        return (time.perf_counter() - began) / steps

    seconds(EAGER_STEPS + 2)
    return seconds(_TIMED_GPU_STEPS)


def _sizes(stacked: torch.Tensor) -> torch.Tensor:
    return stacked.reshape(len(stacked), -1).double().norm(dim=1)
