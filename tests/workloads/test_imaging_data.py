"""Manifests, preflight, preparation, patches and the cache."""

import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import torch
from scans import save, scan, segmentation_set, value_set, write_manifest

from orchestration import InputError, cache_folder
from trainables.imaging import Imaging, cache, survey
from trainables.imaging.augmentation import _choices


def load(train="train.csv", **keys):
    keys = {key: os.path.abspath(own) if str(own).endswith(".csv") else own for key, own in keys.items()}
    return Imaging().data(Imaging.Data(train=os.path.abspath(train), **keys))


def subjects(dataset):
    return [entry.case.subject for entry in dataset.entries]


def refusal(**keys):
    with pytest.raises(InputError) as error:
        load(**keys)
    return str(error.value)


@pytest.mark.parametrize(
    "header",
    [
        ["SubjectID", "Channel_0", "Channel_1", "Label"],
        ["PATIENT", "t1_IMAGE", "Modality_T2", "GROUND_TRUTH"],
        ["ImageID", "image", "Image_masked", "Label_image"],
        ["pid", "channel_mask", "channel_1", "Segmentation"],
    ],
)
def test_headers_are_known_in_any_case_and_identifiers_and_masks_are_never_inputs(header):
    image, mask = scan(0)
    files = [save(f"{name}.nii", array) for name, array in {"a": image, "b": 255 - image, "m": mask}.items()]
    write_manifest("train.csv", [["007", *files, "MR", 61]], [*header, "Modality", "PatientAge"])
    splits = load(val=0, normalise="none", patch_size=[12, 14, 10])
    assert subjects(splits.train) == ["007"]
    assert np.array_equal(splits.train[0][0], [image, 255 - image])
    assert np.array_equal(splits.train[0][1], mask)


def test_another_manifests_columns_are_matched_by_name():
    files = [
        [save(f"{n}-{own}.nii", scan(n + own)[0]) for own in (0, 5)] + [save(f"{n}.nii", scan(n)[1])] for n in (0, 1)
    ]
    write_manifest("train.csv", [files[0]], ["Channel_T1", "Channel_T2", "Label"])
    write_manifest("val.csv", [files[1][::-1]], ["LABEL", "channel_t2", "channel_t1"])
    assert np.array_equal(load(val="val.csv", normalise="none").val[0].image, [scan(1)[0], scan(6)[0]])
    write_manifest("val.csv", [files[1]], ["Channel_T1", "Channel_FLAIR", "Label"])
    assert "val.csv has no column 'Channel_T2'" in refusal(val="val.csv")


@pytest.mark.parametrize(
    ("values", "task"),
    [([0, 1, 2] * 3, "classification"), (["cat", "dog"] * 2, "classification"), ([31, 64, 47, 52], "regression")],
)
def test_the_task_is_inferred_and_described(values, task):
    value_set(values)
    assert load().description.startswith(f"2D {task} of ValueToPredict from Channel_0")


def test_preflight_lists_every_problem_with_its_row():
    segmentation_set(count=9)
    segmentation_set("val", count=2, first=8)
    save("masks/9.nii.gz", scan(9, labels=(1, 7))[1])
    Path("images/0.nii.gz").unlink()
    save("masks/1.nii.gz", scan(1, shape=(12, 14, 9))[1])
    save("masks/2.nii.gz", scan(2, labels=(1, 3))[1])
    Path("images/3.nii.gz").write_bytes(Path("images/3.nii.gz").read_bytes()[:500])
    save("masks/4.nii.gz", scan(4)[1], np.diag([2.0, 1, 1, 1]))
    save("masks/5.nii.gz", scan(5)[1] / np.float32(4))
    save("images/6.nii.gz", scan(6)[0] * np.float32("nan"))
    expected = [
        ("train.csv, row 1 (s0), Channel_0", "does not exist"),
        ("train.csv, row 2 (s1), Label", "has the shape [12, 14, 9], and Channel_0 has [12, 14, 10]"),
        ("train.csv, row 3 (s2), Label", "unknown label 3"),
        ("train.csv, row 4 (s3), Channel_0", "can't be read"),
        ("train.csv, row 5 (s4), Label", "another origin, spacing or direction"),
        ("train.csv, row 6 (s5), Label", "0.25, which is not a whole number"),
        ("train.csv, row 7 (s6), Channel_0", "NaN"),
        ("val.csv, row 2 (s9), Label", "unknown label 7"),
        ("val.csv, row 1 (s8)", "subject 's8' is in both the val and the train data"),
    ]
    lines = refusal(val="val.csv", classes=[0, 1, 2]).splitlines()[1:]
    for line, (place, problem) in zip(lines, expected, strict=True):
        assert line.startswith(place + ":") and problem in line


