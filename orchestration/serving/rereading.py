"""Reads new data with the trainable's own `data()`, where that can be shown to treat it as it did the old."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from torch.utils.data import Subset

from orchestration.config.validation import locations
from orchestration.config.values import DataSettings, is_uri
from orchestration.data.datasets import Splits
from orchestration.data.samples import content_digest, items_digest
from orchestration.data.tables import stream_table
from orchestration.errors import InputError, describe
from orchestration.serving.model import TrainedModel
from orchestration.training.loading.workload import Workload

_FIX = "Give the trainable a read() method, or encode() and schema(), that apply what is saved in Splits.info."
_LINES = (".csv", ".tsv", ".txt", ".jsonl")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")


def path_key(settings: DataSettings) -> str | None:
    """The one key of `data:` that names the data."""
    named = [key for key, _ in locations(settings) if key not in ("val", "test") and "." not in key]
    return "path" if "path" in named else named[0] if len(named) == 1 else None


def read_as_in_training(model: TrainedModel, location: str, settings: DataSettings, labelled: bool) -> Any:
    key = path_key(settings) or ""

    def read(path: str) -> Splits:
        whole = {"val": 0.0, "test": 0.0, "weighted_loss": False, "balanced_sampling": False}
        for_file = settings.model_copy(update=whole | {key: type(getattr(settings, key))(path)})
        workload = Workload(type(model.trainable), for_file)
        return workload.tasks.get(model.task, workload).splits

    try:
        splits = read(location)
    except Exception as error:
        raise InputError(f"The trainable's data() couldn't read the new data. {_FIX}\n{describe(error)}") from None
    if len(splits.present()) > 1:
        raise InputError(f"The trainable's data() makes splits of its own. {_FIX}")
    refits = InputError(f"The trainable's data() would fit its preprocessing again, to the new data. {_FIX}")
    if content_digest(splits.info) != content_digest(model.info):
        raise refits
    count = len(splits.train)
    if not labelled and count < (rows := _rows_of(location)):
        raise InputError(
            f"The trainable's data() makes {count:,} samples of {rows:,} rows, so they can't be matched. {_FIX}"
        )
    if is_uri(location):
        return splits.train
    new, old = Path(location), Path(getattr(settings, key))
    with tempfile.TemporaryDirectory() as scratch:
        trial = Path(scratch, new.name)
        for neighbour in set(new.parent.iterdir()) - {new}:  # its rows may name them
            trial.with_name(neighbour.name).symlink_to(neighbour)
        # Statistics of the whole file, or a shuffle, show when the first rows change with what follows them.
        if count > 1 and _write_first_half(new, trial):
            fewer = read(str(trial)).train
            if items_digest(fewer, len(fewer)) != items_digest(splits.train, len(fewer)):
                raise refits
        # Numbers given to labels show when rows change with what comes before them.
        if old != new and old.is_file() and _write_joined(old, new, trial):
            try:
                both = read(str(trial)).train
                last = items_digest(Subset(both, range(len(both) - count, len(both))), count)
            except Exception:  # the training rows may name files that aren't beside the new ones
                return splits.train
            if last != items_digest(Subset(splits.train, range(count)), count):
                raise refits
    return splits.train


def _rows_of(location: str) -> int:
    """0 for what isn't a table."""
    try:
        return sum(map(len, stream_table(location))) if location.lower().endswith(_TABLES) else 0
    except InputError:
        return 0


def _write_joined(old: Path, new: Path, both: Path) -> bool:
    """False unless they have the same columns."""
    if (ending := new.suffix.lower()) != old.suffix.lower() or ending not in _TABLES:
        return False
    if ending == ".parquet":
        tables = list(map(pyarrow.parquet.read_table, (old, new)))
        if are_alike := tables[0].schema == tables[1].schema:
            pyarrow.parquet.write_table(pyarrow.concat_tables(tables), both)
        return bool(are_alike)
    first, second = (path.read_bytes().splitlines() for path in (old, new))
    header = int(ending != ".jsonl")
    both.write_bytes(b"\n".join([*first, *second[header:], b""]))
    return first[:header] == second[:header]


def _write_first_half(path: Path, half: Path) -> bool:
    ending = path.suffix.lower()
    if ending == ".parquet":
        table = pyarrow.parquet.read_table(path)
        pyarrow.parquet.write_table(table[: len(table) // 2], half)
    elif ending in _LINES:
        lines = path.read_bytes().splitlines(keepends=True)
        half.write_bytes(b"".join(lines[: len(lines) // 2 + 1]))
    elif ending == ".npy":
        np.save(half, (array := np.load(path, "r"))[: len(array) // 2])
    elif ending == ".npz":
        np.savez(
            half, **{name: array[: len(array) // 2] if array.ndim else array for name, array in np.load(path).items()}
        )
    else:
        return False
    return True
