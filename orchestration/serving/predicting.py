"""`orchestrate predict`."""

import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from orchestration.backends.ray.table_mapping import mapping
from orchestration.config.document import absolute
from orchestration.config.values import DataSettings
from orchestration.data import files
from orchestration.data.outputs import is_csv, write_tables
from orchestration.devices import best_device
from orchestration.errors import InputError
from orchestration.serving.inputs import NewData
from orchestration.serving.model import side_by_side
from orchestration.serving.saved import Choice, Saved
from orchestration.training.trainable import File


class Predictor:
    """Turns pieces of new data into tables of predictions, here or on a Ray worker."""

    def __init__(self, folder: str, choice: Choice, data: str, out: str, may_write_files: bool) -> None:
        saved = Saved(folder, choice)
        models = saved.models(saved.lead, best_device())
        settings: DataSettings = saved.experiment(saved.lead, type(next(iter(models.values())).trainable)).data
        self.readers = {task: NewData(model, data, settings, labelled=False) for task, model in models.items()}
        self.data = next(iter(self.readers.values()))
        self.out, self.may_write_files = out, may_write_files

    def __call__(self, piece: pa.Table) -> pa.Table:
        tables = {}
        for task, reader in self.readers.items():
            dataset, unused = reader.dataset(piece)
            tables[task] = reader.model.table(dataset, self._keep)
        table = side_by_side(tables)
        if len(unused) != len(table):
            return table
        taken = {"row", *table.column_names}
        names = [("input_" if name in taken else "") + name for name in unused.column_names]
        return pa.table([*unused.columns, *table.columns], names=[*names, *table.column_names])

    def _keep(self, file: File) -> str:
        name = PurePosixPath(file.name).name
        files.write(files.join(self._folder, name), file.content, durable=False)
        return f"{files.name_of(self._folder)}/{name}"

    @cached_property
    def _folder(self) -> str:
        folder, mark = _places_beside(self.out)
        if not self.may_write_files:
            problem = f"The predicted files would go to {files.without_credentials(folder)}, which holds other files."
            raise InputError(f"{problem} Give --out another name.")
        files.write(mark, b"", durable=False)
        return folder


def _places_beside(out: str) -> tuple[str, str]:
    """The folder for a table's files, and the file in it that says whose they are."""
    folder = files.join(files.parent(out), PurePosixPath(files.name_of(out)).stem)
    return folder, files.join(folder, f".for-{files.name_of(out)}")


def predict(
    folder: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    address: str | None = None,
    overwrite: bool = False,
    **choice: Any,
) -> int:
    """Writes a Parquet or CSV file, in the order of the input, and returns its number of rows.

    On a Ray cluster, the work is spread over it. The other keywords are those of `Choice`.
    """
    data, out = absolute(os.fspath(data)), absolute(os.fspath(out))
    is_csv(out)
    if files.exists(out) and (out == data or not overwrite):
        fix = "It is the input." if out == data else "Pass --overwrite to replace it."
        raise InputError(f"{files.without_credentials(out)} exists. {fix}")
    saved = Saved(folder, Choice(**choice))
    # A running sweep's best may change before every worker has looked.
    fixed = Choice(checkpoint=saved.checkpoint(saved.lead)[1], task=saved.choice.task)
    beside, mark = _places_beside(out)
    is_free = not files.exists(beside) or (not files.info(beside).is_file and not files.listing(beside))
    make = partial(Predictor, saved.folder.location, fixed, data, out, is_free or files.exists(mark))
    predictor = make()

    with mapping(address, make, predictor) as apply, files.storage_errors():
        return write_tables(out, _numbered(apply(predictor.data.pieces())))


def _numbered(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    done = 0
    try:
        for table in tables:
            yield table.add_column(0, "row", pa.array(np.arange(done, done := done + len(table))))
    except InputError as error:
        raise InputError(f"{error}" + (f" Rows are counted here from row {done + 1:,}." if done else "")) from None
