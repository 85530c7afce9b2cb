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
    if not source.is_dir():
        raise NotADirectoryError(f"A checkpoint is a folder, and {source} isn't one.")
    paths = sorted(source.rglob("*", recurse_symlinks=True))

    def write(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            archive.comment = json.dumps(position._asdict()).encode()
            for path in paths:
                archive.write(path, path.relative_to(source))

    if sum(path.stat().st_size for path in paths) < _MOST_BYTES_IN_MEMORY:
        write(buffer := io.BytesIO())
        return {name: buffer.getvalue()}
    with files.storage_errors(), files.drafting(files.join(folder, name)) as file:
        write(file)
    return {}


def restore_newest(folder: str, names: Sequence[str]) -> tuple[Restored | None, list[str]]:
    """The first of them that is sound, and a note on each that isn't."""
    notes = []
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
