"""Where an image is stored: one file, a header with its data file, or a folder of DICOM slices."""

import hashlib
import io
import posixpath
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import PIL.Image
from pyarrow import fs

from orchestration import digest

NIFTI = (".nii", ".nii.gz")
MGH = (".mgz", ".mgh")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
DICOM = (".dcm", ".dicom", ".ima")
JPEG = (".jpg", ".jpeg")
TIFF = (".tif", ".tiff")
PICTURES = (".png", *JPEG, *TIFF)
ENDINGS = (*NIFTI, *MGH, *NRRD, *METAIMAGE, *DICOM, *PICTURES)
DETACHED = (".nhdr", ".mhd")  # headers whose voxels are in another file
MOST_VALUES = 2**31
_DICOM_MARK = slice(128, 132)
_MGH_MARK = b"\0\0\0\1"


class Unreadable(Exception):
    """Its text carries on from the file's name. It never quotes a header's text, which may identify a patient."""


def require_small(values: float) -> None:
    if values > MOST_VALUES:
        raise Unreadable(f"has {values:,.0f} values; the limit is {MOST_VALUES:,}")


@dataclass(slots=True)
class Source:
    """A file or folder in a file system, or a file that came in a request."""

    path: str
    filesystem: fs.FileSystem | None = None
    content: bytes = b""
    image: Any = field(default=None, compare=False, repr=False)  # if it was kept when it was checked

    @classmethod
    def sent(cls, content: bytes) -> Source:
        return cls(f"image{_ending_by_content(content)}", content=content)

    @property
    def ending(self) -> str:
        return next(filter(self.path.lower().endswith, ENDINGS), "")

    @property
    def stem(self) -> str:
        return PurePosixPath(self.path[: len(self.path) - len(self.ending)]).name

    def is_folder(self) -> bool:
        return bool(self.filesystem and self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def is_dicom(self) -> bool:
        """Whether this is a DICOM file. Scanners often give them no ending."""
        if self.ending or not self.filesystem:
            return self.ending in DICOM
        with suppress(OSError), self.filesystem.open_input_file(self.path) as file:
            return file.read(_DICOM_MARK.stop)[_DICOM_MARK] == b"DICM"
        return False

    def holds_dicom(self) -> bool:
        with suppress(Unreadable):
            return any(Source(entry.path, self.filesystem).is_dicom() for entry in self.files())
        return False

    def files(self) -> list[fs.FileInfo]:
        """All the files that the image may depend on."""
        if not self.filesystem:
            return []
        try:
            entry = self.filesystem.get_file_info(self.path)
            if entry.type == fs.FileType.Directory:
                return [inside for inside in listing(self.filesystem, self.path) if inside.is_file]
            if not entry.is_file:
                raise Unreadable("does not exist")
            if self.ending not in DETACHED or not (name := data_file(self._read(self.path), self.ending)):
                return [entry]
            data = self.filesystem.get_file_info(posixpath.join(posixpath.dirname(self.path), name))
        except (OSError, ValueError) as error:
            raise Unreadable(f"can't be reached: {error}") from None
        if not data.is_file:
            raise Unreadable(f"keeps its voxels in '{name}', which is not a file beside it")
        return [entry, data]

    @contextmanager
    def on_disk(self) -> Iterator[Source]:
        """The same image as local files."""
        if isinstance(self.filesystem, fs.LocalFileSystem):
            yield self
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "" if self.is_folder() else PurePosixPath(self.path).name)
            if not self.filesystem:
                copy.write_bytes(self.content)
            for entry in self.files():
                Path(folder, entry.base_name).write_bytes(self._read(entry.path))
            yield Source(str(copy), fs.LocalFileSystem())

    def digest(self) -> str:
        """Of its files' contents, whatever their names."""
        digests = []
        with self.on_disk() as local:
            for entry in local.files():
                with open(entry.path, "rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digests[0] if len(digests) == 1 else digest(sorted(digests))

    def _read(self, path: str) -> bytes:
        assert self.filesystem
        with self.filesystem.open_input_file(path) as file:
            return file.read()


def listing(filesystem: fs.FileSystem, folder: str) -> list[fs.FileInfo]:
    """Without hidden files, such as the `._` copy that macOS leaves of each."""
    entries = filesystem.get_file_info(fs.FileSelector(folder))
    return sorted((entry for entry in entries if not entry.base_name.startswith(".")), key=lambda entry: entry.path)


def data_file(content: bytes, ending: str) -> str | None:
    """The name of the file that a NRRD or MetaImage header keeps its voxels in, unless they follow the header."""
    if ending in NRRD:
        header = re.split(rb"\n\r?\n", content, maxsplit=1)[0]
        found = re.search(rb"[\r\n]\s*data ?file\s*:\s*([^\r\n]*)", header, re.IGNORECASE)
        return found[1].decode(errors="replace").strip() if found else None
    found = re.search(rb"ElementDataFile[\s=:]*([^\r\n]*)", content)
    name = found[1].decode(errors="replace").strip() if found else None
    return None if name in ("LOCAL", "Local", "local") else name


def _ending_by_content(content: bytes) -> str:
    if content[_DICOM_MARK] == b"DICM":  # first, since its preamble may be a TIFF's header
        return ".dcm"
    if content.startswith(b"NRRD"):
        return ".nrrd"
    if re.match(rb"\s*(ObjectType|NDims|Comment)\s*=", content):
        return ".mha"
    if content.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            if zlib.decompressobj(wbits=31).decompress(content, len(_MGH_MARK)) == _MGH_MARK:
                return ".mgz"
        return ".nii.gz"
    with suppress(OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return f".{PIL.Image.open(io.BytesIO(content)).format}".lower()
    return ".mgh" if content.startswith(_MGH_MARK) else ".nii"
