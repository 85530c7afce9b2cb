"""The benchmarks of gpu_check.py. On the CPU they are tiny, and only show that they run."""

import gzip
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import long_runs
import numpy as np
import pyarrow.parquet as pq
from sweeps import HERE, Case, run_side, time_side

EPOCHS_OF_WARM_UP = 2
TRIALS_TO_ESTIMATE_FROM = 8


class Row(NamedTuple):
    outcome: str
    details: str


def judged(is_met: bool, device: str) -> str:
    return "ran" if device == "cpu" else "met" if is_met else "missed"


def python(*arguments: object, folder: str) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout


def long_run(name: str, device: str) -> Iterator[Row]:
    """The median epoch with its validation. Ours is on a Ray worker, with a checkpoint and MLflow at every epoch."""
    kind, on_gpu = getattr(long_runs, name), device != "cpu"
    samples, epochs = (kind.samples, 10) if on_gpu else (2 * kind.batch_size, 4)
    experiment = {
        "trainable": f"{long_runs.__file__}:{name}",
        "data": {"samples": samples, "is_small": not on_gpu},
        "trainer": {"epochs": epochs, "batch_size": kind.batch_size, "precision": "bf16" if on_gpu else "fp32"},
        "resources": {"gpus": int(on_gpu)},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.json").write_text(json.dumps(experiment))
        result = json.loads(python("-m", "orchestration", "run", "run.json", "storage=.", "--json", folder=folder))
        points = pq.read_table(f"{result['folder']}/metrics.parquet", filters=[("metric", "=", "val/loss")])
        bare_ends = json.loads(python(HERE / "long_runs.py", name, device, samples, epochs, folder=folder))
    ours, bare = (
        statistics.median(after - before for before, after in itertools.pairwise(ends[EPOCHS_OF_WARM_UP - 1 :]))
        for ends in (sorted(points["time"].to_pylist()), bare_ends)
    )
    details = f"an epoch takes {ours:.3f} s, and {bare:.3f} s in a bare loop: {ours / bare - 1:+.1%} (target: 3%)"
    yield Row(judged(ours <= 1.03 * bare, device), details)


def sweep(case: Case, target: int, device: str) -> Iterator[Row]:
    """Whole commands, from a cold start to the exit."""
    case = replace(case, device=device) if device != "cpu" else replace(case, count=2, epochs=1)
    with tempfile.TemporaryDirectory() as folder:
        write_images(folder, 60_000 if device != "cpu" else 600)
        ours = time_side("ours", case, folder)
        yield Row("ran", f"{case.count} trials take {ours.seconds:.1f} s; best accuracy {ours.best:.3f}")

        few = replace(case, count=min(case.count, TRIALS_TO_ESTIMATE_FROM))
        single = time_side("ours-unfused", few, folder)
        seconds = single.seconds + (case.count - few.count) * single.trial_seconds
        estimate = f"{few.count} take {single.seconds:.1f} s and each further one {single.trial_seconds:.2f} s"
        details = (
            f"one at a time, about {seconds:.0f} s ({estimate}): {seconds / ours.seconds:.1f}x (target: {target}x)"
        )
        yield Row(judged(seconds >= target * ours.seconds, device), details)

        rates = json.loads(run_side("count-processes", case, folder, folder))
        processes = int(max(rates, key=rates.get))
        peer = time_side("optuna-tuned", replace(case, processes=processes), folder)
        tried = ", ".join(f"{count}: {rate:.1f}" for count, rate in rates.items())
        details = (
            f"Optuna, {peer.seconds:.1f} s with {processes} processes: {peer.seconds / ours.seconds:.1f}x (target: 2x)"
        )
        details += f"; best accuracy {peer.best:.3f}; epochs a second by processes, {tried}"
        yield Row(judged(peer.seconds >= 2 * ours.seconds, device), details)


def write_images(folder: str, count: int) -> None:
    """In Fashion-MNIST's files: a faint pattern for each class, under noise."""
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=count, dtype=np.uint8)
    images = generator.integers(20, size=(10, 784), dtype=np.uint8)[labels]
    images += generator.integers(200, size=images.shape, dtype=np.uint8)
    Path(folder, "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes(), 0))
    Path(folder, "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes(), 0))


BENCHMARKS = {
    "long-cnn": lambda device: long_run("Cnn", device),
    "long-gpt": lambda device: long_run("SmallGpt", device),
    "mlp-sweep": lambda device: sweep(Case("mlp", 256, 5, 128, [128]), 16, device),
    "cnn-sweep": lambda device: sweep(Case("cnn", 32, 3, 128, precision="tf32"), 4, device),
}
