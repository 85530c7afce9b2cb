"""`orchestrate evaluate`, `predict` and `export`."""

from typing import Annotated

import typer

from orchestration.cli.arguments import FolderName, Json, Storage, stdout_to_stderr
from orchestration.console.terminal import echo

Trial = Annotated[int | None, typer.Option(help="Default: the best.")]
RunRecord = Annotated[int | None, typer.Option(help="Default: all for evaluate, else the trial's best.")]
Task = Annotated[str | None, typer.Option(help="One task of a multitask model. Default: all.")]
Checkpoint = Annotated[str, typer.Option(help="best, last, a step, or a checkpoint file of the folder.")]


def evaluate(
    folder: FolderName,
    moved: Annotated[list[str] | None, typer.Argument(help="Where the data is now.", metavar="[KEY=PATH]...")] = None,
    data: Annotated[str | None, typer.Option(help="New labelled data to score.", metavar="PATH")] = None,
    split: Annotated[str, typer.Option(help="val, test or train.")] = "val",
    trial: Trial = None,
    replicate: RunRecord = None,
    checkpoint: Checkpoint = "best",
    task: Task = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Score the best model on its own validation data, or on new data. Runs the folder's saved code."""
    from orchestration.console import text
    from orchestration.serving import evaluating

    choice = {"trial": trial, "replicate": replicate, "checkpoint": checkpoint, "task": task, "storage": storage}
    with stdout_to_stderr():
        result = evaluating.evaluate(folder, moved or (), data=data, split=split, **choice)
    if json:
        echo(result.model_dump_json(indent=2))
        return
    count = len(result.checkpoints)
    echo(
        f"Trial {result.trial}, {result.rows:,} rows: {result.checkpoints[0] if count == 1 else f'{count} replicates'}"
    )
    rows = [
        [
            name,
            text.with_interval(mean, result.intervals.get(name)),
            *([result.recorded.get(name)] if result.recorded else []),
        ]
        for name, mean in result.metrics.items()
    ]
    text.show(text.table(["metric", "now", *(["recorded"] if result.recorded else [])], rows))


def predict(
    folder: FolderName,
    data: Annotated[str, typer.Option(help="The new data.", metavar="PATH")],
    out: Annotated[str, typer.Option(help="A .parquet or .csv file.", metavar="PATH")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    address: Annotated[str | None, typer.Option(help="A Ray cluster to spread the work over.")] = None,
    trial: Trial = None,
    replicate: RunRecord = None,
    checkpoint: Checkpoint = "best",
    task: Task = None,
    storage: Storage = None,
) -> None:
    """Write the best model's predictions for a file of any size. Runs the folder's saved code."""
    from orchestration.data.files import without_credentials
    from orchestration.serving import predicting

    choice = {"trial": trial, "replicate": replicate, "checkpoint": checkpoint, "task": task, "storage": storage}
    rows = predicting.predict(folder, data, out, address=address, overwrite=overwrite, **choice)
    echo(f"Wrote {rows:,} predictions to {without_credentials(out)}")


def export(
    folder: FolderName,
    out: Annotated[str | None, typer.Option(help="Default: below the folder's export/.", metavar="PATH")] = None,
    format: Annotated[
        str | None, typer.Option(help="mlflow, safetensors, onnx or huggingface. Default: by --out, else mlflow.")
    ] = None,
    register: Annotated[str | None, typer.Option(help="Add it to MLflow's model registry.", metavar="NAME")] = None,
    trial: Trial = None,
    replicate: RunRecord = None,
    checkpoint: Checkpoint = "best",
    task: Task = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Write the best model in a form that needs neither the folder nor the project. Runs the folder's saved code."""
    from orchestration.serving import exporting

    choice = {"trial": trial, "replicate": replicate, "checkpoint": checkpoint, "task": task, "storage": storage}
    with stdout_to_stderr():
        done = exporting.export(folder, out, format=format, register=register, **choice)
    echo(done.model_dump_json(indent=2) if json else f"Wrote {done.path}")
    if done.registered and not json:
        echo(f"Registered as {done.registered}")
