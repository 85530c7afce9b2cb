"""A data set of blocks, of which only a window is in memory. Any row can still be found, so a resume seeks."""

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from orchestration.config.values import DataSettings, Fold
from orchestration.data import files
from orchestration.data.columns import Batched, Columns, as_columns, gathered
from orchestration.data.fingerprints import cache_folder, digest, fingerprint
from orchestration.data.order import Epoch, derive_seed
from orchestration.data.streams.blocks import Block, blocks_of
from orchestration.data.streams.mds import INDEX
from orchestration.errors import InputError, SettingError

WINDOW_BYTES = 2**27
_FEWEST_IN_A_WINDOW = 4
_LEAST_HELD_OUT = 0.02  # of a block; or a small share would have to read every block


Cuts = dict[tuple[str, int], list[int]]  # by a block's name and size: its end, and where test and validation start
_cuts: ContextVar[Cuts] = ContextVar("cuts")


@contextmanager
def keeping_cuts(earlier: Cuts) -> Iterator[Cuts]:
    """Inside, a block that was split before is split in the same places. Gives those cuts and the new ones."""
    token = _cuts.set(cuts := dict(earlier))
    try:
        yield cuts
    finally:
        _cuts.reset(token)


class Stream(Batched):
    def __init__(
        self, sizes: Sequence[int], load: Callable[[int], Columns], window: int, contents: str, names: Sequence[str]
    ) -> None:
        self.names = names  # of the blocks, the same in any stream that has them
        self.sizes = np.array(sizes, np.int64)
        self.starts = np.concatenate([[0], self.sizes.cumsum()])
        self.load = load
        self.window = window  # how many blocks are shuffled together
        self.contents = contents  # a digest of the files
        self.block = functools.lru_cache(window + 1)(load)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, row: int) -> Any:
        index = int(np.searchsorted(self.starts, row, "right")) - 1
        return self.block(index)[row - int(self.starts[index])]

    def take(self, rows: torch.Tensor) -> Any:
        starts = torch.from_numpy(self.starts)
        return gathered(
            rows,
            torch.searchsorted(starts, rows, right=True) - 1,
            lambda index, block_rows: self.block(index).take(block_rows - starts[index]),
        )

    def map(self, change: Callable[[Columns], Any], rows: Callable[[int], int] = int) -> Stream:
        """Changes each block as it is read. `rows` says how many rows a block of so many will have."""
        sizes = [rows(size) for size in self.sizes.tolist()]
        return Stream(
            sizes,
            lambda index: _checked(change(self.load(index)), sizes[index]),
            self.window,
            self.contents,
            self.names,
        )

    def split(self, settings: DataSettings) -> dict[str, Stream]:
        """Holds out the ends of blocks, so that neighbouring rows seldom land in different splits."""
        ends, bounds = self.sizes, [self.sizes]
        for name in ("test", "val"):
            if isinstance(share := getattr(settings, name), Fold):
                raise SettingError("replicates", "can't make folds of streamed data. Use seeds.")
            if isinstance(share, float) and share:
                order = np.random.RandomState(derive_seed(name, settings.split_seed)).permutation(len(ends))
                offered = np.minimum(ends, np.ceil(self.sizes * max(share, _LEAST_HELD_OUT))).astype(np.int64)[order]
                taken = np.diff(np.minimum(offered.cumsum(), max(1, round(share * len(self)))), prepend=0)[
                    order.argsort()
                ]
                ends = ends - taken
            bounds.append(ends)
        earlier = _cuts.get({})
        ranges = zip(self.names, np.stack(bounds, 1).tolist(), strict=True)
        last, test, val = np.array([earlier.setdefault((name, cuts[0]), cuts) for name, cuts in ranges]).T
        spans = {"test": (test, last), "val": (val, test)}
        drawn = [name for name in spans if isinstance(share := getattr(settings, name), float) and share]
        return {"train": self._between(0 * val, val)} | {name: self._between(*spans[name]) for name in drawn}

    def epoch(self, seed: int) -> Epoch:
        """The blocks in a random order, and within each window of them, the rows."""
        blocks = np.random.RandomState(seed).permutation(np.flatnonzero(self.sizes))
        windows = np.array_split(blocks, math.ceil(len(blocks) / self.window))
        bounds = np.cumsum([0, *(self.sizes[window_blocks].sum() for window_blocks in windows)])

        @functools.lru_cache(1)
        def shuffled(index: int) -> torch.Tensor:
            rows = np.concatenate([np.arange(*self.starts[block : block + 2]) for block in windows[index]])
            return torch.from_numpy(np.random.RandomState(derive_seed(seed, index)).permutation(rows))

        def between(first: int, last: int) -> torch.Tensor:
            touched = range(np.searchsorted(bounds, first, "right") - 1, np.searchsorted(bounds, last))
            return torch.cat([shuffled(n)[max(0, first - bounds[n]) : last - bounds[n]] for n in touched])

        return between

    def _between(self, firsts: np.ndarray, lasts: np.ndarray) -> Stream:
        kept = np.flatnonzero(lasts > firsts)

        def load(index: int) -> Columns:
            block = kept[index]
            return self.load(int(block)).between(int(firsts[block]), int(lasts[block]))

        return Stream(
            (lasts - firsts)[kept].tolist(),
            load,
            self.window,
            self.contents,
            [f"{self.names[n]} {firsts[n]}" for n in kept.tolist()],
        )


