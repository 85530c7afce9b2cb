"""A model of blocks, to shard and to checkpoint the activations of."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from toy import Measured

from orchestration import Output


class Block(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.first, self.second = nn.Linear(7, settings.width), nn.Linear(settings.width, 7, bias=False)
        self.norm = nn.BatchNorm1d(7) if settings.batch_norm else nn.LayerNorm(7)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, values, scale=1.0):
        jitter = random.uniform(0.5, 1.5) if self.training and self.dropout.p else 1
        return values + scale * jitter * self.norm(self.second(self.dropout(self.first(values).tanh())))


class Network(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.stem = nn.Linear(6, 7).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(3))
        self.blocks[2].first.weight = self.blocks[1].first.weight
        self.head, self.gain = nn.Linear(7, 2), nn.Parameter(torch.ones(1))

    def logits(self, inputs):
        values = self.stem(inputs)
        for block in self.blocks:
            values = block(values, scale=0.5)
        return self.head(values) * self.gain


class Blocks(Measured):
    def model(self, settings, data):
        self.settings = settings
        return Network(settings)

    def loss(self, model, batch):
        logits = model.logits(batch[0])
        return Output(F.cross_entropy(logits, batch[1]), logits.softmax(1), batch[1], weight=len(logits))
