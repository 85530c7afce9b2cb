"""A sharded model's checkpoint: one small file, and beside it a file for each rank with its rows of every tensor."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestration.data import files

Path = tuple[Any, ...]  # the keys that lead to a tensor in the state


def rows_of_rank(rows: int, rank: int, ranks: int) -> range:
    """As FSDP divides them."""
    each = -(-rows // ranks)
    return range(min(rows, rank * each), min(rows, (rank + 1) * each))


def split(state: dict[str, Any], names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state without its sharded tensors, and this rank's shard. `names` are the files of all the shards."""
    from torch.distributed.tensor import DTensor

    shard: dict[str, dict[Path, Tensor]] = {"model": {}, "optimizers": {}}
    rows: dict[Path, int] = {}

    def without_sharded(part: Any, path: Path) -> Any:
        rest = copy.copy(part)
        for key, value in part.items():
            if isinstance(value, DTensor):
                rows[*path, key], shard[path[0]][*path, key] = len(value), rest.pop(key).to_local()
            elif isinstance(value, dict):
                rest[key] = without_sharded(value, (*path, key))
        return rest

    rest = {key: without_sharded(state[key], (key,)) for key in shard}
    return state | rest | {"shards": {"files": names, "rows": rows}}, shard


def joined(state: dict[str, Any], location: str, read: Callable[[str], Any], rank: int, ranks: int) -> dict[str, Any]:
    """The state with the rows that one of `ranks` ranks holds. It reads only the shards that have some of them."""
    shards = state.pop("shards")
    names, rows = shards["files"], {path: count for path, count in shards["rows"].items() if path[0] in state}
    for writer, name in enumerate(names):
        overlaps = {}
        for path, count in rows.items():
            wanted, held = rows_of_rank(count, rank, ranks), rows_of_rank(count, writer, len(names))
            overlaps[path] = wanted, held, max(wanted.start, held.start), min(wanted.stop, held.stop)
        # A tensor of which the rank has no row still needs its shape, which any shard gives.
        if writer != rank * len(names) // ranks and all(start >= stop for *_, start, stop in overlaps.values()):
            continue
        shard = read(files.join(files.parent(location), files.name_of(name)))
        for path, (wanted, held, start, stop) in overlaps.items():
            holder, saved = functools.reduce(operator.getitem, path[:-1], state), shard[path[0]].pop(path)
            if wanted == held:
                holder[path[-1]] = saved
                continue
            if path[-1] not in holder:
                holder[path[-1]] = torch.empty(len(wanted), *saved.shape[1:], dtype=saved.dtype)
            if start < stop:
                holder[path[-1]][start - wanted.start : stop - wanted.start] = saved[
                    start - held.start : stop - held.start
                ]
    return state
