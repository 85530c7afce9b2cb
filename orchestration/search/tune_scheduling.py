"""Makes each trial a Tune trial, gives Tune's controller its results, and journals what the scheduler decides.

Tune's own snapshot leaves out the scheduler's state. So every call that reaches the scheduler is in the journal, and a
resume makes those calls again, to a new scheduler, while the searcher and the callbacks are muted.
"""

import bdb
import contextlib
import logging
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import SearchAlgorithm

from orchestration.console.progress import Progress
from orchestration.data import files
from orchestration.data.order import derive_seed
from orchestration.errors import ExperimentError, InputError, describe
from orchestration.ray_internals.tune import Controller, LogFolders, TrialCheckpoint, TuneTrial
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Trial
from orchestration.search.callbacks import Callbacks
from orchestration.search.plan import SearchPlan
from orchestration.search.schedulers import make_scheduler, needs_whole_population, rungs_of
from orchestration.search.scheduling import Scheduling
from orchestration.search.searchers import Exhausted, Params
from orchestration.search.suggestions import Suggestions
from orchestration.trial.messages import checkpoint_folder

_DECISIONS = {TuneTrial.PAUSED: "paused", TuneTrial.TERMINATED: "pruned"}


@contextlib.contextmanager
def _errors_are_fatal() -> Iterator[None]:
    """With `--local`, a searcher or scheduler is called from within a trial. Its errors are not that trial's."""
    try:
        yield
    except Exhausted, ExperimentError, InputError, OSError, bdb.BdbQuit:
        raise
    except Exception as error:
        raise ExperimentError(f"The searcher or the scheduler failed: {describe(error)}") from None


class _IgnoresPauses:
    def on_pause(self, trial_id: str) -> None:
        """The run queue limits how many trials are in flight, so the searcher need not count them."""

    on_unpause = on_pause


