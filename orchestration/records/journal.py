"""The experiment's history: JSON lines in numbered files, from which everything else can be rebuilt.

The newest file is replaced whole on each flush, so no line is ever torn, and object stores need no append.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from orchestration.data import files
from orchestration.errors import InputError

Event = dict[str, Any]

_SEGMENT_BYTES = 32 * 1024


def _segment(folder: str, number: int) -> str:
    return files.join(folder, "journal", f"{number:06d}.jsonl")


class JournalReader:
    """Each pass gives the events that are new since the last."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.segment = 0
        self.lines_read = 0

    def __iter__(self) -> Iterator[Event]:
        while files.exists(location := _segment(self.folder, self.segment)):
            # A segment is final once the next exists, so look for that before reading.
            is_final = files.exists(_segment(self.folder, self.segment + 1))
            for line in files.read(location).splitlines()[self.lines_read :]:
                self.lines_read += 1
                try:
                    yield json.loads(line)
                except ValueError:
                    place = f"{files.without_credentials(location)}, line {self.lines_read}"
                    raise InputError(f"{place}: is damaged. Restore the file, or use --fresh.") from None
            if not is_final:
                return
            self.segment, self.lines_read = self.segment + 1, 0


class JournalWriter:
    def __init__(self, after: JournalReader, require_lock: Callable[[], None]) -> None:
        self.require_lock = require_lock
        self.folder = after.folder
        self.segment = after.segment + bool(after.lines_read)
        self.content = bytearray()
        self.flushed = 0

    def append(self, event: Event) -> None:
        self.content += json.dumps(event, separators=(",", ":")).encode() + b"\n"

    def flush(self) -> None:
        if len(self.content) == self.flushed:
            return
        self.require_lock()
        files.write(_segment(self.folder, self.segment), bytes(self.content))
        if len(self.content) > _SEGMENT_BYTES:
            self.segment += 1
            self.content.clear()
        self.flushed = len(self.content)
