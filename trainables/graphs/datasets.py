"""Collections to labelled, encoded data sets."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.utils.data import Dataset

from orchestration import ClassWeights, InputError, SettingError, Splits
from trainables.common import columns
from trainables.common.targets import find_classes, is_classification, require_weighted_rows
from trainables.graphs import encoding, sampling
from trainables.graphs.blocks import LargeGraph
from trainables.graphs.collection import Collection, some
from trainables.graphs.encoding import Info
from trainables.graphs.settings import GraphSettings
from trainables.graphs.splitting import split_examples
from trainables.graphs.structure import Batch, WholeGraph


class GraphRows(Dataset[Batch]):
    """A sample is a graph. Those of new data bring their id, since the trainable doesn't know it."""

    def __init__(self, graphs: Batch, sizes: np.ndarray, rows: np.ndarray, targets: Tensor, ids: Any = None) -> None:
        self.graphs, self.rows, self.targets, self.ids = graphs, torch.from_numpy(rows), targets, ids
        self.starts = np.concatenate([[0], np.cumsum(sizes)])
        if "edge_index" in graphs:
            self.edge_starts = np.searchsorted(graphs["edge_index"][1].numpy(), self.starts)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> Batch:
        graphs, row = self.graphs, int(self.rows[place])
        first, last = self.starts[row : row + 2].tolist()
        sample = {"x": graphs["x"][first:last], "rows": self.rows[place, None], "target": self.targets[row, None]}
        if "matrices" in graphs:
            sample["matrices"] = graphs["matrices"][row, None]
        else:
            edge_range = slice(*self.edge_starts[row : row + 2])
            sample |= {
                "edge_index": graphs["edge_index"][:, edge_range] - first,
                "edge_weight": graphs["edge_weight"][edge_range],
            }
        return sample | ({} if self.ids is None else {"ids": self.ids[row].as_py()})


def collate(samples: list[Any]) -> Batch:
    """One graph whose parts aren't joined, as PyTorch Geometric batches them, but as a dict, which can be fused."""
    if isinstance(samples[0], tuple):
        rows, seeds, target = (torch.from_numpy(np.array(part)) for part in zip(*samples, strict=True))
        return {"rows": rows, "seeds": seeds, "target": target}
    if "x" not in samples[0]:
        return samples[0]  # all of a split's nodes
    batch: Batch = {}
    for name in samples[0]:
        parts = [sample[name] for sample in samples]
        batch[name] = parts if name == "ids" else torch.cat(parts, int(name == "edge_index"))
    if "edge_index" in batch:
        sizes = batch["sizes"] = torch.tensor([len(sample["x"]) for sample in samples])
        edge_counts = torch.tensor([len(sample["edge_weight"]) for sample in samples])
        batch["batch"] = torch.repeat_interleave(sizes)
        batch["edge_index"] += (sizes.cumsum(0) - sizes).repeat_interleave(edge_counts)
    return batch


def make_splits(
    found: Collection, settings: GraphSettings, fitted: Info | None, inherited: Info | None
) -> tuple[Splits, Batch]:
    """With them come the encoded graphs. A split of nodes is one sample, unless it trains on sampled neighbours."""
    if found.labels is None:
        raise InputError(f"{found.source}: has no labels. Name them y, or say which they are in data.target.")
    if fitted and found.level == "node":
        raise SettingError("sources", "can't go with node classification, which trains on one whole graph.")
    info = dict(fitted or _classes(found, settings))
    targets, has_label = _targets(found, info)
    rows = split_examples(found, settings, has_label, targets.numpy() if "classes" in info else None)
    train = targets[rows["train"]]
    if "classes" not in info:
        info.setdefault("target_fit", columns.fit_numeric(train.numpy()))
    elif "val" in rows and not fitted:
        require_weighted_rows(settings, train, targets[rows["val"]])

    # In one graph, a network sees every node's features, whatever the node's split.
    owners = np.repeat(np.arange(len(found.sizes)), found.sizes)
    nodes = np.flatnonzero(np.isin(owners, rows["train"]) | (found.level == "node"))
    info |= settings.dump(include=encoding.SETTINGS) if fitted else encoding.outline(found, settings, nodes)
    raw = encoding.as_tensors(found, info)
    graphs = encoding.unscaled(raw, len(owners), info)
    if not fitted:
        info |= encoding.fit_scaling(graphs["x"] if found.level == "node" else graphs["x"][nodes], info)
        info |= encoding.scaling_as_before(info, inherited or {})
    graphs["x"] = encoding.scaled(graphs["x"], raw.get("categories"), info)
    if sampling.is_sampled(settings, found.level, graphs):
        info["is_sampled"] = True

    facts: dict[str, Any] = {
        "info": info,
        "contents": found.contents,
        "description": _describe(found, graphs, info, rows, targets),
    }
    if found.level == "graph":
        facts |= {name: GraphRows(graphs, found.sizes, split_rows, targets) for name, split_rows in rows.items()}
        return Splits(**facts, labels=train if "classes" in info else None), graphs
    facts |= {
        name: [{"rows": torch.from_numpy(split_rows), "target": targets[split_rows]}]
        for name, split_rows in rows.items()
    }
    if "is_sampled" in info:
        facts["train"] = sampling.Roots(torch.from_numpy(rows["train"]), train)
        return Splits(**facts, labels=train if "classes" in info else None), graphs
    if settings.balanced_sampling:
        fix = "Use weighted_loss, or set data.sample_neighbours."
        raise SettingError("data.balanced_sampling", f"draws graphs, and each step has all nodes. {fix}")
    weights = ClassWeights.of_rows(train, len(info["classes"])) if "classes" in info else None
    return Splits(**facts, class_weights=weights), graphs


