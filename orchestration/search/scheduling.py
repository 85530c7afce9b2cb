"""Where the coordinator gets new trials from, and who hears their results."""

import math
from collections.abc import Callable

from orchestration.console.progress import Progress
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Trial
from orchestration.search.plan import SearchPlan
from orchestration.search.searchers import Params
from orchestration.search.suggestions import Suggestions


class Scheduling:
    """Without Tune: every trial trains to its end. `TuneScheduling` is the usual kind."""

    rungs: range | frozenset[int] = frozenset()  # the validations at which a scheduler may act
    population_end = 0  # the trials below this number belong to a population, so all of them have to run

    slots = 1  # how many assignments can run at once

    def __init__(self, suggestions: Suggestions) -> None:
        self.suggestions = suggestions

    @property
    def room(self) -> float:
        """How many new trials may be suggested now."""
        return math.inf

    def is_rung(self, number: int, validation: int) -> bool:
        """Whether the scheduler is to judge this trial there."""
        return validation in self.rungs

    def suggest(self, number: int) -> Params | None:
        """None if the searcher has to wait for results. Raises Exhausted."""
        return self.suggestions.suggest(number)

    def start(self, trial: Trial) -> None:
        """One of the trial's runs is about to get a worker."""

    def review(self, trial: Trial) -> set[int]:
        """The trial has validated or ended. Returns the trials that may have been stopped, paused or resumed."""
        return set()

    def break_stall(self) -> set[int]:
        """Nothing is left to run. Returns the paused trials that have been resumed or stopped."""
        return set()

    def tick(self) -> None:
        """Called often, once the backend is ready."""

    def close(self) -> None:
        """The command is ending."""


def choose_scheduling(
    plan: SearchPlan, recorder: Recorder, progress: Progress, trial_limit: int, is_local: bool
) -> Scheduling:
    """Importing Tune takes a second, which `--local` saves if nothing would listen to the results."""
    search = plan.experiment.search
    model = None
    if search and (search.budget or search.algorithm == "gp"):
        from orchestration.search.budget.model import ScoreModel  # imports SciPy

        model = ScoreModel(plan, recorder)
    suggestions = Suggestions(plan, recorder.ledger, trial_ids(recorder.folder.manifest["id"]), model)
    if search and search.budget and model:
        from orchestration.search.budget.scheduling import BudgetScheduling

        return BudgetScheduling(plan, recorder, progress, suggestions, trial_limit, model)
    has_scheduler = search and search.scheduler.name != "none"
    if is_local and not (has_scheduler or suggestions.searcher.is_adaptive or plan.callbacks):
        return Scheduling(suggestions)
    from orchestration.search.tune_scheduling import TuneScheduling

    return TuneScheduling(plan, recorder, progress, suggestions, trial_limit)


def trial_ids(folder_id: str) -> Callable[[int], str]:
    """In Tune's form. They stay the same over resumes, and differ between folders."""
    return lambda number: f"{folder_id[:8]}_{number:05d}"
