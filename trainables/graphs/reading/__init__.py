"""Tells the format from what a path holds, and reads it."""

from orchestration import InputError, files, is_table
from trainables.graphs.collection import Collection, Level
from trainables.graphs.reading.npz import read_npz
from trainables.graphs.reading.subjects import read_subjects
from trainables.graphs.reading.tables import read_tables, table_in
from trainables.graphs.reading.tu import read_tu
from trainables.graphs.settings import FileSettings


def read_graphs(settings: FileSettings, labelled: bool = True, level: Level | None = None) -> Collection:
    """`level` is given for new data, which may have no labels to tell it by."""
    path = settings.path
    if files.info(path).is_file:
        if files.name_of(path).lower().endswith(".npz"):
            return read_npz(path, settings, labelled)
        if files.name_of(path).endswith("_A.txt"):
            raise InputError(f"{files.without_credentials(path)}: is one file of the TU format. Name its folder.")
        if is_table(path) and settings.edges:
            return read_tables(path, settings, labelled, level)
        forms = "an .npz file, a folder, or a table of nodes that has its edges in data.edges"
        raise InputError(f"{files.without_credentials(path)}: should be {forms}.")
    for folder in (path, files.join(path, "raw")):
        if found := [name for name in _names(folder) if name.endswith("_graph_indicator.txt")]:
            return read_tu(folder, found[0].removesuffix("graph_indicator.txt"), settings, labelled)
    if nodes := table_in(path, "nodes"):
        return read_tables(nodes, settings, labelled, level)
    if len(archives := [name for name in _names(path) if name.lower().endswith(".npz")]) == 1:
        return read_npz(files.join(path, archives[0]), settings, labelled)
    return read_subjects(settings, labelled, is_new=level is not None)


def _names(folder: str) -> list[str]:
    return [entry.base_name for entry in files.listing(folder) if entry.base_name[0] != "."]
