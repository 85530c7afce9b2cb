"""Reads new data with the trainable's own `data()`, where that can be shown to treat it as it did the old."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from orchestration.config.validation import locations
from orchestration.config.values import DataSettings, is_uri
from orchestration.data.samples import content_digest, items_digest
from orchestration.errors import InputError, describe
from orchestration.serving.model import TrainedModel
from orchestration.training.workload import Workload

_FIX = "Give the trainable a read() method, or encode() and schema(), that apply what is saved in Splits.info."
_LINES = (".csv", ".tsv", ".txt", ".jsonl")


def path_key(settings: DataSettings) -> str | None:
    """The one key of `data:` that names the data."""
    named = [key for key, _ in locations(settings) if key not in ("val", "test") and "." not in key]
    return "path" if "path" in named else named[0] if len(named) == 1 else None


def read_as_in_training(model: TrainedModel, location: str, settings: DataSettings) -> Any:
    def read(path: str) -> Workload:
        key = path_key(settings) or ""
        whole = {"val": 0.0, "test": 0.0, "weighted_loss": False, "balanced_sampling": False}
        return Workload(
            type(model.trainable), settings.model_copy(update=whole | {key: type(getattr(settings, key))(path)})
        )

    try:
        splits = read(location).splits
    except Exception as error:
        raise InputError(f"The trainable's data() couldn't read the new data. {_FIX}\n{describe(error)}") from None
    if len(splits.present()) > 1:
        raise InputError(f"The trainable's data() makes splits of its own. {_FIX}")
    refits = InputError(f"The trainable's data() would fit its preprocessing again, to the new data. {_FIX}")
    if content_digest(splits.info) != content_digest(model.info):
        raise refits
    # Statistics of the whole file, or a shuffle, show when the first rows change with what follows them.
    with tempfile.TemporaryDirectory() as scratch:
        if len(splits.train) > 1 and not is_uri(location) and (start := _first_half(Path(location), Path(scratch))):
            fewer = read(str(start)).splits.train
            if items_digest(fewer, len(fewer)) != items_digest(splits.train, len(fewer)):
                raise refits
    return splits.train


def _first_half(path: Path, scratch: Path) -> Path | None:
    """Beside links to the file's neighbours, which its rows may name."""
    half, ending = scratch / path.name, path.suffix.lower()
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
        return None
    for neighbour in set(path.parent.iterdir()) - {path}:
        (scratch / neighbour.name).symlink_to(neighbour)
    return half
