"""A DICOM series: a folder of slices, or one file with any number of frames."""

import struct
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset, pixels, uid

from trainables.imaging.sources import Source, Unreadable, require_small

_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SAME_POSITION = 1e-3  # mm
_UNEVEN = 0.1  # of the step between slices: positions are stored with few digits
# pydicom needs further packages to decode these, and SimpleITK has decoders for them.
_FOR_ITK = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_PIXEL_MODULE = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
)


class Frame(NamedTuple):
    file: Dataset
    number: int

    def value(self, group: str, keyword: str) -> Any:
        """An enhanced file keeps it in a functional group, for each frame or for all; others keep it at the top."""
        own = self.file.get("PerFrameFunctionalGroupsSequence", ())[self.number : self.number + 1]
        for groups in (*own, *self.file.get("SharedFunctionalGroupsSequence", ())):
            if groups.get(group) and (found := groups.get(group)[0].get(keyword)) is not None:
                return found
        for place in (self.file, *self.file.get("DetectorInformationSequence", ())):  # the latter in nuclear medicine
            if (found := place.get(keyword)) is not None:
                return found
        return None

    def pixel_spacing(self) -> tuple[float, float]:
        given = self.value("PixelMeasuresSequence", "PixelSpacing") or self.file.get("ImagerPixelSpacing") or (1, 1)
        between_rows, between_columns = (float(step) or 1.0 for step in given)
        return between_rows, between_columns

    def plane(self) -> np.ndarray | None:
        """The steps in space from one column to the next, and from one row to the next."""
        if (directions := self.value("PlaneOrientationSequence", "ImageOrientationPatient")) is None:
            return None
        between_rows, between_columns = self.pixel_spacing()
        return np.array(directions, float).reshape(2, 3) * [[between_columns], [between_rows]]

    def position(self, normal: np.ndarray) -> np.ndarray | None:
        if (position := self.value("PlanePositionSequence", "ImagePositionPatient")) is None:
            return None
        offset = 0.0
        if self.number and "PerFrameFunctionalGroupsSequence" not in self.file:  # only the first frame's is given
            offsets = self.file.get("GridFrameOffsetVector")
            offset = offsets[self.number] - offsets[0] if offsets else self.number * self.thickness()
        return np.array(position, float) + offset * normal

    def thickness(self) -> float:
        keywords = ("SpacingBetweenSlices", "SliceThickness")
        return float(next(filter(None, (self.value("PixelMeasuresSequence", name) for name in keywords)), 1))


class Series(NamedTuple):
    voxels: np.ndarray  # columns, rows, slices and channels
    affine: np.ndarray | None  # in LPS, if the files give a position in the patient
    pixel_spacing: tuple[float, float]  # between rows, and between columns


def read(source: Source, is_mask: bool) -> Series:
    with _damage_named():
        files = _series(source)
        frames, affine = _in_order(files)
        require_small(float(len(frames)) * files[0].Rows * files[0].Columns * files[0].get("SamplesPerPixel", 1))
        stored = {id(file): _stored_values(file, is_mask) for file in files}
        slices = [_real_values(stored[id(frame.file)][frame.number], frame, is_mask) for frame in frames]
        return Series(np.stack(slices).transpose(2, 1, 0, 3), affine, frames[0].pixel_spacing())


def is_slice(source: Source) -> bool:
    """Whether this file has one frame at most, and so can't be a volume on its own."""
    with source.on_disk() as local:
        try:
            with _damage_named():
                return _frame_count(pydicom.dcmread(local.path, stop_before_pixels=True, force=True)) == 1
        except Unreadable:
            return True


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, RuntimeError, OSError, EOFError, ValueError) as error:
        raise Unreadable(f"can't be read: {' '.join(str(error).split())[:200].rstrip('.')}") from None
    except pydicom.errors.InvalidDicomError, pydicom.errors.BytesLengthException, struct.error, zlib.error:
        raise Unreadable("can't be read: it is damaged or cut short") from None


def _frame_count(file: Dataset) -> int:
    return int(file.get("NumberOfFrames") or 1)


def _series(source: Source) -> list[Dataset]:
    """The files that hold images. Reports, structure sets and a DICOMDIR may lie among them."""
    files: list[Dataset] = []
    others = set()
    for entry in source.files():
        if not Source(entry.path, source.filesystem).is_dicom():
            continue
        file = pydicom.dcmread(entry.path, force=True)
        kind = file.file_meta.get("MediaStorageSOPClassUID") or file.get("SOPClassUID")
        if "Rows" in file and any(keyword in file for keyword in _PIXEL_DATA):
            if kind == uid.SegmentationStorage or "MOSAIC" in (file.get("ImageType") or ()):
                what = "segmentation (SEG)" if kind == uid.SegmentationStorage else "mosaic"
                raise Unreadable(f"is a DICOM {what}, which isn't supported; convert it to NIfTI or NRRD")
            files.append(file)
        elif not kind or "Image" in kind.name or "Rows" in file or not len(file):
            raise Unreadable(f"can't be read: {entry.base_name} is damaged or cut short")
        else:
            others.add(kind.name if kind.keyword else "a private kind")
    if not files:
        if others:
            raise Unreadable(f"holds no DICOM image, only {', '.join(sorted(others))}")
        raise Unreadable("is a folder with no DICOM file directly in it; name the folder of one series")
    # As raw bytes, since pydicom would print a malformed identifier in a warning.
    counts = Counter(getattr(file.get_item("SeriesInstanceUID"), "value", None) for file in files)
    if len(counts) > 1:
        sizes = ", ".join(str(count) for _, count in counts.most_common(10)) + (", ..." if len(counts) > 10 else "")
        raise Unreadable(f"holds {len(counts)} DICOM series (of {sizes} files); give each series a folder of its own")
    if len({(file.Rows, file.Columns, file.get("SamplesPerPixel")) for file in files}) > 1:
        raise Unreadable("has slices of different sizes; is a localizer among them?")
    return files


