"""MONAI's networks by name, or any by dotted path, for inputs of any size."""

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import einops  # noqa: F401  # UNETR needs it, and an exported model requires what is imported here
import torch
from monai.inferers import sliding_window_inference
from monai.networks import nets
from monai.networks.layers import get_norm_layer
from torch import Tensor, nn

from orchestration import SettingError, resolve, suggest
from trainables.imaging.backbones import Pretrained
from trainables.imaging.data import per_axis
from trainables.imaging.datasets import padded
from trainables.imaging.settings import CLASSIFIERS, DENSENETS, RESNETS, SEGMENTERS, VGGS, NetworkSettings
from trainables.imaging.vgg import vgg

VOXELS_AT_ONCE = 2**20  # in one pass without gradients
_NO_NORM = ""  # as MONAI spells it


class Design(NamedTuple):
    kind: Callable[..., nn.Module]
    arguments: dict[str, Any]
    multiple: list[int] | None = None  # of each side of its input, if it is known to take more than one size
    smallest: list[int] | None = None  # by default, twice that: a norm needs two values at the deepest level
    norm: Any = None  # to put in place of its batch norms, since MONAI builds some with no others


class Network(nn.Module):
    def __init__(self, settings: NetworkSettings, info: dict[str, Any]) -> None:
        super().__init__()
        self.settings, self.segments, self.patch = settings, info["task"] == "segmentation", info["patch_size"]
        self.window = per_axis("model.window", settings.window or self.patch, info["dimensions"])
        kind, arguments, multiple, smallest, norm = _design(settings, info)
        self.takes_any_size, self.multiple = bool(multiple), multiple or [1] * len(self.patch)
        self.smallest = smallest or [2 * step if step > 1 else 1 for step in self.multiple]
        if any(axis >= info["dimensions"] for axis in settings.mirror):
            raise SettingError("model.mirror", f"should list axes from 0 to {info['dimensions'] - 1}.")
        if "img_size" in arguments and self.window != self.patch:
            raise SettingError("model.window", f"has to be the patch size for {settings.network}; take it out.")
        try:
            self.layers = kind(**arguments | settings.network_args)
        except (TypeError, ValueError) as error:
            raise SettingError("model.network", f"{kind.__name__} refused its arguments: {error}") from None
        for name, module in list(self.layers.named_modules()) if norm is not None and norm[:1] != ("batch",) else ():
            is_unwanted = norm == _NO_NORM and isinstance(module, nn.InstanceNorm2d | nn.InstanceNorm3d)
            if is_unwanted or isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
                chosen_norm = (
                    (norm[0], {"num_groups": math.gcd(8, module.num_features)}) if norm[:1] == ("group",) else norm
                )
                self.layers.set_submodule(name, get_norm_layer(chosen_norm, len(self.patch), module.num_features))

    def forward(self, images: Tensor) -> Tensor:
        shape = images.shape[2:]
        scores = self.layers(padded(images, self._fitting(shape)))
        scores = scores[0] if isinstance(scores, list | tuple) else scores
        return (scores[:, :, *map(slice, shape)] if self.segments else scores).float()

    def whole(self, images: list[Tensor]) -> list[Tensor]:
        """Each image's scores, averaged over its mirror images."""
        axes = sorted({1 + axis for axis in self.settings.mirror})
        flips = [flip for count in range(1, len(axes) + 1) for flip in itertools.combinations(axes, count)]
        sums = self._windowed(images)
        for flip in flips:
            for total, scores in zip(sums, self._windowed([image.flip(flip) for image in images]), strict=True):
                total += scores.flip(flip) if self.segments else scores
        return [total / (1 + len(flips)) for total in sums] if flips else sums

    def _windowed(self, images: list[Tensor]) -> list[Tensor]:
        """Each image's scores: blended from sliding windows, or for a class or value, their mean."""
        by_shape = defaultdict(list)
        for index, image in enumerate(images):
            # A window larger than the image shrinks to it, but not below the patches that the network trained on.
            least = self._fitting(image.shape[1:]) if self.takes_any_size else self.window
            window = [min(side, max(limits)) for side, *limits in zip(self.window, least, self.patch, strict=True)]
            by_shape[tuple(map(max, image.shape[1:], window)), tuple(window)].append(index)
        found: dict[int, Tensor] = {}
        for (shape, sides), indices in by_shape.items():
            batch = torch.stack([padded(images[index], shape) for index in indices])
            found |= dict(zip(indices, self(batch) if shape == sides else self._slide(batch, sides), strict=True))
        scores = [found[index] for index in range(len(images))]
        if not self.segments:
            return scores
        return [
            image_scores[:, *map(slice, image.shape[1:])] for image_scores, image in zip(scores, images, strict=True)
        ]

    def _slide(self, images: Tensor, window: tuple[int, ...]) -> Any:
        at_once, settings = max(1, VOXELS_AT_ONCE // math.prod(window)), self.settings
        if self.segments:
            return sliding_window_inference(images, window, at_once, self, settings.overlap, settings.blend)
        step = [max(1, int(side * (1 - settings.overlap))) for side in window]
        starts = [
            torch.linspace(0, side - extent, 1 + math.ceil((side - extent) / stride)).round().long()
            for side, extent, stride in zip(images.shape[2:], window, step, strict=True)
        ]
        boxes = [[slice(a, a + n) for a, n in zip(at, window, strict=True)] for at in torch.cartesian_prod(*starts)]
        return sum(self(images[:, :, *box]) for box in boxes) / len(boxes)

    def _fitting(self, shape: Any) -> list[int]:
        sides = zip(shape, self.multiple, self.smallest, strict=True)
        return [max(least, -(-side // step) * step) for side, step, least in sides]


def _design(settings: NetworkSettings, info: dict[str, Any]) -> Design:
    segments, patch = info["task"] == "segmentation", info["patch_size"]
    name = ("unet" if segments else "resnet10") if settings.network == "auto" else settings.network
    outputs = len(info.get("classes") or info["columns"]["values"])
    if settings.backbone:
        return Design(lambda **_: Pretrained(settings, info, outputs), {})
    sizes = {"spatial_dims": len(patch), "in_channels": sum(info["channels"]), "out_channels": outputs}
    resnet_sizes = {"spatial_dims": len(patch), "n_input_channels": sizes["in_channels"], "num_classes": outputs}
    if set(name) & {".", ":"}:
        kind = resolve("model.network", name)
        offered = sizes | resnet_sizes | {"img_size": patch}
        return Design(kind, {key: offered[key] for key in inspect.signature(kind).parameters if key in offered})
    known = SEGMENTERS if segments else CLASSIFIERS
    if name not in known:
        raise SettingError("model.network", f"'{name}' is not a network for {info['task']}. {suggest('', known)}")

    filters, dropout = settings.filters, settings.dropout
    chosen = ("instance" if segments else "batch") if settings.norm == "auto" else settings.norm
    norm: Any = (chosen, {"num_groups": math.gcd(8, filters)} if chosen == "group" else {"affine": True})
    norm = _NO_NORM if chosen == "none" else norm
    widths = [min(filters * 2**level, max(320, filters)) for level in range(settings.depth)]
    if name in ("unet", "resunet", "attention_unet"):
        # An axis stops being halved once it is short, so that thin volumes keep their slices.
        strides = [[2 if side >= 4 * 2**level else 1 for side in patch] for level in range(settings.depth - 1)]
        multiple = [math.prod(axis) for axis in zip(*strides, strict=True)]
        if name == "attention_unet":
            layers: dict[str, Any] = {"channels": widths, "strides": strides, "dropout": dropout}
            return Design(nets.AttentionUnet, sizes | layers, multiple, norm=norm)
        shape = {"kernel_size": [3] * len(widths), "strides": [1, *strides], "upsample_kernel_size": strides}
        layers = {"filters": widths, "norm_name": norm, "dropout": dropout or None, "res_block": name == "resunet"}
        return Design(nets.DynUNet, sizes | shape | layers, multiple)
    if name == "segresnet":
        blocks = {"blocks_down": [1] + [2] * (len(widths) - 1), "blocks_up": [1] * (len(widths) - 1)}
        layers = {"init_filters": filters, "norm": norm, "dropout_prob": dropout or None}
        return Design(nets.SegResNet, sizes | blocks | layers, [2 ** (len(widths) - 1)] * len(patch))
    if name == "unetr":
        layers = {"feature_size": filters, "norm_name": norm, "dropout_rate": dropout}
        size = [-(-side // 16) * 16 for side in patch]
        return Design(nets.UNETR, sizes | layers | {"img_size": size}, smallest=size)
    if name in DENSENETS:
        layers = {"init_features": filters, "growth_rate": max(1, filters // 2), "dropout_prob": dropout}
        return Design(getattr(nets, DENSENETS[name]), sizes | layers, smallest=[64, 32, 32][: len(patch)], norm=norm)
    if name in VGGS:
        layers = {"blocks": VGGS[name], "filters": filters, "norm": norm, "dropout": dropout}
        return Design(vgg, sizes | layers, smallest=[17, 1, 1][: len(patch)])
    if dropout:
        raise SettingError("model.dropout", f"can't be set for {name}, which has none.")
    block, counts = RESNETS[name]
    # ImageNet's stem would leave nothing of a small image.
    stem = {"conv1_t_stride": 2} if min(patch) >= 64 else {"conv1_t_size": 3, "no_max_pool": max(patch) < 32}
    layers = {"block": block, "layers": counts, "block_inplanes": [filters * 2**n for n in range(4)]}
    return Design(nets.ResNet, resnet_sizes | layers | stem, smallest=[9, 1, 1][: len(patch)], norm=norm)
