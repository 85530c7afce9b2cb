"""Trainables that use torch in ways that its fastest paths don't expect."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toy import Measured, Toy

from orchestration import Output


class Routed(Measured):
    """Only row 5 reaches `rare`, so it has a gradient in few steps, and then on one rank. No row reaches `idle`."""

    def model(self, settings, data):
        model = super().model(settings, data)
        model.rare, model.idle = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(6))
        return model

    def loss(self, model, batch):
        inputs, labels, rows = batch
        if 5 in rows:
            inputs = torch.where((rows == 5)[:, None], inputs * model.rare, inputs)
        return super().loss(model, (inputs, labels, rows))


class RoutedWithNorm(Routed):
    """Batch norm also runs without gradients, and is computed again. DDP would have two buckets for these weights."""

    def model(self, settings, data):
        model = super().model(settings, data)
        model[0] = nn.Sequential(nn.Linear(6, 600), nn.BatchNorm1d(600), nn.Tanh(), nn.Linear(600, 600))
        model[1], model[4] = nn.BatchNorm1d(600), nn.Linear(600, 2)
        return model

    def loss(self, model, batch):
        inputs, labels, rows = batch
        logits = checkpoint(model, inputs.requires_grad_(), use_reentrant=True) if model.training else model(inputs)
        if 5 in rows:
            logits = torch.where((rows == 5)[:, None], logits * model.rare[:2], logits)
        return Output(F.cross_entropy(logits, labels), logits, labels)


class Sliced(Toy):
    """Its first weights are some columns of a wider matrix."""

    def model(self, settings, data):
        model = super().model(settings, data)
        model[0].weight = nn.Parameter(torch.randn(settings.width, 9)[:, :6])
        return model
