"""New data for a trained model, in pieces of bounded size."""

import io
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Subset

from orchestration.config.values import DataSettings, is_uri
from orchestration.data import files, layout
from orchestration.data.columns import Columns
from orchestration.data.datasets import as_dataset
from orchestration.data.tables import ENDINGS, find_columns, is_table, stream_table
from orchestration.errors import InputError
from orchestration.serving.model import Collated, TrainedModel
from orchestration.serving.rereading import path_key, read_as_in_training

_ARRAYS = (".npy", ".npz")
_PIECE_VALUES = 2**22
_PIECE_SAMPLES = 256


class NewData:
    """A file of new data, read in pieces. A piece is a table of rows, or of row numbers if the trainable reads it."""

    def __init__(self, model: TrainedModel, location: str, settings: DataSettings, labelled: bool) -> None:
        self.model, self.location, self.settings, self.labelled = model, location, settings, labelled
        self.shown = files.without_credentials(location)
        if not files.exists(location):
            raise InputError(f"There is no {self.shown}.")
        self.ending = PurePath(files.name_of(location)).suffix.lower()
        if model.has("read"):
            self.way = "read"
        elif model.has("encode"):
            self.way = "encode"
        elif path_key(settings) and not (self.ending in _ARRAYS and self._training_ending not in _ARRAYS):
            self.way = "data"
        else:
            self.way = "arrays" if self.ending in _ARRAYS else "numbers"
        self.is_streamed = self.way in ("encode", "numbers")
        if self.is_streamed and not is_table(location):
            others = " Or give arrays in a .npy or .npz file." if self.way == "numbers" else ""
            raise InputError(f"{self.shown}: should be a table: {ENDINGS}.{others}")

    def pieces(self) -> Iterator[pa.Table]:
        if self.way == "encode":
            numeric = [field.name for field in self.schema if not pa.types.is_string(field.type)]
            if trained := self.model.info.get("headerless"):
                return self._headerless_pieces(trained["columns"], trained["targets"], numeric)
            return stream_table(self.location, typed=numeric)
        if self.way == "numbers":
            return stream_table(self.location)
        count = len(self.whole)
        size = (
            max(_PIECE_SAMPLES, _PIECE_VALUES // self._width(self.model.inputs))
            if self.way == "arrays"
            else _PIECE_SAMPLES
        )
        return (pa.table({"row": np.arange(start, min(count, start + size))}) for start in range(0, count, size))

    def _headerless_pieces(self, columns: list[str], targets: list[str], numeric: list[str]) -> Iterator[pa.Table]:
        """Columns are known by their places in the training file, whose targets may have been taken out."""
        first = next(stream_table(self.location, typed=(), header=False))
        names = columns if first.num_columns == len(columns) else [name for name in columns if name not in targets]
        if first.num_columns != len(names):
            raise InputError(
                f"{self.shown}: has {first.num_columns} columns, and the training file had {len(columns)}."
            )
        typed = [str(place) for place, name in enumerate(names) if name in numeric]
        return (piece.rename_columns(names) for piece in stream_table(self.location, typed, header=False))

    def dataset(self, piece: pa.Table) -> tuple[Any, pa.Table]:
        """A piece as a data set, and the piece's columns that the model doesn't use, such as identifiers."""
        if self.way == "encode":
            return encoded(self.model, piece, self.labelled, self.shown)
        if self.way == "numbers":
            return self._from_numbers(piece), pa.table({})
        rows = piece["row"].to_numpy()
        if self.way == "arrays":
            return from_arrays(self.model, {name: array[rows] for name, array in self.arrays.items()}), pa.table({})
        whole = self.whole
        return whole.subset(rows.copy()) if isinstance(whole, Columns) else Subset(whole, rows.tolist()), pa.table({})

    @cached_property
    def schema(self) -> pa.Schema:
        return self.model.trainable.schema(self.model.info, self.labelled)

    @cached_property
    def whole(self) -> Any:
        model = self.model
        if self.way == "arrays":
            found = next(iter(self.arrays.values()))
        elif self.way == "read":
            found = as_dataset("new", model.trainable.read(self.location, self.settings, model.info, self.labelled))
        else:
            found = read_as_in_training(model, self.location, self.settings, self.labelled)
        if not len(found):
            raise InputError(f"{self.shown}: has no rows.")
        return found

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The file's arrays, matched to a batch's parts by name if it has those names, and otherwise in order."""
        try:
            local = self.ending == ".npy" and not is_uri(self.location)
            loaded = np.load(self.location, "r") if local else np.load(io.BytesIO(files.read(self.location)))
            found = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, OSError, EOFError) as error:
            raise InputError(f"{self.shown}: can't be read as plain arrays: {str(error).partition('. ')[0]}.") from None
        wanted = self._wanted(len(found) == len(self._all))
        if not set(wanted) <= set(found) and len(found) != len(wanted):
            raise InputError(f"{self.shown}: has {len(found)} arrays, and the model takes {self._described(wanted)}.")
        named = (
            {name: found[name] for name in self._all if name in found}
            if set(wanted) <= set(found)
            else dict(zip(wanted, found.values(), strict=True))
        )
        if len({array.shape[:1] for array in named.values()}) > 1 or not all(array.ndim for array in named.values()):
            raise InputError(f"{self.shown}: its arrays should have the same number of rows.")
        return named

    @property
    def _training_ending(self) -> str:
        return PurePath(str(getattr(self.settings, path_key(self.settings) or ""))).suffix.lower()

    @property
    def _all(self) -> list[str]:
        return list(self.model.layout["tensors"] if self.model.inputs else ())

    def _wanted(self, has_labels: bool) -> list[str]:
        return self._all if self.labelled or has_labels else self.model.inputs

    def _width(self, names: list[str]) -> int:
        return sum(math.prod(self.model.layout["tensors"][name]["shape"]) for name in names)

    def _described(self, names: list[str]) -> str:
        return ", ".join(f"{name} {self.model.layout['tensors'][name]['shape']}" for name in names)

    def _from_numbers(self, piece: pa.Table) -> Any:
        """Columns named as the batch's parts are, or else all columns in order, reshaped."""
        wanted = self._wanted(has_labels=False)  # a spare column could as well be an identifier as a label
        if set(wanted) <= set(piece.column_names):
            return from_arrays(self.model, {name: np.array(piece[name].to_pylist()) for name in wanted})
        if piece.num_columns != (width := self._width(wanted)):
            takes = f"the model takes {width} numbers to a row: {self._described(wanted)}"
            raise InputError(f"{self.shown}: has {piece.num_columns} columns, and {takes}.")
        for name, column in zip(piece.column_names, piece.columns, strict=True):
            if column.null_count or not pa.types.is_primitive(column.type):
                raise InputError(f"{self.shown}, column '{name}': should have a number in every row.")
        numbers = np.stack([column.to_numpy() for column in piece.columns], axis=1)
        parts = np.split(numbers, np.cumsum([self._width([name]) for name in wanted])[:-1], axis=1)
        return from_arrays(self.model, dict(zip(wanted, parts, strict=True)))


def encoded(model: TrainedModel, table: pa.Table, labelled: bool, shown: str) -> tuple[Any, pa.Table]:
    names = model.trainable.schema(model.info, labelled).names
    try:
        written = find_columns(table, names)
    except LookupError as error:
        raise InputError(f"{shown} {error.args[0]}") from None
    used = table.select(written).rename_columns(names).replace_schema_metadata()
    taken = set(written)  # `drop_columns` makes a new table for each
    return model.trainable.encode(used, model.info, labelled), table.select(
        [name for name in table.column_names if name not in taken]
    )


def from_arrays(model: TrainedModel, arrays: Mapping[str, np.ndarray]) -> Collated:
    tensors = {}
    for name, array in arrays.items():
        shape, dtype = (model.layout["tensors"][name][part] for part in ("shape", "dtype"))
        if array.ndim == len(shape) + 1:
            free = layout.free_axes(model.layout, name)
            shape = [array.shape[axis] if axis in free else size for axis, size in enumerate(shape, start=1)]
        # Only axes of length one may differ, or all be flat: any other reshaping would scramble an image.
        fits = [size for size in array.shape[1:] if size != 1] in (
            [size for size in shape if size != 1],
            [math.prod(shape)],
        )
        if not fits or array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} should be numbers of shape {shape} a row, not {array.dtype} {list(array.shape[1:])}."
            )
        given = torch.tensor(array).reshape(len(array), *shape)
        tensors[name] = given.to(getattr(torch, dtype))
        if not tensors[name].is_floating_point() and not tensors[name].to(given.dtype).equal(given):
            raise InputError(f"{name} should be whole numbers that fit {dtype}.")
    batch = layout.joined(model.layout, tensors)
    return Collated(
        list(layout.parts_of(batch).values()), list(batch) if isinstance(batch, dict) else None, torch.is_tensor(batch)
    )