def test_a_missing_or_mistyped_value_is_no_class():
    value_set([0, 1] * 4)
    Path("train.csv").write_text(
        Path("train.csv").read_text().replace("2.png,0", "2.png,").replace("5.png,1", "5.png,l")
    )
    assert [line.partition(": ")[2][:7] for line in refusal().splitlines()[1:]] == ["is empt", "'l' is "]


def test_no_subject_is_in_two_splits_of_nested_folds():
    value_set([0, 0, 1, 1] * 6)
    rows = [[f"p{row // 2}", f"pictures/{row}.png", row // 2 % 2] for row in range(24)]
    write_manifest("train.csv", rows, ["Subject", "Image", "Label"])
    tested = []
    for fold in range(3):
        splits = load(test={"fold": fold, "of": 3}, val={"fold": 0, "of": 2})
        parts = [set(subjects(part)) for part in splits.present().values()]
        assert [len(part) for part in parts] == [4, 4, 4] and len(set.union(*parts)) == 12
        tested += parts[2]
    assert len(set(tested)) == 12


@pytest.mark.parametrize(
    ("ending", "shape"), [(".png", (12, 14)), (".TIF", (12, 14)), (".tiff", (12, 14, 10)), (".nii", (12, 14))]
)
def test_each_format_gives_the_stored_values(ending, shape):
    segmentation_set(count=2, ending=ending, shape=shape, labels=(100, 255))
    splits = load(val=0.5, normalise="none")
    image, mask = scan(int(subjects(splits.val)[0][1:]), shape, (1, 2))
    assert splits.info["labels"] == [0, 100, 255]
    assert np.array_equal(splits.val[0].image[0], image) and np.array_equal(splits.val[0].truth, mask)


def test_grey_colour_palette_and_jpeg_pictures_mix():
    image, mask = scan(0, (16, 16), labels=(255, 255))
    colour = PIL.Image.fromarray(np.dstack([image, image // 2, image // 3]))
    colour.convert("RGBA").save("alpha.png")
    colour.quantize(256, PIL.Image.Quantize.MEDIANCUT).save("palette.png")
    save("mask.jpg", mask)
    write_manifest(
        "train.csv", [[name, name, "mask.jpg"] for name in ("alpha.png", "palette.png", save("grey.png", image))]
    )
    assert "JPEG, which blurs labels" in refusal()
    patches = load(val=0, classes=[0, 255], normalise="none").train
    for row, expected in enumerate([colour, colour, np.dstack([image] * 3)]):
        assert np.array_equal(patches[row][0].permute(1, 2, 0), expected)
        assert np.array_equal(patches[row][1], mask > 0)


def test_normalising_fits_only_the_training_split_and_intensity_steps_match_numpy():
    segmentation_set(ending=".png", shape=(12, 14))
    splits = load(val=0.5)
    pixels = np.array([scan(int(name[1:]), (12, 14))[0] for name in subjects(splits.train)], float)
    image = scan(int(subjects(splits.val)[0][1:]), (12, 14))[0].astype(float)
    np.testing.assert_allclose(splits.val[0].image[0], (image - pixels.mean()) / pixels.std(), atol=1e-5)

    kept = np.where(image >= 45, image, 0).clip(0, 130)
    expected = np.where(kept > 0, (kept - kept[kept > 0].mean()) / kept[kept > 0].std(), 0)
    found = load(val=0.5, threshold=[45, 255], clip=[0, 130], normalise="zscore_nonzero").val[0].image[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_fixed_mean_and_spread_apply_to_each_channel():
    pixels = np.dstack([scan(seed, (12, 14))[0] for seed in range(3)])
    write_manifest("train.csv", [["s", save("a.png", pixels), save("mask.png", scan(0, (12, 14))[1])]])
    for scale, expected in [({"std": 255}, pixels / 255), ({"mean": [1, 2, 3], "std": 2}, (pixels - [1, 2, 3]) / 2)]:
        found = load(val=0, normalise=scale, patch_size=[12, 14]).train[0][0]
        np.testing.assert_allclose(found.permute(1, 2, 0), expected, rtol=1e-6)
    assert "data.normalise.mean: has 2 numbers, for 3 channels" in refusal(val=0, normalise={"mean": [1, 2]})


def test_voxel_weights_are_the_hand_calculation_on_training_masks_with_joined_and_absent_classes():
    segmentation_set(labels=(4, 2))
    splits = load(val=0.5, classes=[0, 9, "2||4"])
    masks = np.array([scan(int(name[1:]))[1] for name in subjects(splits.train)])
    counts = np.array([(masks == 0).sum(), (masks > 0).sum()])
    weights = splits.class_weights
    assert weights.counts.tolist() == [counts[0], 0, counts[1]]
    assert weights.frequency[[0, 2]].tolist() == pytest.approx(counts / counts.sum())
    assert weights.penalty.tolist() == pytest.approx([counts[1] / counts.sum(), 0, counts[0] / counts.sum()])
    assert weights.sampling.equal(weights.penalty)


def test_patch_centres_follow_the_sampler_and_not_the_loss_switch():
    segmentation_set(count=1, labels=(1, 4))
    np.random.seed(0)

    def centres(**keys):
        splits = load(val=0, patch_size=1, **keys)
        return np.bincount([int(splits.train[0][1]) for _ in range(600)], minlength=3) / 600, splits.class_weights

    shares, weights = centres(weighted_loss=True)
    assert shares == pytest.approx(weights.frequency.numpy(), abs=0.05)
    assert centres(balanced_sampling=True)[0] == pytest.approx(weights.sampling.numpy(), abs=0.05)
    foreground = weights.counts.numpy() * [0, 1, 1]
    assert centres(patch_sampler="label")[0] == pytest.approx(foreground / foreground.sum(), abs=0.05)


@pytest.mark.parametrize("shape", [(24, 24), (12, 12, 12)])
@pytest.mark.slow
def test_every_augmentation_changes_the_image_repeatably_and_keeps_the_mask_on_it(shape):
    segmentation_set(count=1, shape=shape)
    keys = {"val": 0, "patch_size": list(shape), "normalise": "none"}
    plain = load(**keys).train[0]
    for name in _choices(list(shape)):
        patches, drawn = load(**keys, augment={name: 1}).train, []
        for seed in (1, 2, 3, 1):
            np.random.seed(seed)
            drawn.append(patches[0])
        assert all(map(torch.equal, drawn[0], drawn[3])), name
        assert any(not image.equal(plain[0]) for image, _ in drawn), name
        for image, mask in drawn:
            if name in ("flip", "rotate90", "affine", "elastic"):
                assert ((image[0] > 80) == (mask > 0)).float().mean() > 0.97, name
            else:
                assert mask.equal(plain[1]), name
    assert "data.augment.rotate90: can't be used" in refusal(
        val=0, patch_size=[8, 12, 8][: len(shape)], augment="rotate90"
    )


def test_the_fingerprint_follows_contents_and_not_places_or_time_stamps(monkeypatch):
    monkeypatch.setattr(survey, "_SETTLED_SECONDS", -1)
    segmentation_set(ending=".nii")
    before = load().contents
    shutil.copytree(".", "../moved")
    assert load("../moved/train.csv").contents == before
    stamp = os.stat("images/0.nii")
    save("images/0.nii", scan(99)[0])
    os.utime("images/0.nii", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert load().contents != before


def test_files_are_read_once_for_all_folds_and_patch_sizes_and_again_if_the_cache_goes(monkeypatch):
    monkeypatch.setattr(survey, "_SETTLED_SECONDS", -1)
    segmentation_set()
    first = load().val[0].image.clone()
    with monkeypatch.context() as patch:
        patch.setattr(nibabel, "load", None)
        patch.setattr(cache, "prepare", None)
        assert load(val={"fold": 1, "of": 3}, patch_size=8).train[0][0].shape == (1, 8, 8, 8)
        splits = load()
    shutil.rmtree(cache_folder() / "imaging")
    assert splits.val[0].image.equal(first)


def test_paths_may_be_absolute_windows_style_or_from_a_folder_above():
    segmentation_set(count=2)
    expected = load(val=0).contents
    Path("lists").mkdir()
    rows = [
        ["s0", "images\\0.nii.gz", "./masks/0.nii.gz"],
        ["s1", os.path.abspath("images/1.nii.gz"), "masks/1.nii.gz"],
    ]
    for name in ("other.csv", "lists/train.csv"):
        assert load(write_manifest(name, rows), val=0).contents == expected
