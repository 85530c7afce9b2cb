"""Slices with the true and the predicted mask, for the report."""

import io
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageColor
import PIL.ImageDraw
from torch import Tensor

from orchestration import Figure, Picture
from trainables.imaging.datasets import Whole
from trainables.imaging.metrics import dice, foreground

_SIDE, _CAPTION, _GAP = 256, 18, 4
_RANKS = {"Worst": 0.0, "Lower quartile": 0.25, "Median": 0.5, "Best": 1.0}


def slices(predictions: Iterable[tuple[Whole, Tensor]], info: dict[str, Any]) -> list[Figure]:
    drawn = []
    for sample, mask in predictions:
        assert sample.truth is not None
        if scores := [dice(*pair) for _, *pair in foreground(mask, sample.truth, info["members"])]:
            drawn.append((fmean(scores), sample.case.subject or sample.case.name, _draw(sample, mask, info["members"])))
    drawn.sort()
    ranks = {round(share * (len(drawn) - 1)): word for word, share in reversed(_RANKS.items()) if drawn}
    return [
        Picture(title=f"{word}: {drawn[rank][1]}, Dice {drawn[rank][0]:.3f}", png=drawn[rank][2])
        for rank, word in sorted(ranks.items())
    ]


def _draw(sample: Whole, mask: Tensor, members: list[list[bool]]) -> bytes:
    """The image, the true mask and the prediction; of a volume, the slice with the most foreground."""
    assert sample.truth is not None
    placement = sample.placement
    image = placement.scaled_back(sample.image[:1])[0]
    planes = [part.cpu().numpy() for part in (placement.pasted(image - image.min()), sample.truth, mask)]
    classes = list(zip(*members, strict=True))
    places = np.array(
        [classes.index(class_number) for class_number in classes]
    )  # labels that are joined get one colour
    planes[1:] = [places[plane] for plane in planes[1:]]
    height, width = np.multiply(placement.shape, placement.spacing)[:2]
    if image.dim() == 3:
        fullest = (planes[1] if planes[1].any() else planes[2]).astype(bool).sum((0, 1)).argmax()
        planes, height, width = [np.rot90(plane[:, :, fullest]) for plane in planes], width, height
    low, high = np.percentile(planes[0], [0.5, 99.5])
    grey = np.clip((planes[0] - low) / ((high - low) or 1), 0, 1)[..., None] * np.full(3, 255)
    colours = np.array(
        [PIL.ImageColor.getrgb(f"hsl({(30 + 167 * (n - 1)) % 360},90%,50%)") for n in range(len(places))]
    )
    panels = [grey, *(np.where(plane[..., None] > 0, (grey + colours[plane]) / 2, grey) for plane in planes[1:])]

    size = max(1, round(_SIDE * width / max(height, width))), max(1, round(_SIDE * height / max(height, width)))
    column = max(size[0], 60) + _GAP
    sheet = PIL.Image.new("RGB", (3 * column - _GAP, size[1] + _CAPTION))
    for index, (caption, panel) in enumerate(zip(("image", "true", "predicted"), panels, strict=True)):
        picture = PIL.Image.fromarray(panel.astype(np.uint8)).resize(size, PIL.Image.Resampling.NEAREST)
        sheet.paste(picture, (index * column, _CAPTION))
        PIL.ImageDraw.Draw(sheet).text((index * column + 2, 3), caption, "white")
    sheet.save(file := io.BytesIO(), "png")
    return file.getvalue()
