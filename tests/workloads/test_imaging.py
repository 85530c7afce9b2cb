"""Training, scoring, predicting and exporting with `imaging`."""

import io
import json
import shutil
from pathlib import Path

import monai
import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import PIL.Image
import pytest
import safetensors.torch
import torch
from scans import TINY, experiment, save, scan, segmentation_set, value_set, write_manifest
from support import assert_same_training, history, last_state, run, search, sweep

import orchestration
from orchestration import ClassWeights, InputError, Splits
from orchestration.figures import FIGURES, FIGURES_FILE
from trainables.imaging import Imaging
from trainables.imaging.losses import Loss
from trainables.imaging.muon import Muon
from trainables.imaging.networks import Network

# Stored back to front, with two axes swapped and thick slices.
OBLIQUE = np.array([[0, -1.0, 0, 30], [-1.0, 0, 0, -7], [0, 0, 2.0, 5], [0, 0, 0, 1]])
NOISY = {"data__augment": ["flip", "affine", "noise"], "data__patch_size": 8, "data__patches_per_image": 3}
SWITCHES = {"data__weighted_loss": True, "data__balanced_sampling": True}


def predicted(folder, data):
    orchestration.predict(folder, data, "out.parquet", overwrite=True)
    return pd.read_parquet("out.parquet")


def figures(result):
    return FIGURES.validate_json(Path(result.folder, FIGURES_FILE).read_bytes())


def info_for(task, patch, classes=3):
    names = [str(number) for number in range(classes)]
    sizes = {"dimensions": len(patch), "channels": [2], "patch_size": patch}
    return {"task": task, "classes": names, "members": np.eye(classes, dtype=bool).tolist(), **sizes}


@pytest.mark.slow
def test_predicted_masks_keep_the_inputs_geometry_and_labels_and_give_the_logged_scores():
    options = {"affine": OBLIQUE, "labels": (1, 4)}
    segmentation_set(count=8, **options)
    segmentation_set("val", count=3, first=8, shape=(14, 12, 9), **options)
    save("images/8.nii.gz", np.pad(scan(8, (14, 12, 9))[0][2:], [(2, 0), (0, 0), (0, 0)]), OBLIQUE)
    keys = {"data__val": "val.csv", "data__spacing": 1, "data__crop": True, "data__patch_size": [8, 8, 16]}
    keys |= {"data__patches_per_image": 10, "lr_scheduler": "cosine"}
    result = run(*experiment(**keys, model__hausdorff=True, model__norm="batch", trainer__epochs=8))
    shutil.move(result.folder, "gift")
    rows = [[f"s{n}", f"images/{n}.nii.gz"] for n in (8, 9, 10)]
    table = predicted("gift", write_manifest("new.csv", rows, ["SubjectID", "Channel_0"]))

    dice, distances = [], []
    for subject, path in zip(table["subject"], table["prediction"], strict=True):
        ours, true = nibabel.load(path), nibabel.load(f"masks/{subject[1:]}.nii.gz")
        assert ours.shape == true.shape and np.array_equal(ours.affine, OBLIQUE)
        pair = [torch.tensor(np.array([[mask.get_fdata() == label for label in (1, 4)]])) for mask in (ours, true)]
        dice.append([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in zip(pair[0][0], pair[1][0], strict=True)])
        distances.append(monai.metrics.compute_hausdorff_distance(*pair, True, percentile=95, spacing=[1, 1, 2]))
    scores = result.best.metrics
    assert [scores["val/dice/1"], scores["val/dice/4"]] == pytest.approx(np.mean(dice, 0))
    assert scores["val/dice"] == pytest.approx(np.mean(dice)) and scores["val/dice"] > 0.9
    assert scores["val/hausdorff95"] == pytest.approx(float(torch.cat(distances).mean()))
    assert orchestration.evaluate("gift", data="val.csv").metrics["data/dice"] == pytest.approx(scores["val/dice"])

    # The same anatomy, stored the other way round, gets the same mask.
    nibabel.as_closest_canonical(nibabel.load("images/9.nii.gz")).to_filename("turned.nii")
    turned = nibabel.load(predicted("gift", "turned.nii")["prediction"][0])
    assert np.array_equal(turned.dataobj, nibabel.as_closest_canonical(nibabel.load("out/s9.nii.gz")).dataobj)

    shutil.move("gift", result.folder)
    worst = figures(result)[0]
    assert worst.title == f"Worst: s{8 + np.mean(dice, 1).argmin()}, Dice {np.mean(dice, 1).min():.3f}"
    panels = np.array_split(np.array(PIL.Image.open(io.BytesIO(worst.png))), 3, axis=1)
    assert [bool(np.ptp(panel, axis=2).any()) for panel in panels] == [False, True, True]


