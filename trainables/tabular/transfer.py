"""A pretrained model's weights, for this model's categories, classes and scale."""

from typing import Any

from torch import nn

from trainables.common.by_name import Weights, moved_by_name

Info = dict[str, Any]


def with_own_categories(weights: Weights, old: Info, new: Info) -> Weights:
    adapted = {name: value for name, value in weights.items() if not name.startswith("embeddings.")}
    for before, (column, known) in enumerate(old["categorical"].items()):
        if column in new["categorical"] and (saved := weights.get(f"embeddings.{before}.weight")) is not None:
            rows = {category: row for row, category in enumerate(known, start=1)}
            # A new category starts where that model had it: among the unknown.
            order = [0, *(rows.get(category, 0) for category in new["categorical"][column])]
            adapted[f"embeddings.{list(new['categorical']).index(column)}.weight"] = saved[order]
    return adapted


def with_own_target(weights: Weights, last: nn.Linear, prefix: str, old: Info, new: Info) -> Weights:
    """`prefix` is that of the last layer's weights."""
    layer = {name: weights[prefix + name] for name in ("weight", "bias") if prefix + name in weights}
    if "classes" in old.keys() & new.keys():
        wider = lambda: nn.Linear(last.in_features, last.out_features + 1)  # noqa: E731
        layer = moved_by_name(layer, last, wider, old["classes"], new["classes"])
    elif len(layer) == 2 and "target_fit" in old.keys() & new.keys() and old["target"] == new["target"]:
        before, now = old["target_fit"], new["target_fit"]
        factor, shift = before["scale"] / now["scale"], (before["mean"] - now["mean"]) / now["scale"]
        layer = {"weight": layer["weight"] * factor, "bias": layer["bias"] * factor + shift}
    rest = {name: value for name, value in weights.items() if not name.startswith(prefix)}
    return rest | {prefix + name: value for name, value in layer.items()}
