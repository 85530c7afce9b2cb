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
        return SeenRows(*(own[~among(own, known)] if len(known) else own for own, known in pairs))

    def unfit_for(self, split: str, hashes: Hashes) -> NDArray[np.bool_]:
        """Validation has chosen the checkpoint, so its rows can serve for that again, but not as a test."""
        return among(hashes, self.trained) | (split == "test" and among(hashes, self.validated))

    @cached_property
    def share_by_chance(self) -> float:
        """Rows that repeat among themselves would turn up in unrelated data as often; this allows for twice that."""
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
    return as_parquet(pa.concat_tables(pa.table({"hash": own, "use": pa.repeat(use, len(own))}) for use, own in each))


def save_inherited(folder: str, seen_rows: SeenRows) -> None:
    if seen_rows and not files.exists(location := files.join(folder, INHERITED)):
        files.write(location, encode_seen_rows(seen_rows))


def inherited_seen_rows(folder: str) -> SeenRows:
    """That of the model that a folder's runs started from, which decided their splits."""
    return _read(location) if files.exists(location := files.join(folder, INHERITED)) else SeenRows()


def seen_rows_of(folder: str, name: str | None) -> SeenRows:
    """With what it inherited. A checkpoint that was copied in may name no file here, and then all of them count."""
    names = seen_rows_files(folder)
    return united(_read(files.join(folder, own)) for own in names if own in (name, INHERITED) or name not in names)


def seen_rows_files(folder: str) -> list[str]:
    listed = files.listing(files.join(folder, SEEN_ROWS_FOLDER))
    return [f"{SEEN_ROWS_FOLDER}/{entry.base_name}" for entry in listed if entry.base_name.endswith(".parquet")]


def _read(location: str) -> SeenRows:
    with files.open_file(location) as file:
        table = pyarrow.parquet.read_table(file)
    return SeenRows(*(table.filter(pc.field("use") == use)["hash"].to_numpy() for use in _USES))
