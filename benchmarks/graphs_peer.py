"""Optuna's side of graphs_sweep.py: PyTorch Geometric's GCN, with its normalisation cached.

Tuned, it also has sparse features and fused Adam.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from torch.nn import functional as F

from orchestration import torchscript

torchscript.restore_class_decorators()  # or PyTorch Geometric won't import

from torch_geometric.nn.models import GCN  # noqa: E402


def load(work: dict[str, Any]) -> list[torch.Tensor]:
    archive = np.load(work["path"])
    x, *rest = (torch.tensor(archive[name]) for name in ("x", "edge_index", "y", "train_idx", "val_idx"))
    x = F.normalize(x.float(), p=1)
    return [x.to_sparse_csr() if work["tuned"] else x, *rest]


def epochs(
    work: dict[str, Any], data: list[torch.Tensor], trial: dict[str, float], tuned: bool = False
) -> Iterator[Any]:
    torch.manual_seed(0)
    x, edge_index, y, train, val = data
    model = GCN(x.shape[1], work["width"], 2, int(y.max()) + 1, dropout=trial["model.dropout"], cached=True)
    rates = {"lr": trial["optimizer.lr"], "weight_decay": trial["optimizer.weight_decay"]}
    optimizer = torch.optim.Adam(model.parameters(), **rates, fused=tuned or None)
    for _ in range(work["epochs"] // work["every"]):
        model.train()
        for _ in range(work["every"]):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x, edge_index)[train], y[train])
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            logits = model.eval()(x, edge_index)[val]
        metrics = {
            "train/loss": loss.item(),
            "val/loss": F.cross_entropy(logits, y[val]).item(),
            "val/accuracy": (logits.argmax(1) == y[val]).float().mean().item(),
        }
        yield metrics, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text())
    peers.load, peers.epochs = load, epochs
    peers.with_optuna(given, given["tuned"])
