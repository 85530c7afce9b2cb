from torch import nn

from .sizes import WIDTH


def encoder():
    return nn.Sequential(nn.Embedding(10, WIDTH), nn.Linear(WIDTH, 2))
