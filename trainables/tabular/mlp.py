"""The plain MLP, whole or as a shared trunk and a last layer for each task."""

from typing import Any

import torch
from torch import Tensor, nn

from trainables.tabular.settings import NetworkSettings

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
_NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


def _input_width(settings: NetworkSettings, info: dict[str, Any]) -> int:
    numbers = sum(1 + fit["flags_missing"] for fit in info["numeric"].values())
    return int(numbers + settings.embedding * len(info["categorical"]))


def last_layer(settings: NetworkSettings, info: dict[str, Any]) -> nn.Linear:
    return nn.Linear([_input_width(settings, info), *settings.hidden][-1], len(info.get("classes", [0])))


class Mlp(nn.Module):
    def __init__(self, settings: NetworkSettings, info: dict[str, Any]) -> None:
        """With no target in `info`, it ends before the last layer, which each task has for itself."""
        super().__init__()
        self.embeddings = nn.ModuleList(
            nn.Embedding(len(known) + 1, settings.embedding) for known in info["categorical"].values()
        )
        for weight in self.embeddings.parameters():
            nn.init.zeros_(weight[0])  # a category that training never saw says nothing
        width = _input_width(settings, info)
        layers: list[nn.Module] = []
        for size in settings.hidden:
            layers.append(nn.Linear(width, size))
            layers += [_NORMS[settings.norm](size)] if settings.norm in _NORMS else []
            layers += [_ACTIVATIONS[settings.activation](), nn.Dropout(settings.dropout)]
            width = size
        self.layers = nn.Sequential(*layers, *([last_layer(settings, info)] if "target" in info else []))

    def forward(self, numeric: Tensor, categorical: Tensor) -> Tensor:
        if len(self.embeddings):
            embedded = [embedding(categorical[:, index]) for index, embedding in enumerate(self.embeddings)]
            numeric = torch.cat([numeric, *embedded], dim=1)
        return self.layers(numeric)
