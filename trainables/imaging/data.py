"""Manifests to splits. Whatever is fitted comes from the training split alone, and is kept in `info`."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orchestration import ClassWeights, InputError, SettingError, Splits, digest, is_table, split_rows
from orchestration.data import rules
from trainables.common.targets import require_weighted_rows
from trainables.imaging import preflight, targets
from trainables.imaging.cache import Entry, cached
from trainables.imaging.datasets import Images, Patches
from trainables.imaging.manifest import Case, Manifest, manifest_of_files, named, read_manifest
from trainables.imaging.settings import Columns, FixedScale, ImageSettings, Preparation
from trainables.imaging.sources import Source
from trainables.imaging.survey import Facts, Surveyed, survey

Info = dict[str, Any]
_LARGEST_SIDE = {2: 256, 3: 96}  # of a patch or a resized image, where the file gives no size


def load_splits(
    train: str, settings: ImageSettings, fitted: Info | None = None, inherited: Info | None = None
) -> Splits:
    """A pretrained model gets its channels in the order, and on the scale, that it knows."""
    inherited = inherited if inherited and "preparation" in inherited else None
    manifests, surveys, info = _read_and_check(train, settings, fitted, fitted or inherited)
    whole = manifests["train"].cases
    labels = None
    if info["task"] == "classification":
        labels = np.array([info["classes"].index(targets.class_name(case.values[0])) for case in whole])
    images = [_contents(row._replace(mask=None)) for row in surveys["train"]]
    subjects = [case.subject or image for case, image in zip(whole, images, strict=True)]
    groups = subjects if len(set(subjects)) < len(whole) else None
    rows = split_rows(len(whole), settings, labels, groups, ids=subjects, contents=[images])
    info["preparation"] = _preparation(settings, info, [surveys["train"][row].channels[0] for row in rows.train])
    if fitted:  # what the file sets stays, and is refused if it differs from the first source's
        chosen_by_us = (key for key in ("normalise", "resize") if getattr(settings, key) in (None, "auto"))
        info["preparation"] |= {key: fitted["preparation"][key] for key in chosen_by_us}
    if settings.spacing and rules.current().apply_latest():
        info["ignores_spacing_errors"] = True

    contents = {name: [_contents(row) for row in surveyed] for name, surveyed in surveys.items()}
    entries = {name: cached(manifest.cases, contents[name], info) for name, manifest in manifests.items()}
    entries |= {
        name: [entries["train"][row] for row in split_rows]
        for name, split_rows in rows._asdict().items()
        if len(split_rows)
    }
    training = entries["train"]
    voxels = _fit(training, info, settings)
    if inherited and "image_fit" in info and inherited["channels"] == info["channels"]:
        info |= _taken(inherited, "image_fit")
    info |= _taken(
        fitted,
        "columns",
        "usual_shape",
        "image_fit",
        "target_fit",
        *(["patch_size"] if not settings.patch_size else []),
    )

    weights, sampling, drawn_by = None, None, None
    if voxels is not None:
        weights = ClassWeights.of_voxels(voxels)
        sampling = weights.sampling if settings.balanced_sampling else None
    elif labels is not None:
        weights = ClassWeights.of_rows(torch.from_numpy(labels[rows.train]), len(info["classes"]))
        require_weighted_rows(settings, labels[rows.train], labels[rows.val])
        drawn_by = labels[rows.train].repeat(settings.patches_per_image)
    held_out: dict[str, Any] = {
        name: Images(split_entries, info) for name, split_entries in entries.items() if name != "train"
    }
    return Splits(
        Patches(training, info, settings, sampling),
        **held_out,
        info=info,
        description=_describe(info, manifests["train"], entries),
        contents=digest(contents),
        labels=drawn_by,
        class_weights=weights,
    )


def read_new(location: str, info: Info, labelled: bool) -> Images:
    columns = _columns(info, labelled)
    if is_table(location):
        return _new_images(read_manifest(location, columns, columns), info)
    if labelled:
        raise InputError("Scoring needs labels, so the data should be a manifest.")
    return _new_images(manifest_of_files(location, columns, info["dimensions"]), info)


def request_schema(info: Info) -> pa.Schema:
    return pa.schema(pa.field(name, pa.binary(), nullable=False) for name in info["columns"]["channels"])


def read_request(table: pa.Table, info: Info) -> Images:
    """Each cell holds a whole file. A served model opens no path that a request names."""
    rows = enumerate(table.to_pylist(), start=1)
    cases = [Case(f"row {n}", "", [Source.sent(cell) if cell else None for cell in row.values()]) for n, row in rows]
    return _new_images(Manifest(named(cases), _columns(info, labelled=False), []), info)


def per_axis(key: str, sizes: list[Any], dimensions: int) -> list[Any]:
    """One number stands for every axis, and GaNDLF's [x, y, 1] for [x, y]."""
    if len(sizes) not in (1, dimensions) and sizes[dimensions:] != [1]:
        raise SettingError(key, f"has {len(sizes)} numbers, and the images are {dimensions}D.")
    return (sizes * dimensions)[:dimensions]


