"""Turns an assignment's members into a cohort that is ready to step."""

import gc
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from orchestration.errors import ExperimentError, SettingError
from orchestration.planning.dry_run import try_one_batch
from orchestration.ranks import Ranks
from orchestration.runners.trainable.out_of_memory import is_out_of_memory
from orchestration.training.checkpointing import resuming
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation.scoring import evaluate
from orchestration.training.fusion.probe import Probe
from orchestration.training.fusion.tracing import CannotFuse
from orchestration.training.loading.cache import WorkloadCache
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.model.ownership import has_tied_memory
from orchestration.training.reuse.batches import CannotShare
from orchestration.training.reuse.lockstep import MemberFailed, blaming, unseen_by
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
        if lockstep is None and not first.is_over:
            lockstep = Lockstep()
            if has_something_to_share(first):
                lockstep = _measured(first, self.reuse, assignment.measure_within)
                del first  # before another takes as much memory
                gc.collect()
                first = None if lockstep and lockstep.width > 1 else self.start(spec)
            tell(Report(lockstep=lockstep))
            if not first:
                return None, None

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
        size = sum(one.numel() for one in first.model.parameters() if not first.frozen.is_shared(one))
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
        key, pool = repr((shape_of(experiment.model), experiment.data)), self.reuse.weights
        if key not in self.takes_channels_last:
            run = new_run(member.run, experiment, workload, self.ranks, pool=pool)
            if not _gains_from_channels_last(run):
                return run
            del run
            alone = Ranks(self.ranks.device)
            self.takes_channels_last[key] = _works(
                new_run(member.run, experiment.for_dry_run(), workload, alone, channels_last=True)
            )
        return new_run(member.run, experiment, workload, self.ranks, self.takes_channels_last[key], pool)

    def start(self, member: RunSpec) -> Run:
        run = self.build(member)
        resuming.start(run, self.job, member.checkpoints)
        if self.job.step_limit:
            run.timeline = replace(run.timeline, total=min(run.timeline.total, run.progress.step + self.job.step_limit))
        return run


def _measured(spare: Run, reuse: Reuse, seconds: float) -> Lockstep | None:
    """None if the trial fails, which it will then do in the usual way."""
    with suppress(Exception):
        return measure(spare, reuse, seconds)
    return None


def after_cohort_error(error: BaseException, assignment: Assignment) -> Report:
    """The members go on from their checkpoints: in narrower cohorts, or singly, where an error is one trial's."""
    cause, width = error.__cause__ or error if isinstance(error, MemberFailed) else error, len(assignment.members)
    if isinstance(error, CannotShare):
        return Report(lockstep=Lockstep(reason=str(error)), last=True)
    if not assignment.is_in_lockstep:
        return Report(fusion=_after_fused_error(cause, width), last=True)
    assert assignment.lockstep
    if is_out_of_memory(cause):
        reason = "two trials don't fit in memory" if width < 4 else None
        return Report(lockstep=replace(assignment.lockstep, width=width // 2, reason=reason), last=True)
    return Report(must_run_alone=error.run if isinstance(error, MemberFailed) else assignment.members[0].run, last=True)


def _after_fused_error(error: BaseException, width: int) -> Fusion:
    if is_out_of_memory(error):
        return Fusion(width // 2, reason="two trials don't fit in memory" if width < 4 else None)
    if isinstance(error, CannotFuse):
        return Fusion(reason=str(error))
    first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0]
    return Fusion(reason=f"fusing them raised {type(error).__name__}: {first_sentence:.200}")


def _gains_from_channels_last(run: Run) -> bool:
    """A fixed rule and not a timing, since a trial has to round the same way every time it runs."""
    pays = run.ranks.device.type == "cpu" or run.experiment.trainer.precision != "fp32"
    return (
        pays
        and run.experiment.trainer.strategy != "fsdp"
        and run.has_static_step
        and any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in run.model.modules())
        and not has_tied_memory(run.model)
        and not (run.ranks.device.type == "cpu" and any(map(_crashes_in_channels_last, run.model.modules())))
    )


def _crashes_in_channels_last(module: nn.Module) -> bool:
    """oneDNN 3.14 (torch 2.16) corrupts memory for a strided 1x1 convolution with fewer channels than a CPU vector."""
    if not isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return False
    return max(module.kernel_size) == 1 < max(module.stride) and module.weight.shape[1] < 16


def _works(run: Run) -> bool:
    """Code that calls `.view` on a convolution's output doesn't."""
    try:
        with warnings.catch_warnings(action="ignore"):  # metrics complain of what one batch lacks
            Cohort([run]).take_step()
            evaluate(run, "val", most_batches=1)
    except RuntimeError:
        return False
    return True
