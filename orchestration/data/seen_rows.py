"""The rows that a model has met, so that a run which starts from it isn't scored on them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from orchestration.data import files
from orchestration.data.outputs import as_parquet
from orchestration.data.row_hashes import Hashes, among

SEEN_ROWS_FOLDER = "exposure"
INHERITED = f"{SEEN_ROWS_FOLDER}/inherited.parquet"
SHARE_BY_CHANCE = 0.01
_USES = ("trained", "validated")


@dataclass(frozen=True)
class SeenRows:
    trained: Hashes = field(default_factory=lambda: np.empty(0, np.int64))
    validated: Hashes = field(default_factory=lambda: np.empty(0, np.int64))

    def __bool__(self) -> bool:
        return bool(len(self.trained))

    def __sub__(self, other: SeenRows) -> SeenRows:
        pairs = ((self.trained, other.trained), (self.validated, other.validated))
        return SeenRows(*(hashes[~among(hashes, known)] if len(known) else hashes for hashes, known in pairs))

    def unfit_for(self, split: str, hashes: Hashes) -> NDArray[np.bool_]:
        """Marks the rows that can't be held out. Validated rows can be validated again, but can't be a test."""
        return among(hashes, self.trained) | (split == "test" and among(hashes, self.validated))

    @cached_property
    def share_by_chance(self) -> float:
        """The overlap that unrelated data may have: twice the share of these rows that repeat, and 1%."""
        counts = np.unique(self.trained, return_counts=True)[1]
        return SHARE_BY_CHANCE + 2 * float(counts[counts > 1].sum()) / len(self.trained)


def united(parts: Iterable[SeenRows]) -> SeenRows:
    whole = SeenRows()
    for part in parts:
        new = part - whole
        whole = SeenRows(np.append(whole.trained, new.trained), np.append(whole.validated, new.validated))
    return whole


def encode_seen_rows(seen_rows: SeenRows) -> bytes:
    each = zip(_USES, (seen_rows.trained, seen_rows.validated), strict=True)
    return as_parquet(
        pa.concat_tables(pa.table({"hash": hashes, "use": pa.repeat(use, len(hashes))}) for use, hashes in each)
    )


def save_inherited(folder: str, seen_rows: SeenRows) -> None:
    if seen_rows and not files.exists(location := files.join(folder, INHERITED)):
        files.write(location, encode_seen_rows(seen_rows))


def inherited_seen_rows(folder: str) -> SeenRows:
    """The rows seen by the model that a folder's runs started from. They decided those runs' splits."""
    return _read(location) if files.exists(location := files.join(folder, INHERITED)) else SeenRows()


def seen_rows_of(folder: str, name: str | None) -> SeenRows:
    """The rows that a folder's model has seen, inherited ones too. If `name` isn't there, all its files count."""
    names = seen_rows_files(folder)
    return united(
        _read(files.join(folder, found_name))
        for found_name in names
        if found_name in (name, INHERITED) or name not in names
    )


def seen_rows_files(folder: str) -> list[str]:
    listed = files.listing(files.join(folder, SEEN_ROWS_FOLDER))
    return [f"{SEEN_ROWS_FOLDER}/{entry.base_name}" for entry in listed if entry.base_name.endswith(".parquet")]


def _read(location: str) -> SeenRows:
    with files.open_file(location) as file:
        table = pyarrow.parquet.read_table(file)
    return SeenRows(*(table.filter(pc.field("use") == use)["hash"].to_numpy() for use in _USES))
