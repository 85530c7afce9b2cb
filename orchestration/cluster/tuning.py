"""Puts the coordinator behind Tune's extension points: a searcher, a scheduler, a callback and a stopper."""

import pickle
import signal
import time
from collections import Counter
from typing import Any, Self
from unittest import mock

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestration.cluster.pool import Pool
from orchestration.cluster.relay import Relay
from orchestration.data import files
from orchestration.errors import ExperimentError
from orchestration.messages import Report
from orchestration.search.coordinator import Coordinator

_GRACE_SECONDS = 60.0  # for workers to checkpoint once they are told to stop
_RELAY_RESTARTS = 10
_MOST_IDLE_RELAYS = 64


class _DriverSide:
    """Tune snapshots its plug-ins for `Tuner.restore`. We resume from the folder, so they leave nothing."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning = tuning

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, _: Any) -> Self:
        return self


class _CohortSearcher(_DriverSide, Searcher):
    def suggest(self, trial_id: str) -> Any:
        return self.tuning.next_config()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The coordinator has heard about each member already."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """See `_DriverSide`."""


class _MemberScheduler(_DriverSide, FIFOScheduler):
    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if not self.tuning.carriers:  # Tune would keep one idle actor, and start others anew for later trials
            tune_controller._actor_cache.increase_max(trial.placement_group_factory, by=_MOST_IDLE_RELAYS)
        self.tuning.carriers[trial.config["assignment"]] = trial

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        goes_on = self.tuning.deliver(trial.config["assignment"], *pickle.loads(result["delivery"]))
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP


class _Housekeeping(_DriverSide, tune.Callback):
    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **_: Any) -> None:
        del result["delivery"]  # Tune keeps every trial's last result

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self.tuning.failure = trial.get_error()

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        self.tuning.tend()


class Tuning:
    def __init__(self, coordinator: Coordinator, pool: Pool, exchange_name: str) -> None:
        self.coordinator = coordinator
        self.pool = pool
        self.exchange_name = exchange_name
        self.received: dict[int, int] = {}
        self.carriers: dict[int, Trial] = {}
        self.times_dropped: Counter[int] = Counter()
        self.told_to_stop: dict[int, float] = {}
        self.failure: BaseException | None = None

    def run(self, scratch: str) -> None:
        self.tend()
        # On the driver's node, which outlives the workers' nodes, and on none of its cores.
        place = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.0001}])
        tuner = tune.Tuner(
            tune.with_resources(Relay, place),
            tune_config=tune.TuneConfig(
                search_alg=_CohortSearcher(self), scheduler=_MemberScheduler(self), num_samples=-1, reuse_actors=True
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=scratch,
                verbose=0,
                callbacks=[_Housekeeping(self)],
                stop=_Abandon(self),
                failure_config=tune.FailureConfig(max_failures=_RELAY_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        # To count its callbacks for Ray's usage statistics, Tune would import MLflow, W&B, Comet and Aim.
        with mock.patch("ray.air._internal.usage.tag_callbacks"):
            tuner.fit()
        if self.failure:
            raise self.failure

    def next_config(self) -> dict[str, Any] | str | None:
        # Tune can give a trial up without a word, when its actor dies at a bad moment. Another then carries the work.
        for number in self.coordinator.active:
            if number in self.carriers and self.carriers[number].status == Trial.ERROR:
                error = self.carriers.pop(number).get_error()
                self.times_dropped[number] += 1
                if self.times_dropped[number] > _RELAY_RESTARTS:
                    self.failure = error or ExperimentError("Tune's trials keep failing to start.")
                    return Searcher.FINISHED
                return self._config(number)
        # One assignment may wait for the first group; with none at all, Tune would sleep.
        slots = max(1, self.pool.slots)
        try:
            assignment = self.coordinator.assign(slots) if len(self.coordinator.active) < slots else None
        except Exception as error:
            self.failure = error
            return Searcher.FINISHED
        if assignment is None:
            return Searcher.FINISHED if self.coordinator.is_done else None
        self.pool.exchange.offer.remote(assignment)
        self.received[assignment.number] = 0
        return self._config(assignment.number)

    def _config(self, number: int) -> dict[str, Any]:
        return {"assignment": number, "exchange": self.exchange_name}

    def deliver(self, number: int, before: int, reports: list[Report], printed: str) -> bool:
        """Returns whether the assignment goes on."""
        coordinator, exchange = self.coordinator, self.pool.exchange
        coordinator.progress.relay(printed)
        unseen = reports[self.received[number] - before :]  # a restarted relay repeats itself
        self.received[number] += len(unseen)
        try:
            with files.storage_errors():
                for report in unseen:
                    leaving = coordinator.receive(number, report)
                    if report.awaits_verdict:
                        exchange.order.remote(number, leaving)
                coordinator.recorder.commit_when_due()
        except Exception as error:  # Tune would take it for the trial's, and retry
            self.failure = error
        if number not in coordinator.active:
            exchange.forget.remote(number)
        return number in coordinator.active

    def tend(self) -> None:
        coordinator = self.coordinator
        for number, assignment in coordinator.active.items():
            if coordinator.should_stop(assignment) and number not in self.told_to_stop:
                self.told_to_stop[number] = time.monotonic()
                self.pool.exchange.order.remote(number, "stop")
        try:
            self.pool.maintain(max(1, len(coordinator.active) + coordinator.work_left))
            if coordinator.recorder.journal.has_unflushed:
                with files.storage_errors():
                    coordinator.recorder.commit_when_due()
        except Exception as error:
            self.failure = error
        if self.pool.is_driver_draining:
            coordinator.signal.number = coordinator.signal.number or signal.SIGTERM
        coordinator.progress.tick()

    @property
    def is_hopeless(self) -> bool:
        waits = [time.monotonic() - self.told_to_stop[n] for n in self.coordinator.active if n in self.told_to_stop]
        return bool(self.failure or (not self.coordinator.out_of_time and max(waits, default=0) > _GRACE_SECONDS))


class _Abandon(_DriverSide, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.tuning.is_hopeless
