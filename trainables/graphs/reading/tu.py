"""The text format of TUDataset.

PyTorch Geometric's reader numbers node labels by those that a file happens to hold, so new data would mean
something else to a trained model.
"""

import numpy as np
import pyarrow as pa

from orchestration import InputError, SettingError, files
from trainables.graphs.collection import Collection
from trainables.graphs.reading.plain import read_grid
from trainables.graphs.settings import FileSettings


def read_tu(folder: str, prefix: str, settings: FileSettings, labelled: bool) -> Collection:
    shown = files.without_credentials(files.join(folder, prefix))

    def part(name: str, rows: int | None = None, of: str = "", needed: bool = False) -> np.ndarray | None:
        location = files.join(folder, f"{prefix}{name}.txt")
        grid = read_grid(location, may_have_names=False) if needed or files.exists(location) else None
        if grid is not None and rows not in (None, len(grid)):
            raise InputError(f"{shown}{name}.txt: has {len(grid):,} lines, for {rows:,} {of}.")
        return grid

    owners, ends = part("graph_indicator", needed=True), part("A", needed=True)
    assert owners is not None and ends is not None
    owners = owners[:, 0] - 1
    if not (is_next := np.isin(np.diff(owners, prepend=-1), (0, 1)) & (owners >= 0)).all():
        raise InputError(f"{shown}graph_indicator.txt, line {is_next.argmin() + 1}: should count graphs up from 1.")
    sizes = np.bincount(owners.astype(np.int64))
    is_a_node = np.isin(ends, np.arange(len(owners)) + 1).all(1) & (ends.shape[1] == 2)
    if not is_a_node.all():
        raise InputError(f"{shown}A.txt, line {is_a_node.argmin() + 1}: should be two nodes from 1 to {len(owners)}.")
    edges = ends.T.astype(np.int64) - 1
    if (crosses := owners[edges[0]] != owners[edges[1]]).any():
        raise InputError(f"{shown}A.txt, line {crosses.argmax() + 1}: joins nodes of two graphs.")

    found = Collection(shown.rstrip("_"), "graph", sizes, part("node_attributes", len(owners), "nodes"), edges=edges)
    found.ids = pa.array(np.arange(len(sizes)) + 1)
    if (kinds := part("node_labels", len(owners), "nodes")) is not None:
        found.categories = {f"node_label_{n}": pa.chunked_array([column]) for n, column in enumerate(kinds.T)}
    if settings.channels == ["edge_attributes"]:
        found.weights = part("edge_attributes", len(ends), "edges", needed=True)
    elif settings.channels:
        if not all(name.removeprefix("edge_label_").isdigit() for name in settings.channels):
            example = "edge_attributes, or labels such as [edge_label_0, edge_label_1]"
            raise SettingError("data.channels", f"should be {example}, for the TU format.")
        wanted = [int(name.removeprefix("edge_label_")) for name in settings.channels]
        found.weights = np.equal(part("edge_labels", len(ends), "edges", needed=True), [wanted])
    if labelled:
        has_classes = files.exists(files.join(folder, f"{prefix}graph_labels.txt"))
        has_numbers = files.exists(files.join(folder, f"{prefix}graph_attributes.txt"))
        target = settings.target or ("graph_attributes" if has_numbers and not has_classes else "graph_labels")
        labels = part(target, len(sizes), "graphs", needed=True)
        assert labels is not None
        if labels.shape[1] > 1:
            raise InputError(f"{shown}{target}.txt: has {labels.shape[1]} targets to a graph. Keep one.")
        is_whole = (labels == labels.round()).all()
        found.labels = pa.chunked_array([labels[:, 0].astype(np.int64 if is_whole else np.float64)])
    return found
