"""The network with its preprocessing inside, for ONNX."""

from typing import Any

import torch
from torch import Tensor, nn


class FromRawColumns(nn.Module):
    """Takes `numeric` as in the file, with NaN for missing, and `categorical` as places among the known, from 1."""

    def __init__(self, network: nn.Module, info: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.target_fit, self.categories = network, info.get("target_fit"), len(info["categorical"])
        fits = list(info["numeric"].values())
        self.mean, self.scale = (
            torch.tensor([fit[part] for fit in fits], dtype=torch.float64) for part in ("mean", "scale")
        )
        # Among all values followed by all flags, the places of those that the network takes.
        places = ([index, len(fits) + index][: 1 + fit["flags_missing"]] for index, fit in enumerate(fits))
        self.places = torch.tensor([place for row_places in places for place in row_places], dtype=torch.int64)

    def example(self) -> dict[str, Tensor]:
        inputs = {
            "numeric": self.mean + self.scale * torch.tensor([[-1.0], [0.0], [1.0], [torch.nan]]),
            "categorical": torch.zeros(4, self.categories, dtype=torch.int64),
        }
        return {name: tensor for name, tensor in inputs.items() if tensor.numel()}

    def forward(self, numeric: Tensor | None = None, categorical: Tensor | None = None) -> dict[str, Tensor]:
        if numeric is None:
            assert categorical is not None
            features = categorical[:, :0].float()
        else:
            missing = numeric.isnan()
            values = torch.where(missing, 0, (numeric - self.mean) / self.scale)
            features = torch.cat([values.float(), missing.float()], dim=1)[:, self.places]
        output = self.network(features, categorical)
        if self.target_fit:
            return {"prediction": output[:, 0].double() * self.target_fit["scale"] + self.target_fit["mean"]}
        return {"prediction": output.argmax(1), "probabilities": output.softmax(1)}
