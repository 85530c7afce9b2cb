"""From a row's files to what a network sees, and from its scores back to the files' own grid."""

from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms import NormalizeIntensity, Resize, ScaleIntensity, generate_spatial_bounding_box
from torch import Tensor
from torch.nn import functional as F

from orchestration import InputError
from trainables.imaging.images import Image, read_image
from trainables.imaging.manifest import Case
from trainables.imaging.settings import FixedScale, Preparation
from trainables.imaging.sources import MOST_VALUES, Source, Unreadable

Prepared = dict[str, Tensor]
_CENTRES = 1000  # voxels of each class that a patch may be centred on
_LINEAR = {2: "bilinear", 3: "trilinear"}


class Placement(NamedTuple):
    """Where a prepared image lies in the original."""

    shape: list[int]
    start: list[int]
    stop: list[int]
    spacing: list[float]
    dicom_affine: list[list[float]] | None = None

    @classmethod
    def of(cls, prepared: Prepared) -> Placement:
        shape, start, stop = prepared["box"].tolist()
        affine = prepared["dicom_affine"].tolist() if "dicom_affine" in prepared else None
        return cls(shape, start, stop, prepared["spacing"].tolist(), affine)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    @property
    def size(self) -> list[int]:
        return [stop - start for start, stop in zip(self.start, self.stop, strict=True)]

    def scaled_back(self, channels: Tensor) -> Tensor:
        if list(channels.shape[1:]) == self.size:
            return channels
        return F.interpolate(channels[None], self.size, mode=_LINEAR[len(self.size)])[0]

    def pasted(self, inside: Tensor) -> Tensor:
        whole = inside.new_zeros(self.shape)
        whole[self.box] = inside
        return whole


def prepare(case: Case, info: dict[str, Any]) -> Prepared:
    """A mask holds each voxel's place in `info["labels"]`. If its grid has changed, `truth` is the original."""
    steps = Preparation(**info["preparation"])
    first = _read(case, case.channels[0])
    images = [first, *(_read(case, source, first) for source in case.channels[1:])]
    channels = [
        np.broadcast_to(image.voxels, (count, *image.voxels.shape[1:]))
        for image, count in zip(images, info["channels"], strict=True)
    ]
    # In one layout, so that sums over it round alike for any format.
    image = torch.from_numpy(np.concatenate(channels, dtype=np.float32)).contiguous()
    shape, spacing = list(image.shape[1:]), first.spacing
    crops = steps.crop and image.any()
    start, stop = generate_spatial_bounding_box(image, lambda x: x != 0) if crops else ([0] * len(shape), shape)
    placement = Placement(shape, start, stop, spacing)
    size = steps.resize or placement.size
    if steps.spacing:
        exact = np.multiply(size, spacing) / steps.spacing
        # Formats store a spacing with different errors, which mustn't decide whether 62.5 voxels are 62 or 63.
        exact = exact.round(2) if info.get("ignores_spacing_errors") else exact
        size = np.maximum(1, exact.round()).astype(int).tolist()
    if np.prod(size, dtype=float) * len(image) > MOST_VALUES:
        raise InputError(f"{case.where}: resampling would make it {size}. Check data.spacing and data.resize.")

    image = _intensities(image[:, *placement.box], steps)
    if size != placement.size:
        image = _plain(Resize(size, mode=_LINEAR[len(size)], anti_aliasing=True)(image))
    spread, mean = torch.std_mean(image.flatten(1), 1, correction=0)
    prepared = {
        "image": image,
        "moments": torch.stack([mean, spread]).double(),
        "box": torch.tensor([shape, start, stop]),
        "spacing": torch.tensor(spacing),
    }
    if first.dicom_affine is not None:
        prepared["dicom_affine"] = torch.from_numpy(first.dicom_affine)
    if case.mask:
        truth = _places(_read(case, case.mask, first, is_mask=True).voxels[0], info["labels"])
        mask = truth[placement.box]
        mask = mask if size == placement.size else F.interpolate(mask[None, None], size, mode="nearest-exact")[0, 0]
        prepared |= {"mask": mask, **_census(mask, info["members"])}
        prepared |= {"truth": truth.clone()} if size != shape or placement.size != shape else {}
    return {name: tensor.contiguous() for name, tensor in prepared.items()}


def _read(case: Case, source: Source | None, beside: Image | None = None, is_mask: bool = False) -> Image:
    assert source
    try:
        image = source.image or read_image(source, is_mask)
    except Unreadable as problem:
        raise InputError(f"{case.where}: {source.path} {problem}.") from None
    is_turned = beside and beside.is_dicom_slice and image.affine is None
    return Image(image.voxels.swapaxes(1, 2)) if is_turned else image


def _intensities(image: Tensor, steps: Preparation) -> Tensor:
    if steps.threshold:
        image = image * (image == image.clamp(*steps.threshold))
    if steps.clip:
        image = image.clamp(*steps.clip)
    if steps.clip_percentiles:
        image = torch.stack(
            [channel.clamp(*np.percentile(channel, steps.clip_percentiles).tolist()) for channel in image]
        )
    if isinstance(steps.normalise, FixedScale):
        mean, std = (torch.tensor(values).view(-1, *[1] * (image.dim() - 1)) for _, values in steps.normalise)
        return (image - mean) / std
    if steps.normalise == "rescale":
        return _plain(ScaleIntensity(channel_wise=True)(image))
    if steps.normalise.startswith("zscore"):
        counted = image.clamp(min=0) if steps.normalise == "zscore_positive" else image
        return _plain(NormalizeIntensity(nonzero=steps.normalise != "zscore", channel_wise=True)(counted))
    return image


def _plain(transformed: Any) -> Tensor:
    return transformed.as_subclass(Tensor)


def _places(voxels: np.ndarray, labels: list[int]) -> Tensor:
    """Of the nearest label, which for any format but JPEG is the voxel's own."""
    order = np.argsort(labels).astype(np.uint8)
    rising = np.sort(labels)
    return torch.from_numpy(order[np.searchsorted((rising[1:] + rising[:-1]) / 2, voxels)])


def _census(mask: Tensor, members: list[list[bool]]) -> Prepared:
    counts, centres = [], torch.zeros(len(members), _CENTRES, dtype=torch.int32)
    generator = np.random.RandomState(0)
    for class_centres, covers in zip(centres, members, strict=True):
        voxels = np.flatnonzero(np.array(covers)[mask.numpy()])
        counts.append(len(voxels))
        if len(voxels):
            class_centres[:] = torch.from_numpy(voxels[generator.randint(len(voxels), size=_CENTRES)])
    return {"counts": torch.tensor(counts), "centres": centres}
