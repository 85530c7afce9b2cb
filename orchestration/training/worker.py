"""Carries out assignments: drives the loop, saves checkpoints and reports, wherever it is running."""

import bdb
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, Protocol

from orchestration.data import files, randomness
from orchestration.errors import ExperimentError, describe
from orchestration.figures import FIGURES_FILE
from orchestration.messages import Assignment, Fusion, Member, News, Report, RunId, beside
from orchestration.training import checkpoints, observations, starts
from orchestration.training.acting.checks import has_evaluator
from orchestration.training.acting.crew import Crew, Troupe
from orchestration.training.artifacts import Inbox, collecting
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import evaluate
from orchestration.training.forming import Former, after_fused_error
from orchestration.training.history import history_of
from orchestration.training.late import Evaluator, LateValidation
from orchestration.training.loop import train
from orchestration.training.memory import SplitTheBatch, explaining_memory
from orchestration.training.modes import torch_settings
from orchestration.training.profiling import stopwatch, traced
from orchestration.training.ranks import Ranks
from orchestration.training.run import Run
from orchestration.training.workload import Job, Workload

PROGRESS_SECONDS = 1.0
_MOST_UNSENT_BYTES = 2**26


class Link(Protocol):
    """The first rank's line to the driver."""

    @property
    def stop_requested(self) -> bool: ...

    def send(self, report: Report, saved: dict[str, bytes]) -> None:
        """Stores the files in the experiment folder, and only then delivers the report."""

    def verdict(self) -> list[RunId]:
        """The members to drop, in answer to the last report."""


class Helpers(Protocol):
    """The processes beside the first rank, where there is a cluster."""

    def troupe(self, crew: Crew, settings: dict[str, Any]) -> Troupe: ...

    def evaluator(self, settings: dict[str, Any]) -> Evaluator: ...


def failure_report(assignment: Assignment, error: BaseException) -> Report:
    """The last report of an assignment that raised. Errors that aren't a trial's fault go on up."""
    if isinstance(error, ExperimentError | bdb.BdbQuit):
        raise error
    if len(assignment.members) > 1:
        return Report(fusion=after_fused_error(error, len(assignment.members)), last=True)
    run = assignment.members[0].run
    if isinstance(error, SplitTheBatch):
        return Report([News(run, out_of_memory=True)], last=True)
    return Report([News(run, ended="failed", error=describe(error))], last=True)


