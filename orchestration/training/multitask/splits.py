"""Splits for several tasks, which may have rows in common."""

from typing import Any

from orchestration.config.values import DataSettings
from orchestration.data.datasets import Splits, as_splits
from orchestration.data.overlap import Keys, agreed, keys_of
from orchestration.data.splits import Population, watching_splits
from orchestration.errors import InputError


def split_alike(tasks: dict[str, Any], settings: DataSettings) -> tuple[dict[str, Splits], list[Population]]:
    """Where tasks have the same inputs, one's training rows would otherwise be another's validation rows."""
    splits, populations, earlier = {}, [], list[Keys]()
    for name, data in tasks.items():
        with watching_splits() as drawn:
            splits[name] = as_splits(data, settings)
        if not drawn:
            continue
        if rows := agreed(drawn[0], keys := keys_of(splits[name], drawn[0]), earlier):
            if not len(rows.train):
                raise InputError(f"The task '{name}' has only rows that earlier tasks hold out.")
            with watching_splits(rows) as drawn:
                splits[name] = as_splits(data, settings)
            keys = keys_of(splits[name], drawn[0])
        earlier.append(keys)
        populations += drawn
    return splits, populations
