"""The plain side of graphs_times.py: `python graphs_plain.py WORKLOAD train EPOCHS RATE...`, or `WORKLOAD predict`.

For each rate it validates every epoch, and saves the best weights. It keeps no other record, and can't resume.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn import functional as F

from orchestration import torchscript

torchscript.restore_class_decorators()  # or PyTorch Geometric won't import


class Graphs:
    """PyTorch Geometric's GCN, on a sparse matrix whose normalisation is cached."""

    def __init__(self, is_new):
        from torch_geometric.utils import to_torch_csr_tensor, to_undirected

        archive = np.load("graph.npz")
        x, self.y, edges = (torch.from_numpy(archive[name]) for name in ("x", "y", "edge_index"))
        self.x, edges = (x - x.mean(0)) / x.std(0), to_undirected(edges)
        self.adjacency = to_torch_csr_tensor(edges, size=len(x), is_coalesced=True)
        self.val, self.train = torch.randperm(len(x)).tensor_split([len(x) // 5])

    def model(self):
        from torch_geometric.nn.models import GCN

        return GCN(self.x.shape[1], 64, 2, int(self.y.max()) + 1, dropout=0.5, cached=True)

    def losses(self, model):
        yield F.cross_entropy(model(self.x, self.adjacency)[self.train], self.y[self.train])

    def val_loss(self, model):
        return F.cross_entropy(model(self.x, self.adjacency)[self.val], self.y[self.val])

    def scores(self, model):
        return model(self.x, self.adjacency)


class GraphLog:
    """The workload's own network, on one world."""

    def __init__(self, is_new):
        self.numbers = json.loads(Path("worlds/train/label2id.json").read_text())
        self.splits = [self.read(name) for name in (["test"] if is_new else ["train", "valid"])]

    def read(self, split):
        questions = list(map(json.loads, Path(f"worlds/train/rule_0/{split}.jsonl").read_text().splitlines()))
        edges = np.full((len(questions), max(len(question["edges"]) for question in questions), 3), -1)
        for padded, question in zip(edges, questions, strict=True):
            padded[: len(question["edges"])] = [(*ends, self.numbers[name]) for *ends, name in question["edges"]]
        queries = torch.tensor([(*one["query"][:2], self.numbers[one["query"][2]]) for one in questions])
        return torch.from_numpy(edges), queries[:, :2], queries[:, 2]

    def model(self):
        from trainables.graphlog.networks import Composition, Param
        from trainables.graphlog.settings import NetworkSettings

        return torch.nn.ModuleList(part(NetworkSettings(), len(self.numbers)) for part in (Composition, Param))

    def losses(self, model):
        edges, query, answers = self.splits[0]
        for rows in torch.randperm(len(edges)).split(64):
            yield F.cross_entropy(model[0](edges[rows], query[rows], model[1].vectors), answers[rows])

    def val_loss(self, model):
        return F.cross_entropy(self.scores(model, 1), self.splits[1][2])

    def scores(self, model, split=-1):
        batches = zip(*(part.split(256) for part in self.splits[split][:2]), strict=True)
        return torch.cat([model[0](*batch, model[1].vectors) for batch in batches])


def train(work, epochs, rates):
    best = torch.inf
    for rate in rates:
        model = work.model()
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        for _ in range(epochs):
            for loss in work.losses(model.train()):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                if (loss := work.val_loss(model.eval())) < best:
                    best = loss
                    torch.save(model.state_dict(), "plain.pt")


@torch.no_grad()
def predict(work):
    model = work.model().eval()
    model.load_state_dict(torch.load("plain.pt"))
    chances = work.scores(model).softmax(1).numpy()
    columns = {f"probability_{number}": column for number, column in enumerate(chances.T)}
    pq.write_table(pa.table({"prediction": chances.argmax(1)} | columns), "plain.parquet")


if __name__ == "__main__":
    name, verb, *numbers = sys.argv[1:]
    work = {"graphs": Graphs, "graphlog": GraphLog}[name](is_new=verb == "predict")
    if verb == "train":
        train(work, int(numbers[0]), map(float, numbers[1:]))
    else:
        predict(work)
