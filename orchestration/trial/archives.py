"""A checkpoint folder as one zip file, which is written whole or not at all, and has checksums."""

import io
import json
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, SupportsBytes

from orchestration.data import files

_MOST_BYTES_IN_MEMORY = 2**28


class Position(NamedTuple):
    """How far a run had got."""

    step: int
    validations: int


class Restored(NamedTuple):
    scratch: tempfile.TemporaryDirectory[str]
    position: Position

    @property
    def path(self) -> Path:
        return Path(self.scratch.name)


def save(source: Path, position: Position, folder: str, name: str) -> dict[str, SupportsBytes]:
    """Returns a small archive, for the session to store while training goes on. A large one is stored here."""
    comment = json.dumps(position._asdict()).encode()
    if sum(path.stat().st_size for path in _contents(source)) < _MOST_BYTES_IN_MEMORY:
        return {name: zipped(source, comment)}
    with files.storage_errors(), files.drafting(files.join(folder, name)) as file:
        _write(source, comment, file)
    return {}


def zipped(source: Path, comment: bytes = b"") -> bytes:
    _write(source, comment, buffer := io.BytesIO())
    return buffer.getvalue()


def _contents(source: Path) -> list[Path]:
    if not source.is_dir():
        raise NotADirectoryError(f"A checkpoint is a folder, and {source} isn't one.")
    return sorted(source.rglob("*", recurse_symlinks=True))


def _write(source: Path, comment: bytes, file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.comment = comment
        for path in _contents(source):
            archive.write(path, path.relative_to(source))


def restore_newest(folder: str, names: Sequence[str]) -> tuple[Restored | None, list[str]]:
    """The first of them that is sound, and a note on each that isn't."""
    notes: list[str] = []
    for name in names:
        scratch = tempfile.TemporaryDirectory(prefix="orchestration-checkpoint-")
        try:
            with files.open_file(files.join(folder, name)) as file, zipfile.ZipFile(file) as archive:
                archive.extractall(scratch.name)
                return Restored(scratch, Position(**json.loads(archive.comment))), notes
        except FileNotFoundError, zipfile.BadZipFile, ValueError:
            scratch.cleanup()
            notes.append(f"{name} is missing or damaged. Its trial goes back to before it.")
    return None, notes
