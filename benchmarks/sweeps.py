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
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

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
    device: str = "cpu"
    precision: str = "fp32"
    processes: int | None = None  # Optuna's; by default, one for each core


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


def our_experiment(case: Case, path: str, space: dict[str, Any], fuse: bool | str) -> dict[str, Any]:
    tabular = case.network == "htru2"
    return {
        "trainable": "tabular" if tabular else f"{HERE}/fashion.py:{case.network.title()}",
        "data": {"path": path, **({"target": "class"} if tabular else {})},
        "model": {"hidden": case.hidden} if case.hidden else {},
        "trainer": {
            "epochs": case.epochs,
            "batch_size": case.batch_size,
            "val_batch_size": val_batch_size(case),
            "precision": case.precision,
        },
        "resources": {"gpus": int(case.device != "cpu")},
        "objective": "val/accuracy",
        "search": {"algorithm": "random", "trials": case.count, "space": space, "fuse": fuse},
        "storage": ".",
    }


def val_batch_size(case: Case) -> int:
    return case.batch_size if case.network == "cnn" and case.device == "cpu" else 4096


class Timing(NamedTuple):
    seconds: float
    best: float  # the best validation accuracy in MLflow
    trial_seconds: float  # from one trial's last validation to the next one's, on average


def run_side(side: str, case: Case, path: str, folder: str, *arguments: str) -> str:
    """Returns what it prints."""
    space = RATES | ({"model.dropout": {"uniform": [0.05, 0.5]}} if case.dropout else {})
    if side.startswith("ours"):
        work = our_experiment(case, path, space, fuse="auto" if side != "ours-unfused" else False)
        program = ["-m", "orchestration", "sweep", "work.json", *(["--local"] if side == "ours-local" else [])]
    else:
        searcher = Random({key: Range.model_validate(values) for key, values in space.items()}, seed=0)
        trials = [searcher.draw(number) for number in range(case.count)]
        work = asdict(case) | {"path": path, "trials": trials, "val_batch_size": val_batch_size(case)}
        program = [f"{HERE}/peers.py", side, "work.json"]
    Path(folder, "work.json").write_text(json.dumps(work))
    environment = os.environ | {"PYTHONPATH": f"{HERE}:{HERE.parent}", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, *program, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{side} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def time_side(side: str, case: Case, path: str, *arguments: str) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run_side(side, case, path, folder, *arguments)
        seconds = time.perf_counter() - began
        query = "select count(*), max(value), max(timestamp) from metrics where key = 'val/accuracy' group by run_uuid"
        with closing(sqlite3.connect(f"{folder}/mlflow.db")) as store:
            runs = [row for row in store.execute(query) if row[0] >= case.epochs]
    if len(runs) < case.count:
        raise RuntimeError(f"{side} left only {len(runs)} of {case.count} whole trials in MLflow.")
    _, bests, ends = zip(*runs, strict=True)
    return Timing(seconds, max(bests), (max(ends) - min(ends)) / 1000 / max(1, case.count - 1))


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
            times, bests, _ = zip(*(time_side(side, case, path) for _ in range(arguments.repeats)), strict=True)
            spread = f"({min(times):.1f} to {max(times):.1f})" * (arguments.repeats > 1)
            print(f"{name:14} {side:13} {statistics.median(times):6.1f} s {spread}  best {bests[0]:.4f}", flush=True)


if __name__ == "__main__":
    main()
