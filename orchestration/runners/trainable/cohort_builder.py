"""Turns an assignment's members into a cohort that is ready to step."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

from torch import nn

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
from orchestration.training.run import Run
from orchestration.training.run_types import new_run
from orchestration.trial.messages import Assignment, Fusion, RunSpec

# Fusing saves a step's fixed cost, which is nothing to such a model. Timing it would take several times its memory.
_MOST_PARAMETERS_TO_TRY_FUSING = 20_000_000


class CohortBuilder:
    def __init__(self, job: Job, ranks: Ranks, preloaded: Callable[[], Workload | None]) -> None:
        self.job = job
        self.ranks = ranks
        self.workloads = WorkloadCache(job, preloaded)
        self.takes_channels_last: dict[str, bool] = {}

    def build_cohort(self, assignment: Assignment) -> tuple[Cohort, Fusion | None]:
        """The cohort may leave members out. With it comes what was learnt about fusing such trials."""
        first = self.start(assignment.members[0])
        if len(assignment.members) == 1 or first.is_over:
            return Cohort([first]), None
        size = sum(parameter.numel() for parameter in first.model.parameters())
        if assignment.measure_up_to and size > _MOST_PARAMETERS_TO_TRY_FUSING:
            return Cohort([first]), Fusion(reason=f"a model with {size:,} parameters is too large to gain from fusing")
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
        return Cohort(probe.runs, probe), learnt

    def build(self, member: RunSpec) -> Run:
        experiment, workload = self.workloads.prepare(member.settings)
        key = repr((experiment.model, experiment.data))
        if key not in self.takes_channels_last:
            run = new_run(member.run, experiment, workload, self.ranks)
            if not _gains_from_channels_last(run):
                return run
            del run
            alone = Ranks(self.ranks.device)
            self.takes_channels_last[key] = _works(
                new_run(member.run, experiment.for_dry_run(), workload, alone, channels_last=True)
            )
        return new_run(member.run, experiment, workload, self.ranks, self.takes_channels_last[key])

    def start(self, member: RunSpec) -> Run:
        run = self.build(member)
        resuming.start(run, self.job, member.checkpoints)
        if self.job.step_limit:
            run.timeline = replace(run.timeline, total=min(run.timeline.total, run.progress.step + self.job.step_limit))
        return run


def after_fused_error(error: BaseException, width: int) -> Fusion:
    """The members go on from their checkpoints: in narrower cohorts, or singly, where an error is one trial's."""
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
