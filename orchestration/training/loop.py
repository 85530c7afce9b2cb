"""The one training loop."""

from collections.abc import Iterator

from orchestration.data import randomness
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation.scoring import evaluate
from orchestration.training.profiling import stopwatch
from orchestration.trial.heartbeat import heartbeat


def train(cohort: Cohort, validates_elsewhere: bool = False) -> Iterator[int]:
    """Yields after every step, when the caller may report, checkpoint, drop runs or stop."""
    timeline = cohort.timeline
    for run in cohort.runs:
        if run.experiment.trainer.validate_first and not run.progress.step:
            run.log(evaluate(run, "val", run.experiment.trainer.val_batches))
        run.restart_clock()
    while cohort.runs:
        step = cohort.take_step()
        stopwatch.lap("step")
        heartbeat.beat()
        logs, validates = timeline.logs(step), timeline.validates(step)
        if logs:
            cohort.sync_state(means_only=not validates)
        trained = {run: run.training_metrics() if logs else {} for run in cohort.runs}
        scores = cohort.validate() if validates and not validates_elsewhere else {}
        for run, metrics in trained.items():
            run.progress.validations += validates
            if run in scores:
                metrics |= scores[run]
                run.record_validation(metrics)
            if logs:
                run.log(metrics)
                run.restart_clock()
            if not run.report.diverged:
                run.after_step(metrics if validates else None)
        if validates:  # so that how often a run is validated doesn't change its training
            randomness.restore(cohort.runs[0].random, cohort.runs[0].ranks.device)
            stopwatch.lap("validation")
        yield step
