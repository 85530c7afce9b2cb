"""What shows that a data set is the same as before: all of its items, or else what it holds and reads."""

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestration.data import opened
from orchestration.data.batches import Collate, Fetcher
from orchestration.data.columns import Columns
from orchestration.data.datasets import Splits
from orchestration.data.fingerprints import digest, fingerprint_files
from orchestration.data.object_digests import ObjectDigest
from orchestration.data.order import Draw
from orchestration.data.samples import sampled_rows
from orchestration.data.streams.sequential import Sequential
from orchestration.data.streams.stream import Stream

SECONDS_FOR_ALL_ITEMS = 2.0
_PIECE = 16
_MOST_NAMED_ONE_BY_ONE = 16


class DataEvidence:
    """Digests of a data set. Make this before any item is fetched, since fetching may change the data set."""

    def __init__(self, splits: Splits, collate: Collate | None) -> None:
        # Columns and streams are hashed whole elsewhere, but `collate` may turn a column's rows into files' contents.
        known = Stream if collate else Columns | Stream
        self.datasets = [dataset for dataset in splits.present().values() if not isinstance(dataset, known)]
        self.collate = collate or list
        self.digested = ObjectDigest(
            [dataset.source if isinstance(dataset, Sequential) else dataset for dataset in self.datasets]
        )
        self._all_items: str | None = None
        self.is_random = False  # its items depend on a seed

    def sample(self) -> None:
        with opened.watching() as self.fetching:
            first, second = (self._digest(whole=False) for _ in range(2))
        self.sampled = first if first == second else None

    def all_items(self, seconds: float = math.inf) -> str | None:
        """A digest of every item. None if items don't repeat, have no end, or take too long to fetch."""
        if (
            not self._all_items
            and self.sampled
            and not any(isinstance(dataset, Sequential) for dataset in self.datasets)
        ):
            self._all_items = self._digest(whole=True, seconds=seconds)
        return self._all_items

    @cached_property
    def held(self) -> str:
        """A digest of the data set's arrays and lists, and of the files that it lists."""
        listed = self._listed if len(self._listed) > _MOST_NAMED_ONE_BY_ONE else []
        arrays = self.digested.bulk if self.sampled else self.digested.whole
        return digest([arrays, self.sampled, fingerprint_files(listed)])

    @cached_property
    def _listed(self) -> list[str]:
        return list(filter(opened.is_an_input, self.digested.paths))

    def places(self, storage: str) -> set[str]:
        """The further files, and patterns for files, that items are read from."""
        read = self.fetching.inputs()
        places = opened.widened_to_patterns(read - set(self._listed))
        if len(self._listed) > _MOST_NAMED_ONE_BY_ONE:
            return places
        # Compiled code reads unseen, so a folder that the data set names stands for what it reads.
        folders = [] if read or self._listed else filter(os.path.isdir, self.digested.paths)
        elsewhere = (Path.cwd(), Path(storage))
        return places | {
            *self._listed,
            *(folder for folder in folders if not any(one.is_relative_to(folder) for one in elsewhere)),
        }

    def _digest(self, whole: bool, seconds: float = math.inf) -> str | None:
        running, began, done = hashlib.sha256(), time.perf_counter(), 0
        total = sum(map(len, self.datasets)) if whole else 0
        # An item that can't be fetched is for the trial that meets it to report.
        with _repeatably() as seeds, suppress(Exception):
            for dataset in self.datasets:
                fetcher = Fetcher(dataset, self.collate)
                rows = torch.arange(len(dataset)) if whole else sampled_rows(dataset, len(dataset))
                for number, piece in enumerate(_pieces(rows)):
                    items = ObjectDigest(fetcher.fetch(Draw(piece, number * _PIECE)))
                    named = list(filter(opened.is_an_input, items.paths))  # for collate() to read, say
                    running.update(f"{items.whole} {named and fingerprint_files(named)}".encode())
                    done, taken = done + len(piece), time.perf_counter() - began
                    if taken > seconds / 20 and taken / done * total > seconds:
                        return None
                self.is_random |= bool(fetcher.in_use or seeds)
            return running.hexdigest()
        return None


def _pieces(rows: torch.Tensor) -> Iterator[torch.Tensor]:
    return (rows[start : start + _PIECE] for start in range(0, len(rows), _PIECE))


@contextmanager
def _repeatably() -> Iterator[list[int]]:
    """Inside, there is one thread and `np.random.default_rng()` is seeded, so items come out alike anywhere."""
    module: Any = np.random.bit_generator
    usual, threads = module.randbits, torch.get_num_threads()
    seeds: list[int] = []

    def next_seed(bits: int) -> int:
        seeds.append(len(seeds))
        return seeds[-1]

    torch.set_num_threads(1)
    module.randbits = next_seed
    try:
        yield seeds
    finally:
        module.randbits = usual
        torch.set_num_threads(threads)
