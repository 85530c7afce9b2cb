"""Turns an assignment's members into a cohort that is ready to step."""

import gc
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from orchestration.data import files
from orchestration.errors import ExperimentError, SettingError
from orchestration.planning.dry_run import try_one_batch
from orchestration.ranks import Ranks
from orchestration.runners.trainable.channels_last import gains_from_channels_last, works_in_channels_last
from orchestration.training.checkpointing import resuming
from orchestration.training.cohort import Cohort
from orchestration.training.fusion.probe import Probe
from orchestration.training.loading.cache import WorkloadCache
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.reuse.lockstep import blaming, unseen_by
from orchestration.training.reuse.probe import fitting_in_memory, has_something_to_share, measure
from orchestration.training.reuse.worker import Reuse, shape_of
from orchestration.training.run import Run
from orchestration.training.run_types import new_run
from orchestration.trial.messages import Assignment, Fusion, Lockstep, Report, RunSpec

# Fusing saves a step's fixed cost, which is nothing to such a model. Timing it would take several times its memory.
_MOST_PARAMETERS_TO_TRY_FUSING = 20_000_000


class CohortBuilder:
    def __init__(self, job: Job, ranks: Ranks, preloaded: Callable[[], Workload | None]) -> None:
        self.job = job
        self.ranks = ranks
        self.workloads = WorkloadCache(job, preloaded)
        self.reuse = Reuse()
        self.needs_dry_run = job.needs_dry_run
        self.takes_channels_last: dict[str, bool] = {}

    def build_cohort(
        self, assignment: Assignment, tell: Callable[[Report], Any]
    ) -> tuple[Cohort | None, Fusion | None]:
        """The cohort may leave members out, or all of them. With it comes what was learnt about fusing such trials."""
        spec, lockstep = assignment.members[0], assignment.lockstep
        if self.needs_dry_run:
            self._try_one_batch(spec)
        with blaming(spec.run) if assignment.is_in_lockstep else nullcontext():
            first = self.start(spec)
        if lockstep is None and not first.is_over and has_something_to_share(first):
            with suppress(Exception):  # the trial will fail in the usual way, and the next is measured
                lockstep = measure(first, self.reuse, assignment.measure_within)
            tell(Report(notes=first.notes, lockstep=lockstep))
            del first  # before another takes as much memory
            gc.collect()
            if lockstep and lockstep.width > 1:
                return None, None
            first = self.start(spec)
        elif lockstep is None and not first.is_over:
            tell(Report(lockstep=Lockstep()))

        lockstep = lockstep or Lockstep()
        if lockstep.share:
            self.reuse.cache.begin_assignment(self.ranks.device, first.experiment.resources.cpus)
        else:
            self.reuse.cache.clear()
        runs, probe, fusion = [first], None, None
        if assignment.is_in_lockstep and not first.is_over:
            runs += self._stepping_with(first, assignment.members[1:])
        elif len(assignment.members) > 1 and not first.is_over:
            probe, fusion = self._fused_with(first, assignment)
            runs = probe.runs if probe else runs
            if fusion and fusion.reason and lockstep.width > 1:
                return None, fusion
        if not lockstep.share:
            return Cohort(runs, probe), fusion
        for run in runs:
            self.reuse.attach(run, with_frozen_modules=not probe)
        self.reuse.batches.check_data_sets()
        return Cohort(runs, probe, self.reuse.cache), fusion

    def _try_one_batch(self, spec: RunSpec) -> None:
        """Finds a wrong name now, and not at the first validation. Any other error will come again in the trial."""
        self.needs_dry_run = False
        try:
            try_one_batch(self.build(spec))
        except SettingError as error:
            raise ExperimentError(str(error)) from None
        except Exception:
            if self.ranks.size > 1:  # the other ranks may be waiting for this one
                raise
        gc.collect()

    def _stepping_with(self, first: Run, members: tuple[RunSpec, ...]) -> list[Run]:
        _ = first.workload.layout  # it fetches items, which may fill a cache in the data set
        runs = []
        with unseen_by(first):
            for member in members[: fitting_in_memory(first) - 1]:
                with blaming(member.run):
                    runs.append(self.start(member))
        return [run for run in runs if (run.progress.step, run.timeline) == (first.progress.step, first.timeline)]

    def _fused_with(self, first: Run, assignment: Assignment) -> tuple[Probe | None, Fusion | None]:
        size = sum(parameter.numel() for parameter in first.model.parameters())
        if assignment.measure_up_to and size > _MOST_PARAMETERS_TO_TRY_FUSING:
            return None, Fusion(reason=f"a model with {size:,} parameters is too large to gain from fusing")
        probe, learnt = Probe(first), None
        members = assignment.members[1 : probe.fitting_in_memory()]
        if assignment.measure_up_to:
            learnt = probe.measure(
                self.start(assignment.members[0]), assignment.measure_up_to, assignment.measure_within
            )
            cohorts = math.ceil(len(assignment.members) / learnt.width)
            members = assignment.members[1 : math.ceil(len(assignment.members) / cohorts)]
        matching = sum(probe.add(self.start(member)) for member in members)
        if 2 * matching < len(members):
            learnt = replace(learnt or Fusion(len(assignment.members)), members_differ=True)
        if matching:
            probe.verify()
        return probe, learnt

    def build(self, member: RunSpec) -> Run:
        experiment, workload = self.workloads.prepare(member.settings)
        if member.first_weights:  # only now, so that its data is split as every other trial's
            start = {"pretrained": files.join(self.job.folder, member.first_weights), "resume_from": None}
            experiment = experiment.model_copy(update={"trainer": experiment.trainer.model_copy(update=start)})
        key, pool = repr((shape_of(experiment.model), experiment.data)), self.reuse.weights
        if key not in self.takes_channels_last:
            run = new_run(member.run, experiment, workload, self.ranks, pool=pool)
            if not gains_from_channels_last(run):
                return run
            del run
            alone = Ranks(self.ranks.device)
            self.takes_channels_last[key] = works_in_channels_last(
                new_run(member.run, experiment.for_dry_run(), workload, alone, channels_last=True)
            )
        return new_run(member.run, experiment, workload, self.ranks, self.takes_channels_last[key], pool)

    def start(self, member: RunSpec) -> Run:
        run = self.build(member)
        resuming.start(run, self.job, member.checkpoints)
        if self.job.step_limit:
            run.timeline = replace(run.timeline, total=min(run.timeline.total, run.progress.step + self.job.step_limit))
        return run
