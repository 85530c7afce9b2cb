"""DICOM, NRRD, MetaImage and MGZ: one volume gives one result, and its mask comes back on its own grid."""

import gzip
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import PIL.Image
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pyarrow import fs
from pydicom import Dataset, uid
from scans import experiment, save, scan, write_manifest
from scipy.spatial.transform import Rotation
from support import history, run

import orchestration
from orchestration import InputError
from orchestration.data import rules
from trainables.imaging import Imaging, survey
from trainables.imaging.data import read_new
from trainables.imaging.images import read_image
from trainables.imaging.mask_files import mask_file
from trainables.imaging.sources import Source, Unreadable

PATIENT = "Confidential^Patient"
LPS = np.diag([-1.0, -1, 1, 1])
# Oblique, with swapped axes, left-handed, and with three different spacings.
AFFINE = nibabel.affines.from_matvec(
    Rotation.from_euler("xyz", [12, -20, 9], degrees=True).as_matrix() @ [[0, 0, 2.5], [0.7, 0, 0], [0, -1.1, 0]],
    [31.5, -12.25, 7],
)
FORMATS = [".nii.gz", ".mgz", ".nrrd", ".nhdr", ".mha", ".mhd", "_series", "_frames.dcm"]


def dataset(stored, series="1.2.3", syntax=None, **tags):
    file = Dataset()
    file.SOPClassUID, file.SeriesInstanceUID, file.PatientName = uid.CTImageStorage, series, PATIENT
    file.set_pixel_data(np.ascontiguousarray(stored, np.uint16), "MONOCHROME2", 16)
    file.update(tags)
    if syntax:
        file.compress(syntax)
    return file


def item(**tags):
    (found := Dataset()).update(tags)
    return [found]


def write_dicom(path, array, affine=AFFINE, **options):
    """Slices in a random order, each with a scale of its own."""
    lps = LPS @ affine
    steps = np.linalg.norm(lps[:3, :2], axis=0)
    plane = {"ImageOrientationPatient": (lps[:3, :2] / steps).T.ravel().round(6).tolist()}
    measures = {"PixelSpacing": steps[::-1].round(6).tolist(), "SliceThickness": 9}
    frames = [
        (
            (array[:, :, index].T + 100.0) * 2 ** (index % 2),
            {"ImagePositionPatient": (lps @ [0, 0, index, 1])[:3].round(6).tolist()},
            {"RescaleSlope": 0.5 ** (index % 2), "RescaleIntercept": -100},
        )
        for index in np.random.RandomState(0).permutation(array.shape[2])
    ]
    if str(path).endswith(".dcm"):
        file = dataset(np.stack([frame[0] for frame in frames]), **options)
        file.SharedFunctionalGroupsSequence = item(
            PlaneOrientationSequence=item(**plane), PixelMeasuresSequence=item(**measures)
        )
        file.PerFrameFunctionalGroupsSequence = [
            item(PlanePositionSequence=item(**position), PixelValueTransformationSequence=item(**scale))[0]
            for _, position, scale in frames
        ]
        return file.save_as(path, enforce_file_format=True)
    Path(path).mkdir(parents=True, exist_ok=True)
    for number, (stored, position, scale) in enumerate(frames):
        file = dataset(stored, **options, **plane, **measures, **position, **scale, InstanceNumber=number)
        file.save_as(Path(path, f"IM{options.get('series', '').replace('.', '')}{number}"), enforce_file_format=True)
    return None


def write(stem, ending, array, affine=AFFINE):
    (path := Path(stem + ending)).parent.mkdir(exist_ok=True)
    if ending in ("_series", "_frames.dcm"):
        write_dicom(path, array, affine)
    elif ending == ".mgz":
        nibabel.MGHImage(array, affine).to_filename(path)
    else:
        image = nibabel.Nifti1Image(array, affine)
        image.header["descrip"] = image.header["db_name"] = PATIENT[:12]
        image.to_filename(path if ending == ".nii.gz" else "between.nii")
    if ending in (".nrrd", ".nhdr", ".mha", ".mhd"):
        image = sitk.ReadImage("between.nii")
        for key in image.GetMetaDataKeys():
            image.EraseMetaData(key)
        image.SetMetaData("PatientName", PATIENT)
        sitk.WriteImage(image, path)
    return str(path)


def local(path):
    return Source(os.path.abspath(path), fs.LocalFileSystem())