def encode_new(found: Collection, info: Info, labelled: bool) -> Any:
    if found.level != info["level"]:
        raise InputError(f"{found.source}: is data for {found.level}s, and the model predicts {info['level']}s.")
    raw = encoding.as_tensors(found, info)
    graphs = encoding.unscaled(raw, int(found.sizes.sum()), info)
    graphs["x"] = encoding.scaled(graphs["x"], raw.get("categories"), info)
    rows, targets = np.arange(len(found.names)), torch.zeros(len(found.names))
    if labelled:
        if found.labels is None or found.labels.null_count == len(rows):
            raise InputError(f"{found.source}: has no labels to score against.")
        targets, has_label = _targets(found, info)
        rows = rows[has_label]
    if found.level == "graph":
        return GraphRows(graphs, found.sizes, rows, targets, found.names)
    nodes = {"rows": torch.from_numpy(rows), "target": targets[torch.from_numpy(rows)], "ids": found.names.take(rows)}
    return [
        nodes | {"whole": (LargeGraph if "is_sampled" in info or sampling.is_large(graphs) else WholeGraph)(graphs)}
    ]


def _classes(found: Collection, settings: GraphSettings) -> Info:
    """Empty for regression."""
    assert found.labels is not None
    labels = found.labels.filter(pc.invert(pc.is_null(found.labels, nan_is_null=True)))
    if not len(labels):
        raise InputError(f"{found.source}: none of its {found.level}s has a label.")
    if not is_classification(labels, settings.task, bool(settings.classes), f"{found.source}, the labels"):
        return {}
    classes = find_classes(labels)
    if settings.classes and sorted(settings.classes) != sorted(classes):
        raise SettingError("data.classes", f"should name each of the classes once: {some(classes, 30)}.")
    classes = settings.classes or classes
    is_plain = pa.types.is_primitive(labels.type) and not pa.types.is_temporal(labels.type)
    return {"classes": classes, "labels": pc.cast(pa.array(classes), labels.type).to_pylist() if is_plain else classes}


def _targets(found: Collection, info: Info) -> tuple[Tensor, np.ndarray]:
    """And which examples have one."""
    assert found.labels is not None
    has_label = ~pc.is_null(found.labels, nan_is_null=True).to_numpy()
    if "classes" not in info:
        return torch.tensor(columns.as_numbers(found.labels, f"{found.source}, the labels")), has_label
    codes = columns.codes(found.labels, info["classes"])
    if (is_new := has_label & (codes < 0)).any():
        name, label = found.names[is_new.argmax()], found.labels[is_new.argmax()]
        raise InputError(f"{found.source}: {found.level} {name} has the class '{label}', which training didn't.")
    return torch.from_numpy(codes), has_label


def _describe(found: Collection, graphs: Batch, info: Info, rows: dict[str, np.ndarray], targets: Tensor) -> str:
    task = "classification" if "classes" in info else "regression"
    edges = len(graphs["edge_weight"]) if "edge_weight" in graphs else int(graphs["matrices"].any(1).sum())
    sizes = {"graphs": len(found.sizes), "nodes": len(graphs["x"]), "directed edges": edges}
    sizes |= {"features": info["features"], "channels": info["channels"]}
    lines = [f"{found.level} {task}; " + ", ".join(f"{name}: {size:,}" for name, size in sizes.items())]
    if "is_sampled" in info:
        lines[0] += "; trained on batches of nodes with sampled neighbours, and scored with all neighbours"
    for name, split_rows in rows.items():
        lines.append(f"{name}: {len(split_rows):,} {found.level}s")
        if classes := info.get("classes"):
            counts = zip(classes[:20], targets[split_rows].bincount(minlength=len(classes)).tolist(), strict=False)
            lines[-1] += "; by class, " + ", ".join(f"{label}: {count:,}" for label, count in counts)
    return "\n".join(lines)