def _in_order(files: list[Dataset]) -> tuple[list[Frame], np.ndarray | None]:
    """By position, since neither file names nor instance numbers have to follow it."""
    frames = [Frame(file, number) for file in files for number in range(_frame_count(file))]
    planes: list[Any] = [frame.plane() for frame in frames]
    normal = np.zeros(3) if planes[0] is None else np.cross(*planes[0])
    normal /= np.linalg.norm(normal) or 1
    places: list[Any] = [frame.position(normal) for frame in frames]
    if not normal.any() or any(part is None for part in (*planes, *places)):
        if len(files) > 1:
            raise Unreadable(f"has {len(files)} DICOM files, and not all have a position, so they can't be stacked")
        return frames, None
    if np.ptp(planes, axis=0).max() > 1e-3 * np.abs(planes[0]).max():
        raise Unreadable("has slices with different orientations or pixel spacings; is a localizer among them?")
    order = np.argsort(np.array(places) @ normal)
    positions = np.array(places)[order]
    step = _step(positions, normal) if len(frames) > 1 else normal * abs(frames[0].thickness())
    affine = np.eye(4)
    affine[:3] = np.column_stack([*planes[order[0]], step, positions[0]])
    return [frames[index] for index in order], affine


def _step(positions: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """From one slice to the next. With a tilted gantry, that isn't along the normal."""
    gaps = np.diff(positions @ normal)
    if (gaps < _SAME_POSITION).any():
        count = f"{len(positions)} slices at {1 + (gaps >= _SAME_POSITION).sum()} positions"
        raise Unreadable(f"has {count}; are there copies, or several time points or echoes? Keep one volume")
    step = (positions[-1] - positions[0]) / len(gaps)
    expected = positions[0] + np.outer(range(len(positions)), step)
    if np.linalg.norm(positions - expected, axis=1).max() <= _UNEVEN * gaps.mean():
        return step
    multiples, widest = gaps / gaps.min(), int(gaps.argmax())
    if np.abs(multiples - multiples.round()).max() <= _UNEVEN and (missing := int((multiples.round() - 1).sum())):
        where = f"{gaps[widest]:.4g} mm between slices {widest + 1} and {widest + 2}"
        lacks = f"{missing} slice{'s' if missing > 1 else ''}"
        raise Unreadable(f"is missing {lacks}: there are {where}, and the usual step is {gaps.min():.4g} mm")
    spread = f"from {gaps.min():.4g} to {gaps.max():.4g} mm apart"
    raise Unreadable(f"has unevenly spaced slices, {spread}, or slices that aren't in line; resample it to a grid")


def _stored_values(file: Dataset, is_mask: bool) -> np.ndarray:
    """As frames, rows, columns and channels."""
    if "TransferSyntaxUID" not in file.file_meta:  # old files have no preamble
        is_implicit, is_little = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    values = _decoded_by_itk(file) if file.file_meta.TransferSyntaxUID in _FOR_ITK else pixels.pixel_array(file)
    if file.get("PhotometricInterpretation") == "PALETTE COLOR" and not is_mask:
        values = pixels.apply_color_lut(values, file)[..., :3]
        values = values >> 8 if values.max() > 255 else values  # on the scale of other colour pictures
    for keyword in _PIXEL_DATA:
        file.pop(keyword, None)
    return values.reshape(_frame_count(file), file.Rows, file.Columns, -1)


def _decoded_by_itk(file: Dataset) -> np.ndarray:
    """From a copy with the pixels alone, since ITK would rescale all frames as it does the first."""
    import SimpleITK as sitk

    bare = Dataset({file[keyword].tag: file[keyword] for keyword in (*_PIXEL_MODULE, "PixelData") if keyword in file})
    if bare.SamplesPerPixel == 1:
        del bare.PhotometricInterpretation
        bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    bare.file_meta = pydicom.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = file.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(copy := Path(folder, "pixels.dcm"), enforce_file_format=True)
        try:
            return sitk.GetArrayFromImage(sitk.ReadImage(copy, imageIO="GDCMImageIO"))
        except RuntimeError:
            raise Unreadable(f"can't be decoded as {file.file_meta.TransferSyntaxUID.name}") from None


def _real_values(stored: np.ndarray, frame: Frame, is_mask: bool) -> np.ndarray:
    """In the scanner's units, such as Hounsfield's. Each frame may have its own scale, as in PET."""
    file = frame.file
    if file.get("PhotometricInterpretation") == "MONOCHROME1" and not is_mask:  # stored with white as the lowest
        stored = (-1 if file.PixelRepresentation else 2**file.BitsStored - 1) - stored.astype(np.int64)
    if file.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(stored, file)
    slope = float(frame.value("PixelValueTransformationSequence", "RescaleSlope") or file.get("DoseGridScaling") or 1)
    intercept = float(frame.value("PixelValueTransformationSequence", "RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else (stored * slope + intercept).astype(np.float32)
