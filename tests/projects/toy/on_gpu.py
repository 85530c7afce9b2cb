"""Trainables with the usual step, which a CUDA graph may hold, and with habits that it mustn't."""

import dataclasses
import itertools
import os
import random
import types
from collections import UserDict

import numpy as np
import torch
from ramps import next_weight, restart
from staged import Resumable
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toy import Toy

from orchestration import Output, Splits

SCHEDULE = types.SimpleNamespace(counts={"steps": 0})


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, logits):
        self.calls += 1
        return logits * (1 + (self.calls > 30))


class Quirky(Toy):
    def model(self, settings, data):
        SCHEDULE.counts["steps"] = 0
        self.counter, self.scale = itertools.count(), 1.0
        restart()
        self.clock, self.helper, self.counts = (
            Clock(),
            nn.Sequential(nn.Sequential(nn.Sequential(WarmingUp()))),
            np.zeros(200),
        )
        self.weights = itertools.cycle([1] * 30 + [2] * 30) if settings.free["quirk"] == "iterator" else None
        self.centre = None
        model = super().model(settings, data)
        model.register_buffer("average", torch.zeros(()))
        model.shadow = nn.Parameter(torch.zeros(()), requires_grad=False)
        return model

    def loss(self, model, batch):
        inputs, labels, _ = batch
        quirk = self.settings.free["quirk"]
        logits = model(inputs.mul_(2) if quirk == "in place" else inputs)
        if quirk == "item":
            logits = logits * (1 + inputs[0, 0].item() ** 2)
        if quirk == "mask":
            logits, labels = logits[inputs[:, 0] > -2], labels[inputs[:, 0] > -2]
        if quirk == "constant":
            logits = logits * torch.tensor([1.0, 2.0], device=logits.device)
        if quirk == "copy":
            logits = logits * torch.tensor([1.0, 2.0]).to(logits.device, non_blocking=True)
        if quirk == "synchronize":
            torch.get_device_module(logits.device).synchronize()
        if quirk == "coin":
            logits = logits * (1 + random.random())
        if quirk == "cpu coin":
            logits = logits * (1 + torch.rand(()))
        if quirk == "noise":
            logits = logits + torch.randn_like(logits)
        if quirk == "counter":
            logits = logits * (1 + next(self.counter) / 50)
        if quirk == "global":
            SCHEDULE.counts["steps"] += 1
            logits = logits * (1 + (SCHEDULE.counts["steps"] > 30))
        if quirk == "iterator":
            logits = logits * next(self.weights)
        if quirk == "other file":
            logits = logits * next_weight()
        if quirk == "slots":
            self.clock.ticks += 1
        if quirk == "array":
            self.counts[0] += 1
        if quirk == "helper":
            logits = self.helper(logits)
        if quirk == "in place":
            self.centre = logits.new_zeros(2) if self.centre is None else self.centre
            logits = logits - self.centre.data.lerp_(logits.detach().mean(0), 0.001)
            model.average.lerp_(logits.detach().mean(), 0.1)
            model.shadow.data.add_(0.01)
            logits = logits * (1 + model.shadow) + inputs[:, :2] * model.average
        return Output(F.cross_entropy(self.scale * logits, labels), weight=(labels >= 0).sum(), log={"one": 1})

    def evaluate(self, model, batch):
        self.scale *= 1.05 if self.settings.free["quirk"] == "annealed" else 1
        return self.loss(model, batch)


class Encoding(UserDict):
    def to(self, device):
        return Encoding({name: tensor.to(device) for name, tensor in self.items()})


class Tokenized(Toy):
    """Its batches are like a Hugging Face tokenizer's, and one column is an expanded tensor."""

    def collate(self, samples):
        inputs, labels, rows = super().collate(samples)
        return Encoding(inputs=inputs, labels=labels, rows=rows[:1].expand(len(rows)))

    def loss(self, model, batch):
        return super().loss(model, list(batch.values()))


class Iterated(Toy):
    def data(self, settings):
        return Splits(Resumable(), super().data(settings).val)


class Recurrent(Toy):
    def model(self, settings, data):
        return nn.LSTM(2, 2, num_layers=2, dropout=settings.dropout, batch_first=True)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0].view(-1, 3, 2))[0][:, -1], batch[1])


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).relu()


class WithOwnNorm(Toy):
    def model(self, settings, data):
        return nn.Sequential(nn.Linear(6, 8, bias=False), NormAndActivation(8), nn.Linear(8, 2))


class Greedy(Toy):
    """Each step takes `model.free.share` of the GPU's memory for every 8 rows."""

    loss_is_per_sample = True

    def loss(self, model, batch):
        total = torch.cuda.mem_get_info()[1]
        self.ballast = [
            torch.empty(int(total * self.settings.free["share"] * len(batch[0]) / 8), dtype=torch.uint8, device="cuda")
        ]
        output = super().loss(model, batch)
        self.ballast = None
        return output


class Wide(Toy):
    """Its second batch has more rows than the first, which is the one that a cohort's memory is planned by."""

    def data(self, settings):
        return Splits(TensorDataset(torch.arange(4), torch.arange(4) % 2), TensorDataset(*torch.zeros(2, 1).long()))

    def collate(self, samples):
        [(row, label)] = samples
        rows = int(self.rows_that_fill(row)) or 1
        return torch.ones(rows, 6), label.repeat(rows)

    def rows_that_fill(self, row):
        return (row == 1) * float(os.environ["TOY_BYTES"]) / (4 * 4096)

    def model(self, settings, data):
        return nn.Sequential(nn.Linear(6, 4096), nn.Linear(4096, 2))

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class Exact(Toy):
    """Logs how far a product and a convolution are from those in double precision."""

    def loss(self, model, batch):
        shapes = (128, 128), (1, 64, 16, 16), (64, 64, 3, 3)
        square, image, kernel = (torch.randn(shape, device=batch[0].device) for shape in shapes)
        errors = {
            name: (function(*parts) - (exact := function(*(part.double() for part in parts)))).norm() / exact.norm()
            for name, function, parts in [
                ("product", torch.mm, (square, square)),
                ("convolution", F.conv2d, (image, kernel)),
            ]
        }
        return super().loss(model, batch)._replace(log=errors)
