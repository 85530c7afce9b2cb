"""What a trainable's `data` may return, brought into one form."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from orchestration.config.values import DataSettings
from orchestration.data.imbalance import ClassWeights
from orchestration.data.splits import Indices, split_rows
from orchestration.errors import InputError, SettingError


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
    labels: Any = None  # a class number for each row of `train`: stratifies the splits, and gives the class weights
    groups: Any = None  # a subject for each row of `train`: no subject ends up in two splits
    class_weights: ClassWeights | None = None  # give these if they aren't by row, and balance the sampling yourself
    loss_weights: torch.Tensor | None = None  # set by us under `data.weighted_loss`: each class's penalty

    def present(self) -> dict[str, Any]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: dataset for name, dataset in named.items() if dataset is not None}


class Columns:
    """Whole columns in memory. A batch is one index operation on each, with no Python per row."""

    def __init__(self, columns: list[Any], names: list[str] | None = None, is_bare: bool = False) -> None:
        self.columns = columns  # tensors, or pyarrow arrays of what a tensor can't hold
        self.names = names
        self.is_bare = is_bare  # a sample is one tensor, and not a tuple of one

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: int) -> Any:
        return self._shaped([c[row] if torch.is_tensor(c) else c[row].as_py() for c in self.columns], tuple)

    def take(self, rows: torch.Tensor) -> Any:
        return self._shaped(
            [
                column.index_select(0, rows.to(column.device))
                if isinstance(column, torch.Tensor)
                else column.take(rows.numpy()).to_pylist()
                for column in self.columns
            ],
            list,
        )

    def subset(self, rows: Indices) -> "Columns":
        return Columns([c[rows] if torch.is_tensor(c) else c.take(rows) for c in self.columns], self.names)

    def to(self, device: torch.device) -> "Columns":
        return Columns([c.to(device) if torch.is_tensor(c) else c for c in self.columns], self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        """As NumPy arrays, which all workers on a node can read from one copy in shared memory."""
        return _from_arrays, ([c.numpy() if torch.is_tensor(c) else c for c in self.columns], self.names)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """As on the TensorDataset that this may stand in for."""
        return tuple(self.columns)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def _shaped(self, values: list[Any], sequence: type) -> Any:
        if self.is_bare:
            return values[0]
        return dict(zip(self.names, values, strict=True)) if self.names else sequence(values)


def _from_arrays(columns: list[Any], names: list[str] | None) -> Columns:
    with warnings.catch_warnings(action="ignore"):  # they are read-only, and batches are copies
        return Columns([torch.from_numpy(c) if isinstance(c, np.ndarray) else c for c in columns], names)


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
    wanted = settings.model_copy(update={name: 0.0 for name in datasets if name != "train"})
    labels = _as_labels(given.labels, len(datasets["train"]))
    classes = 0 if labels is None else max(int(labels.max()) + 1, len(given.info.get("classes", ())))
    if wanted.val or wanted.test:
        whole = datasets["train"]
        carved = split_rows(len(whole), wanted, labels, given.groups)
        labels = None if labels is None else labels[carved.train]
        for name, rows in carved._asdict().items():
            if len(rows):
                datasets[name] = whole.subset(rows) if isinstance(whole, Columns) else Subset(whole, rows.tolist())
    filled: dict[str, Any] = {name: dataset if len(dataset) else None for name, dataset in datasets.items()}
    weights = given.class_weights or (None if labels is None else ClassWeights.of_rows(labels, classes))
    for switch in ("weighted_loss", "balanced_sampling"):
        if getattr(settings, switch) and not weights:
            fix = "In a trainable of your own, return Splits(train, labels=...)."
            raise SettingError(f"data.{switch}", f"needs classes, and this data has none. {fix}")
    penalty = weights.penalty.float() if weights and settings.weighted_loss else None
    return replace(given, **filled, labels=labels, groups=None, class_weights=weights, loss_weights=penalty)


def _as_labels(labels: Any, rows: int) -> torch.Tensor | None:
    if labels is None:
        return None
    numbers = np.asarray(labels)
    if numbers.shape != (rows,) or numbers.dtype.kind not in "iub" or numbers.min() < 0:
        raise InputError(f"Splits.labels should be a class number, from 0, for each of the {rows} training rows.")
    return torch.tensor(numbers, dtype=torch.int64)


def as_dataset(name: str, data: Any) -> Any:
    if type(data).__name__ == "DataFrame":
        data = pa.table(data)
    if isinstance(data, pa.Table):
        return Columns([_as_column(column) for column in data.columns], data.column_names)
    if type(data) is TensorDataset and not any(tensor.is_sparse for tensor in data.tensors):
        return Columns(list(data.tensors))
    if type(data) is Subset and isinstance(whole := as_dataset(name, data.dataset), Columns):
        return whole.subset(torch.as_tensor(data.indices, dtype=torch.int64).numpy())
    if isinstance(data, IterableDataset | tuple | dict) or not (
        hasattr(data, "__getitem__") and hasattr(data, "__len__")
    ):
        raise InputError(
            f"The trainable's {name} data is a {type(data).__name__}. data() should return a table, a Dataset "
            "with __len__ and __getitem__, or orchestration.Splits(train, val, test) of those."
        )
    return data


def _as_column(column: pa.ChunkedArray) -> Any:
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and column.null_count):
        return torch.tensor(column.to_numpy(), dtype=torch.float32)
    if pa.types.is_integer(column.type) or (pa.types.is_boolean(column.type) and not column.null_count):
        return torch.tensor(column.to_numpy())
    return column.combine_chunks()
