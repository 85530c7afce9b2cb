"""Which examples are for training, validation and test."""

from typing import Any

import numpy as np

from orchestration import Fold, InputError, SettingError, files, split_rows
from trainables.graphs.collection import SPLITS, Collection, some
from trainables.graphs.reading.plain import read_ids
from trainables.graphs.reading.scans import subject_key
from trainables.graphs.settings import GraphSettings


def split_examples(
    found: Collection, settings: GraphSettings, has_label: np.ndarray, classes: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Lists come first, then the data's own split. Shares and folds are taken from the training examples."""
    follows = found.split is not None and settings.split and not isinstance(settings.test, Fold)
    split = np.array(found.split if follows else [""] * len(has_label), "U5")
    if isinstance(settings.val, Fold) and (split == "train").any():
        split[split == "val"] = "train"
    elif isinstance(settings.val, Fold):
        split[split == "val"] = ""
    for name in ("val", "test"):
        share = getattr(settings, name)
        if isinstance(share, float) and share != GraphSettings.model_fields[name].default and (split == name).any():
            fix = "To ignore the data's own split, set data.split to false."
            raise SettingError(f"data.{name}", f"is a share, but {found.source} says what its {name} data is. {fix}")
    listed = _listed(found, settings)
    split[np.isin(split, [name for name in SPLITS if isinstance(getattr(settings, name), str)])] = ""
    split = np.where(listed != "", listed, split)
    if not (split == "train").any():
        split[(split == "") & has_label] = "train"

    needs_label = (split != "") | (found.level == "graph")
    if (lacking := needs_label & ~has_label).any() and not getattr(settings, "skip_incomplete", False):
        names = some(found.names.filter(lacking).to_pylist())
        raise InputError(f"{found.source}: {found.level} {names} has no label. Set data.skip_incomplete to go on.")
    rows = {name: np.flatnonzero((split == name) & has_label) for name in SPLITS}
    if not len(rows["train"]):
        raise InputError(f"{found.source}: has no labelled {found.level} left to train on.")
    ids = found.subjects or found.ids
    rows = split_rows(len(split), settings, classes, found.groups, rows, ids, contents=_contents(found))._asdict()
    _require_groups_apart(found, rows)
    return {name: split_rows for name, split_rows in rows.items() if len(split_rows)}


def _contents(found: Collection) -> list[Any]:
    """An example's name and label, with enough of its nodes to tell it from another data set's of that name."""
    if found.matrices is not None and found.level == "graph":
        return [found.matrices]
    by_node = [] if found.numbers is None else [found.numbers]
    if found.edges is not None:
        by_node.append(np.bincount(found.edges[1], minlength=found.sizes.sum()))
    if found.level == "graph":
        graph_of_node = np.repeat(np.arange(len(found.sizes)), found.sizes)
        sums = (
            np.bincount(graph_of_node, per_node.sum(1) if per_node.ndim > 1 else per_node, len(found.sizes))
            for per_node in by_node
        )
        return [found.names, found.labels, found.sizes, *sums]
    return [found.names, found.labels, *by_node[:1]]


def _listed(found: Collection, settings: GraphSettings) -> np.ndarray:
    split = np.full(len(found.names), "", "U5")
    for name in SPLITS:
        if not isinstance(location := getattr(settings, name), str):
            continue
        shown, known = files.without_credentials(location), found.subjects or list(map(str, found.names.to_pylist()))
        ids = {subject_key(given_id) if found.subjects else given_id: given_id for given_id in read_ids(location)}
        unknown = [ids[key] for key in sorted(ids.keys() - set(known))]
        if not ids or len(unknown) == len(ids) or (unknown and not getattr(settings, "skip_incomplete", False)):
            problem = f"lists {some(unknown)}, which {found.source} lacks" if ids else "is empty"
            raise SettingError(f"data.{name}", f"{shown} {problem}. It should hold one id a line.")
        is_listed = np.isin(known, list(ids))
        if (twice := is_listed & (split != "")).any():
            both = f"{ids[known[twice.argmax()]]}, who is also in data.{split[twice.argmax()]}"
            raise SettingError(f"data.{name}", f"{shown} lists {both}.")
        split[is_listed] = name
    return split


def _require_groups_apart(found: Collection, rows: dict[str, np.ndarray]) -> None:
    for first, second in (("train", "val"), ("train", "test"), ("val", "test")):
        if found.groups is not None and len(both := np.intersect1d(*(found.groups[rows[n]] for n in (first, second)))):
            raise InputError(f"{found.source}: group {some(both)} is in both the {first} and the {second} data.")
