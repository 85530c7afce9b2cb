"""Whole-file operations on a path or a URI."""

import contextlib
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from orchestration.config.values import is_uri
from orchestration.credentials import without_credentials as without_credentials
from orchestration.errors import ExperimentError, InputError

_LOCAL = fs.LocalFileSystem()
_REPLACEABLE_BYTES = 4096  # our larger files are written once, or only grow


def join(folder: str, *names: str) -> str:
    address, mark, options = folder.partition("?") if is_uri(folder) else (folder, "", "")
    return "/".join([address.rstrip("/"), *names]) + mark + options


def name_of(location: str) -> str:
    return os.path.basename((urlsplit(location).path if is_uri(location) else location).rstrip("/"))


def parent(location: str) -> str:
    address, mark, options = location.partition("?") if is_uri(location) else (location, "", "")
    return os.path.dirname(address.rstrip("/")) + mark + options


def locate(location: str) -> tuple[fs.FileSystem, str]:
    if not is_uri(location):
        return _LOCAL, location
    parts = urlsplit(location)
    filesystem, root = _connect(f"{parts.scheme}://{parts.netloc}/{'?' if parts.query else ''}{parts.query}")
    return filesystem, root.rstrip("/") + parts.path


@functools.cache
def _connect(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(uri)
    except pa.ArrowException as error:
        raise InputError(without_credentials(f"{uri} can't be opened: {error}")) from None


def info(location: str) -> fs.FileInfo:
    filesystem, path = locate(location)
    return filesystem.get_file_info(path)


def exists(location: str) -> bool:
    return info(location).type != fs.FileType.NotFound


def is_reachable(location: str) -> bool:
    with contextlib.suppress(OSError):
        return exists(location)
    return False


def listing(folder: str, recursive: bool = False) -> list[fs.FileInfo]:
    filesystem, path = locate(folder)
    if filesystem.get_file_info(path).type != fs.FileType.Directory:
        return []
    entries = filesystem.get_file_info(fs.FileSelector(path, recursive=recursive, allow_not_found=True))
    return sorted(entries, key=lambda entry: entry.path)


def open_file(location: str) -> pa.NativeFile:
    filesystem, path = locate(location)
    return filesystem.open_input_file(path)


def read(location: str) -> bytes:
    """An object is read in two requests, its size and then its bytes, and may be replaced in between."""
    for _ in range(2 * is_uri(location)):
        with contextlib.suppress(OSError), open_file(location) as file:
            if len(content := file.read()) > _REPLACEABLE_BYTES or len(content) == info(location).size:
                return content
    with open_file(location) as file:
        return file.read()


@contextlib.contextmanager
def on_this_machine(location: str) -> Iterator[str]:
    """The file's own path, or that of a temporary copy."""
    filesystem, path = locate(location)
    if isinstance(filesystem, fs.LocalFileSystem):
        yield path
        return
    with tempfile.NamedTemporaryFile() as local, open_file(location) as original:
        original.download(local.name)
        yield local.name


def write(location: str, content: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one, never a part. A durable write also survives a power cut."""
    filesystem, path = locate(location)
    if isinstance(filesystem, fs.LocalFileSystem):
        with drafting(path, durable) as file:
            file.write(content)
    else:  # an object store publishes an object when it is closed, and has no rename
        with filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)


def copy(source: str, target: str) -> None:
    with open_file(source) as original, drafting(target) as file:
        shutil.copyfileobj(original, file, 2**22)


@contextlib.contextmanager
def drafting(location: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A file to write in pieces, which takes its place only if all goes well."""
    filesystem, path = locate(location)
    if not isinstance(filesystem, fs.LocalFileSystem):
        with tempfile.NamedTemporaryFile() as spool:
            yield spool.file  # type: ignore[misc]
            spool.flush()
            fs.copy_files(spool.name, path, _LOCAL, filesystem)
        return
    folder = os.path.dirname(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "w+b") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    """A full or unreachable disk is no trial's fault, and ends the experiment."""
    try:
        yield
    except OSError as error:
        fix = "Make room or restore access; the same command then carries on."
        raise ExperimentError(without_credentials(f"Can't use the storage: {error}. {fix}")) from None


def remove(location: str) -> None:
    filesystem, path = locate(location)
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_file(path)


def remove_if_empty(folder: str) -> None:
    if not is_uri(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