class _Search(SearchAlgorithm):
    """The searcher, as Tune's controller calls it."""

    def __init__(self, scheduling: TuneScheduling) -> None:
        self.scheduling, self.suggestions = scheduling, scheduling.suggestions
        self.numbers: dict[str, int] = {}  # by Tune's id
        self.next_number = 0
        self.searcher = _IgnoresPauses()  # BOHB's scheduler looks here

    def next_trial(self) -> TuneTrial | None:
        if (params := self.suggestions.suggest(self.next_number)) is None:
            return None
        trial = self.scheduling.tune_trial(self.next_number)
        trial.config, trial.evaluated_params = params, dict(params)
        return trial

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if not self.scheduling.is_replaying:
            self.suggestions.observe(self.scheduling.ledger.trials[self.numbers[trial_id]], result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not self.scheduling.is_replaying:
            self.suggestions.learn(self.scheduling.ledger.trials[self.numbers[trial_id]])


class TuneScheduling(Scheduling):
    def __init__(
        self, plan: SearchPlan, recorder: Recorder, progress: Progress, suggestions: Suggestions, trial_limit: int
    ) -> None:
        super().__init__(suggestions)
        self.plan, self.recorder, self.ledger = plan, recorder, recorder.ledger
        logging.getLogger("ray.tune").setLevel(logging.ERROR)  # the journal has what the scheduler decides
        self.callbacks = Callbacks(plan.callbacks, recorder.folder, progress, trial_limit)
        self.log_folders = LogFolders(self.callbacks.local_folder, plan.experiment.name)
        self.search = _Search(self)
        self.tune_trials: dict[int, TuneTrial] = {}
        self.controller_of: dict[int, Controller] = {}
        self.reported = {number: trial.validated for number, trial in self.ledger.trials.items()}
        self.unscheduled = Controller(self.search, FIFOScheduler(), self.callbacks)
        self.scheduled: list[Controller] = []  # one for each population, or one for all trials
        self.has_population = self.is_replaying = False
        self.calls = 0
        if (search := plan.experiment.search) and search.scheduler.name != "none":
            self._restore_scheduler(trial_limit)
        if plan.callbacks:
            self._restore_last_results()

    def tune_trial(self, number: int) -> TuneTrial:
        if number not in self.tune_trials:
            self.tune_trials[number] = trial = TuneTrial(number, self.suggestions.trial_id(number), self.log_folders)
            self.search.numbers[trial.trial_id] = number
        return self.tune_trials[number]

    @_errors_are_fatal()
    def suggest(self, number: int) -> Params | None:
        self.search.next_number = number
        trial = self.unscheduled.ask_searcher()
        return dict(trial.config) if trial else None

    @_errors_are_fatal()
    def start(self, trial: Trial) -> None:
        controller = self._controller_for(trial)
        self._set_params(self.tune_trials[trial.number], trial.params)
        controller.start(self.tune_trials[trial.number])

    @_errors_are_fatal()
    def review(self, trial: Trial) -> set[int]:
        known = self.tune_trials.get(trial.number)
        if trial.has_ended and (trial.origin or (known and known.is_finished())):
            return set()
        controller, changed = self._controller_for(trial), set()
        tune_trial, latest = self.tune_trials[trial.number], trial.validated
        # A finished trial's score helps to judge others, but a population has to go on without it.
        is_for_scheduler = trial.state != "failed" and not (trial.has_ended and self.has_population)
        is_at_rung = (
            controller is not self.unscheduled
            and is_for_scheduler
            and self.is_rung(trial.number, latest)
            and latest > trial.last_rung
        )
        for validation in trial.validations_after(self.reported.get(trial.number, 0)):
            if not (is_at_rung and validation == latest):
                cost = self.ledger.cost_at(trial, validation)
                self._report(trial.number, validation, cost, trial.params, trial.seconds, is_at_rung=False)
            self.reported[trial.number] = validation
        if is_at_rung:
            self._record_decision(trial, "continue", latest)
            cost = self.ledger.cost_at(trial, latest)
            changed = self._call("result", trial.number, latest, cost, trial.params, round(trial.seconds, 3))
        elif controller is self.unscheduled:
            self._release_from_rungs(trial)
        if trial.has_ended and not tune_trial.is_finished():
            if controller is self.unscheduled:
                controller.end(tune_trial, trial.error)
            else:
                changed |= self._call("end", trial.number, trial.state == "failed")
        return changed

    @_errors_are_fatal()
    def break_stall(self) -> set[int]:
        stalled = [index for index, controller in enumerate(self.scheduled) if controller.has_paused_trials]
        return set().union(*(self._call("stall", index) for index in stalled))

    def tick(self) -> None:
        if self.callbacks.is_set_up:
            self.callbacks.on_step_end()
            self.callbacks.iteration += 1
        else:
            self.callbacks.set_up()
        self.callbacks.on_step_begin()

    def close(self) -> None:
        self.callbacks.close()

    @_errors_are_fatal()
    def _restore_scheduler(self, trial_limit: int) -> None:
        assert self.plan.experiment.search
        self.rungs = rungs_of(self.plan.experiment.search.scheduler)
        self.has_population = needs_whole_population(scheduler := make_scheduler(self.plan))
        self.scheduled.append(Controller(self.search, scheduler, self.callbacks))
        self.is_replaying = self.callbacks.is_muted = True
        for call in self.ledger.scheduling:
            for trial in self._make_call(*call):
                trial.take_donor()
        self.is_replaying = self.callbacks.is_muted = False
        if self.has_population:
            imported = sum(trial.origin is not None for trial in self.ledger.trials.values())
            self.population_end = max(self.controller_of, default=imported - 1) + 1
            if trial_limit > self.population_end:
                self._call("population", self.population_end, trial_limit)

    def _restore_last_results(self) -> None:
        """Callbacks are given all trials, also those that an earlier command has trained."""
        for number, trial in self.ledger.trials.items():
            if number not in self.controller_of and not trial.has_ended:
                continue
            tune_trial = self.tune_trial(number)
            if number not in self.controller_of:
                tune_trial.status = TuneTrial.ERROR if trial.state == "failed" else TuneTrial.TERMINATED
                self.callbacks.trials.append(tune_trial)
            self._set_params(tune_trial, trial.params)
            if latest := trial.validated:
                tune_trial.update_last_result(
                    self._result(trial, latest, self.ledger.cost_at(trial, latest), trial.seconds)
                )

    def _controller_for(self, trial: Trial) -> Controller:
        """A trial that was added by hand, or is trained again after a loss or failure, trains to its end."""
        number = trial.number
        is_retrained = number in self.tune_trials and self.tune_trials[number].is_finished()
        if number in self.controller_of and not is_retrained:
            return self.controller_of[number]
        if self.scheduled and not (is_retrained or trial.origin or trial.added):
            self._call("add", number)
        else:
            if is_retrained:
                self.callbacks.trials.remove(self.tune_trials.pop(number))
                self.reported[number] = trial.validated
            self._admit(self.unscheduled, number, trial.params)
        return self.controller_of[number]

    def _admit(self, controller: Controller, number: int, params: Params) -> None:
        trial = self.tune_trial(number)
        trial.config, trial.evaluated_params = dict(params), dict(params)
        self.controller_of[number] = controller
        self.callbacks.trials.append(trial)
        controller.admit(trial)

    def _release_from_rungs(self, trial: Trial) -> None:
        """The runs of an unscheduled trial don't wait at rungs."""
        furthest = max(run.validated for run in trial.replicates)
        if self.scheduled and not trial.has_ended and (furthest > trial.last_rung or trial.decision == "paused"):
            self._record_decision(trial, "continue", furthest)

    def _record_decision(self, trial: Trial, decision: str, rung: int) -> None:
        """Stored journals call a decision a verdict."""
        self.recorder.record("verdict", trial=trial.number, verdict=decision, validation=rung)

    def _journal(self, call: tuple[Any, ...]) -> None:
        self.recorder.record("scheduler", call=list(call))

    def _call(self, *call: Any) -> set[int]:
        """Journals a call, makes it, and journals what the scheduler has decided."""
        self._journal(call)
        changed = self._make_call(*call)
        for tune_trial in changed:
            trial, donor = self.ledger.trials[tune_trial.number], tune_trial.take_donor()
            if donor is not None and not trial.has_ended:
                self._clone(trial, self.ledger.trials[donor], tune_trial.config)
            if (decision := _DECISIONS.get(tune_trial.status, "continue")) != trial.decision and not trial.has_ended:
                self._record_decision(trial, decision, trial.last_rung)
        return {trial.number for trial in changed}

    def _make_call(self, kind: str, number: int, *details: Any) -> list[TuneTrial]:
        """Returns the trials that the call may have changed. These are the calls:

        "add", trial
        "population", its first trial, the trial after its last
        "result", trial, validation, cost, params, seconds
        "end", trial, whether it failed
        "stall", the index of a controller in `scheduled`
        "choose", likewise; the scheduler is only asked for a paused trial to resume
        """
        self.calls += 1
        with _seeded(derive_seed("scheduler", self.plan.experiment.seed, self.calls)):
            if kind == "add":
                self._admit(self.scheduled[-1], number, self.ledger.trials[number].first_params)
                return []
            if kind == "population":
                if self.controller_of:  # trials that extend a sweep make a population of their own
                    self.scheduled.append(Controller(self.search, make_scheduler(self.plan), self.callbacks))
                for member in range(number, details[0]):
                    self._admit(self.scheduled[-1], member, {})  # its settings come when it is suggested
                return []
            controller = self.scheduled[number] if kind in ("stall", "choose") else self.controller_of[number]
            if kind == "result":
                self._report(number, *details)
            elif kind == "end":
                controller.end(
                    self.tune_trials[number], (self.ledger.trials[number].error or "") if details[0] else None
                )
            elif kind == "stall":
                controller.break_stall()
            controller.resume_chosen()
        return controller.take_changed()

    def _report(
        self, number: int, validation: int, cost: float, params: Params, seconds: float = 0.0, is_at_rung: bool = True
    ) -> None:
        trial, tune_trial = self.ledger.trials[number], self.tune_trials[number]
        self._set_params(tune_trial, params)
        folder, name = files.locate(self.recorder.folder / checkpoint_folder(number)), trial.checkpoint_at(validation)
        checkpoint = TrialCheckpoint(number, *folder, name and files.name_of(name))
        result = self._result(trial, validation, cost, seconds)
        self.controller_of[number].report(tune_trial, result, checkpoint, is_at_rung)

    def _result(self, trial: Trial, validation: int, cost: float, seconds: float) -> dict[str, Any]:
        row = trial.row_at(validation)
        return ({"step": row.step, "epoch": row.epoch} | row.metrics if row else {}) | {
            "cost": cost,
            "validation": validation,
            "training_iteration": validation,
            "time_total_s": seconds,
            "timestamp": int(time.time()),
            "config": dict(self.tune_trials[trial.number].config),
            "done": False,
        }

    def _set_params(self, trial: TuneTrial, params: Params) -> None:
        """PBT mutates every key, also those that a condition leaves out. They are dropped again afterwards."""
        space = self.plan.space if self.has_population else {}
        trial.config = {key: values.extremes[0] for key, values in space.items() if values.when} | params
        trial.evaluated_params = dict(params)

    def _clone(self, trial: Trial, donor: Trial, params: Params) -> None:
        pairs = list(zip(trial.replicates, donor.replicates, strict=True))
        if any(run.has_ended or source.has_ended for run, source in pairs):  # patience has ended a replicate
            return
        refusal = f"Trial {trial.number} can't take over from {donor.number}"
        if any(run.step != source.step for run, source in pairs):
            raise ExperimentError(f"{refusal}: their epochs differ in length.")
        if any(source.step not in source.checkpoints for _, source in pairs):
            raise ExperimentError(f"{refusal}, which gave no checkpoint with its last result.")
        copies = []
        for run, source in pairs:
            original = source.checkpoints[source.step]
            copies.append(run.id.copy_of(run.step, source.id, original))
            side_files = self.ledger.side_files.get(original, ())
            self.recorder.adopt(self.recorder.folder / original, side_files, trial.number, copies[-1])
        self.recorder.record("clone", trial=trial.number, donor=donor.number, params=params, checkpoints=copies)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Schedulers draw from the global generators."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
