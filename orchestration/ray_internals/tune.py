"""Tune's own controller and trials, without a Ray actor for each trial.

`Tuner.fit` gives each running trial a process. Ours run on warm worker groups, up to 128 to a process, or in the
driver. So only the controller's methods that talk to actors are replaced. Its own code still calls the searcher, the
scheduler and the callbacks, and carries out their decisions.
"""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from pyarrow import fs
from ray import tune
from ray.train._internal.session import _TrainingResult
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import SearchAlgorithm, Searcher

_RESOURCES = tune.PlacementGroupFactory([{"CPU": 1}])  # never reserved; the worker pool holds the real resources


def minimise_cost(searcher: Searcher) -> None:
    """For a searcher that doesn't implement `set_search_properties`."""
    searcher._metric, searcher._mode = "cost", "min"


class TrialCheckpoint(tune.Checkpoint):
    """The folder of a trial's checkpoints. Its metadata names the file that this one is."""

    def __init__(self, trial: int, filesystem: fs.FileSystem, folder: str, file: str | None) -> None:
        super().__init__(folder, filesystem)
        self.trial, self.file = trial, file

    def get_metadata(self) -> dict[str, Any]:
        return {"file": self.file}


@dataclass
class LogFolders:
    """In place of Tune's `StorageContext`, which needs a running Ray. Loggers write straight to `path`."""

    path: str
    experiment_dir_name: str
    trial_dir_name: str = ""
    storage_filesystem: fs.FileSystem = field(default_factory=fs.LocalFileSystem)

    experiment_fs_path = experiment_driver_staging_path = property(lambda self: self.path)
    trial_fs_path = trial_driver_staging_path = property(lambda self: f"{self.path}/{self.trial_dir_name}")


class TuneTrial(Trial):
    def __init__(self, number: int, trial_id: str, folders: LogFolders) -> None:
        self.number = number
        storage: Any = replace(folders, trial_dir_name=f"trial-{number:04d}")
        super().__init__("orchestration", trial_id=trial_id, storage=storage, stub=True)
        self._default_placement_group_factory = _RESOURCES
        self.custom_trial_name = self.relative_logdir = storage.trial_dir_name
        self.is_at_rung = False  # the scheduler is to hear the result that is being processed
        self.rung_result: dict[str, Any] = {}  # the last that it has heard
        self.is_given_up = False  # the scheduler hears nothing more of this trial
        self.has_started = self.is_on_worker = False  # as far as this command's callbacks know
        self._is_reconfigured = False

    def __hash__(self) -> int:
        """Schedulers iterate over sets of trials, and a resume has to repeat their decisions."""
        return self.number

    def set_config(self, config: dict[str, Any]) -> None:
        super().set_config(config)
        self._is_reconfigured = True

    def take_donor(self) -> int | None:
        """If the scheduler has changed this trial's config, the trial whose checkpoint it should go on from.

        That may be this trial itself. Each change is returned once.
        """
        was_changed, self._is_reconfigured = self._is_reconfigured, False
        return getattr(self.checkpoint, "trial", self.number) if was_changed else None

    def handle_error(self, exc: Any = None) -> None:
        if os.path.isdir(self.local_path or ""):  # it writes error.txt there
            super().handle_error(exc)

    def should_recover(self) -> bool:
        """The coordinator has used up a run's retries before it reports a failure."""
        return False


