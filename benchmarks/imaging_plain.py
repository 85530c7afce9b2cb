"""What imaging_times.py asks of `orchestrate`, as a plain MONAI script that follows its guide to fast training.

python imaging_plain.py train RATE...    # keeps the best weights of all rates in best.pt
python imaging_plain.py predict FOLDER   # of NIfTI files, or of DICOM series
"""

import csv
import sys
from pathlib import Path

import torch

for name in ("script", "interface"):  # MONAI imports only with these, which torch has removed
    vars(torch.jit).setdefault(name, lambda definition: definition)

import monai  # noqa: E402
from monai import transforms as T  # noqa: E402

PATCH, WINDOW, EPOCHS = [24] * 3, [48] * 3, 2


def network():
    norm = ("batch", {"affine": True})
    return monai.networks.nets.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [8, 16, 32], norm_name=norm).to(
        memory_format=torch.channels_last_3d
    )


def segment(model, images):
    window = list(map(min, WINDOW, images.shape[2:]))
    with torch.no_grad():
        return monai.inferers.sliding_window_inference(images, window, 1, model.eval()).argmax(1, keepdim=True)


def loader(manifest, steps, **options):
    with open(manifest) as file:
        rows = [{"image": row["Channel_0"], "label": row["Label"]} for row in csv.DictReader(file)]
    fixed = [T.LoadImaged(["image", "label"], ensure_channel_first=True), T.NormalizeIntensityd("image")]
    cached = monai.data.CacheDataset(rows, T.Compose(fixed + steps), progress=False, copy_cache=False)
    return monai.data.DataLoader(cached, **options)


def train(rates):
    both = ["image", "label"]
    random = [T.RandSpatialCropd(both, PATCH), *(T.RandFlipd(both, 0.5, axis) for axis in range(3))]
    training, validation = loader("train.csv", random, batch_size=2, shuffle=True), loader("val.csv", [])
    monai.data.set_track_meta(False)
    criterion, best = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True), -1
    for rate in rates:
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), float(rate), fused=True)
        for _ in range(EPOCHS):
            model.train()
            for batch in training:
                optimizer.zero_grad()
                images, labels = (batch[key].as_subclass(torch.Tensor) for key in both)
                criterion(model(images), labels).backward()
                optimizer.step()
            dice = monai.metrics.DiceMetric(False, num_classes=3)
            for batch in validation:
                images, labels = (batch[key].as_subclass(torch.Tensor) for key in both)
                dice(segment(model, images), labels)
            if (score := dice.aggregate().item()) > best:
                best = score
                torch.save(model.state_dict(), "best.pt")


def predict(folder):
    import SimpleITK as sitk

    model = network()
    model.load_state_dict(torch.load("best.pt"))
    (out := Path(f"plain_{folder}")).mkdir()
    for path in Path(folder).iterdir():
        image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)
        voxels = torch.from_numpy(sitk.GetArrayFromImage(image).T.astype("float32"))
        mask = segment(model, ((voxels - voxels.mean()) / voxels.std())[None, None])
        written = sitk.GetImageFromArray(mask[0, 0].byte().numpy().T)
        written.CopyInformation(image)
        sitk.WriteImage(written, out / f"{path.name.partition('.')[0]}.nii.gz")


if __name__ == "__main__":
    train(sys.argv[2:]) if sys.argv[1] == "train" else predict(sys.argv[2])