@pytest.mark.slow
def test_overlapping_classes_come_back_as_labels_from_every_export():
    import mlflow

    segmentation_set(count=8, ending=".png", shape=(16, 16))
    keys = {"data__classes": [0, "1||2", 2], "data__normalise": "rescale", "model__norm": "batch"}
    result = run(*experiment(**keys, trainer__epochs=40))
    image, true = scan(50, (16, 16))
    mask = np.array(PIL.Image.open(predicted(result.folder, save("new/a.png", image))["prediction"][0]))
    assert (mask == true).mean() > 0.98 and set(mask.flat) == {0, 1, 2}

    for kind in ("mlflow", "onnx", "safetensors"):
        orchestration.export(result.folder, format=kind, out=f"model.{kind}")
    request = pd.DataFrame({"Channel_0": [Path("new/a.png").read_bytes()]})
    served = mlflow.pyfunc.load_model("model.mlflow").predict(request)["prediction"][0]
    assert np.array_equal(PIL.Image.open(io.BytesIO(served)), mask)
    prepared = ((image - image.min()) / np.ptp(image)).astype(np.float32)[None, None]
    assert np.array_equal(
        onnxruntime.InferenceSession("model.onnx").run(None, {"prepared_image": prepared})[0][0], mask
    )
    weights = torch.load(result.best.checkpoint, weights_only=True)["model"]
    torch.testing.assert_close(safetensors.torch.load_file("model.safetensors"), dict(weights))


def test_classification_names_its_classes_and_shows_a_confusion_matrix():
    value_set(["dark", "light", "medium"] * 12, ending=".jpg")
    result = run(*experiment(data__val=0.25, trainer__epochs=8, trainer__batch_size=9, optimizer__lr=0.005))
    assert figures(result)[0].values == (3 * np.eye(3)).tolist()
    table = predicted(result.folder, "pictures")
    assert table["prediction"].tolist() == [["dark", "light", "medium"][int(name) % 3] for name in table["subject"]]


def test_regression_of_several_values_from_patches_is_on_their_own_scale():
    ages = np.linspace(1020.5, 1080.5, 24)
    value_set(ages.tolist())
    table = pd.read_csv("train.csv").assign(ValueToPredict_weight=-ages / 10)
    table[2:][::4].to_csv("val.csv", index=False)
    table[table.index % 4 != 2].to_csv("train.csv", index=False)
    result = run(*experiment(data__val="val.csv", data__patch_size=8, trainer__epochs=15, trainer__batch_size=9))
    found = predicted(result.folder, "val.csv")[["prediction_ValueToPredict", "prediction_ValueToPredict_weight"]]
    errors = found.to_numpy() - table[2:][::4].iloc[:, 2:].to_numpy(float)
    assert result.best.metrics["val/rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-4)
    assert result.best.metrics["val/r2"] > 0.8


def test_an_interrupted_run_equals_an_unbroken_one_with_any_loader_workers(monkeypatch):
    segmentation_set()
    file, keys = experiment(**NOISY, **SWITCHES, model__dropout=0.1, checkpoint__every="3 steps")
    keys["optimizer.name"] = "trainables.imaging.muon.Muon"
    unbroken, step = run(file, keys | {"storage": "unbroken"}), Imaging.step

    def interrupted(self, model, update):
        if update.step == 4:
            raise KeyboardInterrupt
        step(self, model, update)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Imaging, "step", interrupted)
        run(file, keys)
    assert_same_training(run(file, keys | {"trainer.loader_workers": 2}), unbroken)


