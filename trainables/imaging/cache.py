"""Prepared images on the node's disk. They are mapped and not loaded, so all trials share one copy in memory."""

import contextlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock

from orchestration import InputError, digest, drafting
from trainables.imaging.manifest import Case
from trainables.imaging.preparation import Prepared, prepare
from trainables.imaging.survey import imaging_cache, in_threads

_FORMAT = 2  # to be raised when `prepare` gives anything else for the same input
_UNUSED_SECONDS = 30 * 86400


@dataclass(frozen=True, slots=True)
class Entry:
    case: Case
    info: dict[str, Any]
    path: Path | None = None  # new data is used once, and isn't kept

    def load(self) -> Prepared:
        if self.path is None:
            return prepare(self.case, self.info)
        try:
            return safetensors.torch.load_file(self.path)
        except FileNotFoundError, safetensors.SafetensorError:  # the cache may be deleted at any time
            return self.store()

    def store(self) -> Prepared:
        prepared = prepare(self.case, self.info)
        try:
            imaging_cache()
            with drafting(str(self.path), durable=False) as file:
                file.write(safetensors.torch.save(prepared))
        except OSError as error:
            raise InputError(f"Can't cache images: {error}. Set XDG_CACHE_HOME to a local disk with room.") from None
        return prepared


def cached(cases: list[Case], contents: list[str], info: dict[str, Any]) -> list[Entry]:
    """`contents` has a digest of each case's files. Whoever comes first prepares them, and the rest wait."""
    recipe = [
        _FORMAT,
        *(info.get(key) for key in ("preparation", "channels", "labels", "members", "ignores_spacing_errors")),
    ]
    (folder := imaging_cache() / digest(recipe)).mkdir(exist_ok=True)
    folder.touch()
    entries = [
        Entry(case, info, folder / f"{case_contents}.safetensors")
        for case, case_contents in zip(cases, contents, strict=True)
    ]
    with FileLock(folder / "lock"):
        in_threads(
            lambda entry: len(entry.store()), [entry for entry in entries if entry.path and not entry.path.exists()]
        )
    for other in imaging_cache().iterdir():
        with contextlib.suppress(OSError):
            if other.is_dir() and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other)
    return entries
