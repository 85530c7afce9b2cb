"""MONAI's random transforms, drawing from the generator that the loop seeds for each sample."""

from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import get_track_meta, set_track_meta
from torch import Tensor

from orchestration import SettingError, suggest
from trainables.imaging.settings import Augmentation


class _Flip(transforms.RandomizableTransform):
    """Each axis on its own, so that every mirror image can come up."""

    def __init__(self, prob: float, axes: list[int]) -> None:
        super().__init__(prob)
        self.axes = axes

    def __call__(self, sample: dict[str, Tensor]) -> dict[str, Tensor]:
        axes = [1 + axis for axis in self.axes if self.R.random() < 0.5]
        return {name: part.flip(axes) for name, part in sample.items()}


def _choices(patch: list[int]) -> dict[str, tuple[Any, dict[str, Any]]]:
    """In the order in which they are applied."""
    dimensions, image = len(patch), {"keys": "image"}
    both = {"keys": ["image", "mask"], "allow_missing_keys": True}
    warp = both | {"mode": ["bilinear", "nearest"], "padding_mode": "border"}
    turns = {"rotate_range": [0.2] * (3 if dimensions == 3 else 1), "scale_range": [0.1] * dimensions}
    elastic: tuple[Any, dict[str, Any]] = (
        (transforms.Rand3DElasticd, warp | {"sigma_range": [4, 6], "magnitude_range": [50, 150]})
        if dimensions == 3
        else (
            transforms.Rand2DElasticd,
            warp | {"spacing": [max(2, n // 4) for n in patch], "magnitude_range": [0, 0.2]},
        )
    )
    return {
        "flip": (_Flip, {"axes": list(range(dimensions))}),
        "rotate90": (transforms.RandRotate90d, both),
        "affine": (transforms.RandAffined, warp | turns | {"spatial_size": patch, "cache_grid": True}),
        "elastic": elastic,
        "bias": (transforms.RandBiasFieldd, image),
        "blur": (transforms.RandGaussianSmoothd, image),
        "gibbs": (transforms.RandGibbsNoised, image | {"alpha": [0, 0.6]}),
        "kspace": (transforms.RandKSpaceSpikeNoised, image),
        "gamma": (transforms.RandAdjustContrastd, image | {"gamma": [0.7, 1.5]}),
        "scale": (transforms.RandScaleIntensityd, image | {"factors": 0.2}),
        "shift": (transforms.RandShiftIntensityd, image | {"offsets": 0.2}),
        "noise": (transforms.RandGaussianNoised, image),
    }


class Augmenter:
    def __init__(self, chosen: dict[str, Augmentation], patch: list[int], channels: int) -> None:
        choices = _choices(patch)
        for name in set(chosen) - set(choices):
            raise SettingError(f"data.augment.{name}", f"is not an augmentation. {suggest(name, choices)}")
        self.steps = []
        for name in filter(chosen.__contains__, choices):
            (kind, defaults), given = choices[name], chosen[name].model_extra or {}
            try:
                transform = kind(prob=1.0, **defaults | given)
                # Once on each side of a coin toss, and with both an odd and an even number of turns.
                for seed in range(4):
                    tried = transform.set_random_state(seed)({"image": torch.rand(channels, *patch)})["image"]
                    if list(tried.shape[1:]) != patch:
                        raise ValueError(f"it would turn a patch of {patch} into {list(tried.shape[1:])}")
            except (TypeError, ValueError, IndexError, RuntimeError) as error:
                raise SettingError(f"data.augment.{name}", f"can't be used: {error}.") from None
            self.steps.append((chosen[name].prob, transform))

    def __call__(self, sample: dict[str, Tensor]) -> dict[str, Tensor]:
        tracked = get_track_meta()
        set_track_meta(False)  # MONAI's metadata costs more than transforming a small image does
        try:
            for chance, transform in self.steps:
                if np.random.random() < chance:
                    sample = transform.set_random_state(state=np.random.mtrand._rand)(sample)
        finally:
            set_track_meta(tracked)
        return sample