def load(**keys):
    return Imaging().data(Imaging.Data(train=os.path.abspath("train.csv"), **{"val": 0} | keys))


def assert_is(image, array, affine=AFFINE):
    expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(array, affine))
    assert np.array_equal(image.voxels[0], expected.dataobj)
    np.testing.assert_allclose(image.affine, expected.affine, atol=1e-4)


def opened(path):
    """By another way than ours."""
    if str(path).endswith((".nrrd", ".mha")):
        sitk.WriteImage(sitk.ReadImage(path), path := "opened.nii")
    return nibabel.as_closest_canonical(nibabel.load(path, mmap=False))


@pytest.mark.parametrize("ending", FORMATS)
def test_each_format_gives_the_same_volume_on_disk_in_another_file_system_and_in_a_request(ending):
    array = scan(0)[0]
    path = write("a", ending, array)
    assert_is(read_image(local(path)), array)
    remote = Source(path, fs.SubTreeFileSystem(os.getcwd(), fs.LocalFileSystem()))
    assert_is(read_image(remote), array)
    assert remote.digest() == local(path).digest()
    if ending in (".nhdr", ".mhd"):  # a request can't make us open a path, even one that exists
        name = "a.raw"
        with pytest.raises(Unreadable, match="keeps its voxels in another file"):
            read_image(Source.sent(Path(path).read_bytes().replace(name.encode(), os.path.abspath(name).encode())))
    elif ending != "_series":
        assert_is(read_image(Source.sent(Path(path).read_bytes())), array)


def test_a_series_is_placed_as_itk_places_it_and_a_nrrd_file_may_be_in_ras():
    array = scan(0)[0]
    write_dicom("series", array)
    sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("series"), sitk.sitkFloat32), "a.nii")
    np.testing.assert_allclose(read_image(local("series")).affine, opened("a.nii").affine, atol=1e-4)

    vectors = [f"({','.join(map(str, column))})" for column in AFFINE[:3].T]
    header = "NRRD0004\ntype: uchar\ndimension: 3\nspace: right-anterior-superior\nsizes: 12 14 10\nencoding: raw\n"
    header += f"space directions: {' '.join(vectors[:3])}\nspace origin: {vectors[3]}\n\n"
    Path("ras.nrrd").write_bytes(header.encode() + array.tobytes("F"))
    assert_is(read_image(local("ras.nrrd")), array)


@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".mgz"])
def test_a_fourth_axis_is_channels(ending):
    array = np.stack([scan(seed)[0] for seed in range(2)], -1)
    found, expected = (read_image(local(write("a", own, array))) for own in (ending, ".nii.gz"))
    assert np.array_equal(found.voxels, expected.voxels) and len(found.voxels) == 2
    name, content = mask_file(found.voxels[1], local(f"a{ending}"))
    Path(f"mask{name}").write_bytes(content)
    assert_is(read_image(local(f"mask{name}")), array[..., 1])


@pytest.mark.parametrize("compressor", ["RLE", "JPEG2000", "JPEG"])
def test_compressed_slices_give_the_same_values(compressor):
    array = scan(0, (32, 32, 7))[0]
    write_dicom("series", array, syntax=uid.RLELossless if compressor == "RLE" else None)
    for path in Path("series").iterdir() if compressor != "RLE" else ():
        file = pydicom.dcmread(path)
        sitk.WriteImage(sitk.GetImageFromArray(file.pixel_array), "packed.dcm", True, compressor=compressor)
        packed = pydicom.dcmread("packed.dcm")
        file["PixelData"], file.file_meta.TransferSyntaxUID = packed["PixelData"], packed.file_meta.TransferSyntaxUID
        assert compressor in file.file_meta.TransferSyntaxUID.name.replace(" ", "")
        file.save_as(path)
    assert_is(read_image(local("series")), array)


def test_a_tilted_gantry_keeps_its_shear_and_other_files_in_the_folder_are_passed_over():
    array, tilted = scan(0)[0], np.array([[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 2, 0], [0, 0, 0, 1]])
    write_dicom("series", array, tilted)
    Path("series/notes.txt").write_text("x")
    Path("series/._IM0").write_text("x")
    report = dataset(np.zeros((2, 2)), series="1.9", SOPClassUID=uid.RTStructureSetStorage)
    del report.Rows, report.PixelData
    report.save_as("series/RS.dcm", enforce_file_format=True)
    assert_is(read_image(local("series")), array, tilted)


