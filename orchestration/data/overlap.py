"""Keeps a row that several sources or tasks have in one split: the one that it got where it first appeared."""

from collections.abc import Sequence

import numpy as np
import torch

from orchestration.data.columns import Columns
from orchestration.data.datasets import Splits
from orchestration.data.row_hashes import Hashes, among, hash_rows
from orchestration.data.splits import Population, SplitRows

Keys = dict[str, Hashes]  # by split, a hash for each row
_NAMES = np.array(SplitRows._fields)


def keys_of(splits: Splits, population: Population | None) -> Keys:
    """A key for each row of each split: its subject, or else its inputs, or else contents that tell rows apart."""
    if population and population.names is not None:
        keys = hash_rows(population.size, [list(map(str, population.names.tolist()))])
    elif isinstance(splits.train, Columns) or not population or population.hashes is None:
        return input_keys(splits)
    elif 2 * len(np.unique(keys := population.hashes)) <= population.size:
        return {}
    return {name: keys[rows] for name, rows in population.rows._asdict().items()}


def input_keys(splits: Splits) -> Keys:
    """A key for each row's inputs. The label is left out, since each task may have its own."""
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
    """The share of one source's held-out rows that the other source trains on, and it does not."""
    if split not in holder or not other:
        return 0.0
    return float((among(holder[split], other["train"]) & ~among(holder[split], holder["train"])).mean())


def agreed(population: Population, keys: Keys, earlier: Sequence[Keys]) -> SplitRows | None:
    """The population's rows, each in the split that it has had before. None if they are there already.

    A row that repeats across earlier splits says nothing. One whose split isn't drawn here is left out.
    """
    if not earlier:
        return None
    rows, none = population.rows._asdict(), np.arange(0)
    fixed = [name for name in ("val", "test") if population.given and len(getattr(population.given, name))]
    drawn = [
        name
        for name, split_rows in rows.items()
        if name not in fixed and 0 < len(split_rows) == len(keys.get(name, none))
    ]
    seen = [np.concatenate([keys_before.get(name, none) for keys_before in earlier]) for name in rows]
    places = {}
    for name in drawn:
        is_in = np.stack([among(keys[name], hashes) for hashes in seen])
        places[name] = np.where(is_in.sum(0) == 1, _NAMES[is_in.argmax(0)], name)
    if all((split_places == name).all() for name, split_places in places.items()):
        return None
    moved = {name: np.sort(np.concatenate([rows[old][places[old] == name] for old in drawn])) for name in drawn}
    return SplitRows(**rows | moved)


def _hashed(rows: Columns, places: list[int]) -> Hashes:
    return hash_rows(len(rows), (rows.columns[place] for place in places if place < len(rows.columns)))
