"""The state of an experiment and its trials, built up from the events in its journal.

Stored folders fix the events' names: "news" is a `RunReport`, "verdict" a scheduler's decision, and "heads" the side
files of a checkpoint.
"""

import heapq
import math
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from orchestration.config.experiment import Objective
from orchestration.config.search import Replicates
from orchestration.records.journal import Event
from orchestration.records.spending import Amount, Spending
from orchestration.records.trials import Added, Clone, RunRecord, Trial, Validation, WorkerSpan
from orchestration.trial.messages import FROZEN, REFIT, Row, RunId, beside


class Gain(NamedTuple):
    """A change of a trial's cost, and how much training it came after."""

    seconds: float
    spent: Amount
    trial: int
    cost: float


class Ledger:
    def __init__(self, objective: Objective, design: Replicates, events: Iterable[Event] = ()) -> None:
        self.objective = objective
        self.design = design
        self.trials: dict[int, Trial] = {}
        self.state = "running"
        self.error: str | None = None
        self.damage: str | None = None  # what the folder has lost, where that has been looked for
        self.trial_limit = 1
        self.budget: float | None = None  # in whole runs
        self.spending = Spending()
        self.kernel: tuple[int, list[float]] | None = None  # the search model's settings, and the trials they came from
        self.controls: set[int] = set()  # slow starters that a budget has trained to their end all the same
        self.checkpoints_go_unused = False  # a run that had one has started from its beginning
        self.winners: set[str] = set()  # checkpoints that a finished command has named as the best
        self.scheduling: list[list[Any]] = []  # all that the scheduler has been told, in order
        self.priors: list[tuple[dict[str, Any], list[float]]] | None = None  # an earlier sweep's settings and costs
        self.side_files: dict[str, list[str]] = {}  # the files beside a checkpoint that belong to it
        self.figures_checkpoint: str | None = None  # the checkpoint that the saved figures are of
        self.seconds = 0.0  # with workers at work, over all commands
        self.answers: set[str] = set()  # the requests that have had one
        self.opened_at = 0.0, 0.0  # `seconds` and `share_done`, as the latest command began
        self.gains: list[Gain] = []
        self._clock: float | None = None
        for event in events:
            self.apply(event)

    def __getitem__(self, run: RunId) -> RunRecord:
        return self.trials[run.trial].runs[run.replicate]

    def apply(self, event: Event) -> None:
        kind, now = event["event"], event["time"]
        if (kind == "news" and "imported" not in event) or (kind == "closed" and self._clock):
            self.seconds += now - (self._clock or now)
            self._clock = now
        if kind == "opened":
            self.state, self.error, self._clock = "running", None, None
            self.trial_limit, self.budget = event["trials"], event.get("budget")
            self.opened_at = self.seconds, self.share_done
            for run in (run for trial in self.trials.values() for run in trial.runs):
                run.is_on_worker = False
        elif kind == "answer":
            self.answers.add(event["request"])
        elif kind == "left":
            for run in event["runs"]:
                self[RunId(*run)].is_on_worker = False
        elif kind == "closed":
            self.state, self.error = event["state"], event["error"]
            if self.state == "finished" and (best := self.best):
                self.winners |= {run.best.checkpoint for run in [*best.replicates, best.refit] if run and run.best}
        elif kind == "priors":
            self.priors = event["results"]
        elif kind == "scheduler":
            self.scheduling.append(event["call"])
        elif kind == "kernel":
            self.kernel = event["trials"], event["settings"]
        elif kind == "control":
            self.controls.add(event["trial"])
        elif kind == "heads":
            self.side_files[event["checkpoint"]] = event["heads"]
        elif kind == "figures":
            self.figures_checkpoint = event["checkpoint"]
        elif kind != "read":  # that is for a later command, which compares the files
            self._apply_to_trial(kind, event)

    def files_of(self, checkpoint: str) -> list[str]:
        return [checkpoint, *(beside(checkpoint, name) for name in self.side_files.get(checkpoint, ()))]

    def frozen_file_of(self, checkpoint: str) -> str | None:
        return next(
            (beside(checkpoint, name) for name in self.side_files.get(checkpoint, ()) if name.startswith(FROZEN)), None
        )

    def seconds_at(self, now: float) -> float:
        return self.seconds + now - (self._clock or now)

    @property
    def share_done(self) -> float:
        """Of the search, by its trials or by its budget. A pruned trial is done."""
        by_trials = sum(trial.share_done for trial in self.trials.values()) / self.trial_limit
        return min(1.0, max(by_trials, self.spending.total / self.budget if self.budget else 0))

    def cost(self, validation: Validation) -> float:
        return self.objective.cost(validation.metrics[self.objective.metric])

    def best_of(self, replicate: RunRecord, validations: Iterable[Validation]) -> Validation | None:
        """The best validation. It is the latest in a refit, which has no scores, and in a continual run."""
        takes_latest = "turns" in replicate.facts or replicate.id.replicate == REFIT
        return min(validations, key=lambda one: -one.step if takes_latest else self.cost(one), default=None)

    def cost_at(self, trial: Trial, rung: int) -> float:
        """The mean over replicates. One that ended sooner counts with its last validation."""
        return sum(self.cost(run.validation_at(rung)) for run in trial.replicates) / len(trial.replicates)

    def costs(self, trial: Trial) -> list[float]:
        """One for each objective."""
        scores = trial.lead.facts | trial.best_metrics
        return [goal.cost(scores.get(goal.metric, float("nan"))) for goal in self.objective.goals]

    def ranked(self, most: int | None = None, among: Iterable[Trial] | None = None) -> list[Trial]:
        """The best trials first. Failed ones aren't ranked; of equals, the earlier trial wins."""
        trials = self.trials.values() if among is None else among
        scored = (
            (t.lead.turns_left(t.lead.best), t.cost, self._own_cost(t), t.number)
            for t in trials
            if t.cost is not None and t.lead.best and t.state != "failed"
        )
        return [self.trials[number] for *_, number in heapq.nsmallest(most or len(self.trials), scored)]

    def _own_cost(self, trial: Trial) -> float:
        """Breaks ties between trials whose best validation is that of the earlier run which they all continue."""
        lead = trial.lead
        if lead.best and lead.best.number:
            return -math.inf
        return min((self.cost(one) for one in lead.validations if one.number), default=math.inf)

    @property
    def best(self) -> Trial | None:
        return next(iter(self.ranked(1)), None)

    @property
    def improvements(self) -> list[Gain]:
        """The gains that beat all before them. Those of failed trials don't count."""
        found: list[Gain] = []
        for gain in self.gains:
            if self.trials[gain.trial].state != "failed" and (not found or gain.cost < found[-1].cost):
                found.append(gain)
        return found

    def counts(self) -> Counter[str]:
        return Counter(trial.state for trial in self.trials.values())

    def _apply_to_trial(self, kind: str, event: Event) -> None:
        number = event["trial"]
        if kind == "trial":
            replicates = [RunRecord(RunId(number, index)) for index in range(self.design.count)]
            self.trials[number] = Trial(number, event["params"], replicates, origin=event.get("imported"))
            if added := event.get("added"):
                self.trials[number].added, self.trial_limit = Added(**added), self.trial_limit + 1
        trial = self.trials[number]
        replicate = trial.runs[event.get("replicate", 0)]
        if inherited := event.get("inherited"):
            self._add_validation(replicate, Validation(0, **inherited))
        elif kind == "news":
            self._apply_report(replicate, event)
        elif kind == "verdict":
            trial.decision, trial.last_rung = event["verdict"], event["validation"]
            trial.was_stopped = "by_user" in event
        elif kind == "clone":
            trial.clones.append(Clone(trial.replicates[0].step, event["donor"], event["params"]))
            for run, checkpoint in zip(trial.replicates, event["checkpoints"], strict=True):
                run.checkpoints = {run.step: checkpoint}
        elif kind == "branch":
            self._branch(replicate, self[RunId(*event["donor"])], event["step"], event["checkpoints"])
        elif kind == "retry":
            for failed in (run for run in trial.runs if run.state == "failed"):
                failed.state, failed.error, failed.diverged = "waiting", None, False
        elif kind == "refit" or (kind == "lost" and replicate is trial.refit):
            trial.refit = RunRecord(RunId(number, REFIT))
        elif kind == "lost":
            # A trial that has taken over others' states can only begin again as it was first.
            for run in trial.replicates if trial.clones else [replicate]:
                trial.replicates[run.id.replicate] = RunRecord(run.id, artifacts=run.artifacts)
            trial.decision, trial.clones, trial.lead = "continue", [], trial.replicates[0]
            trial.was_stopped = False
        elif kind == "confirm":
            count = self.design.count
            fresh = range(count + len(trial.confirmations), count + event["seeds"] * self.design.splits)
            trial.confirmations += [RunRecord(RunId(number, index)) for index in fresh]
        elif kind == "test":
            replicate.test = Row(*event["row"])
        elif kind == "baseline":
            replicate.baseline = Row(*event["row"]).metrics
        self._sum_up(trial)

    def _sum_up(self, trial: Trial) -> None:
        states = {replicate.state for replicate in trial.replicates}
        if "failed" in states or states == {"finished"} or (states == {"waiting"} and not trial.was_stopped):
            trial.state = "failed" if "failed" in states else states.pop()
        else:
            trial.state = "running" if trial.decision == "continue" else trial.decision
        self.spending.update(trial)
        costs = [self.cost(replicate.best) for replicate in trial.replicates if replicate.best]
        before, trial.cost = trial.cost, sum(costs) / len(costs) if len(costs) == len(trial.replicates) else None
        if trial.cost is not None:
            trial.lead = trial.replicates[costs.index(min(costs))]
            if trial.cost != before:
                self.gains.append(Gain(self.seconds, self.spending.amount, trial.number, trial.cost))

    def _apply_report(self, replicate: RunRecord, run_report: Event) -> None:
        replicate.step, now = run_report.get("step", 0), run_report["time"]
        if facts := run_report.get("started"):
            replicate.state, replicate.facts, replicate.is_on_worker = "running", facts, True
            replicate.worker_spans.append(WorkerSpan(f"{facts['host']}:{facts['process']}", now, now))
            self.checkpoints_go_unused |= bool(replicate.checkpoints) and not replicate.step
            self._rewind(replicate)
        elif replicate.worker_spans:
            replicate.worker_spans[-1] = WorkerSpan(*replicate.worker_spans[-1][:2], now)
        for row in run_report.get("rows", ()):
            self._add_row(replicate, Row(*row))
        replicate.artifacts += run_report.get("artifacts", ())
        replicate.logged = run_report.get("logged", replicate.logged)
        replicate.halvings += "out_of_memory" in run_report
        if checkpoint := run_report.get("checkpoint"):
            replicate.checkpoints[replicate.step] = checkpoint
            if (side_files := run_report.get("heads", ())) or checkpoint in self.side_files:
                self.side_files[checkpoint] = list(map(sys.intern, side_files))
            if run_report.get("numbered"):
                replicate.numbered.add(checkpoint)
        if "validation" in run_report:
            metrics = self._validation_metrics(replicate.rows[-1])
            self._add_validation(
                replicate, Validation(run_report["validation"], replicate.step, metrics, checkpoint or "")
            )
        if "ended" in run_report:
            replicate.state, replicate.error, replicate.diverged = (
                run_report["ended"],
                run_report.get("error"),
                "diverged" in run_report,
            )

    def _add_row(self, replicate: RunRecord, row: Row) -> None:
        """One step's metrics may come in several reports, some of them after its validation."""
        if not (replicate.rows and replicate.rows[-1].step == row.step):
            replicate.rows.append(row)
            return
        replicate.rows[-1] = row._replace(metrics=replicate.rows[-1].metrics | row.metrics)
        if replicate.validations and replicate.validations[-1].step == row.step:
            replicate.validations[-1].metrics.update(self._validation_metrics(row))

    def _validation_metrics(self, row: Row) -> dict[str, float]:
        wanted = [goal.metric for goal in self.objective.goals]
        return {name: value for name, value in row.metrics.items() if not name.startswith("train/") or name in wanted}

    def _branch(self, replicate: RunRecord, donor: RunRecord, step: int, copies: dict[str, str]) -> None:
        replicate.step = replicate.shared_steps = step
        replicate.rows, replicate.facts = donor.rows, dict(donor.facts)
        replicate.validations = [one._replace(checkpoint=copies.get(one.checkpoint, "")) for one in donor.validations]
        replicate.checkpoints = {one.step: one.checkpoint for one in replicate.validations if one.checkpoint}
        self._rewind(replicate)

    def _add_validation(self, replicate: RunRecord, validation: Validation) -> None:
        replicate.validations.append(validation)
        replicate.best = self.best_of(replicate, filter(None, [replicate.best, validation]))

    def _rewind(self, replicate: RunRecord) -> None:
        """Forgets what came after the step that a run restarts from, since it is about to happen again."""
        replicate.rows = [row for row in replicate.rows if row.step <= replicate.step > 0]
        replicate.checkpoints = {step: name for step, name in replicate.checkpoints.items() if step <= replicate.step}
        replicate.validations = [one for one in replicate.validations if one.step <= replicate.step]
        replicate.shared_steps = min(replicate.shared_steps, replicate.step)
        replicate.best = self.best_of(replicate, replicate.validations)
