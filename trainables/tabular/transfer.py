"""A pretrained model's weights, for this model's categories, classes and scale."""

from typing import Any

import torch
from torch import nn

from trainables.common.by_name import Weights, moved_by_name
from trainables.tabular.ensemble import Ensemble, Head
from trainables.tabular.mlp import Mlp

Info = dict[str, Any]


def adapted(weights: Weights, model: nn.Module, old: Info, new: Info) -> Weights:
    """For a whole network, its shared part, or a task's head. A subclass's own network is left alone."""
    if isinstance(model, nn.Linear | Head):
        return _with_own_target(weights, model, "", old, new)
    if isinstance(model, Mlp):
        weights, last = _with_own_embeddings(weights, old, new), f"layers.{len(model.layers) - 1}"
    elif isinstance(model, Ensemble):
        weights, last = _with_own_category_table(weights, old, new), "head"
    else:
        return weights
    return _with_own_target(weights, model.get_submodule(last), f"{last}.", old, new) if "target" in new else weights


def _rows_in(known: list[str], wanted: list[str]) -> list[int]:
    """A new category starts where the old model had it: in row 0, among the unknown."""
    rows = {category: row for row, category in enumerate(known, start=1)}
    return [0, *(rows.get(category, 0) for category in wanted)]


def _with_own_embeddings(weights: Weights, old: Info, new: Info) -> Weights:
    changed = {name: value for name, value in weights.items() if not name.startswith("embeddings.")}
    for before, (column, known) in enumerate(old["categorical"].items()):
        if column in new["categorical"] and (saved := weights.get(f"embeddings.{before}.weight")) is not None:
            name = f"embeddings.{list(new['categorical']).index(column)}.weight"
            changed[name] = saved[_rows_in(known, new["categorical"][column])]
    return changed


def _with_own_category_table(weights: Weights, old: Info, new: Info) -> Weights:
    if (saved := weights.get("categories.weight")) is None or not new["categorical"]:
        return weights
    before = dict(
        zip(old["categorical"], saved.split([len(one) + 1 for one in old["categorical"].values()]), strict=True)
    )
    parts = [
        before.get(column, torch.zeros_like(saved[:1]))[_rows_in(old["categorical"].get(column, []), wanted)]
        for column, wanted in new["categorical"].items()
    ]
    return weights | {"categories.weight": torch.cat(parts)}


def _with_own_target(weights: Weights, last: Any, prefix: str, old: Info, new: Info) -> Weights:
    """`prefix` is that of the last layer's weights."""

    def wider() -> nn.Module:
        sizes = last.in_features, last.out_features + 1
        return Head(*sizes, last.members) if isinstance(last, Head) else nn.Linear(*sizes)

    layer = {name: weights[prefix + name] for name in ("weight", "bias") if prefix + name in weights}
    if "classes" in old.keys() & new.keys():
        layer = moved_by_name(layer, last, wider, old["classes"], new["classes"])
    elif len(layer) == 2 and "target_fit" in old.keys() & new.keys() and old["target"] == new["target"]:
        before, now = old["target_fit"], new["target_fit"]
        factor, shift = before["scale"] / now["scale"], (before["mean"] - now["mean"]) / now["scale"]
        layer = {"weight": layer["weight"] * factor, "bias": layer["bias"] * factor + shift}
    rest = {name: value for name, value in weights.items() if not name.startswith(prefix)}
    return rest | {prefix + name: value for name, value in layer.items()}
