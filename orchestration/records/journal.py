"""The experiment's history: JSON lines in numbered files, from which everything else can be rebuilt.

The newest file is replaced whole on each flush, so no line is ever torn, and object stores need no append.
Each line ends with a checksum of all lines so far, and a file of its own says how many there are at least.
"""

import json
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.errors import ExperimentError

Event = dict[str, Any]

_SEGMENT_BYTES = 32 * 1024
_OBJECT_REWRITE_SECONDS = 1.1  # Google Cloud Storage allows one write a second to an object
_CHECKSUM = b',"crc":'
_LENGTH = "journal/length"
SUMMARY = "summary.json"


def _segment(folder: str, number: int) -> str:
    return files.join(folder, "journal", f"{number:06d}.jsonl")


class DamagedJournal(ExperimentError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Restore it, or repeat the experiment's command, which trains what was lost.")
        self.problem = problem


class JournalReader:
    """Each pass gives the events that are new since the last. After damage, it stands at the last sound line."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.segment = 0
        self.lines_read = 0
        self.length = 0  # in events
        self.checksum = 0
        self.has_checksums = False  # release 0.1.0 wrote none

    def __iter__(self) -> Iterator[Event]:
        # Both are read before the lines, since a running command may add more in between.
        least = _recorded_length(self.folder)
        was_summarised = not self.length and files.exists(files.join(self.folder, SUMMARY))
        last = max(_segments(self.folder), default=-1)
        last += files.exists(_segment(self.folder, last + 1))  # a listing may miss a file as it is replaced
        while self.segment <= last:
            try:
                lines = files.read(_segment(self.folder, self.segment)).splitlines()
            except FileNotFoundError:
                raise self.damaged("is missing", at_line=False) from None
            for line in lines[self.lines_read :]:
                event, checksum = self._parse(line)
                yield event
                self.lines_read, self.length, self.checksum = self.lines_read + 1, self.length + 1, checksum
            if self.segment == last:
                break
            self.segment, self.lines_read = self.segment + 1, 0
        if self.length < max(least, was_summarised):
            problem = f"has {self.length:,} of its {least:,} lines; the rest are missing" if least else "is missing"
            raise DamagedJournal(f"{files.without_credentials(files.join(self.folder, 'journal'))} {problem}.")

    def damaged(self, problem: str, at_line: bool = True) -> DamagedJournal:
        place = files.without_credentials(_segment(self.folder, self.segment))
        return DamagedJournal(f"{place}{f', line {self.lines_read + 1},' if at_line else ''} {problem}.")

    def _parse(self, line: bytes) -> tuple[Event, int]:
        try:
            event = dict(json.loads(line))
        except ValueError, TypeError:
            raise self.damaged("is damaged") from None
        written = event.pop("crc", None)
        self.has_checksums = self.has_checksums or written is not None
        checksum = zlib.crc32(line[:-1] if written is None else line.rpartition(_CHECKSUM)[0], self.checksum)
        if self.has_checksums and written != checksum:
            raise self.damaged("is damaged, or a line before it is missing")
        return event, checksum


def _segments(folder: str) -> list[int]:
    names = (entry.base_name.removesuffix(".jsonl") for entry in files.listing(files.join(folder, "journal")))
    return [int(name) for name in names if name.isdecimal()]


def _recorded_length(folder: str) -> int:
    try:
        return int(files.read(files.join(folder, _LENGTH)))
    except FileNotFoundError, ValueError:
        return 0


def cut_back(to: JournalReader, aside: str) -> None:
    """Keeps the lines that have been read. The files that change are first copied to `aside`, in the folder."""
    for number in sorted((number for number in _segments(to.folder) if number >= to.segment), reverse=True):
        content = files.read(location := _segment(to.folder, number))
        files.write(_segment(files.join(to.folder, aside), number), content)
        if number == to.segment and to.lines_read:
            files.write(location, b"".join(line + b"\n" for line in content.splitlines()[: to.lines_read]))
        else:
            files.remove(location)
    for name in (_LENGTH, SUMMARY):  # both speak of the lines that are gone
        files.remove(files.join(to.folder, name))


class JournalWriter:
    def __init__(self, after: JournalReader, require_lock: Callable[[], None]) -> None:
        self.require_lock = require_lock
        self.folder = after.folder
        self.segment = after.segment + bool(after.lines_read)
        self.content = bytearray()
        self.flushed = 0
        self.rewritable_at = 0.0
        self.length, self.checksum = after.length, after.checksum

    @property
    def has_unflushed(self) -> bool:
        return len(self.content) > self.flushed

    @property
    def may_rewrite(self) -> bool:
        return time.monotonic() >= self.rewritable_at

    def append(self, event: Event) -> None:
        unclosed = json.dumps(event, separators=(",", ":")).encode()[:-1]
        self.length, self.checksum = self.length + 1, zlib.crc32(unclosed, self.checksum)
        self.content += b"%s%s%d}\n" % (unclosed, _CHECKSUM, self.checksum)

    def seal(self) -> None:
        """Records the length, by which a reader notices a lost end. Raises if a file has gone."""
        self.flush()
        if missing := set(range(self.segment)) - set(_segments(self.folder)):
            raise DamagedJournal(f"{files.without_credentials(_segment(self.folder, min(missing)))} is missing.")
        files.write(files.join(self.folder, _LENGTH), b"%d\n" % self.length, durable=False)

    def flush(self) -> None:
        if not self.has_unflushed:
            return
        self.require_lock()
        if self.flushed and not self.may_rewrite:  # the new lines can't wait, so they begin a new file
            del self.content[: self.flushed]
            self.segment, self.flushed = self.segment + 1, 0
        files.write(_segment(self.folder, self.segment), bytes(self.content))
        if is_uri(self.folder):
            self.rewritable_at = time.monotonic() + _OBJECT_REWRITE_SECONDS
        if len(self.content) > _SEGMENT_BYTES:
            self.segment += 1
            self.content.clear()
        self.flushed = len(self.content)
