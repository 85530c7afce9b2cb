"""Whole commands of `imaging` beside imaging_plain.py, on 10 generated volumes and on 100.

python benchmarks/imaging_times.py [--local]
"""

import argparse
import contextlib
import csv
import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from measuring import measure

PLAIN = str(Path(__file__).absolute().with_name("imaging_plain.py"))
COUNTS, SHAPE, RATES = (10, 100), (40, 48, 32), [0.002, 0.004, 0.008, 0.016]
EXPERIMENT = f"""
trainable: imaging
data: {{train: train.csv, val: val.csv, patch_size: 24, augment: {{flip: 1}}}}
model: {{filters: 8, depth: 3, norm: batch, window: 48}}
optimizer: {{lr: {RATES[0]}}}
trainer: {{epochs: 2, batch_size: 2}}
objective: val/dice
search: {{space: {{optimizer.lr: {RATES}}}}}
"""


def write_volumes(count):
    """Two bright boxes in noise, as NIfTI and as DICOM. A fifth of the volumes are for validation."""
    random, rows = np.random.default_rng(0), []
    for folder in ("nifti", "masks", "dicom"):
        os.mkdir(folder)
    for number in range(count):
        mask = np.zeros(SHAPE, np.uint8)
        for label, side in ((1, 16), (2, 8)):
            mask[*(slice(start, start + side) for start in random.integers(np.subtract(SHAPE, side)))] = label
        image = (random.normal(500, 50, SHAPE) + 150.0 * mask).astype(np.int16)
        rows.append([f"s{number}", f"nifti/{number}.nii.gz", f"masks/{number}.nii.gz"])
        for path, voxels in zip(rows[-1][1:], (image, mask), strict=True):
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(path)
        write_series(Path(f"dicom/{number}"), image)
    for name, part in (("train", rows[count // 5 :]), ("val", rows[: count // 5])):
        with open(f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["SubjectID", "Channel_0", "Label"], *part])


def write_series(folder, image):
    folder.mkdir()
    file = pydicom.Dataset()
    file.SOPClassUID, file.SeriesInstanceUID = pydicom.uid.MRImageStorage, pydicom.uid.generate_uid()
    file.ImageOrientationPatient, file.PixelSpacing = [-1, 0, 0, 0, -1, 0], [1, 1]
    for index in range(image.shape[2]):
        file.set_pixel_data(image[:, :, index].T.copy(), "MONOCHROME2", 16)
        file.ImagePositionPatient = [0, 0, index]
        file.save_as(folder / f"{index}.dcm", enforce_file_format=True)


def timed_pairs(flags):
    """Each command starts from an empty cache of prepared images."""

    def ours(*arguments):
        return measure(
            "-m", "orchestration", *arguments, env=os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=os.getcwd())}
        )

    Path("scans.yaml").write_text(EXPERIMENT)
    yield "`run`", ours("run", "scans.yaml", *flags), measure(PLAIN, "train", str(RATES[0]))
    yield "`sweep`, 4 trials", ours("sweep", "scans.yaml", *flags), measure(PLAIN, "train", *map(str, RATES))
    folder = str(next(Path("runs/scans").glob("run-*")))
    for data, name in (("nifti", "NIfTI"), ("dicom", "DICOM")):
        predicted = ours("predict", folder, "--data", data, "--out", f"ours_{data}.csv")
        yield f"`predict`, {name}", predicted, measure(PLAIN, "predict", data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", action="store_true", help="train without Ray")
    flags = ["--local"] if parser.parse_args().local else []
    print("| command | volumes | ours | MONAI |\n|---|---|---|---|")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write_volumes(count)
            for name, ours, plain in timed_pairs(flags):
                print(f"| {name} | {count} | {ours.seconds:.1f} s | {plain.seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
