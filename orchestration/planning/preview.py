"""`orchestrate check`: what a command would do, after trying one batch."""

from orchestration.config.document import Document
from orchestration.config.experiment import MAX_TRIALS, Experiment, Search
from orchestration.console import text
from orchestration.data import files
from orchestration.planning.plan import make_plan
from orchestration.planning.rehearsal import rehearse
from orchestration.records.identity import choose_folder
from orchestration.training import checkpoints


def preview(document: Document, outline: Experiment) -> str:
    plan = make_plan(document, outline)
    experiment, splits = plan.experiment, plan.workload.splits
    with document.blame():
        run, metrics = rehearse(plan.project.configure({})[1], plan.workload, plan.job)
        checkpoints.require_loadable(run.state_dict(), "The trainable's state()")
    timeline, resources, search = run.timeline, experiment.resources, experiment.search
    folder, why_new = choose_folder(files.join(plan.storage, experiment.name), plan.identity, fresh=False)
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    facts = {
        "Trainable": f"{experiment.trainable}, {parameters:,} parameters",
        "Code": ", ".join(plan.project.source.files),
        "Data": ", ".join(f"{len(rows):,} {name}" for name, rows in splits.present().items()),
        "": splits.description.replace("\n", "\n" + " " * 12),
        "Training": f"{timeline.total:,} steps of {experiment.trainer.batch_size} samples, "
        f"{timeline.per_epoch:,} to an epoch; validation every {timeline.validate_every:,}",
        "Optimizer": f"{experiment.optimizer.name} {text.pairs(experiment.optimizer.arguments)}",
        "Objective": f"{experiment.objective.mode} {experiment.objective.metric}",
        "Search": search and _describe_search(search),
        "Per trial": text.pairs(resources.dump()),
        "One batch": text.pairs(metrics),
        "Folder": f"{folder} ({'exists, and would carry on' if folder.exists() else 'new'})",
        "MLflow": files.without_credentials(plan.mlflow_uri),
    }
    lines = [f"{name + ':' * bool(name):<12}{fact}" for name, fact in facts.items() if fact]
    return "\n".join(filter(None, [*lines, *run.notes, why_new, f"{experiment.name} is ready to run."]))


def _describe_search(search: Search) -> str:
    limits = [f"{search.budget:,} trials"] * (search.budget < MAX_TRIALS) + [str(search.time)] * bool(search.time)
    return (
        f"{search.algorithm} over {', '.join(search.space)}; scheduler {search.scheduler.name}; {' or '.join(limits)}"
    )