def move_slice(distance):
    file = pydicom.dcmread("series/IM0")
    file.ImagePositionPatient = (
        (np.array(file.ImagePositionPatient, float) + distance * (LPS @ AFFINE)[:3, 2]).round(4).tolist()
    )
    file.save_as("series/IM0")


def turn_slice():
    file = pydicom.dcmread("series/IM0")
    file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    file.save_as("series/IM0")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: os.remove("series/IM0"), "is missing 1 slice: there are 5 mm between slices 7 and 8"),
        (lambda: move_slice(0.3), "unevenly spaced slices, from 1.75 to 3.25 mm apart"),
        (lambda: shutil.copy("series/IM0", "series/copy"), "11 slices at 10 positions"),
        (lambda: write_dicom("series", scan(1, (9, 9, 7))[0], series="1.5"), r"2 DICOM series \(of 10, 7 files\)"),
        (turn_slice, "different orientations"),
        (lambda: os.truncate("series/IM3", 400), "IM3 is damaged or cut short"),
        (lambda: os.truncate("series/IM3", os.path.getsize("series/IM3") - 9), "less than expected"),
        (lambda: os.renames(os.rename("series", "inner") or "inner", "series/inner"), "no DICOM file directly in it"),
    ],
)
def test_a_series_that_is_no_volume_is_refused_with_the_cause(damage, cause):
    image, mask = scan(0)
    write_dicom("series", image)
    write_manifest("train.csv", [["s", "series", write("mask", ".nii.gz", mask)]])
    damage()
    with pytest.raises(InputError, match=rf"row 1 \(s\), Channel_0: .*{cause}") as error:
        load()
    assert "Confidential" not in str(error.value)


@pytest.mark.parametrize("ending", [".mgz", ".nrrd", ".mha", ".mhd", ".nhdr", "_frames.dcm"])
@pytest.mark.parametrize("share", [0, 0.01, 0.8])
def test_a_file_that_is_cut_short_is_refused(ending, share):
    path = write("a", ending, scan(0)[0])
    cut = "a.raw" if ending in (".mhd", ".nhdr") else path
    os.truncate(cut, int(share * os.path.getsize(cut)))
    with pytest.raises(Unreadable, match="can't be read"):
        read_image(local(path))


