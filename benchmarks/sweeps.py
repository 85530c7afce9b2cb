"""Times whole sweeps, from a cold start to exit, with us and with other tools.

python benchmarks/sweeps.py --htru2 HTRU_2.csv --fashion FOLDER [--cases ...] [--sides ...]
"""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orchestration.config.space import Range
from orchestration.search.searchers import Random

HERE = Path(__file__).resolve().parent
RATES = {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}, "optimizer.weight_decay": {"loguniform": [1e-5, 1e-1]}}


@dataclass(frozen=True)
class Case:
    network: str
    count: int
    epochs: int
    batch_size: int
    hidden: list[int] = field(default_factory=list)
    sides: str = "ours optuna optuna-tuned tune"
    dropout: bool = False


CASES = {
    "htru2-256": Case("htru2", 256, 10, 64, [64, 64]),
    "fashion-64": Case("mlp", 64, 5, 128, [128]),
    "cnn-8": Case("cnn", 8, 3, 128),
    "htru2-16": Case("htru2", 16, 10, 64, [64, 64], "ours ours-local optuna optuna-tuned stock"),
    "fashion-16": Case("mlp", 16, 5, 128, [128], "ours ours-unfused optuna stock"),
    # Other shapes, to show that the gain isn't particular to those above.
    "htru2-dropout": Case("htru2", 96, 10, 32, [48, 24, 12], "ours optuna", dropout=True),
    "fashion-wide": Case("mlp", 24, 3, 200, [300, 100], "ours optuna", dropout=True),
}


def our_experiment(case: Case, path: str, space: dict[str, Any], fuse: bool) -> dict[str, Any]:
    tabular = case.network == "htru2"
    return {
        "trainable": "tabular" if tabular else f"{HERE}/fashion.py:{case.network.title()}",
        "data": {"path": path, **({"target": "class"} if tabular else {})},
        "model": {"hidden": case.hidden} if case.hidden else {},
        "trainer": {"epochs": case.epochs, "batch_size": case.batch_size, "val_batch_size": val_batch_size(case)},
        "objective": "val/accuracy",
        "search": {"algorithm": "random", "trials": case.count, "space": space, "fuse": fuse},
        "storage": ".",
    }


def val_batch_size(case: Case) -> int:
    return case.batch_size if case.network == "cnn" else 4096


def time_side(side: str, case: Case, path: str) -> tuple[float, float]:
    """Seconds, and the best validation accuracy in MLflow."""
    space = RATES | ({"model.dropout": {"uniform": [0.05, 0.5]}} if case.dropout else {})
    with tempfile.TemporaryDirectory() as folder:
        if side.startswith("ours"):
            work = our_experiment(case, path, space, fuse=side != "ours-unfused")
            program = ["-m", "orchestration", "sweep", "work.json", *(["--local"] if side == "ours-local" else [])]
        else:
            searcher = Random({key: Range.model_validate(values) for key, values in space.items()}, seed=0)
            trials = [searcher.draw(number) for number in range(case.count)]
            work = asdict(case) | {"path": path, "trials": trials, "val_batch_size": val_batch_size(case)}
            program = [f"{HERE}/peers.py", side, "work.json"]
        Path(folder, "work.json").write_text(json.dumps(work))
        environment = os.environ | {"PYTHONPATH": f"{HERE}:{HERE.parent}", "MLFLOW_DISABLE_TELEMETRY": "true"}
        environment.pop("MLFLOW_TRACKING_URI", None)
        began = time.perf_counter()
        done = subprocess.run([sys.executable, *program], cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stdout}{done.stderr}")
        query = "select count(*), max(value) from metrics where key = 'val/accuracy'"
        points, best = sqlite3.connect(f"{folder}/mlflow.db").execute(query).fetchone()
    if points < case.count * case.epochs:
        sys.exit(f"{side} left only {points} of {case.count * case.epochs} epochs in MLflow.")
    return seconds, best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--htru2", required=True, type=os.path.abspath)
    parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist", type=os.path.abspath)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sides", nargs="+")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.cases:
        case = CASES[name]
        path = arguments.htru2 if case.network == "htru2" else arguments.fashion
        for side in arguments.sides or case.sides.split():
            times, bests = zip(*(time_side(side, case, path) for _ in range(arguments.repeats)), strict=True)
            spread = f"({min(times):.1f} to {max(times):.1f})" * (arguments.repeats > 1)
            print(f"{name:14} {side:13} {statistics.median(times):6.1f} s {spread}  best {bests[0]:.4f}", flush=True)


if __name__ == "__main__":
    main()
