"""Validation runs in another process, while the learner goes on.

We keep the checkpoint and metrics of step N until its scores arrive, and then report them as of that step. So the
record reads as if the learner had waited. A validation that finds the evaluator busy is skipped.
"""

import copy
from collections.abc import Container
from typing import Any, NamedTuple, Protocol

from orchestration.runners.trainable.report_schedule import ReportSchedule
from orchestration.runners.trainable.reporter import Reporter
from orchestration.training.checkpointing import checkpoints
from orchestration.training.cohort import Cohort
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Progress
from orchestration.trial.messages import RunReport
from orchestration.trial.session import Files


class Evaluator(Protocol):
    def submit(self, weights: dict[str, Any]) -> None: ...

    def is_done(self) -> bool: ...

    def scores(self) -> dict[str, float]:
        """Waits for them."""


class Pending(NamedTuple):
    progress: Progress
    report: RunReport
    state: dict[str, Any]
    observed: Files


class AsyncValidation(ReportSchedule):
    def __init__(self, cohort: Cohort, reporter: Reporter, rungs: Container[int], evaluator: Evaluator | None) -> None:
        super().__init__(cohort, reporter, rungs)
        self.run = cohort.runs[0]
        self.evaluator = evaluator  # the first rank's
        self.pending: Pending | None = None

    def ends_after(self, step: int) -> bool:
        due, timeline, saved = self.due(step), self.timeline, {}
        is_last = step == timeline.total
        decides_something = self.run.experiment.trainer.patience or self.run.progress.validations in self.rungs
        cannot_be_skipped = is_last or (timeline.validates(step) and decides_something)
        if pending := self.pending:
            is_scored = step == self.agreed_step and self.ranks.from_first(
                bool(self.evaluator and self.evaluator.is_done())
            )
            has_files = timeline.observes(step) or step in timeline.numbered or step in timeline.saved
            if is_scored or cannot_be_skipped or has_files or (due.stop and pending.progress.validations in self.rungs):
                if self._report_pending(pending):
                    return True
            elif due.stop:
                saved = self._abandon(pending)
            else:
                return False
        if cannot_be_skipped or (timeline.validates(step) and not due.stop):
            pending = self._submit(step)
            return (due.stop or is_last) and self._report_pending(pending, stopping=True)
        return self.catch_up(step, due, saved)

    def _submit(self, step: int) -> Pending:
        run = self.run
        self.cohort.sync_state()
        state = checkpoints.copied(self.reporter.state_of(run))
        observed = self.reporter.observations_of(self.cohort) if self.timeline.observes(step) else {}
        self.pending, run.report = Pending(copy.deepcopy(run.progress), run.report, state, observed), RunReport(run.id)
        if self.evaluator:
            self.evaluator.submit({name: part for name, part in state.items() if name in run.weight_keys})
        return self.pending

    def _abandon(self, pending: Pending) -> Files:
        """Gives up the validation and keeps its training metrics, since a stop may leave only seconds."""
        self.pending, run_report = None, self.run.report
        run_report.rows[:0], run_report.artifacts[:0] = pending.report.rows, pending.report.artifacts
        return pending.observed

    def _report_pending(self, pending: Pending, stopping: bool = False) -> bool:
        """Waits for the scores. The run's progress is put back to that step while they are reported."""
        run, self.pending = self.run, None
        scores = self.ranks.from_first(self.evaluator.scores() if self.evaluator else {})
        stopwatch.lap("validation")
        progress, run_report = run.progress, run.report
        run.progress, run.report = pending.progress, pending.report
        run.report.rows[-1].metrics.update(scores)
        run.record_validation(run.report.rows[-1].metrics)
        state = pending.state | {"progress": dict(vars(run.progress))}
        saved = {} if run.report.diverged else self.reporter.checkpoint(run, state)
        is_over = self.report(saved | pending.observed, saving=True, stopping=stopping)
        progress.best_cost, progress.waited = run.progress.best_cost, run.progress.waited
        run.progress, run.report = progress, run_report
        return is_over
