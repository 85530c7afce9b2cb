"""Trainables that use torch in ways that its fastest paths don't expect."""

import torch
from torch import nn
from toy import Measured, Toy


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


class Sliced(Toy):
    """Its first weights are some columns of a wider matrix."""

    def model(self, settings, data):
        model = super().model(settings, data)
        model[0].weight = nn.Parameter(torch.randn(settings.width, 9)[:, :6])
        return model
