"""About a second of training, as a function and as a script."""

import argparse

import torch
from torch import nn


def train(lr):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = torch.randn(10_000, 32)
    labels = (inputs[:, :4].prod(1) > 0).long()
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for _ in range(5):
        for rows in torch.randperm(8000).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.cross_entropy(model(inputs[8000:]), labels[8000:]).item()
        yield {"val_loss": loss}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    for metrics in train(parser.parse_args().lr):
        print(f"val_loss={metrics['val_loss']}")
