"""Digests of file contents, which don't depend on where the files are."""

import contextlib
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pyarrow import fs

from orchestration.data import files
from orchestration.errors import SettingError

_LOCAL = fs.LocalFileSystem()
_REMEMBER_ABOVE_BYTES = 256 * 2**20
_REMEMBER_ABOVE_FILES = 500
_SETTLED_SECONDS = 2  # a file that was changed more recently may change again with the same time stamp


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "orchestration")


def digest(value: Any) -> str:
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def fingerprint(location: str, storage: str | None = None) -> str:
    """Covers every byte of a file, or every file below a folder that isn't hidden or in a `storage` below it."""
    filesystem, root = files.locate(location)
    if storage and files.locate(storage)[1].rstrip("/") == root.rstrip("/"):
        raise SettingError("storage", "is the data's own folder, so results would count as data. Name one inside it.")
    return _of_entries(filesystem, _entries(location, storage))


def fingerprint_by_ending(folder: str, ending: str, storage: str | None) -> str:
    found = _entries(folder, storage).items()
    return _of_entries(_LOCAL, {name: entry for name, entry in found if Path(name).suffix.lower() == ending})


def fingerprint_files(paths: list[str]) -> str:
    """One digest of several local files, in the order given."""
    return _of_entries(_LOCAL, {str(place): entry for place, entry in enumerate(_LOCAL.get_file_info(paths))})


def _entries(location: str, storage: str | None) -> dict[str, fs.FileInfo]:
    root = files.locate(location)[1].rstrip("/")
    results = files.locate(storage)[1].rstrip("/") + "/" if storage else ""
    leave_out = (results,) if results.startswith(root + "/") and results != root + "/" else ()
    whole = files.info(location)
    entries = {"": whole} if whole.is_file else {}
    for entry in files.listing(location, recursive=True):
        name = entry.path.removeprefix(root)
        ignored = "/." in name or "/__pycache__/" in name or entry.path.startswith(leave_out)
        if entry.is_file and not ignored:
            entries[name] = entry
    return entries


def _of_entries(filesystem: fs.FileSystem, entries: dict[str, fs.FileInfo]) -> str:
    def file_digest(entry: fs.FileInfo) -> str:
        running = hashlib.sha256()
        with filesystem.open_input_file(entry.path) as file:
            while block := file.read(min(2**22, entry.size + 1)):
                running.update(block)
        return running.hexdigest()

    def read_all() -> str:
        with ThreadPoolExecutor(8) as pool:
            return digest(dict(zip(entries, pool.map(file_digest, entries.values()), strict=True)))

    if len(entries) <= _REMEMBER_ABOVE_FILES and sum(entry.size for entry in entries.values()) <= _REMEMBER_ABOVE_BYTES:
        return read_all()
    # Large data is read once, and after that known by its sizes and times. A copy can keep the modification time
    # of its original, but not the time of the last change.
    is_local = isinstance(filesystem, fs.LocalFileSystem)
    changed = [os.stat(entry.path).st_ctime_ns if is_local else entry.mtime_ns or 0 for entry in entries.values()]
    memo = cache_folder() / digest(
        [[(name, entry.path, entry.size, entry.mtime_ns) for name, entry in entries.items()], changed]
    )
    if memo.is_file():
        return memo.read_text()
    is_synced, result = time.time() - max(changed) / 1e9 > _SETTLED_SECONDS, read_all()
    if is_synced:
        with contextlib.suppress(OSError):
            files.write(str(memo), result.encode())
    return result
