"""What a trainable's `data` may return, brought into one form."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from orchestration.config.values import DataSettings
from orchestration.data.attributes import contents_of
from orchestration.data.columns import Columns, as_columns
from orchestration.data.imbalance import ClassWeights
from orchestration.data.order import Shuffler
from orchestration.data.splits import note_as_trained_on, refitting, split_rows
from orchestration.data.streams.sequential import Sequential
from orchestration.data.streams.stream import Stream
from orchestration.errors import InputError, SettingError

_MOST_LISTED = 1_000_000


@dataclass(frozen=True)
class Splits:
    """Data sets or tables for each split, and plain facts about them.

    `info` is for sizing the model and for later use, such as class names or fitted preprocessing. It is saved
    in every checkpoint, so it holds only numbers, text, lists, dicts and tensors.
    """

    train: Any
    val: Any = None
    test: Any = None
    info: dict[str, Any] = field(default_factory=dict)
    description: str = ""  # for `orchestrate check` to print
    contents: str = ""  # a digest of files that the settings lead to but don't name, such as a manifest's images
    tokens_per_sample: int | None = None  # for durations in tokens, and tokens per second
    labels: Any = None  # a class number for each row of `train`: stratifies the splits, and gives the class weights
    groups: Any = None  # a subject for each row of `train`: no subject ends up in two splits
    categories: Any = None  # a name for each row of `train`, for `actors.psi`
    class_weights: ClassWeights | None = None  # give these if they aren't by row, and balance the sampling yourself
    loss_weights: torch.Tensor | None = None  # set by us under `data.weighted_loss`: each class's penalty

    def present(self) -> dict[str, Any]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: dataset for name, dataset in named.items() if dataset is not None}


@dataclass(frozen=True)
class Tasks:
    """What `data()` returns for multitask training: a data set, a table or Splits for each task, by its name."""

    tasks: Mapping[str, Any]
    info: dict[str, Any] = field(default_factory=dict)  # for `model()`; `head()` gets its task's own


def as_splits(returned: Any, settings: DataSettings) -> Splits:
    """Splits that the trainable didn't make are carved from its training data, by the shares in `data:`."""
    given = returned if isinstance(returned, Splits) else Splits(returned)
    datasets = {name: as_dataset(name, dataset) for name, dataset in given.present().items()}
    if "train" not in datasets or not len(datasets["train"]):
        raise InputError("The trainable's data() returned no training data.")
    for name in {"val", "test"} - set(datasets):
        if isinstance(getattr(settings, name), str):
            fix = f"Read it in data(), and return Splits(train, {name}=...)."
            raise SettingError(f"data.{name}", f"is a file, which the trainable didn't read. {fix}")
    not_drawn = [*(name for name in datasets if name != "train"), *(["val"] if refitting.get() else [])]
    wanted = settings.model_copy(update=dict.fromkeys(not_drawn, 0.0))
    labels = _as_labels(given.labels, len(datasets["train"]))
    categories = _as_categories(given.categories, len(datasets["train"]))
    classes = 0 if labels is None else max(int(labels.max()) + 1, len(given.info.get("classes", ())))
    contents = given.contents or "".join(
        dataset.contents for dataset in datasets.values() if isinstance(dataset, Stream)
    )
    if isinstance(datasets["train"], Stream):
        datasets |= datasets["train"].split(wanted)
    elif ("val" not in datasets or wanted.test) and not isinstance(datasets["train"], Sequential):
        whole = datasets["train"]
        carved = split_rows(len(whole), wanted, labels, given.groups, contents=contents_of(whole))
        labels = None if labels is None else labels[carved.train]
        categories = None if categories is None else categories[carved.train]
        for name, rows in carved._asdict().items():
            if len(rows) not in (0, len(whole)):
                datasets[name] = whole.subset(rows) if isinstance(whole, Columns) else Subset(whole, rows.tolist())
    filled: dict[str, Any] = {name: dataset if len(dataset) else None for name, dataset in datasets.items()}
    weights = given.class_weights or (None if labels is None else ClassWeights.of_rows(labels, classes))
    for switch in ("weighted_loss", "balanced_sampling"):
        if getattr(settings, switch) and not weights:
            fix = "In a trainable of your own, return Splits(train, labels=...)."
            raise SettingError(f"data.{switch}", f"needs classes, and this data has none. {fix}")
    if refitting.get() and filled.get("val") is not None:
        if settings.balanced_sampling or isinstance(filled["train"], Stream | Sequential):
            kind = "a balanced sampling" if settings.balanced_sampling else "streamed training data"
            raise SettingError("refit", f"can't add separate validation data to {kind}. Make data.val a share.")
        note_as_trained_on(len(filled["val"]), contents_of(filled["val"]))
        filled |= {"train": _concatenated(filled["train"], filled["val"]), "val": None}
        labels = categories = None
    penalty = weights.penalty.float() if weights and settings.weighted_loss else None
    by_row: dict[str, Any] = {"labels": labels, "groups": None, "categories": categories}
    return replace(given, **filled, **by_row, contents=contents, class_weights=weights, loss_weights=penalty)


def _concatenated(first: Any, second: Any) -> Any:
    if isinstance(first, Columns) and isinstance(second, Columns) and first.names == second.names:
        pairs = list(zip(first.columns, second.columns, strict=False))
        if all(torch.is_tensor(one) and one.shape[1:] == other.shape[1:] for one, other in pairs):
            return Columns(list(map(torch.cat, pairs)), first.names)
    return ConcatDataset([first, second])


def shuffler_of(dataset: Any) -> Shuffler | None:
    return dataset if isinstance(dataset, Stream | Sequential) else None


def _as_labels(labels: Any, rows: int) -> torch.Tensor | None:
    if labels is None:
        return None
    numbers = np.asarray(labels)
    if numbers.shape != (rows,) or numbers.dtype.kind not in "iub" or numbers.min() < 0:
        raise InputError(f"Splits.labels should be a class number, from 0, for each of the {rows} training rows.")
    return torch.tensor(numbers, dtype=torch.int64)


def _as_categories(categories: Any, rows: int) -> np.ndarray | None:
    if categories is not None and np.shape(categories) != (rows,):
        raise InputError(f"Splits.categories should be a name for each of the {rows} training rows.")
    return None if categories is None else np.asarray(categories).astype(str)


def as_dataset(name: str, data: Any) -> Any:
    if (columns := as_columns(data)) is not None:
        return columns
    if isinstance(data, IterableDataset):
        return Sequential(data) if name == "train" else _listed(name, data)
    if isinstance(data, tuple | dict) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise InputError(
            f"The trainable's {name} data is a {type(data).__name__}. data() should return a table, a Dataset "
            "with __len__ and __getitem__, an IterableDataset, or orchestration.Splits(train, val, test) of those."
        )
    return data


def _listed(name: str, items: Any) -> list[Any]:
    if len(listed := list(itertools.islice(items, _MOST_LISTED + 1))) > _MOST_LISTED:
        raise InputError(f"Iterable {name} data is read into memory, and has to end within {_MOST_LISTED:,} items.")
    return listed
