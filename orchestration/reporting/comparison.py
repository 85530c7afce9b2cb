"""`orchestrate compare`: how two experiments differ, and whether their scores can be compared."""

import difflib
import os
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
from orchestration.reporting.verdict import Pairs, judge


class Comparison(BaseModel):
    """Only what differs is listed, the first experiment's value first."""

    results: tuple[Result, Result]
    settings: Pairs
    winners: Pairs  # the best trials' searched settings
    data: Pairs  # fingerprints of files, and the sizes of the splits
    packages: Pairs
    code: dict[str, str]  # a unified diff for each file
    same_splits: bool
    verdict: str


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str], *, storage: str | None = None) -> Comparison:
    folders = [find_folder(os.fspath(given), storage_root(storage)) for given in (first, second)]
    ledgers = list(map(inspect, folders))
    results = list(map(summarise, folders, ledgers))
    written = [folder.read_settings() for folder in folders]
    settings = _differing(*(_flat_settings(side, other) for side, other in (written, written[::-1])))
    data = _differing(*map(_data, folders)) | _other_data(folders)
    same_splits, verdict = judge(folders, ledgers, settings, data)
    return Comparison(
        results=(results[0], results[1]),
        settings={key: pair for key, pair in settings.items() if key != "storage"},
        winners=_differing(*(result.best.params if result.best else {} for result in results)),
        data=data,
        packages=_differing(*map(_packages, folders)),
        code={name: _diff(folders, name) for name in _differing(*(identity_of(folder).code for folder in folders))},
        same_splits=same_splits,
        verdict=verdict,
    )


def show(comparison: Comparison) -> None:
    first, second = comparison.results
    echo(f"A: {first.folder} ({first.state})\nB: {second.folder} ({second.state})\n")
    scores = [
        {name: text.with_interval(mean, best.intervals.get(name)) for name, mean in best.metrics.items()}
        if best
        else {}
        for best in (first.best, second.best)
    ]
    sections = {
        "results": {name: (scores[0].get(name), scores[1].get(name)) for name in scores[0] | scores[1]},
        "winning settings": comparison.winners,
        "settings": comparison.settings,
        "data": comparison.data,
        "packages": comparison.packages,
    }
    for heading, pairs in sections.items():
        if pairs:
            text.show(text.table([heading, "A", "B"], [[name, *pair] for name, pair in pairs.items()]))
            echo()
    for diff in comparison.code.values():
        echo(diff)
    same = [name for name in ("settings", "data", "packages", "code") if not getattr(comparison, name)]
    echo((f"The same: {', '.join(same)}.\n" if same else "") + comparison.verdict)


def _differing(*sides: dict[str, Any]) -> Pairs:
    first, second = sides
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}


def _flat_settings(side: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Settings by dotted key. If only this side has a search, the search's defaults are left out."""
    flat = keys.flatten(side)
    if side.get("search") and not other.get("search"):
        defaults = keys.flatten(Search().dump() | {"algorithm": None}, "search.")
        return {key: value for key, value in flat.items() if value != defaults.get(key)}
    return flat


def _data(folder: Folder) -> dict[str, Any]:
    identity = identity_of(folder)
    found = keys.flatten(
        {key: part for key, part in identity.data.items() if key.startswith(("data.", "sources.", "rows"))}
    )
    found |= {"sampled items": identity.samples} if identity.samples else {}
    return {key: part if isinstance(part, int) else "".join(part)[:12] for key, part in found.items()}


def _other_data(folders: list[Folder]) -> Pairs:
    """Differences in data that no setting names, where both folders have a record of it."""

    def recorded(folder: Folder) -> dict[str, str]:
        inputs = folder.manifest.get(INPUTS, {})
        found = {f"file {place}": found_digest for place, found_digest in inputs.get("files", {}).items()}
        for source, kinds in inputs.get("data", {}).items():
            found |= {
                f"{'all' if kind == 'items' else kind} items of {source}": of_kind for kind, of_kind in kinds.items()
            }
        return {key: digest(value)[:12] for key, value in found.items() if value}

    return {key: pair for key, pair in _differing(*map(recorded, folders)).items() if None not in pair}


def _packages(folder: Folder) -> dict[str, str]:
    return dict(line.split("==", 1) for line in files.read(folder / PACKAGES).decode().splitlines())


def _diff(folders: list[Folder], name: str) -> str:
    places = (folder / f"code/{name}" for folder in folders)
    first, second = (
        files.read(place).decode(errors="replace").splitlines() if files.exists(place) else [] for place in places
    )
    return "\n".join(difflib.unified_diff(first, second, f"A/{name}", f"B/{name}", lineterm=""))
