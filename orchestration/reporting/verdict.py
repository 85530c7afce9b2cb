"""Whether two experiments' scores can be compared, and which is better."""

from typing import Any

import pyarrow.parquet

from orchestration.config import keys
from orchestration.config.experiment import Goal
from orchestration.console import text
from orchestration.data import files
from orchestration.records.folder import Folder
from orchestration.records.identity import identity_of
from orchestration.records.intervals import Sample, against_best
from orchestration.records.ledger import Ledger
from orchestration.records.provenance import SPLITS

Pairs = dict[str, tuple[Any, ...]]
_DECIDE_THE_SPLITS = (
    "data.val",
    "data.test",
    "data.split_seed",
    "data.time",
    "replicates.folds",
    "replicates.test_folds",
)
_DECIDE_THE_SCORE = ("data.target", "data.task", "data.classes", "data.columns", "trainer.val_batches")
_OTHER_ROWS = "Warning: the data or its splits differ, so the scores are not on the same rows"


def judge(
    folders: list[Folder], ledgers: list[Ledger], settings: Pairs, data: Pairs, labels: list[str]
) -> tuple[bool, str]:
    """Whether the splits are shown to be the same, and the verdict. `settings` and `data` list what differs."""
    if any(folder.runner != "trainable" for folder in folders):
        if _have_same_data(folders, data, False) is False:
            return False, f"{_OTHER_ROWS} and can't be compared."
        doubt = "Your code chooses its own held-out data. If that is the same on both sides:"
        return False, f"{doubt} {_outcome(ledgers, labels, settings, False, is_paired=False)}"
    if two_trainables := "trainable" in settings:  # a key that only one of them has says nothing about the other
        own_keys = [set(keys.flatten(folder.read_settings())) for folder in folders]
        settings = {key: pair for key, pair in settings.items() if all(key in side_keys for side_keys in own_keys)}
    same_data = _have_same_data(folders, data, two_trainables)
    same_rows = _hold_out_same_rows(folders, settings, data)
    if same_data and same_rows:
        return True, f"The splits are the same. {_outcome(ledgers, labels, settings, two_trainables, is_paired=True)}"
    if same_data is None and same_rows:
        doubt = "The same row numbers are held out, but each trainable makes its own data. This holds if that is alike:"
        return False, f"{doubt} {_outcome(ledgers, labels, settings, two_trainables, is_paired=True)}"
    if same_data and two_trainables and not any(key.startswith("replicates.") for key in _splitting(settings)):
        doubt = "Warning: the two trainables split the same data differently, which may explain a small difference."
        return False, f"{doubt} {_outcome(ledgers, labels, settings, two_trainables, is_paired=False)}"
    return False, f"{_OTHER_ROWS} and can't be compared."


def _have_same_data(folders: list[Folder], data: Pairs, two_trainables: bool) -> bool | None:
    """Whether two experiments had the same data. None if nothing shows it either way."""
    identities = list(map(identity_of, folders))
    read = [{key: found for key, found in identity.data.items() if key.startswith("data.")} for identity in identities]
    if any(key.startswith("file ") for key in data):
        return False
    if not two_trainables:
        # Items also differ with preprocessing, so they count only where no file vouches for the data.
        return not [key for key in data if not (all(read) and " items" in key)]
    if all(read):  # each may have another name for the key
        return sorted(map(repr, read[0].values())) == sorted(map(repr, read[1].values()))
    return True if identities[0].samples and not data else None


def _hold_out_same_rows(folders: list[Folder], settings: Pairs, data: Pairs) -> bool:
    if any(key.startswith("rows") and None not in pair for key, pair in data.items()):
        return False
    if all(files.exists(folder / SPLITS) for folder in folders):
        first, second = (pyarrow.parquet.read_table(files.open_file(folder / SPLITS)) for folder in folders)
        return bool(first.equals(second))
    return not _splitting(settings)


def _splitting(settings: Pairs) -> list[str]:
    """The settings that decide the splits. Paths are left out, since a moved file has the same fingerprint."""
    return [
        key
        for key, pair in settings.items()
        if key.startswith(_DECIDE_THE_SPLITS) and not all(isinstance(value, str) for value in pair)
    ]


def _outcome(ledgers: list[Ledger], labels: list[str], settings: Pairs, two_trainables: bool, is_paired: bool) -> str:
    winners = [ledger.best for ledger in ledgers if ledger.best]
    if len(winners) < 2:
        return "There aren't two results yet."
    goals = [Goal(metric=ledger.objective.metric, mode=ledger.objective.mode) for ledger in ledgers]
    shared = [goal for goal in goals if all(goal.metric in winner.best_metrics for winner in winners)]
    if not shared or (goals[0].metric == goals[1].metric and goals[0] != goals[1]):
        return "But the objectives differ."
    goal = min(shared, key=lambda goal: bool(goal.deciding_keys))  # a loss is the least comparable
    deciding = _DECIDE_THE_SCORE + goal.deciding_keys
    if differing := [key for key in settings if any(keys.is_within(key, section) for section in deciding)]:
        return f"Warning: {differing[0]} differs, so {goal.metric} means something else on each side."
    caveats = [
        f" The objectives differ: {name} was picked by {side_goal.metric}."
        for name, side_goal in zip(labels, goals, strict=True)
        if side_goal != goal
    ]
    if two_trainables and goal.deciding_keys:
        caveats.append(" Each trainable defines its own loss; check that they agree.")
    samples = [
        Sample.of([goal.cost(one.best.metrics[goal.metric]) for one in winner.replicates if one.best], ledger.design)
        for winner, ledger in zip(winners, ledgers, strict=True)
    ]
    both = " and ".join(labels)
    ahead, behind = sorted(range(2), key=lambda side: samples[side].mean)
    scores = " against ".join(text.value(winners[side].best_metrics[goal.metric]) for side in (ahead, behind))
    if min(len(sample.scores) for sample in samples) < 2:
        lead = f"{labels[ahead]} is ahead" if samples[0].mean != samples[1].mean else f"{both} are equal"
        outcome = f"{lead} ({scores}). Without replicates on both sides, a difference may be luck"
    else:
        rivals = sum(len(ledger.ranked()) for ledger in ledgers)  # each winner was picked from among its trials
        [standing] = against_best(samples[ahead], [samples[behind]], rivals, is_paired)
        outcome = {
            "worse": f"{labels[ahead]} is better, at 95% confidence",
            "probably worse": f"{labels[ahead]} is probably better, but the replicates vary too much to be sure",
            "can't tell": f"{both} can't be told apart",
        }[standing] + f" ({scores})"
    return f"On {goal.metric}, {outcome}.{''.join(caveats)}"
