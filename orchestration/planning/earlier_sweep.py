"""`search.start_from`: what a new sweep takes over from another."""

from typing import Any

from orchestration.config import keys
from orchestration.config.space import Space, applicable
from orchestration.data import files
from orchestration.data.seen_rows import seen_rows_files
from orchestration.planning.base_plan import BasePlan
from orchestration.records.folder import Folder
from orchestration.records.identity import as_known_to, identity_of
from orchestration.records.journal import JournalReader
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Trial

_HISTORY = ("trial", "news", "verdict", "retry")


def take_over(earlier: Folder, plan: BasePlan, recorder: Recorder) -> str:
    """Imports trials with the same code, data and settings. Others only guide the searcher. Returns a summary."""
    ledger, space = earlier.read_ledger(), plan.project.space
    unsearched = keys.flatten(earlier.read_settings())
    points = {t.number: _within(space, unsearched | t.best_params) for t in ledger.ranked() if t.has_ended}
    fitting = [(ledger.trials[number], point) for number, point in points.items() if point is not None]

    is_alike = as_known_to(earlier, plan.identity).beyond_search() == identity_of(earlier).beyond_search()
    if not is_alike or plan.inputs.changes(earlier) or plan.inputs.doubts(earlier) or plan.inputs.unseen():
        is_comparable = ledger.objective == plan.experiment.objective
        results = [[point, ledger.costs(trial)] for trial, point in fitting if is_comparable]
        recorder.record("priors", results=results)
        why = "" if is_comparable else " Its objective is another."
        return f"{len(results)} of the {len(points)} results in {earlier} guide the search.{why}"

    same = [trial for trial, point in fitting if point == trial.first_params and _has_only_its_own_past(trial)]
    # The winner has to have its checkpoint.
    while same and not all(one.best and files.exists(earlier / one.best.checkpoint) for one in same[0].replicates):
        del same[0]
    _import(earlier, sorted(same, key=lambda trial: trial.number), recorder)
    recorder.record("priors", results=[[point, ledger.costs(trial)] for trial, point in fitting if trial not in same])
    return f"{len(same)} of the {len(points)} trials in {earlier} join this sweep, and aren't trained again."


def _has_only_its_own_past(trial: Trial) -> bool:
    return not (trial.clones or trial.by_hand or any(replicate.shared_steps for replicate in trial.replicates))


def _within(space: Space, settings: dict[str, Any]) -> dict[str, Any] | None:
    point = applicable(space, settings)
    is_whole = all(key in point for key in space if space[key].applies(point))
    return point if is_whole and all(value in space[key] for key, value in point.items()) else None


def _import(earlier: Folder, trials: list[Trial], recorder: Recorder) -> None:
    numbers = {trial.number: new for new, trial in enumerate(trials)}
    side_files = earlier.read_ledger().side_files
    for seen_rows in seen_rows_files(earlier.location) if trials else ():
        files.write(recorder.folder / seen_rows, files.read(earlier / seen_rows))
    for event in JournalReader(earlier.location):
        if event["event"] not in _HISTORY or event["trial"] not in numbers:
            continue
        if event.get("replicate", 0) not in range(recorder.ledger.design.count):
            continue
        old, new = event["trial"], numbers[event["trial"]]
        if name := event.get("checkpoint"):
            event["checkpoint"] = name.replace(f"trial-{old:04d}", f"trial-{new:04d}")
            event["heads"] = side_files.get(name, [])  # a winner has since been made whole
            if files.exists(earlier / name):
                recorder.adopt(earlier / name, event["heads"], new, event["checkpoint"])
        event.pop("artifacts", None)
        event |= {"trial": new, "imported": f"{files.name_of(earlier.location)}, trial {old}"}
        recorder.record(**event)
