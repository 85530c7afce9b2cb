"""Which processes a trial has beside its learner, and the settings that can't go with them."""

from orchestration.config.experiment import Experiment
from orchestration.config.roles import Actors
from orchestration.errors import SettingError
from orchestration.training.loading.workload import Workload


def has_evaluator(experiment: Experiment, workload: Workload) -> bool:
    wanted = workload.acts if experiment.trainer.evaluator is None else experiment.trainer.evaluator
    return wanted and bool(workload.sources_with("val"))


def roles_of(experiment: Experiment, workload: Workload) -> tuple[str, ...]:
    """One for each process, as `resources` names them."""
    actors = ["actors"] * experiment.actors.count + (["server"] if experiment.actors.server else [])
    return (*(actors if workload.acts else ()), *(["evaluator"] if has_evaluator(experiment, workload) else []))


def require_fit_for_roles(experiment: Experiment, workload: Workload) -> None:
    actors, trainer, splits = experiment.actors, experiment.trainer, workload.splits
    several_workers = experiment.resources.workers > 1
    problems: list[tuple[str, object, str]] = [
        ("actors", actors != Actors() and not workload.acts, "is for a trainable that has an act() method."),
        ("trainer.evaluator", trainer.evaluator and workload.tasks, "can't go with tasks, whose heads come and go."),
        ("resources.auxiliary", experiment.resources.auxiliary and several_workers, "can't go with several workers."),
    ]
    if workload.acts:
        shards = "can't go with actors, each of which keeps to its own shard of one data set."
        problems += [
            ("resources.workers", several_workers, "has to be 1, since one learner takes all experience."),
            ("curriculum", experiment.curriculum, shards),
            ("data.balanced_sampling", experiment.data.balanced_sampling, shards),
            ("trainable", workload.tasks, f"has Tasks, which {shards}"),
            ("trainable", workload.iterables, f"has iterable data, which {shards}"),
            ("actors.count", actors.count > len(splits.train), f"is more than the {len(splits.train)} training rows."),
        ]
    if actors.psi:
        problems += [
            ("actors.psi", splits.categories is None, "needs categories. Return Splits(train, categories=...)."),
            ("actors.psi", splits.val is None, "needs held-out data. Set data.val."),
            ("trainer.micro_batches", trainer.micro_batches > 1, "would mix the categories that psi tells apart."),
        ]
    for key, applies, problem in problems:
        if applies:
            raise SettingError(key, problem)
