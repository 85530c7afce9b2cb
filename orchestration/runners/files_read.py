"""The files that a worker's trials read, so that a later command can tell whether they have changed."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from orchestration.config.source import Source
from orchestration.data import files, opened

_MOST_NAMED_ONE_BY_ONE = 200


class FilesRead:
    def __init__(self, source: Source, folder: str, known: Iterable[str] = ()) -> None:
        self.source = source
        self.opened = opened.Opened()
        self.storage = files.parent(files.parent(folder))
        results = files.parent(folder) if Path(source.base).is_relative_to(self.storage) else self.storage
        self.known = {*known, *source.originals.values(), results}

    def watching(self) -> AbstractContextManager[Any]:
        self.opened.thread = threading.get_ident()
        return opened.watching(self.opened)

    def take(self) -> dict[str, str]:
        """The digests of those that are new since the last call."""
        if not (self.opened.read or self.opened.named):
            return {}
        with opened.unwatched():
            new = opened.outside(self.known, self.opened.inputs())
            self.known |= new
            self.opened.read, self.opened.named = set(), set()
            places = opened.widened_to_patterns(new) if len(new) > _MOST_NAMED_ONE_BY_ONE else new
            return opened.digests_of(places, self.source.base, self.storage)
