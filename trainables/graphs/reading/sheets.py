"""A table with a row for each node, graph or subject, and what its columns are for."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestration import InputError, SettingError, files, find_column, read_table, suggest
from trainables.common.columns import as_text
from trainables.graphs.collection import SPLITS, Collection
from trainables.graphs.settings import FileSettings

USUAL_NAMES = {
    "id": ("id", "node_id", "node"),
    "subject": ("participant_id", "subject_id", "subject", "sub_id", "participant", "id"),
    "graph": ("graph", "graph_id"),
    "target": ("label", "y", "class", "target"),
    "source": ("source", "src", "from", "source_id"),
    "end": ("target", "dst", "to", "target_id", "destination"),
}
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


class Sheet:
    def __init__(self, location: str, settings: FileSettings, *roles: str) -> None:
        """The columns for these roles hold ids, and stay text."""
        self.shown, self.settings = files.without_credentials(location), settings
        usual = (name for role in roles for name in USUAL_NAMES[role])
        named = filter(None, [settings.id, settings.graph, settings.group, *(settings.ends or ())])
        self.table = read_table(location, [*usual, *named, *settings.categorical, *settings.drop])

    def find(self, key: str, chosen: str | None, role: str = "") -> str | None:
        """The column that the setting names, or else the one with a usual name for the role."""
        if chosen:
            try:
                return find_column(self.table, chosen)
            except LookupError as error:
                raise SettingError(f"data.{key}", f"{self.shown} {error.args[0]}") from None
        return self.having(*USUAL_NAMES.get(role, ()))

    def need(self, key: str, chosen: str | None, role: str) -> str:
        if not (name := self.find(key, chosen, role)):
            problem = f"is needed, since {self.shown} has no column '{USUAL_NAMES[role][0]}'."
            raise SettingError(f"data.{key}", f"{problem} {suggest('', self.table.column_names)}")
        return name

    def having(self, *names: str | None) -> str | None:
        by_lower_case = {name.casefold(): name for name in self.table.column_names}
        return next(
            (by_lower_case[name.casefold()] for name in names if name and name.casefold() in by_lower_case), None
        )

    def ids(self, name: str) -> pa.Array:
        """As text. A spreadsheet or pandas may have written 7 as 7.0."""
        ids = pc.replace_substring_regex(as_text(self.table[name]), r"^(\d+)\.0+$", r"\1").combine_chunks()
        if ids.null_count:
            raise InputError(
                f"{self.shown}, column '{name}', row {pc.index(ids.is_null(), True).as_py() + 1}: is empty."
            )
        return ids

    def describe(self, found: Collection, rows: np.ndarray) -> list[str]:
        """Gives the examples, which are in these rows, their labels, groups and splits. Returns the columns used."""
        target = self.need("target", self.settings.target, "target")
        group, split = self.find("group", self.settings.group), self.having("split")
        found.labels, found.reader["target"] = self.table[target].take(rows), target
        if group:
            found.groups = self.ids(group).take(rows).to_numpy(zero_copy_only=False)
        found.split = self.split_of(rows)
        return list(filter(None, [target, group, split]))

    def split_of(self, rows: np.ndarray) -> np.ndarray | None:
        if not (column := self.having("split")) or not self.settings.split:
            return None
        words = pc.utf8_lower(as_text(self.table[column]).fill_null("")).take(rows).to_pylist()
        split = np.array([_SPLIT_NAMES.get(word, word) for word in words])
        if not (is_known := np.isin(split, ("", *SPLITS))).all():
            problem = f"'{words[is_known.argmin()]}' should be train, val, test or empty"
            raise InputError(f"{self.shown}, column '{column}', row {rows[is_known.argmin()] + 1}: {problem}.")
        return split
