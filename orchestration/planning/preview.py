"""`orchestrate check`: what a command would do, after trying one batch."""

from orchestration.config.search import MAX_TRIALS, Search
from orchestration.console import text
from orchestration.data import files
from orchestration.planning.plan import Plan
from orchestration.planning.rehearsal import rehearse
from orchestration.planning.resume_check import check_resume
from orchestration.records.identity import choose_folder
from orchestration.records.user_mlflow import inbox_for
from orchestration.training import checkpoints


def preview(plan: Plan, resume: bool) -> str:
    experiment, splits = plan.experiment, plan.workload.splits
    with plan.project.document.blame(), inbox_for(plan.project.source)():
        run, metrics = rehearse(plan.project.first_replicate(), plan.workload, plan.job)
        checkpoints.require_loadable(run.state_dict(), "The trainable's state()")
        proof = check_resume(plan) if resume else None
    timeline, resources, search = run.timeline, experiment.resources, experiment.search
    folder, why_new = choose_folder(files.join(plan.storage, experiment.name), plan.identity, fresh=False)
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    facts = {
        "Trainable": f"{experiment.trainable}, {parameters:,} parameters",
        "Code": ", ".join(plan.project.source.files),
        "Data": ", ".join(f"{len(rows):,} {name}" for name, rows in splits.present().items()),
        "": splits.description.replace("\n", "\n" + " " * 12),
        "Penalties": splits.class_weights and " ".join(map(text.value, splits.class_weights.penalty.tolist()[:20])),
        "Training": f"{timeline.total:,} steps of {experiment.trainer.batch_size} samples, "
        f"{timeline.per_epoch:,} to an epoch; validation every {timeline.validate_every:,}",
        "Optimizer": f"{experiment.optimizer.name} {text.pairs(experiment.optimizer.arguments)}",
        "Objective": f"{experiment.objective.mode} {experiment.objective.metric}",
        "Search": search and _describe_search(search),
        "Replicates": experiment.replicates.count > 1 and text.pairs(experiment.replicates.dump(exclude_defaults=True)),
        "Per trial": text.pairs(resources.dump()),
        "One batch": text.pairs(metrics),
        "Folder": f"{folder} ({'exists, and would carry on' if folder.exists() else 'new'})",
        "MLflow": files.without_credentials(plan.mlflow_uri),
    }
    lines = [f"{name + ':' * bool(name):<12}{fact}" for name, fact in facts.items() if fact]
    return "\n".join(filter(None, [*lines, *run.notes, why_new, proof, f"{experiment.name} is ready to run."]))


def _describe_search(search: Search) -> str:
    how = f"{search.algorithm_name} over {', '.join(search.space)}"
    limits = [f"{search.budget:,} trials"] * (search.budget < MAX_TRIALS) + [str(search.time)] * bool(search.time)
    return f"{how}; scheduler {search.scheduler.name}; {' or '.join(limits)}"
