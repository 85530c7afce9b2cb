"""`orchestrate check` for a function or a command: what this code will and won't get. It isn't run."""

import shlex

from orchestration.config import command, keys
from orchestration.console import text
from orchestration.data import files
from orchestration.planning.code_plan import CodePlan
from orchestration.planning.folder_choice import folder_for
from orchestration.planning.preview import describe_search
from orchestration.planning.upload import upload_problems


def preview_code(plan: CodePlan) -> str:
    experiment, source = plan.experiment, plan.project.source
    folder, about_the_folder = folder_for(plan)
    trial = keys.with_values({}, {name: name.upper().replace(".", "_") for name in command.TRIAL_NAMES})
    facts = {
        "Function": experiment.trainable,
        "Command": experiment.command
        and shlex.join(command.filled(command.split(experiment.command), experiment.dump() | trial)),
        "Code": ", ".join(source.files),
        "Params": text.pairs(keys.flatten(experiment.params)),
        "Objective": f"{experiment.objective.mode} {experiment.objective.metric}",
        "Search": experiment.search and describe_search(experiment.search),
        "Per trial": text.pairs(experiment.resources.dump(include={"workers", "cpus", "gpus", "retries"})),
        "Folder": f"{folder} ({'exists, and would carry on' if folder.exists() else 'new'})",
        "MLflow": files.without_credentials(plan.mlflow_uri),
    }
    lines = [f"{name + ':':<12}{fact}" for name, fact in facts.items() if fact]
    lines += ["It gets every searcher, seeds with intervals, the report, an MLflow run for each trial, and its GPU."]
    reports = experiment.command or source.mentions("yield", "report(", "Callback(")
    saves = source.mentions("checkpoint=", "LightningCallback(", "TransformersCallback(", "ReportCallback(")
    if source.files and reports:
        lines += [f"A scheduler can stop it at each report of {experiment.objective.metric}."]
    elif source.files:
        lines += ["It seems to report only once, at its end, so no scheduler can stop it early."]
    if saves:
        lines += ["It seems to give checkpoints. If it loads them too, it can be paused, and goes on after a kill."]
    else:
        lines += ["Unless it gives a checkpoint, it can't be paused or cloned, and a killed trial starts again."]
    lines += ["It won't get fusion, folds, evaluate, predict or export, which need a Trainable."]
    problems = upload_problems(list(source.originals.values()))
    ready = f"{experiment.name} is ready to run. To try one trial: orchestrate run, with --local."
    return "\n".join([*lines, *problems, *about_the_folder, ready])
