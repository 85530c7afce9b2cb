"""Everything that is wrong with a manifest's rows, found before any training."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestration import InputError
from trainables.imaging.manifest import Case, Manifest
from trainables.imaging.sources import JPEG
from trainables.imaging.survey import Facts, Surveyed
from trainables.imaging.targets import class_name, is_number

Info = dict[str, Any]


def problems(manifest: Manifest, surveyed: list[Surveyed], info: Info, is_split: bool = False) -> Iterator[str]:
    columns = manifest.columns
    for case, row in zip(manifest.cases, surveyed, strict=True):
        files = dict(zip(columns.channels or (), row.channels, strict=True))
        masks = {columns.mask: row.mask} if columns.mask and row.mask else {}
        found = [
            *((name, facts) for name, facts in (files | masks).items() if isinstance(facts, str)),
            *_unlike_training(files, info),
            *_unlike_each_other(files | masks),
            *((name, problem) for name, facts in masks.items() for problem in _unknown_labels(case, facts, info)),
            *_bad_values(dict(zip(columns.values or (), case.values, strict=True)), info),
            *([(columns.subject, "is empty")] if is_split and columns.subject and not case.subject else []),
        ]
        yield from (f"{case.where}, {column}: {problem}." for column, problem in found)


def shared_subjects(manifests: dict[str, Manifest]) -> Iterator[str]:
    first_seen: dict[str, tuple[str, Case]] = {}
    for split, manifest in manifests.items():
        for case in manifest.cases:
            image = os.path.realpath(case.channels[0].path) if case.channels[0] else ""
            for shared in filter(None, [case.subject and f"subject '{case.subject}'", image]):
                other, earlier = first_seen.setdefault(shared, (split, case))
                if other != split:
                    yield f"{case.where}: {shared} is in both the {split} and the {other} data ({earlier.where})."
                    break


def refuse(found: list[str]) -> None:
    if found:
        raise InputError("\n".join([f"The data has {len(found):,} problem{'s' if len(found) > 1 else ''}:", *found]))


def _unlike_training(files: dict[str, Facts | str], info: Info) -> Iterator[tuple[str, str]]:
    for (name, facts), channels in zip(files.items(), info["channels"], strict=True):
        if isinstance(facts, str):
            continue
        if len(facts.shape) != info["dimensions"]:
            yield name, f"is {len(facts.shape)}D, and the training images are {info['dimensions']}D"
        elif facts.channels != channels and not (facts.channels == 1 and facts.affine is None):
            yield name, f"has {facts.channels} channels, and the training images have {channels}"


def _unlike_each_other(files: dict[str, Facts | str]) -> Iterator[tuple[str, str]]:
    readable = [(name, facts) for name, facts in files.items() if not isinstance(facts, str)]
    for name, facts in readable[1:]:
        first_name, first = readable[0]
        if first.is_dicom_slice and facts.affine is None:  # as `prepare` turns it
            facts = facts._replace(shape=facts.shape[::-1], affine=first.affine)
        if facts.shape != first.shape:
            yield name, f"has the shape {facts.shape}, and {first_name} has {first.shape}"
        elif (facts.affine is None) != (first.affine is None):
            yield name, f"only one of it and {first_name} has a geometry, so their axes can't be matched"
        elif facts.affine and first.affine:
            # By how far a corner can move, against half a voxel.
            moved = np.abs(np.subtract(facts.affine, first.affine))[:3] @ [*[*first.shape, 0][:3], 1]
            if moved.max() > np.linalg.norm(np.array(first.affine)[:3, :3], axis=0).min() / 2:
                yield name, f"has another origin, spacing or direction than {first_name}"


def _unknown_labels(case: Case, facts: Facts | str, info: Info) -> Iterator[str]:
    if isinstance(facts, str) or not case.mask:
        return
    if case.mask.ending in JPEG:
        if not info["classes_are_declared"]:
            yield "is a JPEG, which blurs labels. List the true ones in data.classes, and pixels go to the nearest"
    elif unknown := sorted(set(facts.labels) - set(info["labels"])):
        yield f"has the unknown label {', '.join(map(str, unknown[:10]))}; the classes are {_listed(info)}"


def _bad_values(values: dict[str, Any], info: Info) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if value is None:
            yield name, "is empty"
        elif info["task"] == "classification":
            if class_name(value) not in info["classes"]:
                yield name, f"'{value}' is an unknown label; the classes are {_listed(info)}"
        elif not is_number(value):
            yield name, f"'{value}' is not a number"


def _listed(info: Info) -> str:
    return ", ".join(info["classes"][:20]) + (", ..." if len(info["classes"]) > 20 else "")