class Worker:
    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        preloaded: Callable[[], Workload | None],
        inbox: Inbox,
        helpers: Helpers | None = None,
    ) -> None:
        self.helpers = helpers
        self.has_helpers = ranks.from_first(helpers is not None)
        self.job = job
        self.ranks = ranks
        self.former = Former(job, ranks, preloaded)
        self.inbox = inbox
        self.state_is_loadable = False
        self.wants_trace = job.profile and ranks.rank == 0
        stopwatch.start(job.profile)

    def work(self, assignment: Assignment, link: Link) -> None:
        """Every rank calls this. It ends with the assignment's last report, or raises."""
        stopwatch.lap("waiting")
        with collecting(self.inbox) as self.take_artifacts:
            first = assignment.members[0]
            with torch_settings(self.former.workloads.typed(first.settings)):
                if assignment.task in ("test", "figures"):
                    self._examine(first, assignment.task, link)
                    return
                cohort, fusion = self.former.form(assignment)
                with explaining_memory(cohort.runs[0]) if len(assignment.members) == 1 else nullcontext():
                    self._train(assignment, cohort, fusion, link)

    def _examine(self, member: Member, task: str, link: Link) -> None:
        run = self.former.build(member)
        run.load(checkpoints.load_ours(location := files.join(self.job.folder, member.checkpoints[0])), location)
        if task == "test":
            run.log(evaluate(run, "test", self.job.step_limit))
        drawn = {FIGURES_FILE: observations.figures(run)} if task == "figures" and not self.ranks.rank else {}
        self._send(link, [run], drawn, last=True)

    def _train(self, assignment: Assignment, cohort: Cohort, fusion: Fusion | None, link: Link) -> None:
        left_out = {member.run for member in assignment.members} - {run.id for run in cohort.runs}
        for run in cohort.runs:
            run.news.started = self._facts(run, len(cohort.runs))
            run.news.ended = "finished" if run.is_over else None
        stopwatch.lap("set-up")
        is_over = cohort.runs[0].is_over
        self._send(link, cohort.runs, fusion=fusion, handed_back=sorted(left_out), last=is_over)
        if is_over:
            return

        late = self._call_helpers(cohort.runs[0], assignment.members[0].settings)
        timeline, every = cohort.timeline, cohort.runs[0].experiment.checkpoint.every
        save_seconds = every.amount if every.unit == "seconds" else math.inf
        self.saved_at = self.sent_at = time.monotonic()
        for step in self._steps(cohort, link, scores_come_late=bool(late)):
            now = time.monotonic()
            stopping, save_is_due, report_is_due, is_scored = self.ranks.flags_from_first(
                link.stop_requested,
                now - self.saved_at > save_seconds,
                now - self.sent_at > PROGRESS_SECONDS,
                bool(late and late.is_scored),
            )
            saving = stopping or save_is_due or timeline.saves(step)
            observing = step in timeline.predictions or step in timeline.histograms
            saved: dict[str, bytes] = {}
            if late:
                # No validation is skipped that the run ends with, or that a scheduler judges.
                is_needed = timeline.validates(step) and (
                    step == timeline.total or late.run.progress.validations in assignment.judged
                )
                may_go_on = not (is_needed or observing or step in timeline.numbered or step in timeline.saved)
                is_wanted = is_scored or (late.held and late.held.progress.validations in assignment.judged)
                if late.held and stopping and may_go_on and not is_wanted:
                    saved = late.abandon()
                elif late.held and may_go_on and not (is_scored or stopping):
                    continue
                elif late.held and self._report_late(assignment, cohort, late, link):
                    return
                if timeline.validates(step) and (is_needed or not stopping):
                    cohort.settle()
                    late.hold(self._state(late.run), self._observe(cohort) if observing else {})
                    if (stopping or step == timeline.total) and self._report_late(assignment, cohort, late, link, True):
                        return
                    continue
            if saving or observing or report_is_due:
                saved |= self._checkpoint(cohort, step, link) if saving else {}
                saved |= self._observe(cohort) if observing else {}
                if self._report(assignment, cohort, link, saved, saving, stopping):
                    return

    def _call_helpers(self, run: Run, settings: dict[str, Any]) -> LateValidation | None:
        if run.crew and self.helpers:
            run.crew.troupe = self.helpers.troupe(run.crew, settings)
        if not (self.has_helpers and has_evaluator(run.experiment, run.workload)):
            return None
        return LateValidation(run, self.helpers.evaluator(settings) if self.helpers else None)

    def _report(
        self, assignment: Assignment, cohort: Cohort, link: Link, saved: dict[str, bytes], saving: bool, stopping: bool
    ) -> bool:
        """Returns whether the assignment is over."""
        stopwatch.lap("checkpoints")
        ended = [run.id for run in cohort.runs if run.news.ended]
        last = stopping or len(ended) == len(cohort.runs)
        judged = not last and any(
            run.news.validation in assignment.judged for run in cohort.runs if run.news.validation
        )
        with randomness.preserved(self.ranks.device):
            self._send(link, cohort.runs, saved, last=last, awaits_verdict=judged)
            if last:
                return True
            pruned = self.ranks.from_first(link.verdict() if self.ranks.rank == 0 else []) if judged else []
        stopwatch.lap("waiting")
        cohort.drop([*ended, *pruned])
        self.sent_at = time.monotonic()
        self.saved_at = self.sent_at if saving else self.saved_at
        if not cohort.runs:
            self._send(link, [], last=True)
        return not cohort.runs

    def _report_late(
        self, assignment: Assignment, cohort: Cohort, late: LateValidation, link: Link, stopping: bool = False
    ) -> bool:
        with late.back_then() as held:
            stopwatch.lap("validation")
            saved = {} if late.run.news.diverged else self._encode(late.run, held.state)
            return self._report(assignment, cohort, link, saved | held.observed, True, stopping)

    def _steps(self, cohort: Cohort, link: Link, scores_come_late: bool) -> Iterator[int]:
        if not self.wants_trace:
            return train(cohort, scores_come_late)
        self.wants_trace = False
        name, steps = (
            f"profile/trial-{cohort.runs[0].id.trial:04d}.json",
            cohort.timeline.total - cohort.runs[0].progress.step,
        )
        return traced(train(cohort, scores_come_late), steps, lambda trace: link.send(Report(), {name: trace}))

    def _checkpoint(self, cohort: Cohort, step: int, link: Link) -> dict[str, bytes]:
        cohort.settle()
        saved: dict[str, bytes] = {}
        for run in cohort.runs:
            if run.news.diverged:
                continue
            for name, content in run.heads.take_changed() if run.heads and self.ranks.rank == 0 else ():
                saved[beside(run.id.checkpoint(step), name)] = content
                if sum(map(len, saved.values())) > _MOST_UNSENT_BYTES:  # all heads at once may not fit in memory
                    link.send(Report(), saved)
                    saved = {}
            run.news.heads = list(run.heads.saved_as.values()) if run.heads else []
            saved |= self._encode(run, self._state(run))
        return saved

    def _state(self, run: Run) -> dict[str, Any]:
        return run.state_dict() | starts.provenance(run, self.job)

    def _encode(self, run: Run, state: dict[str, Any]) -> dict[str, bytes]:
        if self.ranks.rank:
            return {}
        if not self.state_is_loadable:
            checkpoints.require_loadable(
                [state["extra"], state["schedules"], state["iterables"]], "The trainable's state()"
            )
            self.state_is_loadable = True
        run.news.checkpoint = run.id.checkpoint(run.progress.step)
        run.news.numbered = run.progress.step in run.timeline.numbered
        return {run.news.checkpoint: checkpoints.encode(state)}

    def _observe(self, cohort: Cohort) -> dict[str, bytes]:
        cohort.settle()
        saved: dict[str, bytes] = {}
        for run in cohort.runs if self.ranks.rank == 0 else ():
            saved |= _as_artifacts(run, observations.observe(run))
        return saved

    def _send(self, link: Link, runs: list[Run], saved: dict[str, bytes] | None = None, **flags: Any) -> None:
        logged = self.take_artifacts(bool(saved or flags.get("last")))
        saved = (saved or {}) | (_as_artifacts(runs[0], logged) if runs else {})
        report = Report(seconds=stopwatch.take(), **flags)
        for run in runs:
            run.news.step = run.progress.step
            report.news.append(run.news)
            report.notes += run.notes
            run.news, run.notes = News(run.id), []
        if self.ranks.rank == 0:
            link.send(report, saved)

    def _facts(self, run: Run, width: int) -> dict[str, Any]:
        return {
            "total_steps": run.timeline.total,
            "parameter_count": sum(parameter.numel() for parameter in run.model.parameters()),
            "workers": self.ranks.size,
            "cohort_width": width,
            "device": self.ranks.device.type,
            "host": socket.gethostname(),
            "process": os.getpid(),
        } | self._plan(run)

    def _plan(self, run: Run) -> dict[str, Any]:
        if (rotation := run.course.rotation) and rotation.is_continual:
            return {"turns": dict(zip(rotation.names, rotation.bounds[1:].tolist(), strict=True))}
        return {"stages": history_of(run.course, self.job)} if run.experiment.curriculum else {}


def _as_artifacts(run: Run, contents: dict[str, bytes]) -> dict[str, bytes]:
    named = {run.id.artifact(name): content for name, content in contents.items()}
    run.news.artifacts += named
    return named
