"""Patches to train on, and whole images to score and to predict."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from trainables.imaging.augmentation import Augmenter
from trainables.imaging.cache import Entry
from trainables.imaging.manifest import Case
from trainables.imaging.preparation import Placement, Prepared
from trainables.imaging.settings import ImageSettings
from trainables.imaging.targets import class_name


class Whole(NamedTuple):
    image: Tensor
    target: Tensor | None  # a mask on the image's grid, a class's number, or values
    truth: Tensor | None  # the mask on the file's own grid
    placement: Placement
    case: Case


def padded(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """With zeros after the end of its last axes, where they are shorter than `size`."""
    missing = [max(0, wanted - actual) for wanted, actual in zip(size, tensor.shape[-len(size) :], strict=True)]
    return (
        F.pad(tensor, [amount for lacking in reversed(missing) for amount in (0, lacking)]) if any(missing) else tensor
    )


class Images(Dataset[Any]):
    def __init__(self, entries: list[Entry], info: dict[str, Any]) -> None:
        self.entries, self.info = entries, info
        self.numbers = {name: number for number, name in enumerate(info.get("classes", ()))}
        fit = info.get("image_fit")
        self.fit = fit and torch.tensor([fit["mean"], fit["scale"]]).view(2, -1, *[1] * info["dimensions"])

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, row: int) -> Any:
        case, prepared = self.entries[row].case, self.entries[row].load()
        mask = prepared.get("mask")
        image, target = self.standardised(prepared["image"]), self.values(case) if case.values else mask
        return Whole(image, target, prepared.get("truth", mask), Placement.of(prepared), case)

    def standardised(self, image: Tensor) -> Tensor:
        return image if self.fit is None else (image - self.fit[0]) / self.fit[1]

    def values(self, case: Case) -> Tensor:
        if self.numbers:
            return torch.tensor(self.numbers[class_name(case.values[0])])
        return torch.tensor([float(value) for value in case.values], dtype=torch.float64)


class Patches(Images):
    def __init__(self, entries: list[Entry], info: dict[str, Any], settings: ImageSettings, sampling: Tensor | None):
        """`sampling` has a weight for each class, with which it comes to be at a patch's centre."""
        super().__init__(entries, info)
        self.size, self.repeats, self.sampler = info["patch_size"], settings.patches_per_image, settings.patch_sampler
        self.sampling = None if sampling is None else sampling.numpy()
        self.augment = Augmenter(settings.augment, self.size, sum(info["channels"]))

    def __len__(self) -> int:
        return len(self.entries) * self.repeats

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        entry = self.entries[row // self.repeats]
        prepared = entry.load()
        box = [slice(start, start + size) for start, size in zip(self._corner(prepared), self.size, strict=True)]
        sample = {"image": padded(self.standardised(prepared["image"][:, *box]), self.size)}
        if "mask" not in prepared:
            return self.augment(sample)["image"], self.values(entry.case)
        sample = self.augment(sample | {"mask": padded(prepared["mask"][None, *box], self.size)})
        return sample["image"], sample["mask"][0].byte()

    def _corner(self, prepared: Prepared) -> list[int]:
        shape = prepared["image"].shape[1:]
        room = np.maximum(0, np.subtract(shape, self.size))
        chances = np.zeros(1)
        if self.sampling is not None:
            chances = self.sampling * (prepared["counts"].numpy() > 0)
        elif self.sampler == "label":
            chances = np.append(0, prepared["counts"][1:].numpy())
        if not chances.any():
            return np.random.randint(room + 1).tolist()
        centres = prepared["centres"][np.random.choice(len(chances), p=chances / chances.sum())]
        centre = np.unravel_index(int(centres[np.random.randint(len(centres))]), shape)
        return np.clip(np.subtract(centre, np.floor_divide(self.size, 2)), 0, room).tolist()
