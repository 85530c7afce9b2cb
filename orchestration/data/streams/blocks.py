"""Cuts files into blocks that can each be read alone."""

import codecs
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from orchestration.data import files
from orchestration.data.json_lines import LONGEST_LINE, parse_json_lines
from orchestration.data.streams import mds
from orchestration.errors import InputError, suggest

TEXT_BLOCK_BYTES = 2**22
MOST_BLOCK_BYTES = 2**31


class Block(NamedTuple):
    file: str
    nbytes: int
    rows: int | None  # unknown until text has been read
    read: Callable[[], pa.Table]
    is_running_text: bool = False  # its rows are lines, with their ends, and not documents


Columns = Sequence[str] | None  # those to read, where the file has them


def blocks_of(location: str, pattern: str | None = None, columns: Columns = None) -> list[Block]:
    """The blocks of a file, or of a folder's files in the order of their names. An MDS index gives its shards'."""
    found, seen = [], set[str]()
    for file in _data_files(location, pattern):  # a merged index lists the shards of the indexes below it again
        found += (new_blocks := [block for block in _cut(file, columns) if block.file not in seen])
        seen |= {block.file for block in new_blocks}
    for block in filter(lambda block: block.nbytes > MOST_BLOCK_BYTES, found):
        limit = f"{MOST_BLOCK_BYTES >> 30} GiB"
        raise InputError(
            f"{files.without_credentials(block.file)}: has a row group or shard of over {limit}. Write smaller ones."
        )
    return found


def _data_files(location: str, pattern: str | None) -> list[str]:
    if files.info(location).is_file:
        return [location]
    root = files.locate(location)[1].rstrip("/")
    names = [entry.path.removeprefix(root + "/") for entry in files.listing(location, recursive=True) if entry.is_file]
    names = [name for name in names if not any(part.startswith((".", "_")) for part in name.split("/"))]
    chosen = [name for name in names if not pattern or fnmatchcase(name, pattern) or name.startswith(pattern + "/")]
    shown = files.without_credentials(location)
    if not chosen:
        raise InputError(
            f"{shown}: has no files" + (f" like '{pattern}'. {suggest(pattern, names)}" if pattern else ".")
        )
    by_kind: dict[object, list[str]] = {}
    for name in chosen:
        plain = re.sub(r"\.(gz|bz2|xz|zst|zstd|lz4|zip)$", "", name, flags=re.IGNORECASE)
        # A compressed file counts, to be refused and not left out, unless it is there uncompressed too.
        if (reader := _reader(plain)) and (plain == name or plain not in chosen):
            by_kind.setdefault(reader, []).append(name)
    if len(by_kind) > 1:
        examples = " and ".join(of_kind[0] for of_kind in by_kind.values())
        raise InputError(
            f"{shown}: has files of several kinds, such as {examples}. Choose with a pattern, such as *.txt."
        )
    return [files.join(location, name) for name in next(iter(by_kind.values()), chosen[:1])]


def _reader(name: str) -> Callable[[str, Columns], list[Block]] | None:
    if os.path.basename(name) == mds.INDEX:
        return _mds
    endings = {
        _parquet: (".parquet", ".pq"),
        _arrow: (".arrow", ".feather", ".ipc"),
        _json: (".jsonl", ".ndjson"),
        _text: (".txt",),
    }
    return next((reader for reader in endings if PurePosixPath(name).suffix.lower() in endings[reader]), None)


def _cut(file: str, columns: Columns) -> list[Block]:
    if not (reader := _reader(files.name_of(file))):
        kinds = (
            "Parquet, Arrow, MDS, or .jsonl or .txt that isn't compressed, since reading has to start anywhere in it"
        )
        raise InputError(f"{files.without_credentials(file)}: can't be streamed. It should be {kinds}.")
    found = _explained(file, lambda: reader(file, columns))
    return [block._replace(read=functools.partial(_explained, block.file, block.read)) for block in found]


def _explained[T](file: str, read: Callable[[], T]) -> T:
    try:
        return read()
    except (pa.ArrowException, FileNotFoundError, ValueError, LookupError, TypeError) as error:
        problem = "is not UTF-8 text. Save it as UTF-8." if "UTF8" in str(error) else f"can't be read: {error}"
        raise InputError(files.without_credentials(f"{file}: {problem}")) from None