class _AtRungs(TrialScheduler):
    """Shows a scheduler only the validations at which workers wait for its decision."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self.scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if not trial.is_at_rung:
            return self.CONTINUE
        result["config"], trial.rung_result = trial.config, result
        return self.scheduler.on_trial_result(tune_controller, trial, result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        if trial.rung_result:
            self.scheduler.on_trial_complete(tune_controller, trial, trial.rung_result)
        else:
            self.scheduler.on_trial_error(tune_controller, trial)

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self.scheduler.on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        if not trial.is_given_up:
            self.scheduler.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        return self.scheduler.choose_trial_to_run(tune_controller)


class Controller(TuneController):
    """A trial that is RUNNING here may train. When it gets a worker is up to the run queue."""

    def __init__(self, search: SearchAlgorithm, scheduler: TrialScheduler, callbacks: Any) -> None:
        super().__init__(search_alg=search, scheduler=_AtRungs(scheduler), checkpoint_period=10**9)
        self._callbacks: Any = callbacks
        self._fail_fast: Any = self.RAISE  # or an error in a searcher or scheduler would count as the trial's
        self._changed: set[Any] = set()
        self._suggested: Any = None

    @property
    def has_paused_trials(self) -> bool:
        return bool(self._paused_trials)

    def ask_searcher(self) -> TuneTrial | None:
        return self._suggested if self._update_trial_queue() else None

    def admit(self, trial: TuneTrial) -> None:
        """Introduces a trial to the scheduler."""
        super().add_trial(trial)
        self._set_trial_status(trial, Trial.RUNNING)
        self._pending_trials_list.clear()
        self._changed.discard(trial)

    def start(self, trial: TuneTrial) -> None:
        """Tells the callbacks that a trial has begun or resumed, unless they know."""
        if not trial.is_on_worker and self._callbacks.are_listening:
            trial.has_started = trial.is_on_worker = True
            trial.init_local_path()
            self._callbacks.on_trial_start(iteration=self._iteration, trial=trial)

    def report(self, trial: TuneTrial, result: dict[str, Any], checkpoint: TrialCheckpoint, is_at_rung: bool) -> None:
        """The checkpoint is in the storage already, so the scheduler can use it at once."""
        self.start(trial)
        self._set_trial_status(trial, Trial.RUNNING)
        self._changed.add(trial)
        trial.is_at_rung = is_at_rung
        # A scheduler that finds no checkpoint skips the cloning, and then draws other random numbers in a replay.
        if checkpoint.file or is_at_rung:
            manager: Any = trial.run_metadata.checkpoint_manager
            manager._latest_checkpoint_result = _TrainingResult(checkpoint, result)
        self._process_trial_result(trial, result)
        if checkpoint.file:
            self._callbacks.on_checkpoint(iteration=self._iteration, trial=trial, checkpoint=checkpoint)
            self._callbacks.on_trial_save(iteration=self._iteration, trial=trial)
        self._maybe_execute_queued_decision(trial)

    def end(self, trial: TuneTrial, error: str | None) -> None:
        self._set_trial_status(trial, Trial.RUNNING)
        if error is None:
            self.stop_trial(trial)
            return
        self.start(trial)
        self._process_trial_failure(trial, tune.TuneError(error))
        self._live_trials.discard(trial)  # or PBT would wait for it

    def resume_chosen(self) -> None:
        """Lets the scheduler pick paused trials until it picks none."""
        while paused := len(self._paused_trials):
            self._maybe_add_actors()
            if len(self._paused_trials) >= paused:
                return

    def break_stall(self) -> None:
        """A scheduler can miss that a trial which others wait for has ended. It is asked again about each of them."""
        waiting: list[Any] = sorted(self._paused_trials, key=hash)
        for trial in waiting:
            if trial.is_finished():
                continue
            self._set_trial_status(trial, Trial.RUNNING)
            trial.is_at_rung = True
            self._execute_action(trial, self._scheduler_alg.on_trial_result(self._wrapped(), trial, trial.rung_result))
            self.resume_chosen()
            if any(other.status == Trial.RUNNING for other in waiting):
                return
        for trial in waiting:
            trial.is_given_up = True
            self.stop_trial(trial)

    def take_changed(self) -> list[TuneTrial]:
        """The trials whose status or config may have changed since the last call."""
        changed, self._changed = self._changed, set()
        return sorted(changed, key=hash)

    # Overrides of Tune's methods.

    def add_trial(self, trial: Trial) -> None:
        """A suggestion may wait long for a cohort of its shape, so the scheduler meets it only in `admit`."""
        self._suggested = trial

    def stop_trial(self, trial: Any) -> None:
        if not (trial.has_started or trial.is_finished()):  # loggers expect a start before an end
            self.start(trial)
        super().stop_trial(trial)

    def _set_trial_status(self, trial: Any, status: str) -> None:
        super()._set_trial_status(trial, status)
        self._changed.add(trial)

    def _schedule_trial_actor(self, trial: Trial) -> None:
        self._unstage_trial_with_resources(trial)
        self._set_trial_status(trial, Trial.RUNNING)

    def _schedule_trial_train(self, trial: Trial) -> None:
        """The worker goes on by itself."""

    def _schedule_trial_save(self, trial: Trial, result: Any = None) -> Any:
        return trial.checkpoint

    def _schedule_trial_pause(self, trial: Any, should_checkpoint: bool = True) -> None:
        if not trial.is_finished():
            trial.is_on_worker = False
            self._set_trial_status(trial, Trial.PAUSED)

    def _mark_trial_to_checkpoint(self, trial: Trial) -> None:
        """A sweep resumes from its journal, and not from Tune's snapshot."""

    def _create_checkpoint_manager(self) -> None:
        return None
