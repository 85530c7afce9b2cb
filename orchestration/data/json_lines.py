"""JSON Lines: an object on each line."""

import codecs
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from orchestration.errors import InputError

LONGEST_LINE = 2**28
_BLOCK_BYTES = 2**23
_SAFE_DEPTH = 1000  # Arrow's parser crashes the process on deep nesting

Choose = Callable[[Sequence[str]], list[str]]


def read_json_lines(stream: pa.NativeFile, shown: str) -> Iterator[pa.Table]:
    """In pieces that each have types of their own, since a column's first fraction or value may come late."""
    rest, line = b"", 1
    while block := stream.read(_BLOCK_BYTES):
        content, end, rest = (rest + block).rpartition(b"\n")
        if len(rest) > LONGEST_LINE:
            raise InputError(f"{shown}: has a line of over {LONGEST_LINE >> 20} MiB.")
        yield parse_json_lines(content + end, shown, line)
        line += content.count(b"\n") + len(end)
    yield parse_json_lines(rest, shown, line)


def parse_json_lines(content: bytes, shown: str, first_line: int | None, choose: Choose = list) -> pa.Table:
    """`choose` picks the columns. What the others hold doesn't matter."""
    if not (content := content.removeprefix(codecs.BOM_UTF8)).strip():
        return pa.table({})
    # Arrow's errors name neither the line nor the cause, and may be about a column that nobody asked for.
    with contextlib.suppress(pa.ArrowInvalid):
        if _most_brackets_in_a_line(content) < _SAFE_DEPTH:
            options = pa.json.ReadOptions(block_size=len(content), use_threads=False)
            table = pa.json.read_json(pa.BufferReader(content), options)
            table = table.select(choose(table.column_names))
            table.validate(full=True)  # the parser lets other encodings through
            return table
    records = list(_records(content, shown, first_line))
    columns = {}
    for name in choose(list({name: None for record in records for name in record})):
        values = [record.get(name) for record in records]
        try:
            columns[name] = pa.array(values)
        except pa.ArrowException, OverflowError, UnicodeError:
            kinds = {type(value): json.dumps(value)[:40] for value in values if value is not None}
            problem = f"has values that don't fit one type, such as {' and '.join(kinds.values())}"
            raise InputError(
                f"{shown}, key '{name}': {problem}. Write all alike, and null where one is missing."
            ) from None
    return pa.table(columns)


def _most_brackets_in_a_line(content: bytes) -> int:
    codes = np.frombuffer(content, np.uint8)
    brackets = np.flatnonzero((codes == ord("[")) | (codes == ord("{")))
    return int(np.bincount(np.flatnonzero(codes == ord("\n")).searchsorted(brackets)).max(initial=0))


def _records(content: bytes, shown: str, first_line: int | None) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(content.splitlines(), first_line or 1):
        if not line.strip():
            continue
        where = f"{shown}, line {number}" if first_line else f"{shown}, the line {line[:60].decode(errors='replace')!r}"
        if line.lstrip().startswith(b"["):
            raise InputError(f"{where}: begins a JSON array. Write JSON Lines: one object on each line.")
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError(f"{where}: is not UTF-8 text. Save the file as UTF-8.") from None
        except RecursionError:
            raise InputError(f"{where}: is nested too deeply; the limit is about {_SAFE_DEPTH:,} levels.") from None
        except ValueError as error:
            cause = f"{error.msg}, at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{where}: is not valid JSON: {cause}. Each line should be one whole object.") from None
        if not isinstance(record, dict):
            raise InputError(f'{where}: should be an object, such as {{"text": "..."}}.')
        yield record
