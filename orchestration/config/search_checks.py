"""What a search has to satisfy as a whole, beyond the type of each key."""

import graphlib
import itertools
from typing import Any

from orchestration.config import keys
from orchestration.config.experiment import Experiment
from orchestration.config.roles import RESERVING_KEYS
from orchestration.config.search import MAX_TRIALS, Search
from orchestration.config.space import VARIANT, Space, applicable, branches, in_order, searched_keys
from orchestration.config.validation import OTHER_NAMES, dotted_keys, elsewhere
from orchestration.errors import SettingError, suggest

MAX_BRANCHES = 10_000
_MUTATING = ("pbt", "PopulationBasedTraining", "PB2")
_STARTS = ("trainer.resume_from", "trainer.pretrained")
SEARCHABLE = (
    "seed",
    "data",
    "model",
    "optimizer",
    "optimizers",
    "lr_scheduler",
    "trainer",
    "curriculum",
    "sources",
    "tasks",
    "actors",
    "params",
)


def check_search(search: Search | None) -> None:
    if search is None or not search.space:
        example = "search: {budget: 16, space: {optimizer.lr: {loguniform: [1e-4, 1e-1]}}}"
        raise SettingError("search.space", f"is empty. Use `orchestrate run`, or add, say, {example}")
    if search.budget and search.scheduler.name != "budget":
        raise SettingError("search.scheduler", "can't be chosen beside search.budget, which has its own. Keep one.")
    if search.scheduler.name == "budget" and not search.budget:
        raise SettingError("search.scheduler", "is budget, which needs search.budget.")
    _check_variants(search.space)
    if VARIANT in search.space and (search.trials or MAX_TRIALS) < (count := search.space[VARIANT].count):
        raise SettingError(
            "search.trials", f"is {search.trials}, too few for {count} variants. Raise it, or set it to null."
        )
    for key, values in search.space.items():
        if values.variants:
            continue
        if key in _STARTS:
            raise SettingError(f"search.space.{key}", "can't be searched. Run a sweep for each start.")
        if key.partition(".")[0] not in SEARCHABLE:
            hint = suggest(key, dotted_keys(Experiment, SEARCHABLE)) if key not in OTHER_NAMES else ""
            problem = f"can't be searched: a key starts with one of {', '.join(SEARCHABLE)}."
            raise SettingError(f"search.space.{key}", f"{problem} {hint or elsewhere(key)}")
        if key in (*RESERVING_KEYS, "actors"):
            raise SettingError(f"search.space.{key}", "can't be searched, since every trial reserves the same room.")
        if search.algorithm == "grid" and values.values is None:
            fix = "List its values with choice, or set search.budget."
            raise SettingError(f"search.space.{key}", f"is continuous, and a grid can't cover it. {fix}")
    if search.confirm and search.scheduler.name.rpartition(".")[2] in _MUTATING:
        problem = "trains one configuration again, and a winner of PBT has been through several."
        raise SettingError("search.confirm", f"{problem} Use replicates.seeds.")
    _check_conditions(search.space)
    _check_starts(search)
    if search.algorithm != "grid" and not (search.budget or search.trials or search.time):
        raise SettingError("search", f"needs budget, trials or time, to end its {search.algorithm_name} search.")
    if search.trial_limit() > MAX_TRIALS:
        raise SettingError("search.space", f"makes a grid of {search.trial_limit():,}; the limit is {MAX_TRIALS:,}.")


def check_comparable(experiment: Experiment) -> None:
    objective, scheduler = experiment.objective, experiment.lr_scheduler
    for key in searched_keys(experiment.search.space) if experiment.search else ():
        if any(keys.is_within(key, section) for section in objective.deciding_keys):
            fix = "Choose another objective.metric, such as val/accuracy."
            raise SettingError(
                f"search.space.{key}", f"changes what {objective.metric} means, so trials can't be ranked by it. {fix}"
            )
        if key == "optimizer.lr" and scheduler and "max_lr" in scheduler.arguments:
            fix = "Search that; or for OneCycleLR take it out, and the optimizer's rate is the peak."
            raise SettingError(f"search.space.{key}", f"has no effect beside lr_scheduler.max_lr. {fix}")


