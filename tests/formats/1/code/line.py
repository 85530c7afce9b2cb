import torch

import orchestration


class Line(orchestration.Trainable):
    def data(self, settings):
        inputs = torch.arange(10.0)[:, None] / 8
        return torch.utils.data.TensorDataset(inputs, 2 * inputs)

    def model(self, settings, data):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
