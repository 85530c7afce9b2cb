"""A project of several files, with a collate function, a loss over tokens and EMA weights."""

from pathlib import Path

import torch
from nets.encoder import encoder
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from orchestration import DataSettings, Output, Trainable


class Tagger(Trainable):
    class Data(DataSettings):
        path: Path

    def data(self, settings):
        return [torch.tensor(list(map(int, line.split()))) for line in settings.path.read_text().splitlines()]

    def collate(self, samples):
        from padding import pad

        return pad(samples)

    def model(self, settings, data):
        return encoder()

    def loss(self, model, batch):
        real = batch["tokens"] > 0
        loss = torch.nn.functional.cross_entropy(model(batch["tokens"])[real], batch["tokens"][real] % 2)
        return Output(loss, weight=real.sum())

    def state(self, model):
        self.ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
        return {"ema": self.ema}

    def step(self, model, update):
        update(self.loss)
        self.ema.update_parameters(model)

    def evaluation_model(self, model):
        return self.ema.module
