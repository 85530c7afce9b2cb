"""What a Tune scheduler sees of a sweep.

Tune's own trials are cohorts here. So a scheduler is shown a stand-in for each configuration, with its mean cost
over replicates, through the few methods that Tune lets schedulers call on its controller.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ray.tune import CheckpointConfig
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler


class StandIn:
    is_saving = False
    experiment_tag = ""

    def __init__(self, number: int, config: dict[str, Any], status: str) -> None:
        self.number, self.trial_id, self.config, self.status = number, str(number), config, status
        self.evaluated_params: dict[str, Any] = {}
        self.last_result: dict[str, Any] = {}
        self.checkpoint = (number,)  # all that a clone has to know is whose it is
        self.temporary_state = SimpleNamespace(saving_to=None)
        self.checkpoints = SimpleNamespace(checkpoint_config=CheckpointConfig(), _latest_checkpoint_result=None)
        self.run_metadata = SimpleNamespace(checkpoint_manager=self.checkpoints)
        self.is_reconfigured = False

    def __hash__(self) -> int:
        return self.number

    def is_finished(self) -> bool:
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def set_experiment_tag(self, tag: str) -> None:
        self.experiment_tag = tag

    def set_config(self, config: dict[str, Any]) -> None:
        self.config, self.is_reconfigured = config, True

    def take_donor(self) -> int | None:
        """Whose state it should go on from, if its settings have been changed."""
        given, self.checkpoints._latest_checkpoint_result = self.checkpoints._latest_checkpoint_result, None
        was_changed, self.is_reconfigured = self.is_reconfigured, False
        return given.checkpoint[0] if given else self.number if was_changed else None


class Controller:
    search_alg = None

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.trials: dict[int, StandIn] = {}
        self.paused: set[StandIn] = set()
        self.touched: set[StandIn] = set()  # since the caller last cleared it

    def add(self, numbers: Iterable[int], config: dict[str, Any]) -> None:
        for number in numbers:
            self.trials[number] = StandIn(number, dict(config), Trial.RUNNING)
            self.scheduler.on_trial_add(self, self.trials[number])

    def tell(self, number: int, result: dict[str, Any]) -> None:
        trial = self.trials[number]
        trial.last_result = result
        self._set_trial_status(trial, Trial.RUNNING)
        decision = self.scheduler.on_trial_result(self, trial, result)
        if decision == TrialScheduler.STOP:
            self.end(number, failed=False)
        elif decision == TrialScheduler.PAUSE:
            self.pause_trial(trial)

    def end(self, number: int, failed: bool) -> None:
        trial = self.trials[number]
        self._set_trial_status(trial, Trial.ERROR if failed else Trial.TERMINATED)
        if failed or not trial.last_result:
            self.scheduler.on_trial_error(self, trial)
        else:
            self.scheduler.on_trial_complete(self, trial, trial.last_result)

    def resume_chosen(self) -> None:
        while self.paused and (trial := self.scheduler.choose_trial_to_run(self)) in self.paused:
            self._set_trial_status(trial, Trial.RUNNING)

    def break_stall(self) -> None:
        """Tune's schedulers can miss that a trial which others wait for has ended. Those left waiting are stopped."""
        waiting = sorted(self.paused, key=hash)
        for trial in waiting:
            self.tell(trial.number, trial.last_result)
            self.resume_chosen()
            if any(other.status == Trial.RUNNING for other in waiting):
                return
        for trial in list(self.paused):
            self._set_trial_status(trial, Trial.TERMINATED)

    # For the scheduler.

    def get_trials(self) -> list[StandIn]:
        return list(self.trials.values())

    def get_live_trials(self) -> list[StandIn]:
        return [trial for trial in self.trials.values() if not trial.is_finished()]

    def pause_trial(self, trial: StandIn, should_checkpoint: bool = True) -> None:
        self._set_trial_status(trial, Trial.PAUSED)

    def stop_trial(self, trial: StandIn) -> None:
        self._set_trial_status(trial, Trial.TERMINATED)
        self.scheduler.on_trial_remove(self, trial)

    def _set_trial_status(self, trial: StandIn, status: str) -> None:
        trial.status = status
        self.touched.add(trial)
        (self.paused.add if status == Trial.PAUSED else self.paused.discard)(trial)

    def _schedule_trial_save(self, trial: StandIn, result: Any = None) -> tuple[int]:
        """Every validation has a checkpoint already."""
        return trial.checkpoint
