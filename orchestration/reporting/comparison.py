"""`orchestrate compare`: how experiments differ, and whether their scores can be compared."""

import difflib
import itertools
import os
import string
from typing import Any

from pydantic import BaseModel

from orchestration.config import keys
from orchestration.config.search import Search
from orchestration.console import text
from orchestration.console.terminal import echo
from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.records.folder import Folder, find_folder, storage_root
from orchestration.records.identity import INPUTS, identity_of
from orchestration.records.provenance import PACKAGES
from orchestration.records.summary import Result, inspect, summarise
from orchestration.reporting.verdict import judge

Differences = dict[str, tuple[Any, ...]]  # by key, a value for each experiment


class Comparison(BaseModel):
    """Only what differs is listed, with the experiments' values in their order."""

    results: tuple[Result, ...]
    settings: Differences
    winners: Differences  # the best trials' searched settings
    data: Differences  # fingerprints of files, and the sizes of the splits
    packages: Differences
    code: dict[str, str]  # for each file, unified diffs from the first experiment's
    same_splits: bool
    verdict: str  # with more than two experiments, a line for each pair


def compare(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str] | None = None,
    *others: str | os.PathLike[str],
    storage: str | None = None,
) -> Comparison:
    given = [first] if second is None else [first, second, *others]
    folders = [find_folder(os.fspath(name), storage_root(storage)) for name in given]
    ledgers = list(map(inspect, folders))
    results = list(map(summarise, folders, ledgers))
    written = [folder.read_settings() for folder in folders]
    verdicts = {}
    for pair in itertools.combinations(range(len(folders)), 2):
        both, labels = [folders[side] for side in pair], list(map(_label, pair))
        differences = _other_settings([written[side] for side in pair]), _other_data(both)
        verdicts[" and ".join(labels)] = judge(both, [ledgers[side] for side in pair], *differences, labels)
    return Comparison(
        results=tuple(results),
        settings={key: values for key, values in _other_settings(written).items() if key != "storage"},
        winners=_differing(*(result.best.params if result.best else {} for result in results)),
        data=_other_data(folders),
        packages=_differing(*map(_packages, folders)),
        code={name: _diff(folders, name) for name in _differing(*(identity_of(folder).code for folder in folders))},
        same_splits=all(same_splits for same_splits, _ in verdicts.values()),
        verdict="\n".join(line if len(verdicts) == 1 else f"{pair}: {line}" for pair, (_, line) in verdicts.items()),
    )


def show(comparison: Comparison) -> None:
    labels = list(map(_label, range(len(comparison.results))))
    for label, result in zip(labels, comparison.results, strict=True):
        echo(f"{label}: {result.folder} ({result.state})")
    echo()
    scores = [
        {name: text.with_interval(mean, best.intervals.get(name)) for name, mean in best.metrics.items()}
        if best
        else {}
        for best in (result.best for result in comparison.results)
    ]
    sections = {
        "results": _side_by_side(*scores),
        "winning settings": comparison.winners,
        "settings": comparison.settings,
        "data": comparison.data,
        "packages": comparison.packages,
    }
    for heading, rows in sections.items():
        if rows:
            text.show(text.table([heading, *labels], [[name, *values] for name, values in rows.items()]))
            echo()
    for diff in comparison.code.values():
        echo(diff)
    same = [name for name in ("settings", "data", "packages", "code") if not getattr(comparison, name)]
    if comparison.verdict:
        echo((f"The same: {', '.join(same)}.\n" if same else "") + comparison.verdict)


def _label(place: int) -> str:
    """A to Z, and then A2 and so on."""
    rounds, letter = divmod(place, len(string.ascii_uppercase))
    return string.ascii_uppercase[letter] + (str(rounds + 1) if rounds else "")


def _side_by_side(*sides: dict[str, Any]) -> Differences:
    return {key: tuple(side.get(key) for side in sides) for key in itertools.chain(*sides)}


def _differing(*sides: dict[str, Any]) -> Differences:
    return {key: values for key, values in _side_by_side(*sides).items() if any(one != values[0] for one in values)}


def _other_settings(written: list[dict[str, Any]]) -> Differences:
    """If some have no search, the others' searches leave out their defaults."""
    all_search = all(side.get("search") for side in written)
    defaults = {} if all_search else keys.flatten(Search().dump() | {"algorithm": None}, "search.")
    flat = map(keys.flatten, written)
    return _differing(*({key: value for key, value in side.items() if value != defaults.get(key)} for side in flat))


def _data(folder: Folder) -> dict[str, Any]:
    identity = identity_of(folder)
    found = keys.flatten(
        {key: part for key, part in identity.data.items() if key.startswith(("data.", "sources.", "rows"))}
    )
    found |= {"sampled items": identity.samples} if identity.samples else {}
    return {key: part if isinstance(part, int) else "".join(part)[:12] for key, part in found.items()}


def _other_data(folders: list[Folder]) -> Differences:
    """Data that no setting names counts only where all folders have a record of it."""

    def recorded(folder: Folder) -> dict[str, str]:
        inputs = folder.manifest.get(INPUTS, {})
        found = {f"file {place}": found_digest for place, found_digest in inputs.get("files", {}).items()}
        for source, kinds in inputs.get("data", {}).items():
            found |= {
                f"{'all' if kind == 'items' else kind} items of {source}": of_kind for kind, of_kind in kinds.items()
            }
        return {key: digest(value)[:12] for key, value in found.items() if value}

    unnamed = {key: values for key, values in _differing(*map(recorded, folders)).items() if None not in values}
    return _differing(*map(_data, folders)) | unnamed


def _packages(folder: Folder) -> dict[str, str]:
    return dict(line.split("==", 1) for line in files.read(folder / PACKAGES).decode().splitlines())


def _diff(folders: list[Folder], name: str) -> str:
    places = (folder / f"code/{name}" for folder in folders)
    first, *others = (
        files.read(place).decode(errors="replace").splitlines() if files.exists(place) else [] for place in places
    )
    diffs = (
        difflib.unified_diff(first, other, f"A/{name}", f"{_label(place)}/{name}", lineterm="")
        for place, other in enumerate(others, start=1)
    )
    return "\n".join(itertools.chain(*diffs))
