"""Images for the examples that need no download. With a manifest of your own, use `trainable: imaging`."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
from filelock import FileLock

from orchestration import Splits, cache_folder
from trainables.imaging import ImageSettings, Imaging, load_splits

Rows = Iterator[dict[str, object]]


def phantoms(folder: Path) -> Rows:
    """Noisy volumes with a large organ that only the first channel shows, and a small lesion in the second."""
    generator = np.random.RandomState(0)
    for subject in range(40):
        shape = generator.randint(20, 29, 3)
        centre = shape * generator.uniform(0.4, 0.6, 3)
        offsets = np.moveaxis(np.indices(shape.tolist()), 0, -1) - centre
        organ = np.linalg.norm(offsets / generator.uniform(6, 9, 3), axis=-1) < 1
        lesion = np.linalg.norm(offsets - generator.uniform(-2, 2, 3), axis=-1) < generator.uniform(2, 3.5)
        volumes = {
            "Channel_0": (organ + generator.normal(0, 0.5, shape)).astype(np.float32),
            "Channel_1": (lesion + generator.normal(0, 0.3, shape)).astype(np.float32),
            "Label": np.where(lesion, 2, organ).astype(np.uint8),
        }
        for name, volume in volumes.items():
            nibabel.Nifti1Image(volume, np.eye(4)).to_filename(folder / f"{subject}_{name}.nii.gz")
        yield {"SubjectID": subject} | {name: f"{subject}_{name}.nii.gz" for name in volumes}


def digits(folder: Path) -> Rows:
    """The handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI; CC BY 4.0)."""
    from sklearn.datasets import load_digits

    for subject, (pixels, digit) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
        PIL.Image.fromarray((pixels.reshape(8, 8) * 15).astype(np.uint8)).save(folder / f"{subject}.png")
        yield {"SubjectID": subject, "Channel_0": f"{subject}.png", "ValueToPredict": digit}


def manifest_of(write_images: Callable[[Path], Rows]) -> str:
    (folder := cache_folder() / "examples" / write_images.__name__).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (manifest := folder / "manifest.csv").exists():
            rows = list(write_images(folder))
            with manifest.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return str(manifest)


class Phantoms(Imaging):
    Data = ImageSettings

    def data(self, settings: ImageSettings) -> Splits:
        return load_splits(manifest_of(phantoms), settings, self.fitted)


class DigitImages(Imaging):
    Data = ImageSettings

    def data(self, settings: ImageSettings) -> Splits:
        return load_splits(manifest_of(digits), settings, self.fitted)
