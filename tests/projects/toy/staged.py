"""Data whose samples say which they are, and a record of those that were trained on."""

import os
import random

import torch
from torch.utils.data import IterableDataset, TensorDataset
from toy import Steered, Toy, points

from orchestration import Splits


class Counter(IterableDataset):
    """Ends after 50 items, and draws on the global generators."""

    def __init__(self):
        self.inputs, self.labels = points(50, 0)

    def __iter__(self):
        return (self.item(row) for row in range(50))

    def item(self, row):
        if log := os.environ.get("TOY_READS"):
            with open(log, "a") as file:
                file.write(".")
        return self.inputs[row] + random.random(), self.labels[row], row


class Resumable(Counter):
    row = 0

    def __iter__(self):
        while self.row < 50:
            self.row += 1
            yield self.item(self.row - 1)

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


class Staged(Steered):
    class Data(Toy.Data):
        first: int = 0
        iterable: str = ""

    def data(self, settings):
        def numbered(count):
            return TensorDataset(*points(count, settings.first), settings.first + torch.arange(count))

        kind = {"plain": Counter, "resumable": Resumable}.get(settings.iterable)
        return Splits(kind() if kind else numbered(settings.rows), numbered(settings.val_rows))

    def loss(self, model, batch):
        if model.training and (log := os.environ.get("TOY_BATCHES")):
            with open(log, "a") as file:
                print(batch[2].tolist(), file=file)
        return super().loss(model, batch)
