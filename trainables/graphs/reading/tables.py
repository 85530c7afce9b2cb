"""A table of nodes and a table of edges; for several graphs, also a table of their labels."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestration import InputError, SettingError, digest, files, is_table
from trainables.common import columns
from trainables.graphs.collection import Collection, Level, some
from trainables.graphs.reading.sheets import USUAL_NAMES, Sheet
from trainables.graphs.settings import FileSettings

_MOST_CATEGORIES = 1000


def table_in(folder: str, *stems: str) -> str | None:
    names = [entry.base_name for entry in files.listing(folder) if entry.is_file and is_table(entry.base_name)]
    found = [name for name in names if name.lower().partition(".")[0] in stems]
    if len(found) > 1:
        raise InputError(f"{files.without_credentials(folder)}: holds both {found[0]} and {found[1]}. Keep one.")
    return files.join(folder, found[0]) if found else None


def read_tables(location: str, settings: FileSettings, labelled: bool, level: Level | None) -> Collection:
    folder, nodes = files.parent(location), Sheet(location, settings, "id", "graph")
    if not (edge_table := settings.edges or table_in(folder, "edges")):
        raise SettingError("data.edges", f"is needed, since there is no table named edges beside {nodes.shown}.")
    edges = Sheet(edge_table, settings, "source", "end", "graph")
    name, graph = nodes.need("id", settings.id, "id"), nodes.find("graph", settings.graph, "graph")
    label_table = settings.labels or table_in(folder, "graphs", "labels")
    level = level or ("graph" if graph and label_table else "node")

    owners = nodes.ids(graph).dictionary_encode() if graph else None
    # A graph's nodes go together, in their own order.
    order = np.argsort(owners.indices.to_numpy(), kind="stable") if owners else np.arange(nodes.table.num_rows)
    sizes = np.bincount(owners.indices.to_numpy()) if owners else np.array([len(order)])
    found = Collection(nodes.shown, level, sizes, ids=nodes.ids(name).take(order))
    _join(found, nodes.ids(graph).take(order) if graph else None, edges, settings)

    unused = [name, graph, nodes.having("split"), nodes.having(settings.group)]
    if level == "graph":
        found.ids = owners.dictionary if owners else pa.array(["0"])
    if labelled and (label_table or level == "graph"):
        _label_from_sheet(found, label_table, settings)
        _split_from_nodes(found, nodes, order[found.sizes.cumsum() - 1] if level == "graph" else order)
    elif labelled:
        nodes.describe(found, order)
    unused += [nodes.having(found.reader.get("target") or settings.target)] if level == "node" else []
    unused += [nodes.find("drop", column) if labelled else nodes.having(column) for column in settings.drop]
    features = [column for column in nodes.table.column_names if column not in unused]
    _take_features(found, nodes, features, order)
    for column in {nodes.having(candidate) for candidate in (found.reader.get("target"), *USUAL_NAMES["target"])} & {
        *features
    }:
        if labelled and _repeats_the_labels(found, nodes.table[column].take(order)):
            raise InputError(f"{nodes.shown}, column '{column}': repeats the labels. Name it in data.drop.")
    return found


def _repeats_the_labels(found: Collection, column: pa.ChunkedArray) -> bool:
    assert found.labels is not None
    owners = np.repeat(np.arange(len(found.sizes)), found.sizes)
    labels = found.labels.take(owners) if found.level == "graph" else found.labels
    return bool(pc.all(pc.equal(columns.as_text(column), columns.as_text(labels))).as_py())


def _split_from_nodes(found: Collection, nodes: Sheet, rows: np.ndarray) -> None:
    if (split_names := nodes.split_of(rows)) is None:
        return
    if found.split is not None and ((found.split != split_names) & (found.split != "")).any():
        raise InputError(f"{nodes.shown}: its column 'split' differs from that of the labels. Keep one.")
    found.split = split_names


def _join(found: Collection, owners: pa.Array | None, edges: Sheet, settings: FileSettings) -> None:
    """Where the edges name their graph, a node's id has to be unique only within its own."""
    graph = edges.having(settings.graph) if settings.graph else edges.having(*USUAL_NAMES["graph"])

    def keys(ids: Any, graphs: Any) -> pa.Array:
        return pc.binary_join_element_wise(ids, graphs, " of graph ") if graph and owners else ids

    known = keys(found.ids, owners)
    if (is_repeat := pc.index_in(known, known).to_numpy() != np.arange(len(known))).any():
        raise InputError(f"{found.source}: has node {known[is_repeat.argmax()]} twice.")
    ends = []
    for chosen, role in zip(settings.ends or (None, None), ("source", "end"), strict=True):
        column = edges.need("ends", chosen, role)
        named = keys(edges.ids(column), graph and edges.ids(graph))
        if (places := pc.index_in(named, known)).null_count:
            row = pc.index(places.is_null(), True).as_py()
            raise InputError(f"{edges.shown}, column '{column}', row {row + 1}: {named[row]} is not in {found.source}.")
        ends.append(places.to_numpy().astype(np.int64))
    found.edges = np.stack(ends)
    owner = np.repeat(np.arange(len(found.sizes)), found.sizes)
    if (crosses := owner[ends[0]] != owner[ends[1]]).any():
        raise InputError(f"{edges.shown}, row {crosses.argmax() + 1}: joins nodes of two graphs.")

    usual = edges.having("weight", "edge_weight", "weights")
    wanted = ([usual] if usual else []) if settings.channels is None else settings.channels
    found.reader["channels"], weights = wanted, []
    for name in wanted:
        where = f"{edges.shown}, column '{name}'"
        weights.append(columns.as_numbers(edges.table[edges.find("channels", name)], where))
        if np.isnan(weights[-1]).any():
            raise InputError(f"{where}, row {np.isnan(weights[-1]).argmax() + 1}: has no weight.")
    found.weights = np.stack(weights, 1) if weights else None


