"""The projects whose folders release 0.1.0 wrote into formats/1-projects, on Python 3.11 and torch 2.13."""

import json
import os
from pathlib import Path

ITEMS = """
import os, pathlib, torch
import orchestration as o

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        value = torch.tensor([float(pathlib.Path(f"rows/{row}.txt").read_text())])
        return value, 2 * value

class Items(o.Trainable):
    class Data(o.DataSettings):
        hf_token: str
        url: str

    def data(self, settings):
        return Rows()

    def model(self, settings, data):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    def step(self, model, update):
        if update.step == 4 and "INTERRUPT" in os.environ:
            raise KeyboardInterrupt
        update(self.loss)
"""


def write_projects():
    """`items` was interrupted in its second epoch. `sales` had finished, with months and one large group."""
    Path("rows").mkdir()
    for row in range(12):
        Path(f"rows/{row}.txt").write_text(str(row / 8))
        os.utime(f"rows/{row}.txt", (1e9, 1e9))
    Path("items.py").write_text(ITEMS)
    rows = (f"{1990 + row // 12}-{row % 12 + 1:02d},{max(0, row - 14)},{row % 7 / 4}\n" for row in range(40))
    Path("sales.csv").write_text("month,shop,sold\n" + "".join(rows))
    experiments = {
        "items": {
            "trainable": "items.py:Items",
            "data": {"hf_token": "made-up-1", "url": "https://rows.invalid/?keyword=cats"},
            "trainer": {"epochs": 2, "batch_size": 4},
        },
        "sales": {
            "trainable": "tabular",
            "data": {"path": "sales.csv", "target": "sold", "group": "shop"},
            "model": {"hidden": [2], "embedding": 1},
            "trainer": {"epochs": 1},
            "search": {"algorithm": "random", "trials": 1, "space": {"optimizer.lr": {"uniform": [0.01, 0.1]}}},
        },
    }
    for name, settings in experiments.items():
        Path(f"{name}.yaml").write_text(json.dumps(settings | {"storage": "stored", "mlflow": {"enabled": False}}))
