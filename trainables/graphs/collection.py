"""Graphs as they were read, in one form whatever their format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from orchestration import InputError

Level = Literal["node", "graph"]
SPLITS = ("train", "val", "test")
_MOST_NODES = 200_000_000


@dataclass
class Collection:
    """Nodes are numbered through all of the graphs. An example is a node or a graph, by the level."""

    source: str
    level: Level
    sizes: np.ndarray  # each graph's number of nodes
    numbers: np.ndarray | None = None  # [nodes, features]
    number_columns: list[str] = field(default_factory=list)  # the table's columns that these came from
    categories: dict[str, pa.ChunkedArray] = field(default_factory=dict)  # a value for each node
    edges: np.ndarray | None = None  # [2, edges], from source to target
    weights: np.ndarray | None = None  # [edges, channels]
    matrices: np.ndarray | None = None  # [graphs, channels, sources, targets], in place of edges
    reader: dict[str, Any] = field(default_factory=dict)  # settings that were inferred, and hold for new data too
    contents: str = ""  # a digest of files that were found beside those in the settings
    # For each example:
    ids: pa.Array | None = None
    labels: pa.ChunkedArray | None = None
    groups: np.ndarray | None = None
    subjects: list[str] | None = None  # how split lists name it, if not by its id
    split: np.ndarray | None = None  # "train", "val", "test" or ""

    @property
    def names(self) -> pa.Array:
        count = int(self.sizes.sum()) if self.level == "node" else len(self.sizes)
        return pa.array(np.arange(count)) if self.ids is None else self.ids


def some(names: Iterable[Any], most: int = 10) -> str:
    shown = list(map(str, names))
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def from_arrays(graphs: Sequence[Any], source: str, level: Level | None = None) -> Collection:
    """From dicts or objects with PyTorch Geometric's names. One graph alone has a label for each node."""
    if not len(graphs):
        raise InputError(f"{source}: has no graphs.")
    level = level or ("node" if len(graphs) == 1 else "graph")
    parts = [
        _checked(graph, f"{source}, graph {index}" if len(graphs) > 1 else source, level)
        for index, graph in enumerate(graphs)
    ]

    def joined(name: str) -> Any:
        shapes = [part[name].shape[1:] if name in part else None for part in parts]
        if odd := [index for index, shape in enumerate(shapes) if shape != shapes[0]]:
            raise InputError(f"{source}: the {name} of graph {odd[0]} isn't shaped as that of graph 0.")
        return None if shapes[0] is None else np.concatenate([part[name] for part in parts])

    sizes, matrices, labels = joined("size"), joined("matrices"), joined("y")
    found = Collection(source, level, sizes, joined("x"), matrices=matrices, split=joined("split"))
    if matrices is None:
        starts = np.cumsum(sizes) - sizes
        found.edges = np.hstack([part["edge_index"] + start for part, start in zip(parts, starts, strict=True)])
        found.weights = joined("edge_weight")
    if labels is not None:
        is_marked = level == "node" and labels.dtype.kind in "if" and labels.min() == -1 and (labels == 0).any()
        unlabelled = labels == -1 if is_marked and (labels == labels.round()).all() else None
        found.labels = pa.chunked_array([pa.array(labels, mask=unlabelled, from_pandas=True)])
    return found


def _checked(graph: Any, where: str, level: Level) -> dict[str, np.ndarray]:
    def given(*names: str, numeric: bool = True) -> Any:
        for name in names:
            value = graph.get(name) if isinstance(graph, Mapping) else getattr(graph, name, None)
            if value is not None:
                try:
                    array = np.asarray(value)
                    is_usable = name == "x" or (name in ("edge_index", "edges") and array.dtype.kind == "i")
                    return array.astype(np.float64, copy=False) if numeric and not is_usable else array
                except TypeError, ValueError:
                    raise InputError(f"{where}: {name} should be an array of numbers.") from None
        return None

    x, labels, matrices = given("x", "features"), given("y", "labels", numeric=False), given("matrices")
    joined: dict[str, Any] = {}
    if x is not None:
        if x.dtype.kind not in "biuf" or x.ndim not in (1, 2) or not len(x) or np.isinf(x).any():
            raise InputError(f"{where}: x should hold finite numbers, with a row for each node.")
        joined["x"] = x.reshape(len(x), -1)
    if matrices is not None:
        if matrices.ndim not in (2, 3) or matrices.shape[-1] != matrices.shape[-2] or not np.isfinite(matrices).all():
            raise InputError(f"{where}: matrices should be finite and square, but has shape {list(matrices.shape)}.")
        size = matrices.shape[-1]
        joined["matrices"] = matrices.reshape(1, -1, size, size).astype(np.float32)
        if x is not None and len(x) != size:
            raise InputError(f"{where}: x has {len(x)} rows, and the matrices have {size}.")
    else:
        stated = len(x) if x is not None else len(labels) if level == "node" and labels is not None else None
        stated = given("num_nodes") if stated is None else stated
        joined["edge_index"], size = _edges(
            given("edge_index", "edges"), None if stated is None else int(stated), where
        )
        if (weights := given("edge_weight", "edge_attr")) is not None:
            count = joined["edge_index"].shape[1]
            if weights.shape[:1] != (count,) or weights.ndim > 2 or not np.isfinite(weights).all():
                raise InputError(f"{where}: edge_weight should be finite, with a row for each of the {count} edges.")
            joined["edge_weight"] = weights if weights.ndim == 2 else weights[:, None]
    if labels is not None:
        joined["y"] = _labels(labels, size if level == "node" else 1, where)
    if level == "node" and (split := _split(given, size, where)) is not None:
        joined["split"] = split
    return joined | {"size": np.array([size])}


