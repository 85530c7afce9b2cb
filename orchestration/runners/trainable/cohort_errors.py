"""What the driver is told when an error ends a cohort."""

from dataclasses import replace

from orchestration.runners.trainable.out_of_memory import is_out_of_memory
from orchestration.training.fusion.tracing import CannotFuse
from orchestration.training.reuse.batches import CannotShare
from orchestration.training.reuse.lockstep import MemberFailed
from orchestration.trial.messages import Assignment, Fusion, Lockstep, Report


def after_cohort_error(error: BaseException, assignment: Assignment) -> Report:
    """The members go on from their checkpoints: in narrower cohorts, or singly, where an error is one trial's."""
    cause, width = error, len(assignment.members)
    if isinstance(error, MemberFailed):
        cause = error.__cause__ or error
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
