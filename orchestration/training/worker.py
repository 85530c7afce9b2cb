"""Carries out assignments: drives the loop, saves checkpoints and reports, wherever it is running."""

import bdb
import math
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch

from orchestration.config.experiment import Experiment
from orchestration.data import files, randomness
from orchestration.errors import ExperimentError, describe
from orchestration.figures import FIGURES_FILE
from orchestration.messages import Assignment, Fusion, Member, News, Report, RunId, beside
from orchestration.training import checkpoints, observations, starts
from orchestration.training.artifacts import Inbox, collecting
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import evaluate
from orchestration.training.forming import Former, after_fused_error
from orchestration.training.history import history_of
from orchestration.training.loop import train
from orchestration.training.memory import SplitTheBatch, explaining_memory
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


@contextmanager
def torch_settings(experiment: Experiment) -> Iterator[None]:
    """Process-wide switches for one trial. They don't outlast it, and nor do those that its code sets."""
    before = (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
    )
    torch.set_num_threads(max(1, int(experiment.resources.cpus)))
    if experiment.trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            # A fused step, or one that fp16 skips, is a step all the same.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            yield
    finally:
        torch.set_num_threads(before[0])
        if torch.are_deterministic_algorithms_enabled() != before[1]:
            torch.use_deterministic_algorithms(before[1])
        torch.set_default_dtype(before[2])
        torch.set_float32_matmul_precision(before[3])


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
    def __init__(self, job: Job, ranks: Ranks, preloaded: Callable[[], Workload | None], inbox: Inbox) -> None:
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

        every = cohort.runs[0].experiment.checkpoint.every
        save_seconds = every.amount if every.unit == "seconds" else math.inf
        saved_at = sent_at = time.monotonic()
        for step in self._steps(cohort, link):
            now = time.monotonic()
            stopping, save_is_due, report_is_due = self.ranks.flags_from_first(
                link.stop_requested, now - saved_at > save_seconds, now - sent_at > PROGRESS_SECONDS
            )
            saving = stopping or save_is_due or cohort.timeline.saves(step)
            observing = step in cohort.timeline.predictions or step in cohort.timeline.histograms
            if not (saving or observing or report_is_due):
                continue
            saved = (self._checkpoint(cohort, step, link) if saving else {}) | (
                self._observe(cohort) if observing else {}
            )
            stopwatch.lap("checkpoints")
            ended = [run.id for run in cohort.runs if run.news.ended]
            last = stopping or len(ended) == len(cohort.runs)
            judged = not last and any(
                run.news.validation in assignment.judged for run in cohort.runs if run.news.validation
            )
            with randomness.preserved(self.ranks.device):
                self._send(link, cohort.runs, saved, last=last, awaits_verdict=judged)
                if last:
                    return
                pruned = self.ranks.from_first(link.verdict() if self.ranks.rank == 0 else []) if judged else []
            stopwatch.lap("waiting")
            cohort.drop([*ended, *pruned])
            sent_at = time.monotonic()
            saved_at = sent_at if saving else saved_at
        self._send(link, [], last=True)

    def _steps(self, cohort: Cohort, link: Link) -> Iterator[int]:
        if not self.wants_trace:
            return train(cohort)
        self.wants_trace = False
        name, steps = (
            f"profile/trial-{cohort.runs[0].id.trial:04d}.json",
            cohort.timeline.total - cohort.runs[0].progress.step,
        )
        return traced(train(cohort), steps, lambda trace: link.send(Report(), {name: trace}))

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
            state = run.state_dict() | starts.provenance(run, self.job)
            if self.ranks.rank == 0:
                if not self.state_is_loadable:
                    checkpoints.require_loadable(
                        [state["extra"], state["schedules"], state["iterables"]], "The trainable's state()"
                    )
                    self.state_is_loadable = True
                run.news.checkpoint = run.id.checkpoint(step)
                run.news.numbered = step in cohort.timeline.numbered
                saved[run.news.checkpoint] = checkpoints.encode(state)
        return saved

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
