"""What a network's scores stand for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.imaging.datasets import Whole
from trainables.imaging.losses import Loss
from trainables.imaging.networks import VOXELS_AT_ONCE, Network


class Outputs(nn.Module):
    """Between the network's scores and the user's own labels or values."""

    members: Tensor
    labels: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, info: dict[str, Any]) -> None:
        super().__init__()
        self.task, self.classes = info["task"], len(info.get("classes", ()))
        for name, values in info.get("target_fit", {}).items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))
        if self.task == "segmentation":
            self.register_buffer("members", torch.tensor(info["members"], dtype=torch.float32))
            self.register_buffer("labels", torch.tensor(info["labels"]))

    def as_scores(self, target: Tensor) -> Tensor:
        """What perfect scores would come to, for the loss."""
        if self.task == "segmentation":
            return self.members[:, target.int()].transpose(0, 1)
        return (F.one_hot(target, self.classes) if self.classes else (target - self.mean) / self.scale).float()

    def places(self, scores: Tensor) -> Tensor:
        """Each voxel's likeliest label, as its place. This holds for a softmax, and for a sigmoid on each class."""
        with torch.autocast(scores.device.type, enabled=False):
            return (scores.movedim(1, -1) @ self.members).argmax(-1)

    def mask(self, scores: Tensor, sample: Whole) -> Tensor:
        """On the file's own grid."""
        scores = sample.placement.scaled_back(scores)
        slabs = scores.chunk(1 + scores[0].numel() // VOXELS_AT_ONCE, dim=1)
        return sample.placement.pasted(torch.cat([self.places(slab[None])[0].byte() for slab in slabs]))

    def values(self, scores: Tensor) -> Tensor:
        return scores.double() * self.scale + self.mean


class OneWindow(nn.Module):
    """For ONNX."""

    def __init__(self, network: Network, outputs: Outputs, loss: Loss) -> None:
        super().__init__()
        self.network, self.outputs, self.loss = network, outputs, loss

    def forward(self, prepared_image: Tensor) -> dict[str, Tensor]:
        scores, outputs = self.network(prepared_image), self.outputs
        if outputs.task == "regression":
            return {"prediction": outputs.values(scores)}
        prediction = outputs.labels[outputs.places(scores)] if self.network.segments else scores.argmax(1)
        return {"prediction": prediction, "probabilities": self.loss.probabilities(scores)}
