"""Puts each trial before the scheduler once all of its replicates have reached a rung, and records the verdicts."""

import contextlib
import logging
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.tune.experiment import Trial as TuneTrial

from orchestration.data.order import derive_seed
from orchestration.errors import ExperimentError
from orchestration.planning.plan import Plan
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Trial
from orchestration.search.controller import Controller, StandIn
from orchestration.search.schedulers import judged_validations, make_scheduler, needs_whole_population

_VERDICTS = {TuneTrial.PAUSED: "paused", TuneTrial.TERMINATED: "pruned"}


class Referee:
    """Every call to the scheduler is in the journal, and a resume makes them again, to a new one."""

    def __init__(self, plan: Plan, recorder: Recorder, budget: int) -> None:
        assert plan.experiment.search
        self.plan, self.recorder, self.ledger = plan, recorder, recorder.ledger
        self.judged = judged_validations(plan.experiment.search.scheduler)
        self.controllers = [Controller(make_scheduler(plan))]
        self.has_population = needs_whole_population(self.controllers[0].scheduler)
        self.enrolled: dict[int, Controller] = {}
        self.calls = 0
        logging.getLogger("ray.tune.schedulers").setLevel(logging.WARNING)  # the journal has what they decide
        for call in self.ledger.scheduling:
            for stand_in in self._make_call(*call):
                stand_in.take_donor()
        imported = sum(trial.origin is not None for trial in self.ledger.trials.values())
        self.population_end = max(self.enrolled, default=imported - 1) + 1 if self.has_population else 0
        if self.has_population and budget > self.population_end:
            self._call("population", self.population_end, budget)

    def review(self, trial: Trial) -> set[int]:
        """Returns the trials whose fate this may have changed."""
        if trial.number not in self.enrolled and trial.origin is None:
            self._call("add", trial.number)
        if trial.origin or self.enrolled[trial.number].trials[trial.number].is_finished():
            # A failed trial that is tried again trains to its end.
            rung = max(replicate.validated for replicate in trial.replicates)
            if not trial.has_ended and (rung > trial.judged or trial.verdict == "paused"):
                self.recorder.record("verdict", trial=trial.number, verdict="continue", validation=rung)
            return set()

        changed: set[int] = set()
        reached = [replicate.validated for replicate in trial.replicates if not replicate.has_ended]
        rung = min(reached or [max(replicate.validated for replicate in trial.replicates)])
        # A finished trial's score helps to judge others, but a population has to go on without it.
        is_heard = trial.state != "failed" and not (trial.has_ended and self.has_population)
        if is_heard and rung in self.judged and rung > trial.judged:
            self.recorder.record("verdict", trial=trial.number, verdict="continue", validation=rung)
            changed = self._call("result", trial.number, rung, self.ledger.cost_at(trial, rung), trial.params)
        if trial.has_ended and not self.enrolled[trial.number].trials[trial.number].is_finished():
            changed |= self._call("end", trial.number, trial.state == "failed")
        return changed

    def break_stall(self) -> set[int]:
        """For when nothing is left to run."""
        stalled = [index for index, controller in enumerate(self.controllers) if controller.paused]
        return set().union(*(self._call("stall", index) for index in stalled))

    def _call(self, *call: Any) -> set[int]:
        self.recorder.record("scheduler", call=list(call))
        touched = self._make_call(*call)
        for stand_in in touched:
            trial, verdict = self.ledger.trials[stand_in.number], _VERDICTS.get(stand_in.status, "continue")
            if (donor := stand_in.take_donor()) is not None and not trial.has_ended:
                self._clone(trial, self.ledger.trials[donor], stand_in.config)
            if verdict != trial.verdict and not trial.has_ended:
                self.recorder.record("verdict", trial=trial.number, verdict=verdict, validation=trial.judged)
        return {stand_in.number for stand_in in touched}

    def _make_call(self, kind: str, number: int, *details: Any) -> list[StandIn]:
        self.calls += 1
        with _seeded(derive_seed("scheduler", self.plan.experiment.seed, self.calls)):
            if kind in ("population", "add"):
                # Trials that extend a sweep make a population of their own.
                if kind == "population" and self.enrolled:
                    self.controllers.append(Controller(make_scheduler(self.plan)))
                numbers = range(number, details[0] if details else number + 1)
                self.controllers[-1].add(numbers, {} if details else self.ledger.trials[number].first_params)
                self.enrolled |= dict.fromkeys(numbers, self.controllers[-1])
                return []
            controller = self.controllers[number] if kind == "stall" else self.enrolled[number]
            if kind == "result":
                validation, cost, params = details
                # PBT mutates every key, also those that a condition leaves out; they are dropped afterwards.
                config = controller.trials[number].config = self._unused_keys() | params
                times = {"validation": validation, "training_iteration": validation}
                controller.tell(number, times | {"cost": cost, "config": config})
            elif kind == "end":
                controller.end(number, *details)
            else:
                controller.break_stall()
            controller.resume_chosen()
        touched, controller.touched = controller.touched, set()
        return sorted(touched, key=hash)

    def _unused_keys(self) -> dict[str, Any]:
        space = self.plan.project.space
        return {key: space[key].extremes[0] for key in space if space[key].when and self.has_population}

    def _clone(self, trial: Trial, donor: Trial, params: dict[str, Any]) -> None:
        pairs = list(zip(trial.replicates, donor.replicates, strict=True))
        if any(own.has_ended or other.has_ended for own, other in pairs):  # patience has ended a replicate
            return
        if any(own.step != other.step for own, other in pairs):
            raise ExperimentError(
                f"Trial {trial.number} can't take over from {donor.number}: their epochs differ in length."
            )
        names = [own.id.copy_of(own.step, other.id) for own, other in pairs]
        for (_, other), name in zip(pairs, names, strict=True):
            theirs = other.checkpoints[other.step]
            self.recorder.adopt(self.recorder.folder / theirs, self.ledger.heads.get(theirs, ()), trial.number, name)
        self.recorder.record("clone", trial=trial.number, donor=donor.number, params=params, checkpoints=names)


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