def _label_from_sheet(found: Collection, location: str | None, settings: FileSettings) -> None:
    if not location:
        raise SettingError("data.labels", f"is needed, since there is no table named graphs beside {found.source}.")
    sheet = Sheet(location, settings, "id", "graph")
    if found.level == "graph":
        name = sheet.having(settings.graph, *USUAL_NAMES["graph"], "id") or sheet.need("graph", None, "graph")
    else:
        name = sheet.need("id", settings.id, "id")
    ids, found.contents = sheet.ids(name), digest(files.read(location))  # no setting need have named it
    if (is_repeat := pc.index_in(ids, ids).to_numpy() != np.arange(len(ids))).any():
        raise InputError(f"{sheet.shown}: has {found.level} {ids[is_repeat.argmax()]} twice.")
    if len(strangers := ids.filter(pc.invert(pc.is_in(ids, found.names)))) and not settings.skip_incomplete:
        fix = "Set data.skip_incomplete to go on without them."
        raise InputError(f"{sheet.shown}: labels {some(strangers.to_pylist())}, which {found.source} lacks. {fix}")
    rows = pc.index_in(found.names, ids)
    is_absent = rows.is_null().to_numpy(zero_copy_only=False)
    sheet.describe(found, rows.fill_null(0).to_numpy())
    found.labels = pc.if_else(is_absent, None, found.labels)
    if found.split is not None:
        found.split[is_absent] = ""


def _take_features(found: Collection, nodes: Sheet, names: list[str], order: np.ndarray) -> None:
    """In the order of their names, so that the order of a file's columns means nothing."""
    declared = [nodes.having(name) for name in nodes.settings.categorical]
    numbers = []
    for name in sorted(names, key=str.casefold):
        column, where = nodes.table[name], f"{nodes.shown}, column '{name}'"
        if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
            if column.null_count or len(pc.unique(pc.list_value_length(column))) > 1:
                raise InputError(f"{where}: should have a list of the same length in every row.")
            numbers.append(columns.as_numbers(pc.list_flatten(column), where).reshape(len(order), -1))
        elif name not in declared and (columns.is_numeric(column) or pa.types.is_boolean(column.type)):
            numbers.append(columns.as_numbers(column, where)[:, None])
        else:
            if name not in declared:
                columns.require_categories(column, where)
                if (count := pc.count_distinct(column).as_py()) > _MOST_CATEGORIES:
                    raise InputError(
                        f"{where}: has {count:,} different texts. Name it in data.drop or data.categorical."
                    )
            found.categories[name.casefold()] = column.take(order)
            continue
        found.number_columns.append(name.casefold())
    found.numbers = np.hstack(numbers)[order] if numbers else None
    found.reader["categorical"] = [*nodes.settings.categorical, *found.categories]
