"""What happens between two steps: checkpoints, reports, the scheduler's decision, and stopping."""

import math
import time
from collections.abc import Container
from typing import NamedTuple

from orchestration.data import randomness
from orchestration.runners.trainable.reporter import Reporter
from orchestration.training.cohort import Cohort
from orchestration.training.profiling import stopwatch
from orchestration.trial.session import Files

_PROGRESS_SECONDS = 1.0
_AGREEMENT_SECONDS = 0.25
_MOST_STEPS_BETWEEN_AGREEMENTS = 16


class Due(NamedTuple):
    """By the first rank's clock, so that all ranks agree."""

    stop: bool
    save: bool
    report: bool


class ReportSchedule:
    def __init__(self, cohort: Cohort, reporter: Reporter, rungs: Container[int]) -> None:
        self.cohort, self.reporter, self.rungs = cohort, reporter, rungs
        self.timeline, self.ranks = cohort.timeline, reporter.ranks
        every = cohort.runs[0].experiment.checkpoint.every
        self.save_seconds = every.amount if every.unit == "seconds" else math.inf
        self.saved_at = self.sent_at = self.agreed_at = time.monotonic()
        self.agreed_step = self.next_agreement = cohort.runs[0].progress.step

    def ends_after(self, step: int) -> bool:
        """Does what is due. If that ends the assignment, its last report has been sent."""
        return self.catch_up(step, self.due(step), {})

    def due(self, step: int) -> Due:
        """Several ranks have to agree on this, which makes them wait for each other. So most steps don't ask."""
        if self.ranks.size > 1 and step < self.next_agreement and not self.timeline.saves(step):
            return Due(False, False, False)
        now = time.monotonic()
        is_time_to_save, is_time_to_report = (
            now - self.saved_at > self.save_seconds,
            now - self.sent_at > _PROGRESS_SECONDS,
        )
        due = Due(self.reporter.session.should_stop(), is_time_to_save, is_time_to_report)
        if self.ranks.size > 1:
            steps = int((step - self.agreed_step) * _AGREEMENT_SECONDS / (now - self.agreed_at))
            due, self.next_agreement = self.ranks.from_first((due, step + min(steps, _MOST_STEPS_BETWEEN_AGREEMENTS)))
        self.agreed_step, self.agreed_at = step, now
        return due

    def catch_up(self, step: int, due: Due, saved: Files) -> bool:
        saving, observing = due.stop or due.save or self.timeline.saves(step), self.timeline.observes(step)
        if not (saving or observing or due.report):
            return False
        saved |= self.reporter.checkpoints_of(self.cohort) if saving else {}
        saved |= self.reporter.observations_of(self.cohort) if observing else {}
        return self.report(saved, saving, due.stop)

    def report(self, saved: Files, saving: bool, stopping: bool) -> bool:
        stopwatch.lap("checkpoints")
        runs = self.cohort.runs
        ended = [run.id for run in runs if run.report.ended]
        last = stopping or len(ended) == len(runs)
        is_at_rung = not last and any(run.report.validation in self.rungs for run in runs if run.report.validation)
        with randomness.preserved(self.ranks.device):
            pruned = self.reporter.send(runs, saved, last=last, awaits_decision=is_at_rung)
        if last:
            return True
        stopwatch.lap("waiting")
        self.cohort.drop([*ended, *pruned])
        self.sent_at = time.monotonic()
        self.saved_at = self.sent_at if saving else self.saved_at
        if not self.cohort.runs:
            self.reporter.send([], last=True)
        return not self.cohort.runs
