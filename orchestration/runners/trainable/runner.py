"""Carries out an assignment: builds its cohort, and runs the training loop on it."""

import bdb
import gc
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from orchestration import devices
from orchestration.data import files
from orchestration.errors import ExperimentError
from orchestration.figures import FIGURES_FILE
from orchestration.records.user_mlflow import inbox_for
from orchestration.runners.files_read import FilesRead
from orchestration.runners.trainable.async_validation import AsyncValidation
from orchestration.runners.trainable.checkpoint_writer import CheckpointWriter
from orchestration.runners.trainable.cohort_builder import CohortBuilder
from orchestration.runners.trainable.cohort_errors import after_cohort_error
from orchestration.runners.trainable.out_of_memory import SplitTheBatch, explaining_memory, is_out_of_memory
from orchestration.runners.trainable.report_schedule import ReportSchedule
from orchestration.runners.trainable.reporter import Reporter
from orchestration.training.actor_learner.checks import has_evaluator
from orchestration.training.artifacts import collecting
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import observations
from orchestration.training.evaluation.scoring import evaluate, evaluate_baseline
from orchestration.training.loading.workload import Job
from orchestration.training.loop import train
from orchestration.training.model.modes import torch_settings
from orchestration.training.profiling import stopwatch, traced
from orchestration.training.reuse.worker import Reuse
from orchestration.training.run import Run
from orchestration.trial.messages import FINAL_TASKS, Assignment, Fusion, Report, RunReport, RunSpec
from orchestration.trial.runner import Runner, WorkerContext
from orchestration.trial.session import Files, Session, process_facts

_BYTES_THAT_REPAY_A_COLLECTION = 2**24


class TrainableRunner(Runner):
    def __init__(self, job: Job, context: WorkerContext) -> None:
        self.job = job
        self.ranks = ranks = context.ranks
        self.helpers = None
        if context.helpers:
            from orchestration.runners.trainable.ray_actors.pool import HelperActors  # imports Ray

            self.helpers = HelperActors(context.helpers, job)
        self.has_helpers = ranks.from_first(self.helpers is not None)
        self.builder = CohortBuilder(job, ranks, context.shared_data)
        self.writer = CheckpointWriter(job.folder, ranks)
        self.inbox = inbox_for(job.source)
        self.files_read = FilesRead(job.source, job.folder, job.files)
        self.wants_trace = job.profile and ranks.rank == 0
        self.weights = WeakIdKeyDictionary()  # the bytes of earlier trials' parameters that are still alive
        self.has_raised = False
        stopwatch.start(job.profile)

    def run(self, assignment: Assignment, session: Session) -> None:
        stopwatch.lap("waiting")
        self.has_raised = True
        try:
            self._run(assignment, session)
        except ExperimentError, bdb.BdbQuit:
            raise
        except (Exception, SystemExit) as error:
            # These two fail no trial: the runs are tried again, in a narrower cohort or with smaller micro-batches.
            if is_out_of_memory(error.__cause__ or error):
                self.builder.reuse.cache.clear()
            if len(assignment.members) > 1:
                session.send(after_cohort_error(error, assignment))
            elif isinstance(error, SplitTheBatch):
                session.send(Report([RunReport(assignment.members[0].run, out_of_memory=True)], last=True))
            raise
        self.has_raised = False

    def _run(self, assignment: Assignment, session: Session) -> None:
        first = assignment.members[0]
        experiment = self.builder.workloads.typed(first.settings)
        is_built_in = (
            experiment.trainable.startswith("trainables.") and not self.job.source.files
        )  # it reads only what settings name
        with (
            collecting(self.inbox) as take_artifacts,
            torch_settings(experiment),
            nullcontext() if is_built_in else self.files_read.watching(),
        ):
            reporter = Reporter(self.job, self.writer, session, take_artifacts, self.files_read)
            if assignment.task in FINAL_TASKS:
                self._score_or_draw(first, assignment.task, reporter)
                return
            cohort, fusion = self.builder.build_cohort(assignment, session.send)
            if not cohort:  # the driver makes another, by what has been found
                session.send(Report(fusion=fusion, last=True))
            else:
                self._watch(cohort.runs)
                with explaining_memory(cohort.runs[0]) if len(assignment.members) == 1 else nullcontext():
                    self._train(assignment, cohort, fusion, reporter)

    def release_memory(self) -> None:
        """Models are often part of reference cycles."""
        if self.has_raised or sum(self.weights.values()) > _BYTES_THAT_REPAY_A_COLLECTION:
            gc.collect()
        if self.ranks.device != devices.CPU:
            devices.gpu_module().empty_cache()

    def close(self) -> None:
        self.writer.close()
        self.builder.reuse = Reuse()

    def _watch(self, runs: list[Run]) -> None:
        self.weights.update(
            {
                weight: weight.numel() * weight.element_size()
                for run in runs
                for weight in run.model.parameters()
                if not run.frozen.is_shared(weight)
            }
        )

    def _score_or_draw(self, member: RunSpec, task: str, reporter: Reporter) -> None:
        self._watch([run := self.builder.build(member)])
        run.load(run.read_checkpoint(location := files.join(self.job.folder, member.checkpoints[0])), location)
        if task == "test":
            run.log(evaluate(run, "test", self.job.step_limit))
        elif task == "baseline":
            run.log(evaluate_baseline(run))
        drawn: Files = (
            {FIGURES_FILE: observations.figures(run)}
            if task == "figures" and (run.sharded or not self.ranks.rank)
            else {}
        )
        reporter.send([run], drawn, last=True)

    def _train(self, assignment: Assignment, cohort: Cohort, fusion: Fusion | None, reporter: Reporter) -> None:
        left_out = {member.run for member in assignment.members} - {run.id for run in cohort.runs}
        for run in cohort.runs:
            run.report.started = self._facts(run, len(cohort.runs))
            run.report.ended = "finished" if run.is_over else None
        stopwatch.lap("set-up")
        is_over = cohort.runs[0].is_over
        reporter.send(cohort.runs, fusion=fusion, handed_back=sorted(left_out), last=is_over)
        if is_over:
            return
        schedule = self._schedule_for(assignment, cohort, reporter)
        steps = train(cohort, validates_elsewhere=isinstance(schedule, AsyncValidation))
        for step in self._traced(steps, cohort.runs[0], reporter.session) if self.wants_trace else steps:
            if schedule.ends_after(step):
                return

    def _schedule_for(self, assignment: Assignment, cohort: Cohort, reporter: Reporter) -> ReportSchedule:
        run = cohort.runs[0]
        evaluator = self.helpers.begin(run, assignment.members[0].settings) if self.helpers else None
        if self.has_helpers and has_evaluator(run.experiment, run.workload):
            return AsyncValidation(cohort, reporter, assignment.rungs, evaluator)
        return ReportSchedule(cohort, reporter, assignment.rungs)

    def _traced(self, steps: Iterator[int], run: Run, session: Session) -> Iterator[int]:
        self.wants_trace, name = False, f"profile/trial-{run.id.trial:04d}.json"
        return traced(
            steps, run.timeline.total - run.progress.step, lambda trace: session.send(Report(), {name: trace})
        )

    def _facts(self, run: Run, width: int) -> dict[str, Any]:
        placement = {"workers": self.ranks.size, "cohort_width": width, "device": self.ranks.device.type}
        return run.facts(self.job) | placement | process_facts()