@pytest.mark.slow
def test_two_workers_equal_one_with_both_imbalance_switches():
    segmentation_set()
    value_set([0] * 19 + [1] * 4, "classes")
    file, keys = experiment(**NOISY, **SWITCHES, model__norm="group", optimizer__name="SGD", trainer__batch_size=5)
    keys |= search({"data.train": ["train.csv", "classes.csv"]}) | {"trainer.steps": 6}
    one = sweep(file, keys | {"storage": "one"})
    two = sweep(file, keys | {"resources.workers": 2}, local=False)
    torch.testing.assert_close(history(one), history(two), rtol=1e-4, atol=1e-4)
    for trial in (0, 1):
        torch.testing.assert_close(*(last_state(own, trial)["model"] for own in (one, two)), rtol=1e-4, atol=1e-4)


def test_losses_equal_monais_and_the_weighted_dice_formula():
    torch.manual_seed(0)
    scores, labels = torch.randn(2, 3, 6, 5), torch.randint(3, (2, 1, 6, 5))
    target, weights = monai.networks.one_hot(labels, 3), ClassWeights.of_voxels(labels.flatten().bincount())
    penalty, info = weights.penalty.float(), info_for("segmentation", [6, 5])

    def ours(name, weighted=False, **arguments):
        data = Splits(None, info=info, class_weights=weights, loss_weights=penalty if weighted else None)
        return Loss(Imaging.Model(loss=name, loss_args=arguments), data)(scores, target)

    same, losses = torch.testing.assert_close, monai.losses
    same(ours("dice_ce"), losses.DiceCELoss(softmax=True)(scores, target))
    same(ours("tversky", alpha=0.3, beta=0.7), losses.TverskyLoss(softmax=True, alpha=0.3, beta=0.7)(scores, target))
    same(ours("dice_focal", gamma=0), ours("dice_ce"))
    same(ours("focal") / 3, losses.FocalLoss(use_softmax=True)(scores, target))
    same(ours("mse"), torch.nn.functional.mse_loss(scores.softmax(1), target))
    same(ours("monai.losses.DiceLoss", softmax=True), ours("dice"))
    same(ours("cross_entropy", True), torch.nn.functional.cross_entropy(scores, labels[:, 0], penalty))
    chances = scores.softmax(1)
    dice = 2 * (chances * target).sum((2, 3)) / (chances + target).sum((2, 3))
    same(ours("dice", True), (penalty * (1 - dice)).sum(1).mean())


@pytest.mark.parametrize("patch", [[17, 9], [17, 16, 3]])
@pytest.mark.parametrize(
    "name", ["unet", "resunet", "attention_unet", "segresnet", "unetr", "resnet18", "densenet121", "vgg11"]
)
@pytest.mark.slow
def test_each_network_trains_on_one_patch_and_scores_images_of_any_size_each_on_its_own(name, patch):
    segments = "1" not in name
    small = {"network_args": {"hidden_size": 24, "mlp_dim": 8}} if name == "unetr" else {}
    info = info_for("segmentation" if segments else "classification", patch)
    network = Network(Imaging.Model(network=name, **TINY, **small), info)
    assert network(torch.randn(1, 2, *patch)).shape == (1, 3, *patch * segments)
    images = [torch.randn(2, *(side + more for side in patch)) for more in (1, -2, 1)]
    with torch.no_grad():
        scores = network.eval().whole(images)
        torch.testing.assert_close(scores[2], network.whole(images[2:])[0], rtol=1e-3, atol=1e-3)
    assert [own.shape for own in scores] == [(3, *image.shape[1:] * segments) for image in images]


