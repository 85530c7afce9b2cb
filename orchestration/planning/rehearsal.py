"""Tries settings out on the model in this process, where reading them isn't enough."""

import torch

from orchestration.config.experiment import Experiment
from orchestration.messages import RunId
from orchestration.training import starts
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import evaluate
from orchestration.training.observations import predictions
from orchestration.training.ranks import Ranks
from orchestration.training.run import Run
from orchestration.training.workload import Job, Workload


def check_names_and_starts(experiment: Experiment, workload: Workload, job: Job) -> None:
    """The driver may be a small machine, so the model is built only if a setting refers to it."""
    has_validation = workload.splits.val is not None
    goals = {goal.metric for goal in experiment.objective.goals}
    certain = {"train/loss", "parameter_count", *(["val/loss"] if has_validation else [])}
    if goals - certain and has_validation:
        certain |= {f"val/{name}" for name in workload.new_trainable().metrics(workload.splits)}
    scheduler, trainer = experiment.lr_scheduler, experiment.trainer
    if experiment.inference or {*goals, scheduler and scheduler.metric} - certain - {None}:
        rehearse(experiment, workload, job)
    elif scheduler or experiment.optimizer.groups or experiment.optimizers or trainer.pretrained or trainer.resume_from:
        _start(experiment, workload, job)


def rehearse(experiment: Experiment, workload: Workload, job: Job) -> tuple[Run, dict[str, float]]:
    """Trains one batch and validates one, on the CPU."""
    run = _start(experiment, workload, job)
    Cohort([run]).take_step()
    metrics = run.training_metrics() | evaluate(run, "val", most_batches=1)
    run.require_metrics(metrics)
    if experiment.inference:
        next(predictions(run))
    return run, metrics


def _start(experiment: Experiment, workload: Workload, job: Job) -> Run:
    run = Run(RunId(0), experiment.for_rehearsal(), workload, Ranks(torch.device("cpu")))
    starts.start(run, job, ())
    return run
