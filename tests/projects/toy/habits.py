"""Things that people do in plain PyTorch."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toy import Toy, points, strike

from orchestration import Output, Splits, Tasks


class KeptFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class FrozenNorm(Toy):
    def model(self, settings, data):
        return KeptFrozen(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


class MergedAdapter(nn.Linear):
    """In evaluation mode, the adapter is part of the weight."""

    def __init__(self):
        super().__init__(6, 2)
        self.weight.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros(2, 6))

    def train(self, mode=True):
        self.weight.data += (self.training - mode) * self.adapter.data
        return super().train(mode)

    def forward(self, inputs):
        return F.linear(inputs, self.weight + self.training * self.adapter, self.bias)


class Adapted(Toy):
    def model(self, settings, data):
        return nn.Sequential(MergedAdapter())


class Transposed(Toy):
    def model(self, settings, data):
        model = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 6), nn.Linear(6, 2))
        model[2].weight = nn.Parameter(model[0].weight.t())
        return model


class Thawing(Toy):
    def model(self, settings, data):
        model = super().model(settings, data)
        model[0].requires_grad_(False)
        model[3].eval()
        return model

    def step(self, model, update):
        strike(update.step)
        if update.step == 3:
            model.requires_grad_().train()
        update(self.loss)


class Sparse(Toy):
    def model(self, settings, data):
        return nn.Sequential(nn.EmbeddingBag(9, 4, sparse=settings.free["sparse"]), nn.Linear(4, 2))

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0].abs().long()), batch[1])

    def step(self, model, update):
        strike(update.step)
        update(self.loss)


class Scaling(Toy):
    def collate(self, samples):
        inputs, *rest = torch.utils.data.default_collate(samples)
        return [inputs / 4, *rest]


class TwoInputs(Toy):
    """No made-up value changes its class."""

    def data(self, settings):
        inputs, labels = points(64, 0)
        return TensorDataset(inputs[:, :3], inputs[:, 3:], labels)

    def model(self, settings, data):
        return nn.Bilinear(3, 3, 2)

    def loss(self, model, batch):
        return F.cross_entropy(model(*batch[:2]), batch[2])

    def predict(self, model, batch):
        return {"is_large": model(*batch[:2])[:, 0] > 100}


class Sampling(Toy):
    def loss(self, model, batch):
        return super().loss(model, [batch[0] + torch.randn_like(batch[0]), *batch[1:]])


class Padded(Toy):
    """A tag for each token."""

    def data(self, settings):
        return Splits([torch.randint(1, 9, (2 + row % 5,)) for row in range(60)])

    def collate(self, samples):
        tokens = nn.utils.rnn.pad_sequence(samples, batch_first=True)
        return tokens, tokens % 2

    def model(self, settings, data):
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))

    def loss(self, model, batch):
        logits = model(batch[0])
        return Output(F.cross_entropy(logits.transpose(1, 2), batch[1]), logits.argmax(2))


class Packed(Padded):
    def collate(self, samples):
        return super().collate(samples)[0], torch.tensor(list(map(len, samples))), torch.zeros(len(samples))

    def model(self, settings, data):
        return nn.ModuleList([nn.Embedding(9, 4), nn.GRU(4, 1)])

    def loss(self, model, batch):
        last = model[1](nn.utils.rnn.pack_padded_sequence(model[0](batch[0]), batch[1], True, False))[1].flatten()
        return Output(F.mse_loss(last, batch[2]), last)


class ThawingVectors(Thawing):
    def data(self, settings):
        self.vectors = torch.randn(16, 6)
        return super().data(settings)

    def model(self, settings, data):
        model = super().model(settings, data)
        model[0].weight = nn.Parameter(self.vectors, requires_grad=False)
        return model


class ThawingTasks(Thawing):
    def data(self, settings):
        return Tasks(dict.fromkeys("ab", super().data(settings)))

    def model(self, settings, data):
        return nn.Linear(6, 8).requires_grad_(False)

    def head(self, settings, data):
        return nn.Sequential(nn.Dropout(0.3).eval(), nn.Linear(8, 2))


def numpy_schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 4))


class Freezing(Toy):
    def step(self, model, update):
        model[0].requires_grad_(update.step % 4 < 2)
        update(self.loss)
