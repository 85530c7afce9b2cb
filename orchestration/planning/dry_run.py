"""Tries settings out on the model in this process, where reading them isn't enough."""

from dataclasses import replace

import torch

from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.batches import Fetcher
from orchestration.data.samples import content_digest
from orchestration.planning.model_size import TooLarge, at_most
from orchestration.ranks import Ranks
from orchestration.training.checkpointing import checkpoints, resuming
from orchestration.training.cohort import Cohort
from orchestration.training.curriculum.history import cuts_for, history_of
from orchestration.training.evaluation.observations import predictions
from orchestration.training.evaluation.scoring import evaluate
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.run import Run
from orchestration.training.run_types import new_run, run_type
from orchestration.training.trainable import overrides
from orchestration.trial.messages import RunId

_MOST_PARAMETERS_IN_THE_DRIVER = 50_000_000


def check_names_and_starts(experiment: Experiment, workload: Workload, job: Job) -> Job:
    """The driver may be a small machine, so it builds only a small model, and only if a setting refers to it."""
    has_validation = bool(workload.sources_with("val"))
    run_type(experiment, workload).stage_plan(
        experiment, workload, has_batch_norm=False
    )  # refuses lengths that the data can't give
    goals = {goal.metric for goal in experiment.objective.goals}
    certain = {"train/loss", "parameter_count", *(["val/loss"] if has_validation else [])}
    if goals - certain and has_validation and not workload.tasks:
        metrics = workload.new_trainable().metrics(workload.splits)
        certain |= {f"val/{name}" for key, metric in metrics.items() for name in getattr(metric, "score_names", [key])}
    scheduler, trainer = experiment.lr_scheduler, experiment.trainer
    needs_a_batch = bool(experiment.inference or {*goals, scheduler and scheduler.metric} - certain - {None})
    needs_the_model = (
        not run_type(experiment, workload).has_static_step
        or experiment.resources.auxiliary
        or scheduler
        or experiment.optimizer.groups
        or experiment.optimizers
        or trainer.pretrained
        or trainer.resume_from
        or trainer.activation_checkpointing
    )
    try:
        with at_most(_MOST_PARAMETERS_IN_THE_DRIVER):
            if needs_a_batch:
                try_one_batch(start_run(experiment, workload, job))
            elif needs_the_model:
                start_run(experiment, workload, job)
    except TooLarge:
        return replace(job, needs_dry_run=needs_a_batch)
    return job


def cuts_after(experiment: Experiment, workload: Workload, job: Job) -> dict[str, int]:
    """If `resume_from` has trained a stage for longer than it now lasts, the setting that ends it at that step."""
    if not (experiment.curriculum and experiment.trainer.resume_from):
        return {}
    state, stages = checkpoints.load_ours(experiment.trainer.resume_from), _built(experiment, workload).stages
    cuts = cuts_for(history_of(stages, job), state["stages"], state["progress"]["step"])
    return {f"curriculum.{index}.cut_at": step for index, step in cuts.items()}


def try_one_batch(run: Run) -> dict[str, float]:
    """Trains one batch and validates one."""
    Cohort([run]).take_step()
    metrics = run.training_metrics() | evaluate(run, "val", most_batches=1)
    metrics |= run.derived_metrics(metrics)
    run.require_metrics(metrics)
    if run.experiment.inference:
        next(predictions(run))
    return metrics


def depends_on_workers(experiment: Experiment, workload: Workload) -> str | None:
    """Why several workers can't give one worker's numbers, if that is so."""
    cohort = Cohort([run := _built(experiment, workload)])
    before = content_digest(run.random)
    cohort.take_step()
    cohort.sync_state()
    if content_digest(run.random) != before:
        return "each worker draws random numbers of its own"
    if overrides(run.trainable, "collate") and _collates_at_random(run):
        return "collate() draws random numbers for one worker's share of a batch"
    is_split = run.has_batch_norm and experiment.trainer.micro_batches > 1
    return "batch norm sees other micro-batches" if is_split else None


def _collates_at_random(run: Run) -> bool:
    samples = Fetcher(run.workload.fetcher("train", run.ranks.device).dataset, list).fetch(next(run.order.draws(0, 1)))
    before = content_digest(randomness.capture(run.ranks.device))
    run.trainable.collate(samples)
    return content_digest(randomness.capture(run.ranks.device)) != before


def start_run(experiment: Experiment, workload: Workload, job: Job) -> Run:
    run = _built(experiment, workload)
    resuming.start(run, job, ())
    return run


def _built(experiment: Experiment, workload: Workload) -> Run:
    return new_run(RunId(0), experiment.for_dry_run(), workload, Ranks(torch.device("cpu")))