def check_replicates(experiment: Experiment) -> None:
    design, search = experiment.replicates, experiment.search
    varied = {
        "seed": design.seeds > 1 or bool(search and search.confirm),
        "data.val": design.folds > 1,
        "data.test": design.test_folds > 1,
    }
    for key in (key for key in varied if varied[key] and search and key in search.space):
        raise SettingError(f"search.space.{key}", "is varied by replicates or search.confirm already. Take it out.")
    if experiment.trainer.resume_from and (design.count > 1 or varied["seed"]):
        raise SettingError("trainer.resume_from", "continues one training, so it can't have replicates.")
    if experiment.trainer.resume_from and search and search.budget:
        raise SettingError("search.budget", "counts whole runs, and trainer.resume_from trains only part of one.")
    data = experiment.data if isinstance(experiment.data, dict) else {}
    for name in ("val", "test"):
        written = data.get(name)
        if varied[f"data.{name}"] and isinstance(written, str) and not written.strip(" %").replace(".", "").isdigit():
            raise SettingError(f"data.{name}", "is a file, and replicates asks for folds in its place. Keep one.")


def check_refit(experiment: Experiment) -> None:
    scheduler = experiment.search.scheduler.name.rpartition(".")[2] if experiment.search else None
    obstacles = {
        "PBT, whose winner has been through several settings": scheduler in _MUTATING,
        "replicates.test_folds, where each test fold has a winner of its own": experiment.replicates.test_folds > 1,
        "trainer.resume_from, which continues one training on its own data": experiment.trainer.resume_from,
        "a curriculum or sources": experiment.curriculum or experiment.sources,
        "actors.psi, which learns from the validation data": experiment.actors.psi,
    }
    for obstacle in (obstacle for obstacle, applies in obstacles.items() if applies and experiment.refit):
        raise SettingError("refit", f"can't go with {obstacle}.")


def ways_to_add_seeds(settings: dict[str, Any]) -> list[str]:
    """The keys that this sweep could set to train on more seeds, for the report's advice."""
    search = settings["search"]
    if "seed" in search["space"] or settings.get("trainer", {}).get("resume_from"):
        return []
    is_mutating = search["scheduler"].get("name", "").rpartition(".")[2] in _MUTATING
    return ["replicates.seeds"] if is_mutating else ["search.confirm", "replicates.seeds"]


def _check_variants(space: Space) -> None:
    for name, settings in (space[VARIANT].variants or {}).items() if VARIANT in space else ():
        for key in settings:
            where = f"search.variants.{name}.{key}"
            if key.partition(".")[0] not in SEARCHABLE or key in (*RESERVING_KEYS, *_STARTS, "actors"):
                hint = elsewhere(key) or suggest(key, dotted_keys(Experiment, SEARCHABLE))
                raise SettingError(where, f"can't differ between trials. {hint}")
            if key in space:
                raise SettingError(where, "is in search.space too. Keep one.")


def _check_conditions(space: Space) -> None:
    for key, values in space.items():
        for parent, wanted in (values.when or {}).items():
            where = f"search.space.{key}"
            if parent not in space or space[parent].values is None:
                listed = [other for other in space if space[other].values is not None and other != key]
                problem = f"depends on {parent}, which is not a searched choice or range of whole numbers."
                raise SettingError(where, f"{problem} {suggest(parent, listed)}")
            choices, bounds = space[parent].choice, space[parent].bounds
            if not any(one in space[parent] for one in [wanted, *(wanted if isinstance(wanted, list) else ())]):
                possible = f"one of {choices}" if choices else "a whole number from {} to {}".format(*bounds)
                raise SettingError(where, f"never applies: {parent} is {possible}, and never {wanted}.")
    try:
        in_order(space)
    except graphlib.CycleError as error:
        raise SettingError("search.space", f"has conditions in a circle: {' -> '.join(error.args[1])}.") from None
    if len(list(itertools.islice(branches(space), MAX_BRANCHES + 1))) > MAX_BRANCHES:
        raise SettingError("search.space", f"has conditions on over {MAX_BRANCHES:,} combinations of choices.")


def _check_starts(search: Search) -> None:
    for index, point in enumerate(search.start):
        for key, value in point.items():
            where = f"search.start.{index}"
            if key not in search.space:
                raise SettingError(where, f"sets {key}, which isn't searched. {suggest(key, search.space)}")
            if value not in search.space[key]:
                raise SettingError(where, f"sets {key} to {value!r}, outside its range in search.space.")
            if key not in applicable(search.space, point):
                raise SettingError(where, f"sets {key}, which applies only when {search.space[key].when}.")
