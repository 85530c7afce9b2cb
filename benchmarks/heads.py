"""A hundred small heads and short turns: the cost of a switch, and a whole run beside a plain script."""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import torch
from measuring import measure
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from orchestration import Splits, Tasks, Trainable

HEADS, BATCH, STEPS, VALIDATE_EVERY = 100, 64, 50_000, 10_000


def task_data(task):
    inputs = torch.randn(2304, 32, generator=torch.Generator().manual_seed(task))
    labels = (inputs[:, task % 32] > 0).long()
    return TensorDataset(inputs[:2048], labels[:2048]), TensorDataset(inputs[2048:], labels[2048:])


def trunk():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU())


def head():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))


class Hundred(Trainable):
    val_batch_size = 256

    def data(self, settings):
        return Tasks({f"task{task}": Splits(*task_data(task)) for task in range(HEADS)})

    def model(self, settings, data):
        return trunk()

    def head(self, settings, data):
        return head()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


def plain(folder, length):
    """Heads stay in memory. At each switch, the head's optimizer goes to a file and the next one's comes from one."""
    torch.set_num_threads(1)
    data, shared, heads = [task_data(task) for task in range(HEADS)], trunk(), [head() for _ in range(HEADS)]
    optimizer = torch.optim.AdamW(shared.parameters(), fused=True)
    for turn, task in enumerate(torch.randint(HEADS, (STEPS // length,)).tolist(), start=1):
        own, file = torch.optim.AdamW(heads[task].parameters(), fused=True), Path(folder, f"{task}.pt")
        if file.exists():
            own.load_state_dict(torch.load(file))
        inputs, labels = data[task][0].tensors
        for rows in torch.randint(len(inputs), (length, BATCH)):
            optimizer.zero_grad()
            own.zero_grad()
            F.cross_entropy(heads[task](shared(inputs[rows])), labels[rows]).backward()
            optimizer.step()
            own.step()
        torch.save(own.state_dict(), file)
        if turn * length % VALIDATE_EVERY == 0:
            with torch.no_grad():
                held_out = (val.tensors for _, val in data)
                print(
                    statistics.mean(
                        F.cross_entropy(one(shared(x)), y).item() for one, (x, y) in zip(heads, held_out, strict=True)
                    )
                )
            torch.save([module.state_dict() for module in (shared, *heads)], f"{folder}/weights.pt")


def ours(folder, turn, *flags):
    """The whole command's seconds, the median seconds for a step, and the validation loss."""
    trainer = {
        "steps": STEPS,
        "batch_size": BATCH,
        "validate_every": f"{VALIDATE_EVERY} steps",
        "log_every": "2500 steps",
    }
    settings = {
        "trainable": f"{Path(__file__).absolute()}:Hundred",
        "trainer": trainer,
        "tasks": {"turn": f"{turn} steps"},
    }
    Path(file := f"{folder}/heads.yaml").write_text(json.dumps(settings | {"storage": tempfile.mkdtemp(dir=folder)}))
    seconds, _, printed = measure("-m", "orchestration", "run", file, "--json", *flags)
    summary = json.loads(printed)
    times = pq.read_table(f"{summary['folder']}/metrics.parquet", filters=[("metric", "=", "train/loss")])[
        "time"
    ].to_pylist()
    return (
        seconds,
        statistics.median(b - a for a, b in itertools.pairwise(times)) / 2500,
        summary["best"]["metrics"]["val/loss"],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", metavar="FOLDER", help="be the plain script")
    parser.add_argument("--turn", type=int, default=5, help="steps")
    arguments = parser.parse_args()
    if arguments.plain:
        sys.exit(plain(arguments.plain, arguments.turn))
    with tempfile.TemporaryDirectory() as scratch:
        seconds, _, printed = measure(__file__, "--plain", scratch, f"--turn={arguments.turn}")
        print(f"plain script: {seconds:.1f} s, loss {min(map(float, printed.split())):.3f}")
        for flags in ([], ["--local"]):
            (seconds, short, loss), (_, long, _) = ours(scratch, arguments.turn, *flags), ours(scratch, 500, *flags)
            switch = f"a step {short * 1e6:.0f} us in turns of {arguments.turn} and {long * 1e6:.0f} in turns of 500"
            print(f"ours {flags}: {seconds:.1f} s, loss {loss:.3f}; {switch}: switching {1 - long / short:.1%}")
