"""What the imbalance switches do for the pulsars of HTRU2, on test rows.

python benchmarks/imbalance.py --htru2 HTRU_2.csv
"""

import argparse
import itertools
import os
import statistics
import tempfile
from contextlib import redirect_stdout
from io import StringIO

import orchestration

SEEDS = 5
METRICS = ("recall", "f1", "balanced_accuracy", "accuracy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--htru2", required=True, type=os.path.abspath)
    path = parser.parse_args().htru2
    for balanced, weighted in itertools.product((False, True), repeat=2):
        keys = {"data.path": path, "data.weighted_loss": weighted, "data.balanced_sampling": balanced}
        keys |= {"data.test": 0.2, "objective": "val/loss", "mlflow.enabled": False}
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            runs = [orchestration.run("htru2", keys | {"seed": n, "storage": folder}, local=True) for n in range(SEEDS)]
        scores = {name: [run.best.metrics[f"test/{name}"] for run in runs] for name in METRICS}
        shown = (f"{name} {statistics.mean(own):.3f} (sd {statistics.stdev(own):.3f})" for name, own in scores.items())
        print(f"weighted_loss={weighted!s:5} balanced_sampling={balanced!s:5}", *shown, sep="  ")


if __name__ == "__main__":
    main()
