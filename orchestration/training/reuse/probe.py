"""Finds out, on the user's own model and data, how much of a step trials could share."""

import math
import time

from orchestration import devices
from orchestration.training.fusion.probe import next_batch
from orchestration.training.memory import free_share
from orchestration.training.reuse.frozen_modules import frozen_modules
from orchestration.training.reuse.worker import Reuse
from orchestration.training.run import Run
from orchestration.training.step import SingleStepper
from orchestration.trial.messages import Lockstep

_FEWEST_SECONDS = 0.0015  # of a step; copying and checking a result takes a part of that
_SMALLEST_SHARE = 0.15
_TIMED_STEPS = 2
_WIDEST = 32
_MEMORY_SHARE = 0.5
_COPIES_OF_WEIGHTS = 7  # weights and two moments, in use and being saved; and gradients


def has_something_to_share(run: Run) -> bool:
    """This leaves the run as it was."""
    if frozen_modules(run):
        return True
    if run.workload.fetcher("train", run.ranks.device).is_batched:
        return False
    return all(_seconds_to_fetch(run) > _FEWEST_SECONDS for _ in range(2))


def measure(spare: Run, reuse: Reuse, seconds: float) -> Lockstep:
    """Uses the run up. A cohort should end within `seconds`."""
    has_frozen_modules, steps = bool(frozen_modules(spare)), spare.timeline.total - spare.progress.step
    spare.experiment = spare.experiment.for_dry_run()
    reuse.cache.clear()
    reuse.cache.begin_assignment(spare.ranks.device, spare.experiment.resources.cpus)
    reuse.attach(spare)
    stepper, timings = SingleStepper(spare), []
    for _ in range(min(steps, 1 + _TIMED_STEPS)):
        reuse.cache.seconds, began = 0.0, time.perf_counter()
        stepper.take_step()
        spare.progress.step += 1
        if spare.ranks.device != devices.CPU:
            devices.gpu_module().synchronize()
        timings.append((time.perf_counter() - began, reuse.cache.seconds))
    whole, shared = map(min, zip(*(timings[1:] or timings), strict=True))
    share = min(shared / whole, 0.99)
    if shared < _FEWEST_SECONDS or share < _SMALLEST_SHARE:
        return Lockstep(reason=f"only {share:.0%} of a step is work that they could share")
    in_time = (seconds / steps - shared) / (whole * (1 - share)) if math.isfinite(seconds) else _WIDEST
    width = int(max(1, min(_WIDEST, in_time, fitting_in_memory(spare))))
    reason = None if width > 1 else "two of them wouldn't fit in the memory or the time"
    return Lockstep(width, share, has_frozen_modules, reason)


def fitting_in_memory(run: Run) -> int:
    """Members take turns, so only one has activations at a time."""
    tensors = {one for network in run.networks.values() for one in (*network.parameters(), *network.buffers())}
    own = sum(one.numel() * one.element_size() for one in tensors if not run.frozen.is_shared(one))
    free = free_share(run.ranks.device, run.experiment.resources.cpus)
    return max(1, int(_MEMORY_SHARE * free / (_COPIES_OF_WEIGHTS * own + 1)))


def _seconds_to_fetch(run: Run) -> float:
    began = time.perf_counter()
    next_batch(run)
    return time.perf_counter() - began
