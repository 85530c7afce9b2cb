"""Shards in the MDS format of MosaicML's streaming library."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orchestration.data import files

INDEX = "index.json"
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_ARRAY_TYPES = {
    8: "u1",
    9: "i1",
    16: "u2",
    17: "i2",
    18: "f2",
    32: "u4",
    33: "i4",
    34: "f4",
    64: "u8",
    65: "i8",
    66: "f8",
}
_NUMBERS = {"int": "int64"} | {np.dtype(code).name: np.dtype(code).name for code in _ARRAY_TYPES.values()}
_SIMPLE: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["str", "json", "str_decimal"], bytes.decode),
    **dict.fromkeys(["bytes", "jpeg", "png"], bytes),
    "str_int": int,
    "str_float": float,
}


@dataclass(frozen=True)
class Shard:
    location: str
    entry: dict[str, Any]  # in the index
    codec: str | None
    decoders: dict[str, Callable[[bytes], Any]]

    @property
    def nbytes(self) -> int:
        return int(self.entry["raw_data"]["bytes"])

    @property
    def rows(self) -> int:
        return int(self.entry["samples"])

    def read(self) -> pa.Table:
        content = files.read(self.location)
        if self.codec:
            try:
                content = pa.decompress(content, self.nbytes, self.codec, asbytes=True)
            except OSError as error:
                raise ValueError(error) from None
        hashes = {name: wanted for name, wanted in self.entry["raw_data"]["hashes"].items() if hasattr(hashlib, name)}
        is_sound = all(hashlib.new(name, content).hexdigest() == hashes[name] for name in itertools.islice(hashes, 1))
        if len(content) != self.nbytes or not is_sound:
            raise ValueError(f"its size or its hash isn't the one in {INDEX}")
        columns: dict[str, list[Any]] = {name: [] for name in self.decoders}
        for name, cell in self._cells(content):
            if name in columns:
                columns[name].append(self.decoders[name](cell))
        return pa.table(columns)

    def _cells(self, content: bytes) -> Iterator[tuple[str, bytes]]:
        """A sample is the lengths of its columns of varying size, and then every value."""
        names, fixed = self.entry["column_names"], self.entry["column_sizes"]
        varying = fixed.count(None)
        for place in np.frombuffer(content, "<u4", self.rows, offset=4).tolist():
            lengths = iter(np.frombuffer(content, "<u4", varying, place).tolist())
            place += 4 * varying
            for name, size in zip(names, fixed, strict=True):
                yield name, content[place : (place := place + (next(lengths) if size is None else size))]


def shards_of(index: str, choose: Callable[[list[str]], list[str]]) -> Iterator[Shard]:
    """`choose` picks the columns to decode."""
    listed = json.loads(files.read(index))
    if not isinstance(listed, dict) or listed.get("version") != 2:
        raise ValueError("it isn't an MDS index of version 2")
    for entry in listed["shards"]:
        if entry["format"] != "mds":
            raise ValueError(f"its shards are {entry['format']}, and not mds")
        names = [part["basename"] for part in (entry["raw_data"], entry["zip_data"]) if part]
        if any(name.startswith("/") or ".." in name.split("/") for name in names):
            raise ValueError("it names a shard outside its folder")
        places = [files.join(files.parent(index), name) for name in names]
        if not (found := next(filter(files.exists, places), None)):
            raise ValueError(f"its shard {names[-1]} is missing")
        encodings = dict(zip(entry["column_names"], entry["column_encodings"], strict=True))
        decoders = {name: _decoder(name, encodings[name]) for name in choose(entry["column_names"])}
        yield Shard(
            found, entry, None if found == places[0] else _CODECS[entry["compression"].partition(":")[0]], decoders
        )


def _decoder(column: str, encoding: str) -> Callable[[bytes], Any]:
    kind, dtype, shape = [*encoding.split(":"), "", ""][:3]
    if kind in _NUMBERS:
        return lambda cell: np.frombuffer(cell, _NUMBERS[kind])[0]
    if kind == "ndarray":
        return lambda cell: _array(cell, dtype, [int(size) for size in shape.split(",") if size])
    if kind == "pkl":
        raise ValueError(f"its column '{column}' is pickled, and reading that could run any code. Write it as json")
    if kind not in _SIMPLE:
        raise ValueError(f"its column '{column}' has the encoding {encoding}, which isn't supported")
    return _SIMPLE[kind]


def _array(cell: bytes, dtype: str, shape: list[int]) -> Any:
    """What the encoding leaves open comes first: a byte for the type, then the rank and the shape."""
    place = 0
    if not dtype:
        dtype, place = _ARRAY_TYPES[cell[0]], 1
    if not shape:
        rank, width = cell[place] >> 2, 2 ** (cell[place] & 3)
        shape = np.frombuffer(cell, f"<u{width}", rank, place + 1).tolist()
        place += 1 + rank * width
    values = np.frombuffer(cell, dtype, offset=place).reshape(shape)
    return values if values.ndim == 1 else values.tolist()
