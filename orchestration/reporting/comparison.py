"""`orchestrate compare`: how two experiments differ, and whether their scores can be compared."""

import difflib
import os
from typing import Any

import pyarrow.parquet
from pydantic import BaseModel

from orchestration.config import keys
from orchestration.config.search import Search
from orchestration.console import text
from orchestration.data import files
from orchestration.records.folder import Folder, find_folder, storage_root
from orchestration.records.identity import identity_of
from orchestration.records.intervals import Sample
from orchestration.records.ledger import Ledger
from orchestration.records.provenance import PACKAGES, SPLITS
from orchestration.records.summary import Result, inspect, summarise

Pairs = dict[str, tuple[Any, Any]]
_DECIDE_THE_SPLITS = ("data.val", "data.test", "data.split_seed", "replicates.folds", "replicates.test_folds")
_DECIDE_THE_SCORE = ("data.target", "data.task", "data.classes", "data.columns", "trainer.val_batches")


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
    settings = _differing(*(_flat_settings(own, other) for own, other in (written, written[::-1])))
    data = _differing(*map(_data, folders))
    same_splits = _have_same_splits(folders, settings, data)
    return Comparison(
        results=(results[0], results[1]),
        settings={key: pair for key, pair in settings.items() if key != "storage"},
        winners=_differing(*(result.best.params if result.best else {} for result in results)),
        data=data,
        packages=_differing(*map(_packages, folders)),
        code={name: _diff(folders, name) for name in _differing(*(identity_of(folder).code for folder in folders))},
        same_splits=same_splits,
        verdict=_verdict(ledgers, same_splits, settings),
    )


def show(comparison: Comparison) -> None:
    first, second = comparison.results
    print(f"A: {first.folder} ({first.state})\nB: {second.folder} ({second.state})\n")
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
            print()
    print(*comparison.code.values(), sep="\n", end="\n" * bool(comparison.code))
    same = [name for name in ("settings", "data", "packages", "code") if not getattr(comparison, name)]
    print(f"The same: {', '.join(same)}.\n" * bool(same) + comparison.verdict)


def _differing(*sides: dict[str, Any]) -> Pairs:
    first, second = sides
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}


def _flat_settings(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Where only one side has a search, its defaults are no news."""
    flat = keys.flatten(own)
    if own.get("search") and not other.get("search"):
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


def _packages(folder: Folder) -> dict[str, str]:
    return dict(line.split("==", 1) for line in files.read(folder / PACKAGES).decode().splitlines())


def _diff(folders: list[Folder], name: str) -> str:
    places = (folder / f"code/{name}" for folder in folders)
    first, second = (
        files.read(place).decode(errors="replace").splitlines() if files.exists(place) else [] for place in places
    )
    return "\n".join(difflib.unified_diff(first, second, f"A/{name}", f"B/{name}", lineterm=""))


def _have_same_splits(folders: list[Folder], settings: Pairs, data: Pairs) -> bool:
    has_files = all(any(key.startswith("data.") for key in identity_of(folder).data) for folder in folders)
    # Sampled items also differ with preprocessing, so they count only where no file vouches for the data.
    if set(data) - ({"sampled items"} if has_files else set()):
        return False
    if all(files.exists(folder / SPLITS) for folder in folders):
        first, second = (pyarrow.parquet.read_table(files.open_file(folder / SPLITS)) for folder in folders)
        return bool(first.equals(second))
    # A file that has only moved has the same fingerprint.
    return not any(
        key.startswith(_DECIDE_THE_SPLITS) and not all(isinstance(v, str) for v in pair)
        for key, pair in settings.items()
    )


def _verdict(ledgers: list[Ledger], same_splits: bool, settings: Pairs) -> str:
    if not same_splits:
        return "Warning: the data or its splits differ, so the scores are not on the same rows and can't be compared."
    first, second = ledgers
    if (first.objective.metric, first.objective.mode) != (second.objective.metric, second.objective.mode):
        return "The splits are the same, but the objectives differ."
    deciding = _DECIDE_THE_SCORE + first.objective.deciding_keys
    if differing := [key for key in settings if any(keys.is_within(key, section) for section in deciding)]:
        return f"Warning: {differing[0]} differs, so {first.objective.metric} means something else on each side."
    if not (first.best and second.best):
        return "The splits are the same. There aren't two results yet."
    samples = [
        Sample.of([ledger.cost(one.best) for one in best.replicates if one.best], ledger.design)
        for ledger, best in ((first, first.best), (second, second.best))
    ]
    if min(len(sample.scores) for sample in samples) < 2:
        return "The splits are the same. Without replicates on both sides, a difference may be luck."
    # Each side's winner was picked from among all of its trials.
    rivals = len(first.ranked()) + len(second.ranked())
    better = [
        name for name, own, other in zip("AB", samples, samples[::-1], strict=True) if other.is_above(own, rivals)
    ]
    outcome = f"{better[0]} is better, at 95% confidence" if better else "A and B can't be told apart"
    return f"The splits are the same. On {first.objective.metric}, {outcome}."
