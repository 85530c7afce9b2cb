"""An image in any format as voxels in one orientation."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import nibabel
import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence
from monai.data import PILReader

from orchestration import InputError, how_to_install
from trainables.imaging.sources import (
    ENDINGS,
    METAIMAGE,
    MGH,
    NIFTI,
    NRRD,
    PICTURES,
    Source,
    Unreadable,
    require_small,
)

# DICOM's and ITK's x and y point left and back, and NIfTI's right and forward.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    TypeError,  # nibabel's, for a short MGZ header
    KeyError,
    SyntaxError,  # Pillow's word for a broken PNG
    zlib.error,
    nibabel.filebasedimages.ImageFileError,
    nibabel.spatialimages.HeaderDataError,
    nibabel.freesurfer.mghformat.MGHError,
    PIL.Image.DecompressionBombError,
)


class Image(NamedTuple):
    """A volume with a geometry has its axes turned to RAS, so that it doesn't matter how the file stores them."""

    voxels: np.ndarray  # channels first
    affine: np.ndarray | None = None  # a picture has none
    dicom_affine: np.ndarray | None = None  # of its columns, rows and slices, kept since a series is slow to read
    pixel_spacing: tuple[float, float] = (1.0, 1.0)  # a picture's

    @property
    def is_dicom_slice(self) -> bool:
        """Then its axes are known to be a picture's columns and rows."""
        return self.dicom_affine is not None and self.voxels.ndim == 3

    @property
    def spacing(self) -> list[float]:
        sizes = np.array([*self.pixel_spacing, 1]) if self.affine is None else nibabel.affines.voxel_sizes(self.affine)
        return sizes[: self.voxels.ndim - 1].tolist()


def read_image(source: Source, is_mask: bool = False) -> Image:
    try:
        with source.on_disk() as local, needing_the_extra():
            if local.ending in PICTURES:
                return _read_picture(local.path, is_mask)
            if local.ending in (*NIFTI, *MGH):
                return _oriented(*_read_with_nibabel(local.path))
            if local.ending in (*NRRD, *METAIMAGE):
                from trainables.imaging import itk_files

                voxels, affine = itk_files.read(local)
                return _oriented(voxels, from_lps(affine))
            if local.is_dicom() or local.is_folder():
                return _read_dicom(local, is_mask)
    except _DAMAGE as error:
        raise Unreadable(f"can't be read: {str(error).splitlines()[0]}") from None
    raise Unreadable(f"should be DICOM, or end in one of {' '.join(ENDINGS)}")


@contextmanager
def needing_the_extra() -> Iterator[None]:
    """The readers of some formats are imported only for those formats, since that takes time."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"Reading this format with {error.name} {how_to_install('imaging')}") from None


def from_lps(affine: np.ndarray) -> np.ndarray:
    """Rounded as NIfTI would store it."""
    return (_LPS_TO_RAS @ affine).astype(np.float32).astype(float)


def to_ras(affine: np.ndarray) -> np.ndarray:
    if np.isnan(turn := nibabel.io_orientation(affine)).any():
        raise Unreadable("has a header that gives an axis no direction or no spacing")
    return turn


def _oriented(voxels: np.ndarray, affine: np.ndarray) -> Image:
    """The voxels' first three axes are those of the affine, and any others are channels."""
    if voxels.dtype.kind not in "biuf" or voxels.ndim < 2:
        raise Unreadable(f"holds {voxels.ndim}D {voxels.dtype} values, not an image of real numbers")
    voxels = voxels.reshape(*np.atleast_3d(voxels).shape[:3], -1)
    if voxels.shape[2] == 1:
        return Image(np.moveaxis(voxels[:, :, 0], -1, 0), affine)
    turn = to_ras(affine)
    turned = nibabel.apply_orientation(voxels, turn)
    return Image(np.moveaxis(turned, -1, 0), affine @ nibabel.orientations.inv_ornt_aff(turn, voxels.shape[:3]))


def _read_with_nibabel(path: str) -> tuple[np.ndarray, np.ndarray]:
    file: Any = nibabel.load(path)
    require_small(np.prod(file.shape, dtype=float))
    return np.asanyarray(file.dataobj), file.affine


def _read_dicom(source: Source, is_mask: bool) -> Image:
    from trainables.imaging import dicom

    voxels, affine, pixel_spacing = dicom.read(source, is_mask)
    if affine is None:  # a radiograph or an ultrasound picture
        return _picture(voxels.swapaxes(0, 1))._replace(pixel_spacing=pixel_spacing)
    return _oriented(voxels, from_lps(affine))._replace(dicom_affine=from_lps(affine))


def _read_picture(path: str, is_mask: bool) -> Image:
    """A mask's palette is ignored."""
    reader = PILReader(reverse_indexing=False)
    with reader.read(path) as file:
        require_small(file.width * file.height * getattr(file, "n_frames", 1))
        modes = {"1": "L", "LA": "L"} | dict.fromkeys(["RGBA", "CMYK", "YCbCr", *([] if is_mask else ["P"])], "RGB")
        # A camera stores a photo as it was held, with a tag that says how to turn it.
        upright = PIL.ImageSequence.Iterator(file) if file.format == "TIFF" else [PIL.ImageOps.exif_transpose(file)]
        pages = [
            np.atleast_3d(reader.get_data(page.convert(modes[page.mode]) if page.mode in modes else page)[0])
            for page in upright
        ]
    return _picture(np.stack(pages, 2))


def _picture(pages: np.ndarray) -> Image:
    """From rows, columns, pages and channels. Grey that was saved as colour is grey."""
    voxels = np.moveaxis(pages[:, :, 0] if pages.shape[2] == 1 else pages, -1, 0)
    return Image(voxels[:1] if (voxels == voxels[:1]).all() else voxels)
