"""Trainables with state that a checkpoint misses."""

import numpy as np
import torch
from toy import Toy

SEEN = []


class Counting(Toy):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        return super().loss(model, batch).loss * min(1, self.calls / 20)


class OwnNoise(Toy):
    def model(self, settings, data):
        model = super().model(settings, data)
        model[0].noise = np.random.default_rng(0)
        return model

    def loss(self, model, batch):
        return super().loss(model, [batch[0] + model[0].noise.normal(), *batch[1:]])


class Latent(Toy):
    def loss(self, model, batch):
        SEEN.append(1)
        return super().loss(model, batch).loss * (2 if len(SEEN) > 1000 else 1)


class Caching(Toy):
    def loss(self, model, batch):
        self.latest = batch[0] + torch.rand(1)
        return super().loss(model, [self.latest, *batch[1:]])