def _edges(ends: np.ndarray | None, size: int | None, where: str) -> tuple[np.ndarray, int]:
    if ends is None:
        raise InputError(f"{where}: has no edge_index.")
    if ends.size and (ends.ndim != 2 or 2 not in ends.shape):
        raise InputError(f"{where}: edge_index should have shape [2, edges], not {list(ends.shape)}.")
    ends = ends.reshape(2, 0) if not ends.size else ends if len(ends) == 2 else ends.T
    size = int(np.nan_to_num(ends.max(initial=0))) + 1 if size is None else size
    if not 0 < size <= _MOST_NODES:
        raise InputError(f"{where}: has {size:,} nodes, and the limit is {_MOST_NODES:,}. Number the nodes from 0.")
    if (wrong := (ends < 0) | (ends >= size) | (ends != ends.round())).any():
        edge = wrong.any(0).argmax()
        node = ends[wrong[:, edge].argmax(), edge]
        raise InputError(f"{where}: edge {edge} ends at {node:.12g}, but the nodes are numbered 0 to {size - 1}.")
    return ends.astype(np.int64, copy=False), size


def _labels(labels: np.ndarray, count: int, where: str) -> np.ndarray:
    if labels.size == count:
        return labels.reshape(count)
    if labels.ndim == 2 and len(labels) == count and np.isin(labels, (0, 1)).all() and labels.sum(1).max() == 1:
        return np.where(labels.any(1), labels.argmax(1), -1)  # one-hot
    raise InputError(
        f"{where}: y should hold {count} label{'s' if count > 1 else ''}, but has shape {list(labels.shape)}."
    )


def _split(given: Any, size: int, where: str) -> np.ndarray | None:
    split = np.full(size, "", "U5")
    for name in SPLITS:
        words = [name, "valid"] if name == "val" else [name]
        mask = given(*(f"{word}_mask" for word in words))
        rows = given(*(form % word for word in words for form in ("%s_idx", "idx_%s", "%s_index")), numeric=False)
        if mask is None and rows is not None and rows.dtype == bool:
            mask = rows
        if mask is not None:
            if mask.shape != (size,):
                raise InputError(f"{where}: the {name} mask should have shape [{size}], not {list(mask.shape)}.")
            rows = np.flatnonzero(mask)
        if rows is not None:
            if not np.isin(rows, np.arange(size)).all():
                raise InputError(f"{where}: the {name} nodes should be numbers from 0 to {size - 1}.")
            rows = rows.astype(np.int64).ravel()
            if len(taken := rows[split[rows] != ""]):
                raise InputError(f"{where}: node {taken[0]} is in both {split[taken[0]]} and {name}.")
            split[rows] = name
    return split if (split != "").any() else None


def tidy_edges(edges: np.ndarray, weights: np.ndarray | None, directed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each edge once, ordered by target. Repeated weights add up, and a missing reverse takes its edge's weight."""
    size = int(edges.max(initial=0)) + 1
    keys = edges[1] * size + edges[0]
    if weights is None:
        keys = _distinct(keys if directed else np.concatenate([keys, edges[0] * size + edges[1]]))
        weights = np.ones((len(keys), 1), np.float32)
    else:
        keys, places = np.unique(keys, return_inverse=True)
        weights = np.stack([np.bincount(places, channel, len(keys)) for channel in weights.T], 1).astype(np.float32)
        if not directed:
            keys, firsts = np.unique(np.concatenate([keys, keys % size * size + keys // size]), return_index=True)
            weights = np.concatenate([weights, weights])[firsts]
    tidied = np.empty((2, len(keys)), np.int64)
    np.divmod(keys, size, out=(tidied[1], tidied[0]))
    return tidied, weights


def _distinct(keys: np.ndarray) -> np.ndarray:
    """Sorts in place. On millions of edges, `np.unique` takes several times as long, and as much memory."""
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]
