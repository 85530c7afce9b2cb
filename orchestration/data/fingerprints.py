"""Digests of file contents, which don't depend on where the files are."""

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

_REMEMBER_ABOVE_BYTES = 256 * 2**20
_SETTLED_SECONDS = 2  # a file that was changed more recently may change again with the same time stamp


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "orchestration")


def digest(value: Any) -> str:
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def fingerprint(location: str, storage: str | None = None) -> str:
    """Covers every byte of a file, or every file below a folder that isn't hidden or in a `storage` below it."""
    filesystem, root = files.locate(location)
    results = files.locate(storage)[1].rstrip("/") + "/" if storage else ""
    if results == (inside := root.rstrip("/") + "/"):
        raise SettingError("storage", "is the data's own folder, so results would count as data. Name one inside it.")
    leave_out = (results,) if results.startswith(inside) else ()
    whole = files.info(location)
    entries = {"": whole} if whole.is_file else {}
    for entry in files.listing(location, recursive=True):
        name = entry.path.removeprefix(root.rstrip("/"))
        ignored = "/." in name or "/__pycache__/" in name or entry.path.startswith(leave_out)
        if entry.is_file and not ignored:
            entries[name] = entry

    # Large data is read once, and after that known by its sizes and modification times.
    stamps = digest([(entry.path, entry.size, entry.mtime_ns) for entry in entries.values()])
    memo = cache_folder() / stamps
    if memo.is_file():
        return memo.read_text()
    settled = all(time.time() - (entry.mtime_ns or 0) / 1e9 > _SETTLED_SECONDS for entry in entries.values())

    def file_digest(entry: fs.FileInfo) -> str:
        running = hashlib.sha256()
        with filesystem.open_input_file(entry.path) as file:
            while block := file.read(2**22):
                running.update(block)
        return running.hexdigest()

    with ThreadPoolExecutor(8) as pool:
        result = digest(dict(zip(entries, pool.map(file_digest, entries.values()), strict=True)))
    if settled and sum(entry.size for entry in entries.values()) > _REMEMBER_ABOVE_BYTES:
        files.write(str(memo), result.encode())
    return result
