"""Peak memory and disk for trials of an MLP with 100M parameters and AdamW, beside one training in plain torch.

python benchmarks/large_model.py
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from measuring import measure
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import orchestration

STEPS, BATCH_SIZE, WIDTH = 4, 8, 5000


class Large(orchestration.Trainable):
    def data(self, settings):
        return TensorDataset(torch.randn(STEPS * BATCH_SIZE, WIDTH))

    def model(self, settings, data):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[0])


class Timed(Large):
    """Prints the time between two steps, which is when a checkpoint is saved, and that of copying the state."""

    def step(self, model, update):
        if update.step == 2:
            saving, began = time.perf_counter() - self.ended, time.perf_counter()
            copies = [parameter.detach().clone() for parameter in model.parameters() for _ in range(3)]
            print(f"saving stalls training for {saving:.2f} s; a copy takes {time.perf_counter() - began:.2f} s")
            del copies
        update(self.loss)
        self.ended = time.perf_counter()


def plain():
    trainable = Large()
    model = trainable.model(None, None)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for rows in trainable.data(None).tensors[0].split(BATCH_SIZE):
        optimizer.zero_grad()
        trainable.loss(model, [rows]).backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")


def main():
    with tempfile.TemporaryDirectory() as folder:
        print(f"plain torch: {measure(__file__, 'plain', cwd=folder)}")
    for trials in (1, 3, 6):
        experiment = {
            "trainable": f"{__file__}:Large",
            "trainer": {"epochs": 1, "batch_size": BATCH_SIZE},
            "search": {"space": {"seed": list(range(trials))}},
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "large.json").write_text(json.dumps(experiment))
            measured = measure("-m", "orchestration", "sweep", "large.json", "--local", cwd=folder)
            disk = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        print(f"{trials} trials: {measured}, {disk / 1e9:.1f} GB of disk")
    with tempfile.TemporaryDirectory() as folder:
        experiment |= {"trainable": f"{__file__}:Timed", "checkpoint": {"every": "2 steps"}}
        Path(folder, "large.json").write_text(json.dumps(experiment))
        printed = measure("-m", "orchestration", "run", "large.json", cwd=folder).printed
    print(*(line for line in printed.splitlines() if "stalls" in line))


if __name__ == "__main__":
    plain() if sys.argv[1:] == ["plain"] else main()
