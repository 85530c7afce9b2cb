"""Small graphs, written in each format."""

from pathlib import Path

import numpy as np
import pandas as pd
from support import run


def experiment(path):
    Path("graphs.yaml").write_text(
        "trainable: graphs\nmodel: {hidden: [8]}\noptimizer: {name: Adam, lr: 0.02}\nmlflow: {enabled: false}\n"
        f"trainer: {{epochs: 4, batch_size: 8, validate_every: 2 epochs}}\ndata: {{path: {path}}}\n"
    )
    return "graphs.yaml"


def train(path, overrides=(), **options):
    return run(experiment(path), overrides, **options)


def citations(nodes=60, classes=3, seed=0):
    """Each edge is listed once. The features are sparse."""
    generator = np.random.default_rng(seed)
    y = np.arange(nodes) % classes
    x = (generator.random((nodes, 40)) < 0.05).astype(np.float32)
    x[np.arange(nodes), y] = generator.random(nodes) < 0.6
    pairs = np.argwhere(np.triu(generator.random((nodes, nodes)) < np.where(y[:, None] == y, 0.2, 0.02), 1))
    rows = np.split(np.arange(nodes), [nodes // 2, 3 * nodes // 4])
    splits = dict(zip(("train_idx", "val_idx", "test_idx"), rows, strict=True))
    return {"x": x, "y": y, "edge_index": pairs.T, "edge_weight": generator.integers(1, 9, len(pairs)) / 4} | splits


def write_npz(name="graph.npz", **changes):
    np.savez(name, **{key: value for key, value in (citations() | changes).items() if value is not None})
    return name


def write_tables(folder="tables", ending="csv"):
    graph = citations()
    ids = np.array([f"{n:03d}" for n in range(60)])
    nodes = pd.DataFrame(graph["x"], columns=[f"w{n:02d}" for n in range(40)])
    nodes = nodes.assign(id=ids, label=graph["y"], split=["train"] * 30 + ["Validation"] * 15 + ["test"] * 15)
    source, target = ids[graph["edge_index"]]
    edges = pd.DataFrame({"source": source, "target": target, "weight": graph["edge_weight"]})
    Path(folder).mkdir()
    for name, table in {"nodes": nodes, "edges": edges.iloc[::-1]}.items():
        getattr(table, "to_excel" if ending == "xlsx" else f"to_{ending}")(f"{folder}/{name}.{ending}", index=False)
    return folder


def molecules(count=40, seed=0):
    """Rings and chains."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        size = int(generator.integers(3, 9))
        bonds = np.array([(n, (n + 1) % size) for n in range(size - index % 2)])
        yield {"atoms": generator.integers(0, 3, size), "bonds": np.vstack([bonds, bonds[:, ::-1]]), "y": index % 2}


def write_tu(folder="tu", graphs=None):
    graphs = list(molecules() if graphs is None else graphs)
    sizes = [len(graph["atoms"]) for graph in graphs]
    bonds = np.vstack([graph["bonds"] + start for graph, start in zip(graphs, np.cumsum([1, *sizes]), strict=False)])
    parts = {
        "A": bonds,
        "edge_labels": bonds.sum(1) % 2,
        "graph_indicator": np.repeat(np.arange(len(graphs)) + 1, sizes),
        "graph_labels": [2 * graph["y"] - 1 for graph in graphs],
        "graph_attributes": [1000 + 1.5 * size for size in sizes],
        "node_labels": np.concatenate([graph["atoms"] for graph in graphs]),
    }
    Path(folder).mkdir()
    for name, values in parts.items():
        np.savetxt(f"{folder}/TOY_{name}.txt", values, "%g", ", ")
    return folder


def brains(count=16, size=6):
    """For each subject, two channels of symmetric matrices, and a diagnosis."""
    generator = np.random.default_rng(0)
    for index in range(count):
        noise = generator.uniform(-0.2, 0.2, (2, size, size))
        noise[:, 0, 1] += 0.5 * (index % 2)
        yield 50001 + index, (noise + noise.transpose(0, 2, 1) + np.eye(size)).round(3), 1 + index % 2


def write_subjects(folder="subjects", name="{id}/dos_{channel}_matrix.txt", sheet="labels.csv", save=np.savetxt):
    rows = []
    for subject, matrices, diagnosis in brains():
        for channel, matrix in zip(("cov", "incov"), matrices, strict=True):
            path = Path(folder, name.format(id=subject, channel=channel))
            path.parent.mkdir(parents=True, exist_ok=True)
            save(path, matrix)
        rows.append(
            {"subject": subject, "SITE_ID": f"site{subject // 2 % 4}", "label": diagnosis, "age": subject % 9 + 0.5}
        )
    table = pd.DataFrame(rows[::-1])
    (table.to_excel if sheet.endswith("xlsx") else table.to_csv)(f"{folder}/{sheet}", index=False)
    return folder
