"""From what was read to what a network takes. It is plain torch, so that an ONNX graph can hold it too."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestration import InputError, SettingError
from trainables.common import columns
from trainables.graphs.collection import Collection, some, tidy_edges
from trainables.graphs.settings import GraphSettings
from trainables.graphs.structure import Batch, EdgeList, Matrices

Info = dict[str, Any]
SETTINGS = {"directed", "weights", "scaling"}


def outline(found: Collection, settings: GraphSettings, nodes: np.ndarray) -> Info:
    """The form of the data, which new data has to share. `nodes` are those that anything may be fitted to."""
    has_matrices, has_own = found.matrices is not None, found.numbers is not None or bool(found.categories)
    for key, value in (("node_features", "rows"), ("weights", "columns")):
        if getattr(settings, key) == value and not has_matrices:
            raise SettingError(f"data.{key}", f"can be {value} only for a matrix for each subject.")
    features: str = settings.node_features
    if features == "auto":
        features = "own" if has_own else "rows" if has_matrices else "constant"
    uses_own = features == "own"
    return settings.dump(include=SETTINGS) | {
        "level": found.level,
        "reader": found.reader,
        "nodes": int(found.sizes[0]) if has_matrices else None,
        "channels": _channels(found) or 1,
        "is_weighted": bool(_channels(found)),
        "node_features": features,
        "numbers": found.numbers.shape[1] if uses_own and found.numbers is not None else 0,
        "number_columns": found.number_columns if uses_own else [],
        "categories": {
            name: columns.fit_categories(column.take(nodes)) for name, column in found.categories.items() if uses_own
        },
    }


def _channels(found: Collection) -> int:
    return next((array.shape[1] for array in (found.matrices, found.weights) if array is not None), 0)


def as_tensors(found: Collection, info: Info) -> Batch:
    """Still unscaled, as an ONNX graph takes them."""
    _require_same_form(found, info)
    raw = {}
    if found.matrices is not None:
        raw["matrices"] = torch.from_numpy(np.ascontiguousarray(found.matrices))
    else:
        assert found.edges is not None
        edges, weights = tidy_edges(found.edges, found.weights if info["is_weighted"] else None, info["directed"])
        raw |= {"edge_index": torch.from_numpy(edges), "edge_weight": torch.from_numpy(weights)}
    if info["numbers"]:
        raw["x"] = torch.tensor(found.numbers, dtype=torch.float32)
    if known := info["categories"]:
        raw["categories"] = torch.from_numpy(np.stack([columns.codes(found.categories[n], known[n]) for n in known], 1))
    return raw


def _require_same_form(found: Collection, info: Info) -> None:
    def form(nodes: int | None, channels: int) -> str:
        return f"{f'matrices of {nodes} nodes' if nodes else 'edges'} with {channels} channels of weights"

    nodes = None if found.matrices is None else int(found.sizes[0])
    channels = info["channels"] * info["is_weighted"]
    if nodes != info["nodes"] or (channels and _channels(found) != channels):
        takes = f"the model takes {form(info['nodes'], channels)}"
        raise InputError(f"{found.source}: has {form(nodes, _channels(found))}, and {takes}.")
    wanted = {*info["categories"], *(info["number_columns"] if found.number_columns else ())}
    if lacking := sorted(wanted - {*found.categories, *found.number_columns}):
        raise InputError(f"{found.source}: lacks the node features {some(lacking)}, or has text among their numbers.")
    if info["number_columns"] and (extra := sorted(set(found.number_columns) - wanted)):
        raise InputError(f"{found.source}: has the columns {some(extra)}, which the training data didn't. Remove them.")
    count = 0 if found.numbers is None else found.numbers.shape[1]
    if info["numbers"] not in (0, count):
        raise InputError(f"{found.source}: has {count} numbers for each node, and the model takes {info['numbers']}.")


def unscaled(raw: Batch, nodes: Any, info: Info) -> Batch:
    """The edges with their final weights, and the nodes with their numeric features."""
    name = "matrices" if "matrices" in raw else "edge_weight"
    graphs = {key: raw[key] for key in ("edge_index",) if key in raw} | {name: _reweighted(raw[name], info["weights"])}
    graphs["x"] = raw[name].new_ones(nodes, int(info["node_features"] == "constant"))
    if info["node_features"] == "rows":
        graphs["x"] = graphs["matrices"].transpose(1, 2).reshape(nodes, -1)
    elif info["node_features"] == "degree":
        graphs["x"] = (Matrices if name == "matrices" else EdgeList)(graphs).degree[:, :, 0].log1p()
    return graphs | ({"x": raw["x"]} if "x" in raw else {})


def _reweighted(weights: Tensor, how: str) -> Tensor:
    match how:
        case "shift":
            return weights + 1
        case "abs":
            return weights.abs()
        case "log":
            return weights.sign() * weights.abs().log1p()
        case "binary":
            return (weights != 0).float()
        case "columns":
            return (weights + 1e-5) / (weights + 1e-5).abs().sum(-2, keepdim=True)
    return weights


def fit_scaling(x: Tensor, info: Info) -> Info:
    """Features within -1 to 1 stay as they are, and so bags of words stay sparse."""
    mean, scale = torch.zeros(x.shape[1]), torch.ones(x.shape[1])
    if info["scaling"] == "standard" and (is_large := (x.abs() > 1).any(0)).any():
        large = x[:, is_large]  # the only copy: `nanmean` would make several
        counts = len(large) - torch.from_numpy(large.isnan().numpy().sum(0))
        mean[is_large] = large.nansum(0) / counts
        spread = (large.sub_(mean[is_large]).square_().nansum(0) / counts).sqrt()
        scale[is_large] = torch.where(spread > 1e-6 * mean[is_large].abs(), spread, 1)
    return {"mean": mean, "scale": scale, "features": x.shape[1] + sum(map(len, info["categories"].values()))}


def scaling_as_before(info: Info, inherited: Info) -> Info:
    """A trained model has to get the features that it knows on the scale that it knows."""
    form = ("node_features", "numbers", "nodes", "channels", "weights", "scaling")
    names = {tuple(facts["number_columns"]) for facts in (info, inherited) if facts.get("number_columns")}
    is_alike = len(names) < 2 and all(info[key] == inherited.get(key) for key in form)
    return {key: torch.as_tensor(inherited[key], dtype=torch.float32) for key in ("mean", "scale") if is_alike}


def feature_names(*each: Info) -> list[list[Any]]:
    """For each data set. Unless all name their numbers, a number is known by its place, among as many."""
    are_named = all(len(info["number_columns"]) == len(info["mean"]) for info in each)
    return [
        (info["number_columns"] if are_named else [(place, len(info["mean"])) for place in range(len(info["mean"]))])
        + [(column, value) for column, values in info["categories"].items() for value in values]
        for info in each
    ]


def scaled(x: Tensor, categories: Tensor | None, info: Info) -> Tensor:
    """A missing number becomes 0, and a category that training never saw says nothing."""
    x = (x - info["mean"]) / info["scale"]
    x = torch.where(x.isnan(), 0, x)
    if info["scaling"] == "rows":
        x = x / x.abs().sum(1, keepdim=True).clamp(min=1e-12)
    if categories is None:
        return x
    known = enumerate(info["categories"].values())
    indicators = [(categories[:, [place]] == torch.arange(len(names))).float() for place, names in known]
    return torch.cat([x, *indicators] if x.shape[1] else indicators, 1)
