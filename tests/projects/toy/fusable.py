"""Users' modules, unchanged, of the kinds that fusion has to get right or has to refuse."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from orchestration import Output, Settings, Trainable


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(9, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.mixer = nn.MultiheadAttention(8, 2, dropout, bias=False, batch_first=True)
        self.head = nn.Linear(8, 9, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Linear(2, 2)

    def forward(self, inputs):
        tokens = (inputs[:, :6].abs() * 3).long().clamp(max=8)
        states = self.layer(self.embedding(tokens), src_key_padding_mask=tokens == 1)
        return self.head(self.mixer(states, states, states)[0].mean(1))


class Viewed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 3, 3), nn.Linear(108, 3)

    def forward(self, inputs):
        return self.head(self.convolution(inputs.view(-1, 1, 8, 8)).view(len(inputs), -1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 3, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs.view(-1, 8, 8))[0][:, -1]


def network(kind, dropout):
    if kind == "convolution":
        return nn.Sequential(
            *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()),
            *(nn.Dropout(dropout), nn.Conv2d(4, 4, 3), nn.Dropout2d(dropout), nn.Flatten(), nn.Linear(64, 3)),
        )
    if kind == "wide":
        return nn.Sequential(nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 64), nn.Tanh(), nn.Linear(64, 3))
    if kind == "mlp":
        return nn.Sequential(
            *(nn.Linear(64, 12).requires_grad_(False), nn.Linear(12, 12, bias=False), nn.BatchNorm1d(12), nn.GELU()),
            *(nn.Dropout(dropout), nn.Linear(12, 12), nn.LayerNorm(12), nn.Dropout(0.1, True), nn.Linear(12, 3)),
        )
    return {"attention": lambda: Attention(dropout), "viewed": Viewed, "recurrent": Recurrent}[kind]()


class Net(Trainable):
    class Model(Settings):
        kind: str = "mlp"
        dropout: float = 0.2
        smoothing: float = 0.0
        quirk: str = ""

    def data(self, settings):
        inputs = torch.randn(85, 64)
        return TensorDataset(inputs, inputs[:, :3].argmax(1))

    def model(self, settings, data):
        self.settings, self.calls = settings, 0
        model = network(settings.kind, settings.dropout)
        if settings.quirk == "hook":
            model[1].weight.register_hook(torch.nan_to_num)
        if settings.quirk == "rare":
            model.register_parameter("rare", nn.Parameter(torch.zeros(3)))
        return model

    def loss(self, model, batch):
        inputs, labels = batch
        quirk, logits = self.settings.quirk, model(inputs)
        if quirk == "talkative" and model.training:
            print("a step in Python")
        if quirk == "rare" and len(labels) < 16:
            logits = logits + model.rare
        if quirk == "two-faced" and not torch._C._functorch.is_batchedtensor(logits):
            logits = 2 * logits - logits.detach()
        if quirk == "counter":
            self.calls += 1
        if quirk == "noise":
            logits = logits + torch.randn_like(logits)
        if quirk == "coin":
            logits = logits * (1 + (random.random() < 0.5))
        if quirk == "masked":
            logits, labels = logits[labels > 0], labels[labels > 0]
        if quirk == "listed":
            logits = logits * (1 + labels.tolist()[0])
        if quirk == "cramped" and torch._C._functorch.is_batchedtensor(logits):
            size = torch._C._functorch.get_unwrapped(logits).numel() // logits.numel()
            torch.empty(2**60 if size > 2 else 0, dtype=torch.uint8)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.settings.smoothing)
        return Output(loss, weight=len(labels), log={"size": logits.abs().mean()})
