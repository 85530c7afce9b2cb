"""The one training loop."""

from collections.abc import Iterator

from orchestration.data import randomness
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import evaluate
from orchestration.training.profiling import pulse, stopwatch


def train(cohort: Cohort, scores_come_late: bool = False) -> Iterator[int]:
    """Yields after every step, when the caller may report, checkpoint, drop runs or stop."""
    timeline = cohort.timeline
    for run in cohort.runs:
        if run.experiment.trainer.validate_first and not run.progress.step:
            run.log(evaluate(run, "val", run.experiment.trainer.val_batches))
        run.restart_clock()
    while cohort.runs:
        step = cohort.take_step()
        stopwatch.lap("step")
        pulse.beat()
        logs, validates = timeline.logs(step), timeline.validates(step)
        if logs:
            cohort.settle(means_only=not validates)
        for run in cohort.runs:
            metrics = run.training_metrics() if logs else {}
            run.progress.validations += validates
            if validates and not scores_come_late:
                metrics |= evaluate(run, "val", run.experiment.trainer.val_batches, cohort.kernels)
                run.judge(metrics)
            if logs:
                run.log(metrics)
                run.restart_clock()
            if run.schedules and not run.news.diverged:
                for schedule in run.schedules.values():
                    schedule.advance(step, metrics if validates else None)
            if run.heads and not run.news.diverged:
                run.heads.after_step(metrics if validates else None)
        if validates:  # so that how often a run is validated doesn't change its training
            randomness.restore(cohort.runs[0].random, cohort.runs[0].ranks.device)
            stopwatch.lap("validation")
        yield step
