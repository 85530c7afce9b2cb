"""One long run's time per step on a Ray worker, beside a bare loop with the same step.

python benchmarks/steady_state.py --htru2 HTRU_2.csv --fashion FOLDER
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import fashion
import pyarrow.parquet as pq
import torch
from sweeps import RATES, Case, our_experiment

import orchestration
from orchestration.config import yaml_text
from trainables.tabular import Tabular

CASES = {
    "htru2 MLP": (Case("htru2", 1, 1, 64, [64, 64]), 4000),
    "Fashion MLP": (Case("mlp", 1, 1, 128, [128]), 1000),
    "Fashion CNN": (Case("cnn", 1, 1, 128), 100),
}
WINDOWS = 9


def ours(case: Case, path: str, window: int) -> list[float]:
    """The times at which each window of steps ended."""
    experiment = our_experiment(case, path, RATES, fuse=False)
    experiment["trainer"] = {"batch_size": case.batch_size, "steps": window * (WINDOWS + 2)}
    experiment["trainer"] |= {"log_every": f"{window} steps", "validate_every": "1000000 steps"}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        Path(folder, "run.yaml").write_text(yaml_text.dump(experiment))
        points = pq.read_table(f"{orchestration.run(f'{folder}/run.yaml').folder}/metrics.parquet").to_pylist()
    return [point["time"] for point in points if point["metric"] == "train/loss"][:-1]


def bare(case: Case, path: str, window: int) -> list[float]:
    torch.set_num_threads(1)
    trainable = {"htru2": Tabular, "mlp": fashion.Mlp, "cnn": fashion.Cnn}[case.network]()
    splits = trainable.data(trainable.Data(path=path, **({"target": "class"} if case.network == "htru2" else {})))
    model = trainable.model(trainable.Model(), splits).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = (rows for _ in itertools.count() for rows in torch.randperm(len(splits.train)).split(case.batch_size))
    times = []
    for _ in range(WINDOWS + 1):
        for rows in itertools.islice(batches, window):
            optimizer.zero_grad()
            trainable.loss(model, [column.index_select(0, rows) for column in splits.train.tensors]).loss.backward()
            optimizer.step()
        times.append(time.time())
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--htru2", required=True, type=os.path.abspath)
    parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist", type=os.path.abspath)
    arguments = parser.parse_args()
    for name, (case, window) in CASES.items():
        path = arguments.htru2 if case.network == "htru2" else arguments.fashion
        with_us, alone = (
            statistics.median(after - before for before, after in itertools.pairwise(side(case, path, window))) / window
            for side in (ours, bare)
        )
        print(f"{name:12} ours {with_us * 1e6:7.0f} us, bare {alone * 1e6:7.0f} us: {with_us / alone - 1:+.1%}")


if __name__ == "__main__":
    main()
