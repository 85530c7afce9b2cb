"""A pretrained model's rows for categories and classes, put where this model has those names."""

from typing import Any

from torch import Tensor

from trainables.tabular.network import Mlp


def by_name(weights: dict[str, Tensor], model: Mlp, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Tensor]:
    adapted = {name: value for name, value in weights.items() if not name.startswith("embeddings.")}
    for index, (column, categories) in enumerate(new["categorical"].items()):
        if column in old["categorical"]:
            saved = weights[f"embeddings.{list(old['categorical']).index(column)}.weight"]
            rows = {category: row for row, category in enumerate(old["categorical"][column], start=1)}
            # A new category starts where that model had it: among the unknown.
            adapted[f"embeddings.{index}.weight"] = saved[[0, *(rows.get(own, 0) for own in categories)]]
    if "classes" in old and "classes" in new:
        rows = {label: row for row, label in enumerate(old["classes"])}
        known = [row for row, label in enumerate(new["classes"]) if label in rows]
        for name, fresh in model.layers[-1].state_dict(prefix=f"layers.{len(model.layers) - 1}.").items():
            if name in weights and weights[name].shape == (len(rows), *fresh.shape[1:]):
                adapted[name] = fresh.cpu().clone()
                adapted[name][known] = weights[name][[rows[new["classes"][row]] for row in known]]
    return adapted
