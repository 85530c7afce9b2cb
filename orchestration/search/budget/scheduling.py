"""Puts the budget's scheduler under Tune's controller."""

from typing import Any

from orchestration.console.progress import Progress
from orchestration.ray_internals.tune import Controller
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Trial
from orchestration.search.budget.model import ScoreModel
from orchestration.search.budget.scheduler import RUNGS, BudgetScheduler
from orchestration.search.plan import SearchPlan
from orchestration.search.searchers import Params
from orchestration.search.suggestions import Suggestions
from orchestration.search.tune_scheduling import TuneScheduling


class BudgetScheduling(TuneScheduling):
    def __init__(
        self,
        plan: SearchPlan,
        recorder: Recorder,
        progress: Progress,
        suggestions: Suggestions,
        trial_limit: int,
        model: ScoreModel,
    ) -> None:
        assert plan.experiment.search
        self.scheduler = BudgetScheduler(model, plan.experiment.search, trial_limit, lambda: self.slots)
        super().__init__(plan, recorder, progress, suggestions, trial_limit)

    @property
    def room(self) -> float:
        return self.scheduler.room

    def is_rung(self, number: int, validation: int) -> bool:
        return self.scheduler.is_rung(number, validation)

    def suggest(self, number: int) -> Params | None:
        if (params := super().suggest(number)) is not None:
            self.scheduler.reserve(number)
        return params

    def review(self, trial: Trial) -> set[int]:
        self.scheduler.take_note(trial)
        return super().review(trial)

    def break_stall(self) -> set[int]:
        self.scheduler.is_last_call = True
        return self._call("choose", 0)

    def _restore_scheduler(self, trial_limit: int) -> None:
        self.rungs = RUNGS
        self.scheduled.append(controller := Controller(self.search, self.scheduler, self.callbacks))
        for trial in self.ledger.trials.values():
            self.scheduler.take_note(trial)
        for number, trial in self.ledger.trials.items():
            if not (trial.has_ended or trial.added):
                self._admit(controller, number, trial.params)
                if trial.decision == "paused":
                    controller.pause_trial(self.tune_trials[number], should_checkpoint=False)
        controller.take_changed()

    def _journal(self, call: tuple[Any, ...]) -> None:
        """The decisions are journalled, and nothing is replayed."""