def stream(
    location: str | os.PathLike[str],
    pattern: str | None = None,
    columns: Sequence[str] | None = None,
    convert: Callable[[Any, Block], Any] | None = None,
    version: str = "",
    without: Sequence[str] = (),
) -> Stream:
    """Parquet, Arrow, JSON Lines, text or MDS, from a file or from a folder's files that match the pattern.

    `convert(table, block)` turns a block's rows into a table or a TensorDataset, of any length. The lengths are
    counted once and remembered under `version`, so change that when the conversion changes.
    `without` names files or folders to leave out, such as those that are held out.
    """
    left_out = tuple(place.rstrip("/").removesuffix(f"/{INDEX}") + "/" for place in without)
    blocks = [
        block for block in blocks_of(os.fspath(location), pattern, columns) if not f"{block.file}/".startswith(left_out)
    ]
    fingerprints = {file: fingerprint(file) for file in dict.fromkeys(block.file for block in blocks)}
    contents, places = digest(list(fingerprints.values())), {file: itertools.count() for file in fingerprints}
    names = [f"{fingerprints[block.file]} {next(places[block.file])}" for block in blocks]

    def read(index: int) -> Any:
        table = blocks[index].read()
        return convert(table, blocks[index]) if convert and table.num_rows else table

    sizes = [block.rows for block in blocks]
    if convert or None in sizes:
        memo = (
            cache_folder() / f"blocks-{digest([contents, columns, version, bool(convert), [b.nbytes for b in blocks]])}"
        )
        is_remembered = bool(version or not convert)
        if is_remembered and memo.is_file():
            sizes = json.loads(memo.read_bytes())
        else:
            with ThreadPoolExecutor(2) as pool:
                sizes = list(pool.map(lambda index: len(read(index)), range(len(blocks))))
            if is_remembered:
                files.write(str(memo), json.dumps(sizes).encode(), durable=False)
    counts = [size or 0 for size in sizes]
    if not any(counts):
        raise InputError(
            f"{files.without_credentials(os.fspath(location))}: has no rows{' but those held out' if without else ''}."
        )
    window = max(_FEWEST_IN_A_WINDOW, WINDOW_BYTES * len(blocks) // max(1, sum(block.nbytes for block in blocks)))
    return Stream(counts, lambda index: _checked(read(index), counts[index]), window, contents, names)


def _checked(block: Any, rows: int) -> Columns:
    if (columns := as_columns(block)) is None:
        raise InputError(f"A stream's block should become a table or a TensorDataset, not a {type(block).__name__}.")
    if len(columns) != rows:
        raise InputError(f"A stream's block has {len(columns)} rows, and had {rows} when counted. Change its version.")
    return columns
