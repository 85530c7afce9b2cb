"""NRRD and MetaImage files, through SimpleITK."""

import re
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from trainables.imaging.sources import DETACHED, NRRD, Source, Unreadable, data_file, require_small


def read(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The voxels as x, y, z and channels, and their affine in LPS."""
    header = read_header(source)
    size = header.GetSize()
    require_small(np.prod(size, dtype=float) * header.GetNumberOfComponents())
    try:
        voxels = sitk.GetArrayFromImage(header.Execute())
    except RuntimeError as error:
        raise Unreadable(f"can't be read: {_cause(error)}") from None
    voxels = voxels.transpose(*reversed(range(len(size))), *range(len(size), voxels.ndim))
    return voxels.reshape(*(*size, 1)[:3], -1), affine_of(header)


def affine_of(header: sitk.ImageFileReader) -> np.ndarray:
    direction, spacing, origin = _geometry(header)
    affine, axes = np.eye(4), slice(len(origin))
    affine[axes, axes], affine[axes, 3] = direction * spacing, origin
    return affine


def file_like(voxels: np.ndarray, header: sitk.ImageFileReader) -> tuple[str, bytes]:
    """The ending and content of a single file with this header's format and geometry."""
    direction, spacing, origin = _geometry(header)
    image = sitk.GetImageFromArray(voxels.reshape(header.GetSize()[: len(origin)]).T)
    image.SetDirection(direction.ravel().tolist())
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mask.nrrd" if header.GetImageIO() == "NrrdImageIO" else "mask.mha")
        sitk.WriteImage(image, file, useCompression=True, compressionLevel=1)
        return file.suffix, file.read_bytes()


def _geometry(header: sitk.ImageFileReader) -> tuple[np.ndarray, tuple[float, ...], tuple[float, ...]]:
    """Of the first three axes; a fourth is channels."""
    direction = np.reshape(header.GetDirection(), (header.GetDimension(), -1))
    return direction[:3, :3], header.GetSpacing()[:3], header.GetOrigin()[:3]


def read_header(source: Source) -> sitk.ImageFileReader:
    # Only the data file of a detached header is fingerprinted, and a request mustn't make us open a path.
    if source.ending not in DETACHED and data_file(Path(source.path).read_bytes(), source.ending) is not None:
        raise Unreadable(f"keeps its voxels in another file, which only a {' or '.join(DETACHED)} header on disk may")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if source.ending in NRRD else "MetaImageIO")
    reader.SetFileName(source.path)
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise Unreadable(f"can't be read: {_cause(error)}") from None
    return reader


def _cause(error: RuntimeError) -> str:
    """ITK's messages run from its own source line to the cause. MetaImage's give none, only the last errno."""
    last = str(error).strip().splitlines()[-1]
    return "it is damaged or cut short" if last.startswith("Reason") else re.sub(r"^\[nrrd\] \w+: ", "", last)