def _columns(info: Info, labelled: bool) -> Columns:
    return Columns(**info["columns"] | ({} if labelled else {"mask": None, "values": None}))


def _new_images(manifest: Manifest, info: Info) -> Images:
    surveyed = survey(manifest.cases, has_masks=bool(manifest.columns.mask))
    preflight.refuse(list(preflight.problems(manifest, surveyed, info)))
    return Images([Entry(case, info) for case in manifest.cases], info)


def _read_and_check(
    train: str, settings: ImageSettings, fitted: Info | None, earlier: Info | None
) -> tuple[dict[str, Manifest], dict[str, list[Surveyed]], Info]:
    first = read_manifest(train, settings.columns)
    task = targets.infer_task(first, settings)
    segments = task == "segmentation"
    if not segments and settings.patch_sampler == "label":
        raise SettingError("data.patch_sampler", f"can be 'label' only for segmentation, and this is {task}.")
    columns = first.columns.model_copy(update={"values" if segments else "mask": None})
    spelling = {name.casefold(): name for name in columns.channels or ()}
    if sorted(order := [name.casefold() for name in (earlier["columns"]["channels"] if earlier else ())]) == sorted(
        spelling
    ):
        columns = columns.model_copy(update={"channels": [spelling[name] for name in order]})
    locations = {"train": train} | {n: given for n in ("val", "test") if isinstance(given := getattr(settings, n), str)}
    manifests = {
        name: first
        if name == "train" and columns == first.columns
        else read_manifest(location, settings.columns, columns)
        for name, location in locations.items()
    }
    surveys = {
        name: survey(split_manifest.cases, segments, remember_as=locations[name])
        for name, split_manifest in manifests.items()
    }

    inputs = [_readable(column) for column in zip(*(row.channels for row in surveys["train"]), strict=True)]
    info: Info = {
        "task": task,
        "columns": columns.dump(),
        "dimensions": _commonest([len(facts.shape) for facts in inputs[0]]),
        # Grey pictures go along with colour ones.
        "channels": [_commonest([f.channels for f in column if f.channels > 1 or f.affine]) for column in inputs],
    }
    info |= _taken(fitted, "dimensions", "channels")
    if fitted and fitted["task"] == task and not settings.classes:
        info |= _taken(fitted, "classes", "labels", "members", "classes_are_declared")
    elif segments:
        found = {label for facts in _readable([row.mask for row in surveys["train"]]) for label in facts.labels}
        info |= targets.classes_of_masks(found, settings.classes)
    elif task == "classification":
        info["classes"] = targets.classes_of_values(manifests["train"], settings.classes)
    each = (preflight.problems(manifests[name], surveys[name], info, is_split=True) for name in manifests)
    preflight.refuse([*(problem for of_split in each for problem in of_split), *preflight.shared_subjects(manifests)])
    if task != "regression" and len(info["classes"]) < 2:
        raise SettingError("data.train", f"has only one class, '{info['classes'][0]}'.")
    return manifests, surveys, info


def _taken(fitted: Info | None, *keys: str) -> Info:
    return {key: value for key, value in (fitted or {}).items() if key in keys}


def _readable(files: Any) -> list[Facts]:
    return [facts for facts in files if isinstance(facts, Facts)]


