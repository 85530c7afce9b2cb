"""Facts about every file of a manifest. A file that hasn't changed is read for them only once."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pyarrow import fs

from orchestration import cache_folder, digest, drafting
from trainables.imaging.images import Image, read_image
from trainables.imaging.manifest import Case
from trainables.imaging.sources import Source, Unreadable

MOST_LABELS = 256
_FORMAT = 2
_SETTLED_SECONDS = 2  # a file that was changed more recently may change again with the same time stamp
_BYTES_KEPT = 2**29
_THREADS = min(8, os.cpu_count() or 1)
A = TypeVar("A")
B = TypeVar("B")


class Facts(NamedTuple):
    digest: str
    channels: int
    shape: list[int]
    affine: list[list[float]] | None
    labels: list[int]  # a mask's
    is_dicom_slice: bool = False


class Surveyed(NamedTuple):
    """A row's files. Where one is of no use, there is the reason in place of its facts."""

    channels: list[Facts | str]
    mask: Facts | str | None


def imaging_cache() -> Path:
    """It holds copies of patients' images, so it is for this user alone."""
    (folder := cache_folder() / "imaging").mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def in_threads[A, B](function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


def survey(cases: list[Case], has_masks: bool, remember_as: str | None = None) -> list[Surveyed]:
    """Data that isn't to be remembered is about to be used once, so its first images are kept in memory for that."""
    room = 0 if remember_as else _BYTES_KEPT
    memo = remember_as and imaging_cache() / f"{digest([remember_as, _FORMAT])}.json"
    known: dict[str, list[Any]] = {}
    found: dict[str, Facts] = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(memo.read_bytes()) if memo else {}

    def examine(source: Source, is_mask: bool) -> Facts:
        nonlocal room
        with source.on_disk() as local:
            image, content = read_image(local, is_mask), local.digest()
        if (room := room - image.voxels.nbytes) >= 0:
            source.image = image._replace(voxels=np.array(image.voxels))  # a mapped file would stay open
        return _facts_of(image, content, is_mask)

    def facts(source: Source | None, is_mask: bool) -> Facts | str:
        if source is None:
            return "is empty"
        try:
            stamp = _stamp(source, is_mask)
            examined = Facts(*known[stamp]) if stamp in known else examine(source, is_mask)
        except Unreadable as problem:
            return f"{source.path} {problem}"
        except OSError as error:
            return f"{source.path} can't be read: {error}"
        if stamp:
            found[stamp] = examined
        return examined

    def row(case: Case) -> Surveyed:
        return Surveyed(
            [facts(channel, False) for channel in case.channels], facts(case.mask, True) if has_masks else None
        )

    rows = [row(case) for case in cases] if known else in_threads(row, cases)
    if memo and found.keys() != known.keys():
        with drafting(str(memo), durable=False) as file:
            file.write(json.dumps(found).encode())
    return rows


def _stamp(source: Source, is_mask: bool) -> str | None:
    """What changes whenever one of the image's files does, or None if that isn't certain."""
    if source.filesystem is None:
        return None
    is_local, stamps = isinstance(source.filesystem, fs.LocalFileSystem), []
    for entry in source.files():
        # A copy can keep the modification time of its original, but not the time of the last change.
        changed = os.stat(entry.path).st_ctime_ns if is_local else entry.mtime_ns or time.time_ns()
        if time.time() - changed / 1e9 <= _SETTLED_SECONDS:
            return None
        stamps.append(f"{entry.path} {entry.size} {entry.mtime_ns} {changed} {is_mask}")
    return stamps[0] if len(stamps) == 1 else digest(stamps)


def _facts_of(image: Image, content: str, is_mask: bool) -> Facts:
    voxels, affine = image.voxels, image.affine
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise Unreadable("has values that are NaN or infinite")
    geometry, labels = None if affine is None else affine.tolist(), _labels(voxels) if is_mask else []
    return Facts(content, len(voxels), list(voxels.shape[1:]), geometry, labels, image.is_dicom_slice)


def _labels(voxels: np.ndarray) -> list[int]:
    if len(voxels) > 1:
        raise Unreadable("is in colour, or has several channels; a mask holds one label number in each voxel")
    values = np.unique(voxels[voxels != 0]).astype(float)
    # A header's scaling can leave a label a hair off its number.
    if (off := np.abs(values - values.round()) > 1e-2).any():
        raise Unreadable(f"holds {values[off][0]:g}, which is not a whole number; was it interpolated?")
    labels = sorted({*values.round().astype(int).tolist(), *([] if voxels.all() else [0])})
    if len(labels) > MOST_LABELS:
        raise Unreadable(f"has {len(labels):,} labels; the limit is {MOST_LABELS}")
    return labels
