"""The default network: several MLPs in one, which share their hidden weights and average their predictions.

The sharing follows TabM (Gorishniy et al. 2025), the robust scaling and the learnt scale of each input follow RealMLP
(Holzmüller et al. 2024), and the embedding of numbers is the piecewise linear one of Gorishniy et al. (2022).
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import SettingError
from trainables.tabular.settings import NetworkSettings

_CLIP = 3.0  # interquartile ranges from the median
_NUMBER_WIDTH = 3  # of a number's embedding
_MOST_EMBEDDED_COLUMNS = 200  # past this, the first layer would take too long
# How fast these learn, against the other weights.
_SCALE_RATE = 10.0  # so that useless columns are dropped early
_EMBEDDING_RATE = 0.4  # so that a small table's best validation comes before its bins are learnt by heart


def _uniform(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in))


def _clipped(values: Tensor) -> Tensor:
    limited = values.clamp(-1e6, 1e6)  # so that the square stays finite
    return limited * torch.rsqrt(1 + (limited / _CLIP).square())


class Numbers(nn.Module):
    """From standardised numbers to robustly scaled ones, and an embedding of each one's place among its quantiles."""

    centre: Tensor
    spread: Tensor
    starts: Tensor
    slopes: Tensor
    places: Tensor

    def __init__(self, info: dict[str, Any]) -> None:
        super().__init__()
        fits = info["numeric"]
        raw = torch.tensor([info["quantiles"][name] for name in fits], dtype=torch.float64)
        mean, scale = (
            torch.tensor([[fit[key]] for fit in fits.values()], dtype=torch.float64) for key in ("mean", "scale")
        )
        quantiles = ((raw - mean) / scale).float()
        low, centre, high = quantiles.quantile(torch.tensor([0.25, 0.5, 0.75]), dim=1)
        spread = torch.where(high > low, high - low, 1)  # or the standard deviation, where most values are equal
        edges = _clipped((quantiles - centre[:, None]) / spread[:, None])[:, None]
        widths = edges.diff()
        # A column's flag for missing values follows it in the input. Here all numbers come before all flags.
        is_flag = [is_flag for fit in fits.values() for is_flag in [False, True][: 1 + fit["flags_missing"]]]
        constants = {
            "centre": centre,
            "spread": spread,
            "starts": edges[..., :-1],
            "slopes": torch.where(widths > 1e-6, 1 / widths, 0),
            "places": torch.tensor(sorted(range(len(is_flag)), key=is_flag.__getitem__)),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)
        bins, width = widths.shape[-1], _NUMBER_WIDTH if len(fits) <= _MOST_EMBEDDED_COLUMNS else 0
        self.weight = nn.Parameter(torch.randn(len(fits), bins, width) * 0.1 / math.sqrt(bins)) if width else None
        self.width = len(is_flag) + len(fits) * width

    def forward(self, numeric: Tensor) -> Tensor:
        numeric, count = numeric.index_select(1, self.places), len(self.centre)
        parts = [_clipped((numeric[:, :count] - self.centre) / self.spread), numeric[:, count:]]
        if self.weight is not None:
            filled = ((parts[0].T[..., None] - self.starts) * self.slopes).clamp(0, 1)
            embedded = (2 * filled - self.slopes.sign()) @ (_EMBEDDING_RATE * self.weight)
            parts.append(embedded.transpose(0, 1).flatten(1))
        return torch.cat(parts, dim=1)


class Categories(nn.Module):
    """All columns' embeddings in one table. Each column's first row is for a missing or unknown category."""

    first_rows: Tensor

    def __init__(self, info: dict[str, Any], width: int) -> None:
        super().__init__()
        *first_rows, rows = itertools.accumulate((len(known) + 1 for known in info["categorical"].values()), initial=0)
        self.register_buffer("first_rows", torch.tensor(first_rows), persistent=False)
        # Small, so that a rare category stays close to an unknown one.
        self.weight = nn.Parameter((0.1 * torch.randn(rows, width)).index_fill(0, self.first_rows, 0))
        self.width = width * len(first_rows)

    def forward(self, categorical: Tensor) -> Tensor:
        return F.embedding(categorical + self.first_rows, self.weight).flatten(1)


class Head(nn.Module):
    """Each member's last layer. It gives [members, rows, outputs] in training, and otherwise the members' average."""

    def __init__(self, in_features: int, out_features: int, members: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.members = in_features, out_features, members
        self.weight = _uniform(members, in_features, out_features, fan_in=in_features)
        self.bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, hidden: Tensor) -> Tensor:
        outputs = hidden @ self.weight + self.bias
        if self.training:
            return outputs
        if self.out_features == 1:
            return outputs.mean(0)
        return outputs.float().log_softmax(2).logsumexp(0) - math.log(self.members)


def head_for(settings: NetworkSettings, info: dict[str, Any]) -> Head:
    return Head(settings.width, len(info.get("classes", [0])), settings.members)


class Ensemble(nn.Module):
    def __init__(self, settings: NetworkSettings, info: dict[str, Any]) -> None:
        """With no target in `info`, it ends before the head, which each task has for itself."""
        super().__init__()
        if "quantiles" not in info:  # it keeps the preprocessing of a model that was stored without them
            raise SettingError(
                "model.network", "is ensemble, and the model that it starts from is an MLP. Set it to mlp."
            )
        self.numbers = Numbers(info) if info["numeric"] else None
        self.categories = Categories(info, settings.embedding) if info["categorical"] else None
        widths = [
            sum(part.width for part in (self.numbers, self.categories) if part),
            *[settings.width] * settings.depth,
        ]
        self.scale = nn.Parameter(torch.zeros(widths[0], 1))
        # Members differ mainly in the sign with which they see each input.
        self.signs = nn.Parameter(torch.randn(settings.members, widths[0], 1).sign())
        layers = list(itertools.pairwise(widths))
        self.weights = nn.ParameterList(_uniform(before, after, fan_in=before) for before, after in layers)
        self.biases = nn.ParameterList(_uniform(settings.members, 1, after, fan_in=before) for before, after in layers)
        self.dropout = nn.Dropout(settings.dropout)
        self.head = head_for(settings, info) if "target" in info else nn.Identity()

    def forward(self, numeric: Tensor, categorical: Tensor) -> Tensor:
        parts = ((self.numbers, numeric), (self.categories, categorical))
        hidden = torch.cat([encode(values) for encode, values in parts if encode], dim=1)
        first, *others = self.weights
        for weight, bias in zip(
            [first * (self.signs * (1 + _SCALE_RATE * self.scale)), *others], self.biases, strict=True
        ):
            hidden = F.silu(hidden @ weight + bias)
            if self.training:  # one mask for all members, since drawing takes as long as the layer
                hidden = hidden * self.dropout(torch.ones_like(hidden[0]))
        return self.head(hidden)
