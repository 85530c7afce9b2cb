"""Image files: NIfTI, PNG, JPEG and TIFF."""

import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import nibabel
import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence
from monai.data import NibabelReader, PILReader
from pyarrow import fs

NIFTI = (".nii", ".nii.gz")
JPEG = (".jpg", ".jpeg")
TIFF = (".tif", ".tiff")
ENDINGS = (*NIFTI, ".png", *JPEG, *TIFF)
MOST_VALUES = 2**31
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    SyntaxError,  # Pillow's word for a broken PNG
    zlib.error,
    nibabel.filebasedimages.ImageFileError,
    nibabel.spatialimages.HeaderDataError,
    PIL.Image.DecompressionBombError,
)


class Unreadable(Exception):
    """Its text carries on from the file's name."""


@dataclass(frozen=True, slots=True)
class Source:
    """A file in a file system, or one that came in a request."""

    path: str
    filesystem: fs.FileSystem | None = None
    content: bytes = b""

    @classmethod
    def sent(cls, content: bytes) -> Source:
        try:
            ending = f".{PIL.Image.open(io.BytesIO(content)).format}"
        except _DAMAGE:
            ending = ".nii.gz" if content.startswith(b"\x1f\x8b") else ".nii"
        return cls(f"image{ending.lower()}", content=content)

    @property
    def ending(self) -> str:
        return next(filter(self.path.lower().endswith, ENDINGS), "")

    @property
    def stem(self) -> str:
        return PurePosixPath(self.path[: len(self.path) - len(self.ending)]).name

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        if isinstance(self.filesystem, fs.LocalFileSystem):
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, f"image{self.ending}")
            copy.write_bytes(self.filesystem.open_input_file(self.path).read() if self.filesystem else self.content)
            yield str(copy)


class Image(NamedTuple):
    """With its axes turned to RAS if it is a NIfTI volume, so that it doesn't matter how the file stores them."""

    voxels: np.ndarray  # channels first
    affine: np.ndarray | None = None  # a picture has none

    @property
    def spacing(self) -> list[float]:
        sizes = np.ones(3) if self.affine is None else nibabel.affines.voxel_sizes(self.affine)
        return sizes[: self.voxels.ndim - 1].tolist()


def read_image(source: Source, is_mask: bool = False) -> Image:
    if not source.ending:
        raise Unreadable(f"should end in one of {' '.join(ENDINGS)}")
    try:
        with source.on_disk() as path:
            return _read_nifti(path) if source.ending in NIFTI else _read_picture(path, is_mask)
    except _DAMAGE as error:
        raise Unreadable(f"can't be read: {str(error).splitlines()[0]}") from None


def mask_file(mask: np.ndarray, like: Source) -> tuple[str, bytes]:
    """The ending and content of a file that has the shape, axis order and header geometry of `like`."""
    mask = mask.astype(np.uint8 if mask.min() >= 0 and mask.max() < 2**8 else np.int32)
    if like.ending not in NIFTI:
        is_tiff = like.ending in TIFF or (mask.dtype != np.uint8 and not 0 <= mask.min() <= mask.max() < 2**16)
        mask = mask if is_tiff or mask.dtype == np.uint8 else mask.astype(np.uint16)
        first, *rest = map(PIL.Image.fromarray, np.moveaxis(np.atleast_3d(mask), -1, 0))
        options: dict[str, Any] = {"save_all": True, "append_images": rest, "compression": "tiff_deflate"}
        first.save(file := io.BytesIO(), "tiff" if is_tiff else "png", **(options if is_tiff else {}))
        return ".tif" if is_tiff else ".png", file.getvalue()
    with like.on_disk() as path:
        original: Any = nibabel.load(path)
    if mask.ndim == 3:
        back = nibabel.orientations.ornt_transform(nibabel.io_orientation(np.eye(4)), _to_ras(original.affine))
        mask = nibabel.apply_orientation(mask, back)
    written = type(original)(mask.reshape(original.shape[:3]), None, original.header, dtype=mask.dtype)
    written.header["cal_min"] = written.header["cal_max"] = 0  # a viewer would show the mask in the image's range
    written.header.extensions.clear()
    return ".nii.gz", gzip.compress(written.to_bytes(), compresslevel=1, mtime=0)


def _to_ras(affine: np.ndarray) -> np.ndarray:
    if np.isnan(turn := nibabel.io_orientation(affine)).any():
        raise Unreadable("has a header that gives an axis no direction or no spacing")
    return turn


def _read_nifti(path: str) -> Image:
    reader = NibabelReader()
    file = reader.read(path)
    _require_small(np.prod(file.shape, dtype=float))
    voxels, affine = reader.get_data(file)[0], file.affine
    if voxels.dtype.kind not in "biuf" or voxels.ndim < 2:
        raise Unreadable(f"holds {voxels.ndim}D {voxels.dtype} values, not an image of real numbers")
    voxels = voxels.reshape(*np.atleast_3d(voxels).shape[:3], -1)
    if voxels.shape[2] == 1:
        return Image(np.moveaxis(voxels[:, :, 0], -1, 0), affine)
    turn = _to_ras(affine)
    turned = nibabel.apply_orientation(voxels, turn)
    return Image(np.moveaxis(turned, -1, 0), affine @ nibabel.orientations.inv_ornt_aff(turn, voxels.shape[:3]))


def _read_picture(path: str, is_mask: bool) -> Image:
    """Rows, columns, then a TIFF's pages. Grey that was saved as colour is grey, and a mask's palette is ignored."""
    reader = PILReader(reverse_indexing=False)
    with reader.read(path) as file:
        _require_small(file.width * file.height * getattr(file, "n_frames", 1))
        modes = {"1": "L", "LA": "L"} | dict.fromkeys(["RGBA", "CMYK", "YCbCr", *([] if is_mask else ["P"])], "RGB")
        # A camera stores a photo as it was held, with a tag that says how to turn it.
        upright = PIL.ImageSequence.Iterator(file) if file.format == "TIFF" else [PIL.ImageOps.exif_transpose(file)]
        pages = [
            np.atleast_3d(reader.get_data(page.convert(modes[page.mode]) if page.mode in modes else page)[0])
            for page in upright
        ]
    voxels = np.moveaxis(pages[0] if len(pages) == 1 else np.stack(pages, 2), -1, 0)
    return Image(voxels[:1] if (voxels == voxels[:1]).all() else voxels)


def _require_small(values: float) -> None:
    if values > MOST_VALUES:
        raise Unreadable(f"has {values:,.0f} values; the limit is {MOST_VALUES:,}")