def _commonest(numbers: list[int]) -> int:
    return Counter(numbers or [1]).most_common(1)[0][0]


def _contents(row: Surveyed) -> str:
    return digest([facts.digest for facts in _readable([*row.channels, row.mask])])


def _median(shapes: list[list[int]]) -> list[int]:
    return np.median(shapes, axis=0).round().astype(int).tolist()


def _preparation(settings: ImageSettings, info: Info, images: list[Any]) -> dict[str, Any]:
    steps, dimensions = settings.dump(include=set(Preparation.model_fields)), info["dimensions"]
    steps |= {key: per_axis(f"data.{key}", steps[key], dimensions) for key in ("spacing", "resize") if steps[key]}
    for name, values in settings.normalise if isinstance(settings.normalise, FixedScale) else ():
        if len(values) not in (1, channels := sum(info["channels"])):
            raise SettingError(f"data.normalise.{name}", f"has {len(values)} numbers, for {channels} channels.")
    if steps["normalise"] == "auto":
        # A scanner's units change from volume to volume, but a picture's brightness and colour mean something.
        steps["normalise"] = "zscore" if images[0].affine else "dataset"
    if info["task"] != "segmentation" and not (settings.patch_size or settings.spacing or settings.resize):
        median = _median([facts.shape for facts in images])
        steps["resize"] = [math.ceil(side * min(1, _LARGEST_SIDE[dimensions] / max(median))) for side in median]
    return steps


def _fit(training: list[Entry], info: Info, settings: ImageSettings) -> torch.Tensor | None:
    """Adds to `info`, and returns each class's voxels if there are masks."""
    shapes, moments, counts = [], [], []
    for prepared in (entry.load() for entry in training):
        shapes.append(list(prepared["image"].shape[1:]))
        moments.append(prepared["moments"].clone())
        counts += [prepared["counts"].clone()] if "counts" in prepared else []
    dimensions, usual = info["dimensions"], _median(shapes)
    info["usual_shape"] = usual
    if settings.patch_size:
        info["patch_size"] = per_axis("data.patch_size", settings.patch_size, dimensions)
    else:
        info["patch_size"] = [min(_LARGEST_SIDE[dimensions], -(-side // 8) * 8) for side in usual] if counts else usual
    if info["preparation"]["normalise"] == "dataset":
        means, spreads = torch.stack(moments).numpy().swapaxes(0, 1)
        info["image_fit"] = _standardiser(means.mean(0), np.sqrt(means.var(0) + (spreads**2).mean(0)))
    if info["task"] == "regression":
        values = np.array([entry.case.values for entry in training], float)
        info["target_fit"] = _standardiser(values.mean(0), values.std(0))
    return torch.stack(counts).sum(0) if counts else None


def _standardiser(mean: np.ndarray, spread: np.ndarray) -> dict[str, list[float]]:
    return {"mean": mean.tolist(), "scale": np.where(spread > 1e-12 * abs(mean), spread, 1).tolist()}


def _describe(info: Info, manifest: Manifest, entries: dict[str, list[Entry]]) -> str:
    columns, steps = manifest.columns, info["preparation"]
    lines = [
        f"{info['dimensions']}D {info['task']} of {', '.join(columns.values or [columns.mask or ''])} "
        f"from {', '.join(columns.channels or ())}"
        + (f"; unused: {', '.join(manifest.unused)}" if manifest.unused else ""),
        f"normalise {steps['normalise']}; "
        + "".join(f"{key} {steps[key]}; " for key in ("spacing", "resize") if steps[key])
        + f"patches of {info['patch_size']}"
        + (f"; classes {', '.join(info['classes'])}" if "members" in info else ""),
    ]
    for name, split_entries in entries.items():
        lines.append(f"{name}: {len(split_entries):,} rows")
        lines[-1] += f" of {len({entry.case.subject for entry in split_entries}):,} subjects" if columns.subject else ""
        if info["task"] == "classification":
            counts = Counter(targets.class_name(entry.case.values[0]) for entry in split_entries)
            lines[-1] += "; classes " + ", ".join(f"{label}: {counts[label]:,}" for label in info["classes"][:20])
    return "\n".join(lines)
