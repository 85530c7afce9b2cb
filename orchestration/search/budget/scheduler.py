"""Successive halving within a budget. Trials pause at rungs, and the model chooses which of them go on."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ray.tune.schedulers import FIFOScheduler

from orchestration.config.search import Search
from orchestration.records.trials import Trial
from orchestration.search.budget.accounts import Accounts
from orchestration.search.budget.curves import END, LAST_PAUSE
from orchestration.search.budget.model import ScoreModel
from orchestration.search.budget.searcher import design_size

RUNGS = frozenset(2**power for power in range(40))  # the validations at which workers wait, whatever the length

_FACTOR = 4  # one trial in so many goes on from a rung, and trains so many times as far
_OPTIMISM = 1.5  # in standard deviations
_MOST_PAUSED = 16  # at one rung, since each keeps its checkpoints
_RUNS_FOR_A_CONTROL = 12
_LEAST_BUDGET_FOR_CONTROLS = 8


class BudgetScheduler(FIFOScheduler):
    """All that it knows comes from the ledger, so a resume needs no replay, and may have another budget."""

    def __init__(self, model: ScoreModel, search: Search, trial_limit: int, slots: Callable[[], int]) -> None:
        super().__init__()
        assert search.budget
        self.model, self.curves, self.ledger = model, model.curves, model.ledger
        self.trial_limit, self.design, self.slots = trial_limit, design_size(search), slots
        self.accounts = Accounts(search.budget, self.curves)
        self.targets = self.accounts.targets
        self.paused: dict[int, Any] = {}  # Tune's trials
        self.is_last_call = False  # nothing runs, and no new trial will come

    @property
    def room(self) -> int:
        return self.accounts.room(self._first_target())

    def reserve(self, number: int) -> None:
        """Sets aside the training of a trial that has been suggested."""
        self.targets[number] = self._first_target()

    def take_note(self, trial: Trial) -> None:
        """Call this whenever one of the trial's runs has validated or ended."""
        self.curves.update(trial)
        if any(run.validations for run in trial.replicates):
            self.accounts.can_pause = self._can_pause(trial)
        if trial.number in self.targets and self._must_run_whole:
            self.targets[trial.number] = END

    def is_rung(self, number: int, validation: int) -> bool:
        return validation in RUNGS and validation >= self.targets.get(number, END)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """A trial without a reservation is from before a resume."""
        record = self.ledger.trials[trial.number]
        if record.decision == "paused":
            self.paused[trial.number] = trial
        elif trial.number in self.ledger.controls:
            self.targets[trial.number] = END
        elif trial.number not in self.targets:
            self.targets[trial.number] = self._next_target(record) if record.last_rung else self._first_target()

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        record = self.ledger.trials[number := trial.number]
        if record.has_ended:
            return self.CONTINUE
        del self.targets[number]
        if self._is_a_control(record):
            self.targets[number] = END
        elif self._can_pause(record):
            self.paused[number] = trial
            return self.PAUSE
        elif self._is_worth_going_on(record):
            self.targets[number] = self._next_target(record)
        return self.CONTINUE if number in self.targets else self.STOP

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: Any = None) -> None:
        self.targets.pop(trial.number, None)
        self.paused.pop(trial.number, None)

    on_trial_error = on_trial_remove = on_trial_complete

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        trials = self.ledger.trials
        if any(number in trials and self.is_rung(number, trials[number].validated) for number in self.targets):
            return None  # a cohort's results come one by one, and the choice should see them all
        by_level = self._paused_by_level()
        number = self._due_for_promotion(by_level)
        if number is None and len(self.targets) < self.slots() and self._has_no_new_trials:
            number = self._for_the_rest_of_the_budget()
        if number is not None:
            self.targets[number] = self._next_target(trials[number])
            return self.paused.pop(number)
        kept = 0 if self.is_last_call and not self.targets else _MOST_PAUSED
        for numbers in by_level.values():
            for hopeless in numbers[kept:]:
                tune_controller.stop_trial(self.paused.pop(hopeless))
        return None

    def _first_target(self) -> float:
        """The first trial goes to its end. It is the baseline, and shows how long a run is."""
        has_a_whole_run = self.ledger.spending.finished or END in self.targets.values()
        return self.curves.first_rung if has_a_whole_run and not self._must_run_whole else END

    def _next_target(self, trial: Trial) -> float:
        target = max(_FACTOR * trial.last_rung, self.curves.first_rung)
        if not self.curves.knows_length:
            return target if END in self.targets.values() else END
        return END if target >= LAST_PAUSE * self.curves.length(trial) else target

    def _can_pause(self, trial: Trial) -> bool:
        runs = [run for run in trial.replicates if run.validations and not run.has_ended]
        if not runs:
            return self.accounts.can_pause
        return all(run.validations[-1].checkpoint for run in runs) and not self.ledger.checkpoints_go_unused

    @property
    def _must_run_whole(self) -> bool:
        """Replicates wait for each other at a rung, and without checkpoints would have to start again."""
        return self.ledger.design.count > 1 and not self.accounts.can_pause

    @property
    def _has_no_new_trials(self) -> bool:
        return self.is_last_call or len(self.ledger.trials) >= self.trial_limit or not self.room

    def _is_a_control(self, trial: Trial) -> bool:
        """Now and then a slow starter is trained to its end. Nothing else would show that early scores mislead."""
        curve, curves = self.curves.best_so_far[trial.number], self.curves
        spent, budget = self.ledger.spending.total, self.accounts.budget
        due = math.ceil((spent - 2) / _RUNS_FOR_A_CONTROL) if budget >= _LEAST_BUDGET_FOR_CONTROLS else 0
        if curves.trusted_from or not curves.knows_length or len(self.ledger.controls) >= due:
            return False
        is_improving = self.ledger.cost_at(trial, len(curve)) <= curve[-1] and (len(curve) < 2 or curve[-1] < curve[0])
        if len(curve) > curves.first_rung or not (is_improving and curves.is_behind(trial.number, len(curve))):
            return False
        if not self.accounts.can_afford(trial.number, END):
            return False
        self.model.recorder.record("control", trial=trial.number)
        return True

    def _is_worth_going_on(self, trial: Trial) -> bool:
        """For a trial that can't pause. The leader always goes on, since the winner has to reach its end."""
        if trial is self.curves.leader:
            return True
        is_wanted = self.curves.share_ahead(trial.number, trial.validated) < 1 / _FACTOR
        return is_wanted and self._can_afford_next(trial.number)

    def _can_afford_next(self, number: int) -> bool:
        return self.accounts.can_afford(number, self._next_target(self.ledger.trials[number]))

    def _level(self, validation: float) -> float:
        """0 for the first rung, 1 for the next, and so on; -1 for a trial that stopped where scores mislead."""
        if validation == END or validation < self.curves.trusted_from:
            return END if validation == END else -1
        first = min(self.curves.first_rung, self.curves.length())
        return max(0, math.floor(math.log(max(validation, 1) / first, _FACTOR) + 0.25))

    def _paused_by_level(self) -> dict[float, list[int]]:
        """The best first."""
        levels, curves = defaultdict(list), self.curves.best_so_far
        for number in sorted(self.paused, key=lambda number: (self.ledger.trials[number].cost, number)):
            levels[self._level(len(curves[number]))].append(number)
        return levels

    def _due_for_promotion(self, by_level: dict[float, list[int]]) -> int | None:
        trials, curves = self.ledger.trials, self.curves.best_so_far
        if len(trials) < self.design or not self.accounts.can_pause:
            return None
        resting = Counter(
            END if trials[number].state == "finished" else len(curve)
            for number, curve in curves.items()
            if number not in self.targets
        )
        bound_for = resting + Counter(self.targets.values())
        for level in sorted(by_level.keys() - {-1}, reverse=True):
            arrived = sum(count for validation, count in resting.items() if self._level(validation) == level)
            beyond = sum(count for validation, count in bound_for.items() if self._level(validation) > level)
            is_due = beyond < (arrived + beyond) // _FACTOR
            if is_due and (able := list(filter(self._can_afford_next, by_level[level]))):
                return self.model.most_promising(able, _OPTIMISM)
        return None

    def _for_the_rest_of_the_budget(self) -> int | None:
        """If runs have turned out long, or a leader has failed, finishing the leader may take one run more."""
        able = list(filter(self._can_afford_next, sorted(self.paused))) if self.accounts.can_pause else []
        if able:
            return self.model.most_promising(able, _OPTIMISM)
        leader = self.curves.leader
        is_waiting = leader and leader.number in self.paused and not self.targets
        return leader.number if leader and is_waiting and self.accounts.can_overrun(leader.number) else None
