"""A pretrained network from timm, with a new head."""

import logging
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import SettingError, how_to_install
from trainables.imaging.settings import NetworkSettings

_WHITE = 255
_LEAST_SPREAD = 4  # of pictures with values from 0 to 255


class Pretrained(nn.Module):
    """Gives the backbone its images at the size, and on the scale, that it was trained with."""

    factor: Tensor
    shift: Tensor

    def __init__(self, settings: NetworkSettings, info: dict[str, Any], outputs: int) -> None:
        super().__init__()
        if info["task"] == "segmentation" or info["dimensions"] != 2:
            problem = f"is for classes and values of 2D images, and this is {info['dimensions']}D {info['task']}."
            raise SettingError("model.backbone", f"{problem} Use model.network.")
        channels = sum(info["channels"])
        self.backbone = _load(settings, {} if channels in (1, 3) else {"in_chans": channels})
        facts = self.backbone.pretrained_cfg
        own_size, patch = list(facts["input_size"][1:]), info["patch_size"]
        if facts.get("fixed_input_size") or hasattr(self.backbone, "patch_embed"):  # which takes whole patches only
            if settings.input_size and [settings.input_size] * 2 != own_size:
                raise SettingError("model.input_size", f"has to be {own_size[0]} for this backbone; take it out.")
            self.size = own_size
        else:
            longer = settings.input_size or max(*patch, *own_size)
            self.size = [max(1, round(side * longer / max(patch))) for side in patch]
        for name, values in zip(("factor", "shift"), _rescaling(info, facts), strict=True):
            self.register_buffer(name, values.view(-1, 1, 1))
        width = getattr(self.backbone, "head_hidden_size", None) or self.backbone.num_features
        self.head = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(width, outputs))
        if settings.freeze:
            self.backbone.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        if list(images.shape[2:]) != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=images.shape[2] > self.size[0])
        return self.head(self.backbone(images * self.factor + self.shift))


def _load(settings: NetworkSettings, arguments: dict[str, Any]) -> Any:
    try:
        import timm
    except ImportError:
        raise SettingError("model.backbone", how_to_install("imaging")) from None
    name = settings.hub_models().get("revision")
    source = (
        f"hf-hub:{name}@{settings.revision or 'main'}" if name else f"local-dir:{os.fspath(settings.backbone or '')}"
    )
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        return timm.create_model(source, pretrained=True, num_classes=0, **arguments | settings.network_args)
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        problem = f"can't be loaded as a timm model, such as timm/resnet18.a1_in1k: {str(error).splitlines()[0]}"
        raise SettingError("model.backbone", f"{name or settings.backbone} {problem}") from None


def _rescaling(info: dict[str, Any], facts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A factor and a shift for each of the backbone's channels. They make three of a grey image's one."""
    channels, how = sum(info["channels"]), info["preparation"]["normalise"]
    factor, shift = torch.ones(3 if channels == 1 else channels), torch.zeros(3 if channels == 1 else channels)
    if how == "dataset":
        mean, spread = (torch.tensor(info["image_fit"][name]) for name in ("mean", "scale"))
        if not ((spread > _LEAST_SPREAD) & (spread**2 <= 1.001 * mean * (_WHITE - mean))).all():
            return factor, shift  # not values from 0 to 255, so standardised is the nearest to what it knows
        to_unit = spread / _WHITE, mean / _WHITE
    else:
        to_unit = factor, shift
    if channels not in (1, 3) or how not in ("dataset", "rescale"):
        return factor, shift
    mean, spread = torch.tensor(facts["mean"]), torch.tensor(facts["std"])
    return to_unit[0] / spread, (to_unit[1] - mean) / spread
