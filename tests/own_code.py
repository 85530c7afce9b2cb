"""Experiments whose trainable is a few lines on top of a small classifier."""

import json
import textwrap
from pathlib import Path

BASE = """
import os, sys
import numpy as np, torch
from pathlib import Path
from torch import nn
from torch.utils.data import Dataset, TensorDataset
import orchestration as o

def points(count=60):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())

class Classifier(o.Trainable):
    def data(self, settings):
        return points()

    def model(self, settings, data):
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def experiment(code="class Own(Classifier): pass", **settings):
    Path("own.py").write_text(BASE + textwrap.dedent(code))
    usual = {"trainable": "own.py:Own", "trainer": {"epochs": 2, "batch_size": 16}, "mlflow": {"enabled": False}}
    Path("own.yaml").write_text(json.dumps(usual | settings))
    return "own.yaml"