def _chosen(names: Sequence[str], columns: Columns) -> list[str]:
    return [name for name in names if columns is None or name in columns] or list(names)


def _parquet(file: str, columns: Columns) -> list[Block]:
    metadata = pa.parquet.read_metadata(files.open_file(file))
    names = _chosen(metadata.schema.to_arrow_schema().names, columns)

    def read(group: int) -> pa.Table:
        return pa.parquet.ParquetFile(files.open_file(file), metadata=metadata).read_row_group(group, names)

    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [
        Block(file, g.total_byte_size, g.num_rows, functools.partial(read, index)) for index, g in enumerate(groups)
    ]


def _arrow(file: str, columns: Columns) -> list[Block]:
    """The form with no footer, which Hugging Face's `datasets` writes, is a series of messages."""

    def by_index(index: int) -> pa.Table:
        batch = pa.ipc.open_file(files.open_file(file)).get_batch(index)
        return pa.table(batch).select(_chosen(batch.schema.names, columns))

    def by_offset(offset: int) -> pa.Table:
        with files.open_file(file) as opened_file:
            opened_file.seek(offset)
            batch = pa.ipc.read_record_batch(pa.ipc.read_message(opened_file), schema)
        return pa.table(batch).select(_chosen(schema.names, columns))

    source = files.open_file(file)
    if source.read(6) == b"ARROW1":
        count = pa.ipc.open_file(source).num_record_batches
        return [Block(file, source.size() // count, None, functools.partial(by_index, n)) for n in range(count)]
    source.seek(0)
    schema = pa.ipc.read_schema(pa.ipc.read_message(source))
    if any(pa.types.is_dictionary(field.type) for field in schema):
        raise ValueError("an Arrow stream with dictionary columns can't be read from the middle; save it as Parquet")
    offsets = [source.tell(), *(source.tell() for _ in pa.ipc.MessageReader.open_stream(source))]
    return [
        Block(file, end - start, None, functools.partial(by_offset, start))
        for start, end in itertools.pairwise(offsets)
    ]


def _mds(index: str, columns: Columns) -> list[Block]:
    return [
        Block(shard.location, shard.nbytes, shard.rows, shard.read)
        for shard in mds.shards_of(index, lambda names: _chosen(names, columns))
    ]


def _json(file: str, columns: Columns) -> list[Block]:
    def parse(content: bytes, is_first: bool) -> pa.Table:
        shown, line = files.without_credentials(file), 1 if is_first else None
        return parse_json_lines(content, shown, line, lambda names: _chosen(names, columns))

    return _by_lines(file, parse)


def _text(file: str, columns: Columns) -> list[Block]:
    def parse(content: bytes, _: bool) -> pa.Table:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        ends = np.flatnonzero(np.frombuffer(content, np.uint8)[:-1] == ord("\n")) + 1
        offsets = np.concatenate([[0], ends, [len(content)] if content else []]).astype(np.int32)
        lines = pa.Array.from_buffers(
            pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(content)]
        )
        return pa.table({"text": lines.cast(pa.string())})

    return [block._replace(is_running_text=True) for block in _by_lines(file, parse)]


def _by_lines(file: str, parse: Callable[[bytes, bool], pa.Table]) -> list[Block]:
    """Cuts a text file by size. A line belongs to the block in which it begins."""
    size = files.info(file).size

    def line_start(source: pa.NativeFile, offset: int) -> int:
        for place in range(offset - 1, min(size, offset + LONGEST_LINE), 2**16) if offset else ():
            if (found := source.read_at(2**16, place).find(b"\n")) >= 0:
                return place + found + 1
        if offset and size > offset + LONGEST_LINE:
            raise ValueError(f"it has a line of over {LONGEST_LINE >> 20} MiB")
        return size if offset else 0

    def read(offset: int) -> pa.Table:
        with files.open_file(file) as source:
            start, end = line_start(source, offset), line_start(source, offset + TEXT_BLOCK_BYTES)
            content = source.read_at(end - start, start) if end > start else b""
        return parse(content if offset else content.removeprefix(codecs.BOM_UTF8), not offset)

    offsets = range(0, size, TEXT_BLOCK_BYTES)
    return [
        Block(file, min(TEXT_BLOCK_BYTES, size - offset), None, functools.partial(read, offset)) for offset in offsets
    ]
