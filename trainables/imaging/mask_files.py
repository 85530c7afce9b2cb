"""A predicted mask as a file on its input's own grid. Of the input's header, only the geometry is copied."""

import gzip
import io
from typing import Any

import nibabel
import numpy as np
import PIL.Image
from numpy.typing import ArrayLike

from trainables.imaging.images import from_lps, to_ras
from trainables.imaging.sources import METAIMAGE, MGH, NIFTI, NRRD, TIFF, Source

_NIFTI_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def mask_file(mask: np.ndarray, like: Source, dicom_affine: ArrayLike | None = None) -> tuple[str, bytes]:
    """The file's ending and content. `mask` has the axes that `read_image` gives for `like`."""
    mask = mask.astype(np.uint8 if mask.min() >= 0 and mask.max() < 2**8 else np.int32)
    if dicom_affine is not None:
        return _series_file(mask, np.asarray(dicom_affine))
    if like.ending not in (*NIFTI, *MGH, *NRRD, *METAIMAGE):
        return _picture_file(mask, is_tiff=like.ending in TIFF or mask.ndim == 3)
    with like.on_disk() as local:
        if like.ending in (*NIFTI, *MGH):
            return _nibabel_file(mask, nibabel.load(local.path))
        from trainables.imaging import itk_files

        header = itk_files.read_header(local)
        return itk_files.file_like(_as_stored(mask, from_lps(itk_files.affine_of(header))), header)


def _series_file(mask: np.ndarray, affine: np.ndarray) -> tuple[str, bytes]:
    """DICOM's own kinds of mask need the patient's details, so a series gets NIfTI."""
    written = nibabel.Nifti1Image(np.atleast_3d(_as_stored(mask, affine)), affine)
    written.set_sform(affine, "scanner")
    written.set_qform(affine, "scanner")
    written.header.set_xyzt_units("mm")
    return ".nii.gz", _compressed(written)


def _as_stored(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    if mask.ndim == 2:
        return mask
    back = nibabel.orientations.ornt_transform(nibabel.io_orientation(np.eye(4)), to_ras(affine))
    return nibabel.apply_orientation(mask, back)


def _nibabel_file(mask: np.ndarray, original: Any) -> tuple[str, bytes]:
    mask = _as_stored(mask, original.affine).reshape(original.shape[:3])
    is_mgh = isinstance(original, nibabel.MGHImage)
    written = type(original)(mask, None)
    for field in ("delta", "Mdc", "Pxyz_c") if is_mgh else _NIFTI_GEOMETRY:
        written.header[field] = original.header[field]
    return ".mgz" if is_mgh else ".nii.gz", _compressed(written)


def _compressed(image: Any) -> bytes:
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def _picture_file(mask: np.ndarray, is_tiff: bool) -> tuple[str, bytes]:
    is_tiff = is_tiff or (mask.dtype != np.uint8 and not 0 <= mask.min() <= mask.max() < 2**16)
    mask = mask if is_tiff or mask.dtype == np.uint8 else mask.astype(np.uint16)
    first, *rest = map(PIL.Image.fromarray, np.moveaxis(np.atleast_3d(mask), -1, 0))
    options: dict[str, Any] = {"save_all": True, "append_images": rest, "compression": "tiff_deflate"}
    first.save(file := io.BytesIO(), "tiff" if is_tiff else "png", **(options if is_tiff else {}))
    return ".tif" if is_tiff else ".png", file.getvalue()
