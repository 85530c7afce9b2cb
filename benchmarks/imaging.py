"""An epoch of `imaging` beside a plain MONAI loop with its cache: the same network, loss, patches and validation.

python benchmarks/imaging.py --hippocampus FOLDER    # with train.csv and val.csv
"""

import argparse
import csv
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import PIL.Image
import pyarrow.parquet as pq

from orchestration.config import yaml_text


class Case(NamedTuple):
    patch: list[int]
    window: list[int]
    batch: int
    filters: int
    norm: str
    epochs: int
    patches: int = 1  # more than one are centred on the foreground
    augments: bool = False


CASES = {
    "hippocampus": Case([32, 48, 32], [48, 64, 48], 2, 16, "batch", 4),
    "slices": Case([32, 32], [64, 64], 32, 8, "instance", 6, augments=True),
    "large": Case([48, 48, 48], [96, 96, 96], 4, 8, "instance", 4, patches=4),
}


def manifests(name: str, hippocampus: Path, scratch: Path) -> Path:
    """`slices` has every fourth slice as a PNG file; `large` has 14 volumes that are four times as wide."""
    if name == "hippocampus":
        return hippocampus
    for split, most in (("train", 12), ("val", 2)):
        rows = []
        for subject, *files in read_rows(hippocampus / f"{split}.csv")[: most if name == "large" else None]:
            image, mask = (nibabel.load(file).get_fdata(dtype=np.float32) for file in files)
            pair = {"image": (255 * image / image.max()).astype(np.uint8), "mask": mask.astype(np.uint8)}
            for index in range(0, image.shape[2], 4) if name == "slices" else [None]:
                paths = [f"{subject}-{index}-{part}.{'nii.gz' if index is None else 'png'}" for part in pair]
                for path, array in zip(paths, pair.values(), strict=True):
                    if index is None:
                        nibabel.Nifti1Image(np.kron(array, np.ones((4, 4, 4), np.uint8)), np.eye(4)).to_filename(
                            scratch / path
                        )
                    else:
                        PIL.Image.fromarray(array[:, :, index]).save(scratch / path)
                rows.append([subject, *paths])
        with open(scratch / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["SubjectID", "Channel_0", "Label"], *rows])
    return scratch


def read_rows(manifest: Path) -> list[list]:
    with manifest.open() as file:
        return [[row[0], *(manifest.parent / cell for cell in row[1:])] for row in list(csv.reader(file))[1:]]


def ours(case: Case, data: Path, scratch: Path, cpus: int) -> list[float]:
    """The times at which epochs ended. It runs on Ray, and also saves a checkpoint and logs to MLflow each epoch."""
    experiment = {
        "trainable": "imaging",
        "data": {"train": f"{data}/train.csv", "val": f"{data}/val.csv", "normalise": "zscore"}
        | {"patch_size": case.patch, "patches_per_image": case.patches}
        | {"patch_sampler": "label" if case.patches > 1 else "uniform"}
        | {"augment": {"flip": 1, "affine": 0.5, "noise": 0.5} if case.augments else {}},
        "model": {"filters": case.filters, "depth": 3, "norm": case.norm, "window": case.window},
        "trainer": {"epochs": case.epochs, "batch_size": case.batch},
        "resources": {"cpus": cpus},
    }
    (scratch / "epochs.yaml").write_text(yaml_text.dump(experiment))
    subprocess.run(
        [sys.executable, "-m", "orchestration", "run", "epochs.yaml"],
        cwd=scratch,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    points = pq.read_table(next(scratch.glob("runs/epochs/*/metrics.parquet"))).to_pylist()
    return [point["time"] for point in points if point["metric"] == "val/dice"]


def plain(case: Case, data: Path, scratch: Path, cpus: int) -> list[float]:
    import monai
    import torch
    from monai import transforms as T

    torch.set_num_threads(cpus)
    both, dimensions = ["image", "label"], len(case.patch)
    fixed = [T.LoadImaged(both, ensure_channel_first=True), T.NormalizeIntensityd("image")]
    random = [T.SpatialPadd(both, case.patch), T.RandSpatialCropd(both, case.patch)]
    if case.patches > 1:
        indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
        random = [
            T.FgBgToIndicesd("label"),
            T.RandCropByPosNegLabeld(both, "label", case.patch, 1, 0, case.patches, **indices),
        ]
    if case.augments:
        random += [T.RandFlipd(both, 0.5, axis) for axis in range(dimensions)]
        random += [
            T.RandAffined(both, None, 0.5, 0.2, None, None, [0.1] * dimensions, ["bilinear", "nearest"], "border")
        ]
        random += [T.RandGaussianNoised("image", 0.5)]

    def loader(split: str, steps: list, **options: object) -> monai.data.DataLoader:
        rows = [{"image": image, "label": label} for _, image, label in read_rows(data / f"{split}.csv")]
        cached = monai.data.CacheDataset(rows, T.Compose(steps), progress=False, copy_cache=False)
        return monai.data.DataLoader(cached, **options)

    train = loader("train", fixed + random, batch_size=case.batch // case.patches, shuffle=True)
    val = loader("val", [*fixed, T.DivisiblePadd(both, 4)])
    monai.data.set_track_meta(False)  # as MONAI's guide to fast training advises
    widths, norm = [case.filters * 2**level for level in range(3)], (case.norm, {"affine": True})
    model = monai.networks.nets.DynUNet(dimensions, 1, 3, [3] * 3, [1, 2, 2], [2, 2], widths, norm_name=norm)
    criterion, dice = (
        monai.losses.DiceCELoss(to_onehot_y=True, softmax=True),
        monai.metrics.DiceMetric(False, num_classes=3),
    )
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(case.epochs):
        model.train()
        for batch in train:
            optimizer.zero_grad()
            images, labels = (batch[key].as_subclass(torch.Tensor) for key in both)
            criterion(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in val:
                images, labels = (batch[key].as_subclass(torch.Tensor) for key in both)
                window = list(map(min, case.window, images.shape[2:]))
                scores = monai.inferers.sliding_window_inference(images, window, 1, model, mode="gaussian")
                dice(scores.argmax(1, keepdim=True), labels)
        dice.aggregate()
        dice.reset()
        times.append(time.time())
    monai.data.set_track_meta(True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hippocampus", required=True, type=lambda path: Path(path).absolute())
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cpus", type=int, default=2)
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    for name in arguments.cases:
        case = CASES[name]._replace(epochs=arguments.epochs or CASES[name].epochs)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            data = manifests(name, arguments.hippocampus, Path(scratch))
            for side in (ours, plain):
                start, ends = time.time(), side(case, data, Path(scratch), arguments.cpus)
                epoch = statistics.median(after - before for before, after in itertools.pairwise(ends))
                print(
                    f"{name:12} {side.__name__:6} {epoch:6.2f} s an epoch; the first ended at {ends[0] - start:.1f} s"
                )


if __name__ == "__main__":
    main()
