"""The data and the networks, in plain PyTorch. Every side of a benchmark uses these."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn


def fashion_mnist(folder: str | Path, flat: bool) -> list[torch.Tensor]:
    """Training images and labels, then validation ones. The test files aren't used."""

    def read(name: str, header: int) -> torch.Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8, offset=header))

    images = read("train-images-idx3-ubyte.gz", 16).float().div_(255).view(-1, *([784] if flat else [1, 28, 28]))
    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    rows = len(labels) * 5 // 6
    return [images[:rows], labels[:rows], images[rows:], labels[rows:]]


def htru2(path: str) -> list[torch.Tensor]:
    """The split and the scaling that `tabular` makes."""
    from sklearn.model_selection import train_test_split

    table = np.loadtxt(path, delimiter=",", skiprows=1)
    train, val = train_test_split(table, test_size=round(0.2 * len(table)), random_state=0, stratify=table[:, -1])
    mean, spread = train[:, :-1].mean(0), train[:, :-1].std(0)
    return [
        tensor
        for part in (train, val)
        for tensor in (torch.tensor((part[:, :-1] - mean) / spread).float(), torch.tensor(part[:, -1]).long())
    ]


def mlp(inputs: int, hidden: list[int], classes: int, dropout: float) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip([inputs, *hidden], hidden, strict=False):
        layers += [nn.Linear(before, after), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], classes))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )
