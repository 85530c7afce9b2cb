"""Small image sets with their manifests."""

import csv
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image

TINY = {"filters": 4, "depth": 3}


def save(path, array, affine=None):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name.lower():
        nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine).to_filename(path)
    elif array.ndim == 3 and ".tif" in path.name:
        first, *rest = map(PIL.Image.fromarray, np.moveaxis(array, -1, 0))
        first.save(path, save_all=True, append_images=rest)
    else:
        PIL.Image.fromarray(array).save(path)
    return str(path)


def write_manifest(path, rows, header=("SubjectID", "Channel_0", "Label")):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def scan(seed, shape=(12, 14, 10), labels=(1, 2)):
    """Two boxes of different brightness, and their mask."""
    generator = np.random.RandomState(seed)
    image, mask = generator.normal(40, 8, shape), np.zeros(shape, np.uint8)
    for brightness, label, side in zip((80, 170), labels, (6, 3), strict=True):
        box = tuple(slice(start, start + side) for start in generator.randint(np.subtract(shape, side)))
        image[box], mask[box] = generator.normal(40 + brightness, 8, mask[box].shape), label
    return image.clip(1, 255).astype(np.uint8), mask


def segmentation_set(name="train", count=6, ending=".nii.gz", first=0, affine=None, **options):
    rows = []
    for number in range(first, first + count):
        image, mask = scan(number, **options)
        files = save(f"images/{number}{ending}", image, affine), save(f"masks/{number}{ending}", mask, affine)
        rows.append([f"s{number}", *files])
    return write_manifest(f"{name}.csv", rows)


def value_set(values, name="train", ending=".png", first=0):
    """The brightness of an image is its value's rank."""
    ranks, rows = sorted(set(values)), []
    for number, value in enumerate(values, start=first):
        level = 40 + 160 * ranks.index(value) / len(ranks)
        image = np.random.RandomState(number).normal(level, 5, (12, 12 + number % 2)).astype(np.uint8)
        rows.append([f"p{number}", save(f"pictures/{number}{ending}", image), value])
    return write_manifest(f"{name}.csv", rows, ["SubjectID", "Channel_0", "ValueToPredict"])


def experiment(**changes):
    Path("scans.yaml").write_text(
        f"trainable: imaging\ndata: {{train: train.csv}}\nmodel: {TINY}\noptimizer: {{lr: 0.02}}\n"
        "trainer: {epochs: 2, batch_size: 4}\nmlflow: {enabled: false}\n"
    )
    return "scans.yaml", {key.replace("__", "."): value for key, value in changes.items()}
