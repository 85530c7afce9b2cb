"""Carries out assignments: forms a cohort and drives the loop, wherever it is running."""

import bdb
import gc
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, Protocol

from torch.utils.weak import WeakIdKeyDictionary

from orchestration import devices
from orchestration.data import files
from orchestration.errors import ExperimentError, describe
from orchestration.figures import FIGURES_FILE
from orchestration.messages import Assignment, Fusion, Member, News, Report
from orchestration.training import checkpoints, observations
from orchestration.training.acting.checks import has_evaluator
from orchestration.training.acting.crew import Crew, Troupe
from orchestration.training.artifacts import Inbox, collecting
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import evaluate
from orchestration.training.files_read import FilesRead
from orchestration.training.forming import Former, after_fused_error
from orchestration.training.history import history_of
from orchestration.training.late import Evaluator, LatePacer
from orchestration.training.loop import train
from orchestration.training.memory import SplitTheBatch, explaining_memory
from orchestration.training.modes import torch_settings
from orchestration.training.outbox import Files, Link, Outbox
from orchestration.training.pacing import Pacer
from orchestration.training.profiling import stopwatch, traced
from orchestration.training.ranks import Ranks
from orchestration.training.run import Run
from orchestration.training.workload import Job, Workload

_BYTES_THAT_REPAY_A_COLLECTION = 2**24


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
        self.files_read = FilesRead(job)
        self.wants_trace = job.profile and ranks.rank == 0
        self.weights = WeakIdKeyDictionary()  # the bytes of earlier trials' parameters that are still alive
        self.has_raised = False
        stopwatch.start(job.profile)

    def work(self, assignment: Assignment, link: Link) -> None:
        """Every rank calls this. It ends with the assignment's last report, or raises."""
        stopwatch.lap("waiting")
        first = assignment.members[0]
        self.has_raised = True
        experiment = self.former.workloads.typed(first.settings)
        with (
            collecting(self.inbox) as take_artifacts,
            torch_settings(experiment),
            self.files_read.watching(experiment.trainable),
        ):
            outbox = Outbox(self.job, self.ranks, link, take_artifacts, self.files_read)
            if assignment.task in ("test", "figures"):
                self._examine(first, assignment.task, outbox)
            else:
                cohort, fusion = self.former.form(assignment)
                self._watch(cohort.runs)
                with explaining_memory(cohort.runs[0]) if len(assignment.members) == 1 else nullcontext():
                    self._train(assignment, cohort, fusion, outbox)
        self.has_raised = False

    def release_memory(self) -> None:
        """Call this after `work`, once any error has been dealt with. Models are often part of reference cycles."""
        if self.has_raised or sum(self.weights.values()) > _BYTES_THAT_REPAY_A_COLLECTION:
            gc.collect()
        if self.ranks.device != devices.CPU:
            devices.gpu_module().empty_cache()

    def _watch(self, runs: list[Run]) -> None:
        self.weights.update({own: own.numel() * own.element_size() for run in runs for own in run.model.parameters()})

    def _examine(self, member: Member, task: str, outbox: Outbox) -> None:
        self._watch([run := self.former.build(member)])
        run.load(checkpoints.load_ours(location := files.join(self.job.folder, member.checkpoints[0])), location)
        if task == "test":
            run.log(evaluate(run, "test", self.job.step_limit))
        drawn: Files = {FIGURES_FILE: observations.figures(run)} if task == "figures" and not self.ranks.rank else {}
        outbox.send([run], drawn, last=True)

    def _train(self, assignment: Assignment, cohort: Cohort, fusion: Fusion | None, outbox: Outbox) -> None:
        left_out = {member.run for member in assignment.members} - {run.id for run in cohort.runs}
        for run in cohort.runs:
            run.news.started = self._facts(run, len(cohort.runs))
            run.news.ended = "finished" if run.is_over else None
        stopwatch.lap("set-up")
        is_over = cohort.runs[0].is_over
        outbox.send(cohort.runs, fusion=fusion, handed_back=sorted(left_out), last=is_over)
        if is_over:
            return
        pacer = self._call_helpers(assignment, cohort, outbox)
        steps = train(cohort, scores_come_late=isinstance(pacer, LatePacer))
        for step in self._traced(steps, cohort.runs[0], outbox.link) if self.wants_trace else steps:
            if pacer.ends_after(step):
                return

    def _call_helpers(self, assignment: Assignment, cohort: Cohort, outbox: Outbox) -> Pacer:
        run, settings = cohort.runs[0], assignment.members[0].settings
        if run.crew and self.helpers:
            run.crew.troupe = self.helpers.troupe(run.crew, settings)
        if self.has_helpers and has_evaluator(run.experiment, run.workload):
            evaluator = self.helpers.evaluator(settings) if self.helpers else None
            return LatePacer(cohort, outbox, assignment.judged, evaluator)
        return Pacer(cohort, outbox, assignment.judged)

    def _traced(self, steps: Iterator[int], run: Run, link: Link) -> Iterator[int]:
        self.wants_trace, name = False, f"profile/trial-{run.id.trial:04d}.json"
        return traced(steps, run.timeline.total - run.progress.step, lambda trace: link.send(Report(), {name: trace}))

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
