"""`orchestrate check`: what a command would do, after trying one batch."""

from collections import Counter

import psutil

from orchestration.config.curriculum import PLAIN
from orchestration.config.search import MAX_TRIALS, Search
from orchestration.config.values import DataSettings
from orchestration.console import text
from orchestration.data import files
from orchestration.data.datasets import Splits
from orchestration.data.imbalance import ClassWeights
from orchestration.data.memory_limit import memory_limit
from orchestration.data.order import ENDLESS
from orchestration.planning.dry_run import start_run, try_one_batch
from orchestration.planning.folder_choice import folder_for
from orchestration.planning.model_size import (
    Sizes,
    TooLarge,
    at_most,
    counting_activations,
    describe_disk,
    describe_memory,
)
from orchestration.planning.plan import Plan
from orchestration.planning.resume_check import check_resume
from orchestration.planning.upload import upload_problems
from orchestration.records.user_mlflow import inbox_for
from orchestration.training.checkpointing import checkpoints
from orchestration.training.curriculum.stages import PlannedStage, StagePlan
from orchestration.training.run_types import run_type

_BYTES_FOR_A_PARAMETER = 40  # its weight, gradient and two moments; a checkpoint of them; and room to spare


def preview(plan: Plan, resume: bool) -> str:
    experiment, splits = plan.experiment, plan.workload.splits
    process_bytes = psutil.Process().memory_info().rss
    with plan.project.document.blame(), inbox_for(plan.project.source)():
        stages, sizes, metrics, notes = _try_out(plan)
        proof = check_resume(plan) if resume else None
    timeline, resources, search = stages.timeline, experiment.resources, experiment.search
    folder, about_the_folder = folder_for(plan)
    facts = {
        "Trainable": f"{experiment.trainable}, {sizes.parameters:,} parameters",
        "Code": ", ".join(plan.project.source.files),
        "Data": "; ".join(
            _describe_data(name, source.splits)
            for name, source in (plan.workload.sources or {"": plan.workload}).items()
        ),
        "": splits.description.replace("\n", "\n" + " " * 12),
        "Imbalance": splits.class_weights and _describe_weights(splits, splits.class_weights, experiment.data),
        "Training": f"{timeline.total:,} steps, with {len(timeline.validation_steps):,} validations",
        **{
            f"Stage {index}" if experiment.curriculum else " ": _describe_stage(stage)
            for index, stage in enumerate(stages.planned)
        },
        "Optimizer": f"{experiment.optimizer.name} {text.pairs(experiment.optimizer.arguments)}",
        "Objective": f"{experiment.objective.mode} {experiment.objective.metric}",
        "Search": search and describe_search(search),
        "Replicates": experiment.replicates.count > 1 and text.pairs(experiment.replicates.dump(exclude_defaults=True)),
        "Per trial": text.pairs(resources.dump(include={"workers", "cpus", "gpus", "retries", "timeout"})),
        "Beside it": text.pairs(Counter(plan.roles)),
        "Memory": describe_memory(sizes, experiment, process_bytes),
        "Disk": describe_disk(sizes, experiment),
        "One batch": text.pairs(text.overall(metrics)),
        "Folder": f"{folder} ({'exists, and would carry on' if folder.exists() else 'new'})",
        "MLflow": files.without_credentials(plan.mlflow_uri),
    }
    lines = [f"{name + (':' if name.strip() else ''):<12}{fact}" for name, fact in facts.items() if fact]
    return "\n".join(
        filter(
            None,
            [
                *lines,
                *notes,
                *(note for note in plan.notes if not note.startswith("Data: ")),
                *upload_problems([*plan.project.source.originals.values(), *plan.job.files]),
                *about_the_folder,
                proof,
                f"{experiment.name} is ready to run.",
            ],
        )
    )


def _try_out(plan: Plan) -> tuple[StagePlan, Sizes, dict[str, float], list[str]]:
    experiment, workload = plan.project.first_replicate(), plan.workload
    try:
        with at_most(min(psutil.virtual_memory().available, memory_limit()) / _BYTES_FOR_A_PARAMETER):
            run = start_run(experiment, workload, plan.job)
    except TooLarge:
        stages = run_type(experiment, workload).stage_plan(experiment, workload, has_batch_norm=False)
        note = "The model is too large to train on this machine's CPU, so no batch was tried."
        return stages, Sizes.without_weights(experiment, workload), {}, [note]
    with counting_activations() as activations:
        metrics = try_one_batch(run)
    checkpoints.require_loadable(run.state_dict(), "The trainable's state()")
    return run.stages, Sizes.of(run, sum(activations.values())), metrics, run.notes


def _describe_data(name: str, splits: Splits) -> str:
    sizes = {
        split: "iterable" if len(rows) == ENDLESS else f"{len(rows):,}" for split, rows in splits.present().items()
    }
    return (f"{name}: " if name else "") + ", ".join(f"{size} {split}" for split, size in sizes.items())


def _describe_weights(splits: Splits, weights: ClassWeights, data: DataSettings) -> str:
    penalties = weights.penalty.tolist()
    names = splits.info.get("classes")
    names = names if isinstance(names, list) and len(names) == len(penalties) else range(len(penalties))
    shown = text.pairs(dict(zip(map(str, names[:20]), penalties, strict=False))) + (
        " ..." if len(penalties) > 20 else ""
    )
    used = [f"data.{key}" for key in ("weighted_loss", "balanced_sampling") if getattr(data, key)]
    use = f"Used by {' and '.join(used)}" if used else "Unused without data.weighted_loss or data.balanced_sampling"
    return f"each class's weight, by its inverse frequency in the training data: {shown}\n{'':<12}{use}."


def _describe_stage(stage: PlannedStage) -> str:
    epoch = f", {stage.order.steps_per_epoch:,} steps to an epoch" if stage.order.samples < ENDLESS else ""
    sources = f" from {text.pairs(stage.settings.weights)}" if list(stage.sources) != [PLAIN] else ""
    return f"to step {stage.end:,}: batches of {stage.order.batch_size}{sources}{epoch}"


def describe_search(search: Search) -> str:
    how = f"{search.algorithm_name} over {', '.join(search.space)}"
    limits = [f"the training of {search.budget:g} whole runs"] if search.budget else []
    if search.trials or not (search.budget or search.trial_limit() == MAX_TRIALS):
        limits.append(f"{search.trial_limit():,} trials")
    limits += [str(search.time)] if search.time else []
    return f"{how}; scheduler {search.scheduler.name}; {' or '.join(limits)}"
