"""Where a worker's time goes, for `--profile`."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import torch

from orchestration import devices

_SKIPPED_STEPS, _TRACED_STEPS = 3, 20


class Stopwatch:
    def __init__(self) -> None:
        self.is_on = False
        self.seconds: dict[str, float] = defaultdict(float)
        self.last = 0.0

    def start(self, is_on: bool) -> None:
        self.is_on, self.last = is_on, time.perf_counter()

    def lap(self, activity: str) -> None:
        """Puts the time since the last lap down to an activity."""
        if self.is_on:
            if (gpu := devices.gpu_module()).is_initialized():
                gpu.synchronize()
            now = time.perf_counter()
            self.seconds[activity] += now - self.last
            self.last = now

    def take(self) -> dict[str, float]:
        taken = dict(self.seconds)
        self.seconds.clear()
        return taken


stopwatch = Stopwatch()


def traced(steps: Iterator[int], total: int, keep: Callable[[bytes], object]) -> Iterator[int]:
    """The same steps. A few early ones run under torch's profiler, whose trace goes to `keep`."""
    yield from islice(steps, min(_SKIPPED_STEPS, total - 1))
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield from islice(steps, max(0, min(_TRACED_STEPS, total - _SKIPPED_STEPS - 1)))
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        keep(Path(folder, "trace.json").read_bytes())
    stopwatch.lap("tracing")
    yield from steps