@pytest.mark.parametrize("name", ["unet", "segresnet", "attention_unet", "resnet10", "vgg11"])
def test_a_network_can_have_no_norm(name):
    info = info_for("classification" if "1" in name else "segmentation", [16, 16])
    network = Network(Imaging.Model(network=name, norm="none", **TINY), info)
    assert not [module for module in network.modules() if "Norm" in type(module).__name__]
    assert network(torch.randn(1, 2, 16, 16)).isfinite().all()


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_mirrored_scores_are_the_mean_over_flips(task):
    plain, mirrored = (Network(Imaging.Model(mirror=axes, **TINY), info_for(task, [8, 8])) for axes in ([], [0, 1]))
    mirrored.load_state_dict(plain.state_dict())
    image, flips = torch.randn(2, 11, 9), [[], [1], [2], [1, 2]]
    with torch.no_grad():
        each = [plain.eval().whole([image.flip(flip)])[0].flip(flip * (task == "segmentation")) for flip in flips]
        torch.testing.assert_close(mirrored.eval().whole([image])[0], torch.stack(each).mean(0))
    with pytest.raises(InputError, match="axes from 0 to 1"):
        Network(Imaging.Model(mirror=2), info_for(task, [8, 8]))


def test_muon_steps_as_torchs_muon_on_kernels_and_as_adamw_on_the_rest():
    torch.manual_seed(0)
    kernel, bias = torch.randn(16, 4, 3, 3).to(memory_format=torch.channels_last), torch.randn(16)
    ours, theirs = [kernel.clone(), bias.clone()], [kernel.flatten(1).clone(), bias.clone()]
    rates = {"lr": 0.1, "weight_decay": 0.1}
    muon = torch.optim.Muon(theirs[:1], **rates, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizers = Muon(ours, **rates), muon, torch.optim.AdamW(theirs[1:], **rates)
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[0].flatten(1), theirs[0], atol=0.01, rtol=0)  # torch's works in bf16
    torch.testing.assert_close(ours[1], theirs[1])


def test_a_network_from_the_users_own_file_trains_in_mixed_precision():
    segmentation_set(ending=".tif")
    Path("mine.py").write_text(
        "import torch\n\ndef voxelwise(in_channels, out_channels, kernel):\n"
        "    return torch.nn.Conv3d(in_channels, out_channels, kernel)\n"
    )
    keys = {"model__network": "mine.py:voxelwise", "model__network_args": {"kernel": 1}, "trainer__precision": "bf16"}
    result = run(*experiment(**keys, **SWITCHES, optimizer__lr=0.5, trainer__epochs=20, data__patch_size=8))
    Path("mine.py").unlink()
    assert last_state(result)["model"]["layers.weight"].shape == (3, 1, 1, 1, 1)
    assert json.loads(Path(result.folder, "class_weights.json").read_text())["counts"][2] == 5 * 27
    with PIL.Image.open(predicted(result.folder, "images/0.tif")["prediction"][0]) as pages:
        mask = np.dstack([np.array(page) for page in PIL.ImageSequence.Iterator(pages)])
    assert (mask == scan(0)[1]).mean() > 0.95
    with pytest.raises(InputError, match="is 2D, and the training images are 3D"):
        predicted(result.folder, save("flat.png", scan(0, (12, 12))[0]))


@pytest.mark.parametrize(("key", "typed", "meant"), [("network", "Unte", "unet"), ("loss", "dise", "dice")])
def test_a_misspelt_name_is_refused_before_any_training(key, typed, meant):
    with pytest.raises(InputError, match=f"model.{key}: .*Did you mean '{meant}'"):
        run(*experiment(**{f"model__{key}": typed}))


@pytest.mark.parametrize(("name", "metric"), [("phantoms", "val/dice"), ("digit_images", "val/accuracy")])
@pytest.mark.slow
def test_the_examples_learn_with_no_download(name, metric):
    assert run(name, {"trainer.epochs": 1, "mlflow.enabled": False}).best.metrics[metric] > 0.7


@pytest.mark.slow
def test_the_default_batch_suits_the_patches_and_is_recorded():
    segmentation_set(count=3)
    path, _ = experiment()
    Path(path).write_text(Path(path).read_text().replace("epochs: 2, batch_size: 4", "steps: 1"))
    for changes, expected in [({}, 2), ({"data.patch_size": 8}, 64), ({"trainer.batch_size": 64}, 64)]:
        result = run(path, {"data.patch_size": 56} | changes)
        assert last_state(result)["stages"][0]["batch_size"] == expected
        assert f"batch_size: {expected}," in Path(result.folder, "experiment.yaml").read_text().replace("\n", ",")
