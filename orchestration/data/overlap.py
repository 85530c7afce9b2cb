"""Keeps a row that several sources or tasks have in one split: the one that it got where it first appeared."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from orchestration.data.columns import Columns
from orchestration.data.datasets import Splits
from orchestration.data.splits import Indices, Population, SplitRows

Keys = dict[str, Indices]  # by split, a hash for each row; they hold within one process
_NAMES = np.array(SplitRows._fields)


def keys_of(splits: Splits, population: Population | None) -> Keys:
    """A row is known by its subject, or else by its inputs."""
    if population and population.names is not None:
        named = np.fromiter((hash(str(name)) for name in population.names.tolist()), np.int64)
        return {name: named[rows] for name, rows in population.rows._asdict().items()}
    return input_keys(splits)


def input_keys(splits: Splits) -> Keys:
    """Without the label, which may be each task's own: the column that holds `labels`, or else the last."""
    if not isinstance(train := splits.train, Columns):
        return {}
    places, labels = range(len(train.columns)), splits.labels
    numbers = (n for n in places if torch.is_tensor(train.columns[n]) and train.columns[n].numel() == len(train))
    label = next(
        (n for n in numbers if labels is not None and (train.columns[n].flatten() == labels).all()), places[-1]
    )
    inputs = sorted(set(places) - {label} or places, key=train.names.__getitem__ if train.names else None)
    return {name: _hashed(rows, inputs) for name, rows in splits.present().items() if isinstance(rows, Columns)}


def share_trained_on(holder: Keys, split: str, other: Keys) -> float:
    """Of one source's held-out rows, those that only the other trains on."""
    if split not in holder or not other:
        return 0.0
    return float((_among(holder[split], other["train"]) & ~_among(holder[split], holder["train"])).mean())


def agreed(population: Population, keys: Keys, earlier: Sequence[Keys]) -> SplitRows | None:
    """The population's rows, each in the split that it has had before. None if they are there already.

    A row that repeats across earlier splits says nothing. One whose split isn't drawn here is left out.
    """
    if not earlier:
        return None
    rows, none = population.rows._asdict(), np.arange(0)
    fixed = [name for name in ("val", "test") if population.given and len(getattr(population.given, name))]
    drawn = [name for name, own in rows.items() if name not in fixed and 0 < len(own) == len(keys.get(name, none))]
    seen = [np.concatenate([own.get(name, none) for own in earlier]) for name in rows]
    places = {}
    for name in drawn:
        is_in = np.stack([_among(keys[name], own) for own in seen])
        places[name] = np.where(is_in.sum(0) == 1, _NAMES[is_in.argmax(0)], name)
    if all((own == name).all() for name, own in places.items()):
        return None
    moved = {name: np.sort(np.concatenate([rows[old][places[old] == name] for old in drawn])) for name in drawn}
    return SplitRows(**rows | moved)


def _among(few: Indices, many: Indices) -> np.ndarray:
    """Scans `many` without sorting it, since it grows with every task."""
    return np.isin(few, pc.filter(many, pc.is_in(many, pa.array(few))).to_numpy())


def _hashed(rows: Columns, places: list[int]) -> Indices:
    parts = [
        map(bytes, column.cpu().reshape(len(rows), -1).contiguous().view(torch.uint8).numpy())
        if torch.is_tensor(column)
        else map(repr, column.to_pylist())
        for column in (rows.columns[place] for place in places if place < len(rows.columns))
        if column.nbytes
    ]
    return np.fromiter(map(hash, zip(*parts, strict=True)), np.int64)
