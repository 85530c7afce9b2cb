"""Runs the real coordinator, searcher and scheduler, with workers that replay curves in place of training."""

import math
import tempfile
from pathlib import Path

import numpy as np

from orchestration.config.experiment import Experiment
from orchestration.config.source import Source
from orchestration.console.profile import Profile
from orchestration.console.progress import Progress
from orchestration.records.folder import Folder
from orchestration.records.identity import Identity
from orchestration.records.provenance import describe_experiment
from orchestration.records.recorder import Recorder
from orchestration.search.coordinator import Coordinator
from orchestration.search.plan import SearchPlan
from orchestration.search.signals import StopSignal
from orchestration.trial.messages import Report, Row, RunReport
from orchestration.trial.runner import RunnerPlan


class Replayed(RunnerPlan):
    can_ever_fuse = False

    def settings_of(self, params, replicate, halvings):
        return params

    def runner_factory(self):
        raise NotImplementedError("Simulation takes the place of the backend.")


class Quiet(Progress):
    def say(self, line):
        pass

    warn = tell = tell_ending = say


class WithoutFiles(Coordinator):
    def _retrain_lost(self):
        """No checkpoint is really written."""
        return False


class Simulation:
    """Each worker takes one tick for a validation. Like a user's function, it may keep its length to itself."""

    def __init__(self, folder, task, seed, search, saves=True, knows_length=False, priors=None):
        space = {f"params.{name}": values for name, values in task.space.items()}
        experiment = Experiment(name="replay", trainable="replay", seed=seed, search=search | {"space": space})
        folder, facts = Folder(f"{folder}/replay/sweep-0"), {"data_fingerprint": "", "file": ""}
        describe_experiment(folder, experiment, Identity("sweep", {}, {}, "", {}), Source(), Path(), facts)
        self.recorder = Recorder(folder, keep=1, require_lock=lambda: None)
        self.recorder.publish_at = math.inf
        if priors:
            self.recorder.record("priors", results=priors)
        runner = Replayed()
        runner.validations = round(task.length) if knows_length else None
        middle = {key: values.at(0.5) for key, values in experiment.search.space.items()}
        plan = SearchPlan(experiment, runner, own_values=middle)
        self.coordinator = WithoutFiles(plan, self.recorder, Quiet(), StopSignal(), Profile(), False, False)
        self.task, self.keys, self.saves, self.knows_length = task, list(space), saves, knows_length
        self.noise, self.curves = np.random.default_rng(seed), {}
        self.history = []  # each validation's seen and true score
        self.busy = []  # the number of workers that trained, at each tick

    def run(self, workers):
        coordinator, running = self.coordinator, []
        while not coordinator.is_done:
            while len(running) < workers and (assignment := coordinator.assign(workers)):
                running.append(self._train(assignment))
            coordinator.queue.suggest_ahead(workers)
            self.busy.append(len(running))
            running = [steps for steps in running if next(steps, False)]
        return self

    def _train(self, assignment):
        """Yields after each validation but the last."""
        run, settings = assignment.members[0].run, assignment.members[0].settings
        if run not in self.curves:
            self.curves[run] = self.task.curves(np.array([settings[key] for key in self.keys]), self.noise)
        (seen, true), done = self.curves[run], self.recorder.ledger[run].step if self.saves else 0
        facts = {"host": "", "process": 0} | ({"total_steps": len(seen)} if self.knows_length else {})

        def send(run_report, **flags):
            return self.coordinator.receive(assignment.number, Report([run_report], **flags))

        send(RunReport(run, done, started=facts))
        for step in range(done + 1, len(seen) + 1):
            self.history.append((seen[step - 1], true[step - 1]))
            if not math.isfinite(score := float(seen[step - 1])):
                send(RunReport(run, step, ended="failed", diverged=True, error="diverged"), last=True)
                return
            report = RunReport(run, step, rows=[Row(step, step, 0, {assignment.objective: score})], validation=step)
            report.checkpoint = run.checkpoint(step) if self.saves else None
            if send(report, awaits_decision=step in assignment.rungs):
                send(RunReport(run, step), last=True)
                return
            if step < len(seen):
                yield True
        send(RunReport(run, len(seen), ended="finished"), last=True)


def replay_ours(task, seed, workers, budget, **options):
    with tempfile.TemporaryDirectory() as folder:
        return Simulation(folder, task, seed, {"budget": budget}, **options).run(workers).history
