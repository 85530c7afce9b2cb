"""Whether TPE still learns when its trials are fused: against random search, and against unfused TPE.

python benchmarks/search_quality.py
"""

import math
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import pyarrow.parquet as pq

import orchestration

SEEDS = range(10)
SIDES = {"random": ("random", "auto"), "fused TPE": ("tpe", "auto"), "unfused TPE": ("tpe", False)}
SPACE = {
    "optimizer.lr": {"loguniform": [1e-5, 1]},
    "optimizer.momentum": {"uniform": [0, 0.99]},
    "optimizer.weight_decay": {"loguniform": [1e-6, 1e-1]},
    "model.dropout": {"uniform": [0, 0.9]},
}


def scores_over_time(side: str, seed: int) -> list[tuple[float, float]]:
    """Each validation loss, with the seconds of search that it came after."""
    algorithm, fuse = SIDES[side]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        overrides = {
            "seed": seed,
            "model.hidden": [64],
            "optimizer": {"name": "SGD"},
            "trainer": {"epochs": 5, "batch_size": 16},
            "objective": "val/loss",
            "search": {"algorithm": algorithm, "trials": 128, "space": SPACE, "fuse": fuse},
            "storage": folder,
            "mlflow.enabled": False,
        }
        result = orchestration.sweep("digits", overrides, local=True)
        points = pq.read_table(f"{result.folder}/metrics.parquet").to_pylist()
    began = max(point["time"] for point in points) - result.seconds
    return [(point["time"] - began, point["value"]) for point in points if point["metric"] == "val/loss"]


def main() -> None:
    with ProcessPoolExecutor(2) as pool:
        sweeps = {side: list(pool.map(scores_over_time, [side] * len(SEEDS), SEEDS)) for side in SIDES}
    bests = {side: [min(s for _, s in sweep if math.isfinite(s)) for sweep in sweeps[side]] for side in SIDES}
    target = statistics.median(bests["random"])
    for side, own in bests.items():
        wins = sum(ours < theirs for ours, theirs in zip(own, bests["random"], strict=True))
        times = [min((t for t, score in sweep if score <= target), default=math.inf) for sweep in sweeps[side]]
        print(
            f"{side:12} best val/loss {statistics.mean(own):.4f} +- {statistics.stdev(own) / len(own) ** 0.5:.4f}; "
            f"beats random on {wins} of {len(own)} seeds; median {statistics.median(times):.1f} s to {target:.4f}"
        )


if __name__ == "__main__":
    main()
