"""Tasks that share a trunk. Task n's rows are numbered from 1000 n."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset
from toy import Toy, points, strike

from orchestration import Splits, Tasks


class Shared(Toy):
    class Data(Toy.Data):
        sizes: dict[str, int] = {"a": 16, "b": 64, "c": 24}  # noqa: RUF012

    def data(self, settings):
        def rows(name, count, seed):
            number = ord(name[0]) - ord("a")
            inputs = points(count, seed)[0]
            return TensorDataset(inputs, (inputs[:, number % 6] > 0).long(), 1000 * number + torch.arange(count))

        return Tasks({name: Splits(rows(name, size, 0), rows(name, 40, 1)) for name, size in settings.sizes.items()})

    def step(self, model, update):
        strike(update.step)
        update(self.loss)

    def loss(self, model, batch):
        if model.training and (log := os.environ.get("TOY_BATCHES")):
            with open(log, "a") as file:
                print([ord(model.task[0]) - ord("a"), *batch[2].tolist()], file=file)
        return super().loss(model, batch)


class Headed(Shared):
    def model(self, settings, data):
        return super().model(settings, data)[:-1]

    def head(self, settings, data):
        return nn.Linear(settings.width, 2)
