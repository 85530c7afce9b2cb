"""Times a whole sweep of a two-layer GCN on Cora, with us and with Optuna over PyTorch Geometric's GCN.

python benchmarks/graphs_sweep.py cora.npz [--trials 128] [--sides ours optuna ...]

Both run the same trials for 200 epochs, validate and checkpoint every tenth, and end with their metrics in MLflow.
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from orchestration.config.space import Range
from orchestration.search.searchers import Random

HERE = Path(__file__).resolve().parent
EPOCHS, VALIDATE_EVERY = 200, 10
SPACE = {
    "optimizer.lr": {"loguniform": [1e-3, 5e-2]},
    "optimizer.weight_decay": {"loguniform": [1e-5, 5e-3]},
    "model.dropout": {"uniform": [0.1, 0.8]},
}


def time_side(side: str, path: str, count: int, width: int) -> tuple[float, float]:
    """Seconds, and the best validation accuracy in MLflow."""
    if side.startswith("ours"):
        every = f"{VALIDATE_EVERY} epochs"
        work = {
            "trainable": "graphs",
            "data": {"path": path, "scaling": "rows"},
            "model": {"hidden": [width]},
            "optimizer": {"name": "Adam"},
            "trainer": {"epochs": EPOCHS, "validate_every": every, "log_every": every},
            "objective": "val/accuracy",
            "search": {"algorithm": "random", "trials": count, "space": SPACE, "fuse": side != "ours-unfused"},
            "storage": ".",
        }
        program = ["-m", "orchestration", "sweep", "work.json"]
    else:
        searcher = Random({key: Range.model_validate(values) for key, values in SPACE.items()}, seed=0)
        work = {"path": path, "width": width, "epochs": EPOCHS, "every": VALIDATE_EVERY, "tuned": side != "optuna"}
        work["trials"] = [searcher.draw(number) for number in range(count)]
        program = [f"{HERE}/graphs_peer.py", "work.json"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work.json").write_text(json.dumps(work))
        environment = os.environ | {"PYTHONPATH": str(HERE.parent), "MLFLOW_DISABLE_TELEMETRY": "true"}
        environment.pop("MLFLOW_TRACKING_URI", None)
        began = time.perf_counter()
        done = subprocess.run([sys.executable, *program], cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        query = "select count(*), max(value) from metrics where key = 'val/accuracy'"
        points, best = (0, 0) if done.returncode else sqlite3.connect(f"{folder}/mlflow.db").execute(query).fetchone()
    if points < count * EPOCHS // VALIDATE_EVERY:
        sys.exit(f"{side} left {points} validations in MLflow:\n{done.stdout}{done.stderr}")
    return seconds, best


def main() -> None:
    sides = ["ours", "ours-unfused", "optuna", "optuna-tuned"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cora", type=os.path.abspath)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    arguments = parser.parse_args()
    for side in arguments.sides:
        seconds, best = time_side(side, arguments.cora, arguments.trials, arguments.width)
        print(f"{side:13} {seconds:6.1f} s  best {best:.3f}", flush=True)


if __name__ == "__main__":
    main()
