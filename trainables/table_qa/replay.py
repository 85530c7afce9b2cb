"""What an actor remembers of one question: programs that gave its answer, and what has been tried."""

from collections.abc import Iterable
from typing import Self

from trainables.table_qa.cursors import Cursor

_BETWEEN_PARTS, _BETWEEN_ITEMS = b"\xfe", b"\xff"  # the limits on columns and entities keep tokens below these


class Replay:
    def __init__(self, programs: list[bytes], tried: Iterable[bytes] = ()) -> None:
        self.programs, self._tried = programs, list(tried)
        self._closed: dict[bytes, int] = {}  # for a path of decisions, the next ones with nothing left to try
        for path in self._tried:
            self._closed[path[:-1]] = self._closed.get(path[:-1], 0) | 1 << path[-1]

    @classmethod
    def unpacked(cls, entry: bytes) -> Self:
        return cls(*(part.split(_BETWEEN_ITEMS) if part else [] for part in entry.split(_BETWEEN_PARTS)))

    def packed(self) -> bytes:
        return _BETWEEN_PARTS.join(map(_BETWEEN_ITEMS.join, (self.programs, self._tried)))

    def untried(self, cursor: Cursor) -> int:
        return cursor.choices & ~self._closed.get(cursor.path, 0)

    def add(self, cursor: Cursor) -> bool:
        """Takes in a finished program or a dead end, and says whether it is a right program that wasn't here."""
        is_new = cursor.program not in self.programs and cursor.is_right
        if is_new and cursor.program:
            self.programs.append(cursor.program)
        closed = None
        while (parent := cursor.parent) and self.untried(parent) >> cursor.path[-1] & 1:
            self._closed[parent.path] = self._closed.get(parent.path, 0) | 1 << cursor.path[-1]
            closed, cursor = cursor.path, parent
            if self.untried(parent):
                break
        self._tried += [closed] if closed else []
        return is_new