@pytest.mark.parametrize(("ending", "part"), [("_series", "a_series/IM4"), (".mhd", "a.raw"), (".nhdr", "a.raw")])
def test_one_changed_part_changes_the_fingerprint_and_the_cached_image(ending, part, monkeypatch):
    monkeypatch.setattr(survey, "_SETTLED_SECONDS", -1)
    image, mask = scan(0)
    write_manifest("train.csv", [["s", write("a", ending, image), write("mask", ".nii.gz", mask)]])
    before, stamp = load(normalise="none"), os.stat(part)
    Path(part).write_bytes(Path(part).read_bytes()[:-2] + b"\0\1")
    os.utime(part, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = load(normalise="none")
    assert after.contents != before.contents
    assert not after.train.entries[0].load()["image"].equal(before.train.entries[0].load()["image"])
    os.remove(part)
    with pytest.raises(
        InputError, match="is missing 1 slice" if ending == "_series" else "keeps its voxels in 'a.raw'"
    ):
        load()


def test_resampling_gives_one_size_where_formats_round_a_spacing_differently():
    image, mask = scan(0, (15, 15, 9))  # 10.5, 16.5 and 22.5 mm
    rows = [
        [f"s{n}", write("a", ending, image), write("mask", ".nii.gz", mask)] for n, ending in enumerate(FORMATS[:2])
    ]
    rows += [[f"t{n}", write("a", ending, image), "mask.nii.gz"] for n, ending in enumerate(FORMATS[4:])]
    write_manifest("train.csv", rows)
    first, *others = (entry.load()["image"] for entry in load(spacing=1).train.entries)
    assert first.shape == (1, 22, 10, 16) and all(map(first.equal, others))
    with rules.following(1):  # as the first release's models were trained
        sizes = np.multiply([9, 15, 15], read_image(local("a.nii.gz")).spacing).round()
        assert list(load(spacing=1).train.entries[0].load()["image"].shape[1:]) == sizes.tolist()


def test_single_slices_and_radiographs_pair_with_png_masks():
    image, mask = scan(0, (12, 14))
    write_dicom("ct", image.T[:, :, None])
    radiograph = dataset(65535 - image.astype(int), PhotometricInterpretation="MONOCHROME1", ImagerPixelSpacing=[2, 3])
    radiograph.save_as("xray.dcm", enforce_file_format=True)
    for path, turn in [("ct/IM0", np.transpose), ("xray.dcm", np.asarray)]:
        write_manifest("train.csv", [["s", path, save("mask.png", mask)]], ["Subject", "Image", "Label"])
        prepared = load(normalise="none").train.entries[0].load()
        assert np.array_equal(prepared["image"][0], turn(image)) and np.array_equal(prepared["mask"], turn(mask))
    assert prepared["spacing"].tolist() == [2, 3]
    ending, content = mask_file(mask, local("xray.dcm"))
    Path(f"out{ending}").write_bytes(content)
    assert np.array_equal(PIL.Image.open("out.png"), mask)
    as_nifti = read_image(local(write("slice", ".nii.gz", image.T[:, :, None])))
    assert np.array_equal(read_image(local("ct/IM0")).voxels, as_nifti.voxels)


def test_folders_are_known_as_images_and_masks_but_not_as_classes_or_identifiers():
    image, mask = scan(0)
    for name, array in {"sick/s1": image, "well/s2": 255 - image, "sick/m1": mask}.items():
        write_dicom(name, array)
    write_manifest("train.csv", [["sick/s1", "sick/s1/", "sick/m1"]], ["ImageID", "Image", "Label"])
    assert load().description.startswith("3D segmentation of Label from Image\n")
    write_manifest("train.csv", [["sick/s1/IM0", "sick/s1"], ["well/s2/IM0", "well/s2"]], ["Image", "Label"])
    assert (splits := load()).description.startswith("2D classification of Label from Image\n")
    assert len(read_new(os.path.abspath("sick/s1"), splits.info, labelled=False)) == 10


@pytest.mark.slow
def test_training_is_the_same_in_any_format_and_masks_come_back_in_each_without_the_patient():
    results = []
    for endings in ([".nii.gz"] * 8, FORMATS):
        rows = [
            [f"s{n}", write(f"images/{n}", ending, scan(n)[0]), write(f"masks/{n}", endings[n - 1], scan(n)[1])]
            for n, ending in enumerate(endings)
        ]
        write_manifest("train.csv", rows)
        keys = {"data__spacing": 1.5, "data__crop": True, "data__augment": "flip", "mlflow__enabled": len(results) == 1}
        results.append(run(*experiment(**keys, trainer__epochs=4)))
    assert results[0].folder != results[1].folder
    torch.testing.assert_close(*map(history, results), rtol=0, atol=0)

    for number, ending in enumerate(FORMATS):
        write(f"new/{number}", ending, scan(50)[0])
    os.renames("new/7_frames.dcm", "frames/7.dcm")
    paths = []
    for number, data in enumerate(["new", "frames", "new/6_series"]):
        orchestration.predict(results[1].folder, data, f"out{number}.parquet")
        paths += pd.read_parquet(f"out{number}.parquet")["prediction"].tolist()
    names = [
        "0.nii.gz",
        "1.mgz",
        "2.nrrd",
        "3.nrrd",
        "4.mha",
        "5.mha",
        "6_series.nii.gz",
        "7.nii.gz",
        "6_series.nii.gz",
    ]
    assert [Path(path).name for path in paths] == names
    expected = np.array(opened(paths[0]).dataobj)
    assert len(np.unique(expected)) > 1
    for path in paths:
        assert np.array_equal(opened(path).dataobj, expected), path
        np.testing.assert_allclose(opened(path).affine, opened("new/0.nii.gz").affine, atol=1e-4)
    for path, original in zip(
        paths[:6], sorted(set(Path("new").glob("[0-5].*")) - set(Path().glob("new/*.raw"))), strict=True
    ):
        if not path.endswith(".mgz"):
            assert sitk.ReadImage(path).IsSameImageGeometryAs(sitk.ReadImage(original)), path
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("new/6_series"))
    assert sitk.ReadImage(paths[6]).IsSameImageGeometryAs(series, 1e-4, 1e-4)
    np.testing.assert_allclose(nibabel.load(paths[1]).affine, AFFINE, atol=1e-4)

    written = [*map(Path, paths), *(path for path in Path("runs").rglob("*") if path.is_file())]
    assert any(path.name.startswith("mlflow.db") for path in written)
    for path in written:
        content = gzip.decompress(path.read_bytes()) if path.suffix in (".gz", ".mgz") else path.read_bytes()
        assert b"Confidential" not in content, path
