"""The commands. Each imports what it needs only when called, so that `--help` comes at once."""

import atexit
import faulthandler
import gc
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestration.cli import control_commands, model_commands
from orchestration.cli.arguments import Experiment, FolderName, Json, Overrides, Storage, Watch, stdout_to_stderr
from orchestration.console.terminal import echo, warn
from orchestration.errors import ExperimentError, InputError, describe
from orchestration.shutdown import skip_last_collection

app = typer.Typer(
    help="Trains, sweeps and records PyTorch experiments from one YAML file, in this process or on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    if context.invoked_subcommand not in ("run", "sweep"):  # which may need cycles of large tensors collected
        gc.set_threshold(50_000)  # these spend most of their time on imports, and a fifth of that on collections


def _training_command(searching: bool) -> Any:
    def command(
        experiment: Experiment,
        overrides: Overrides = None,
        local: Annotated[bool, typer.Option("--local", help="Train in this process, with no Ray cluster.")] = False,
        debug: Annotated[
            bool, typer.Option("--debug", help="--local, with a few batches and a throwaway folder.")
        ] = False,
        address: Annotated[str | None, typer.Option(help="The Ray cluster to join.")] = None,
        resume: Annotated[
            str | None, typer.Option(help="Carry on in this folder after a fix to the code.", metavar="FOLDER")
        ] = None,
        fresh: Annotated[bool, typer.Option("--fresh", help="Start again in a new folder.")] = False,
        retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run failed trials again.")] = False,
        profile: Annotated[bool, typer.Option("--profile", help="Show where the time went, and save a trace.")] = False,
        json: Json = False,
    ) -> None:
        from orchestration.api import Options, conduct

        options = Options(local, debug, address, resume, fresh, retry_failed, profile)
        with stdout_to_stderr() if json else nullcontext():
            result, stop = conduct(experiment, overrides or (), searching, options)
        if json:
            echo(result.model_dump_json(indent=2))
        raise typer.Exit(
            128 + stop.number if result.state == "stopped" and stop.number else int(result.state != "finished")
        )

    return command


app.command("run", help="Train one configuration; the same command again carries on.")(_training_command(False))
app.command("sweep", help="Run the search; the same command again carries on.")(_training_command(True))


@app.command()
def check(
    experiment: Experiment,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Also prove that a resumed run equals an unbroken one.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="Also try every feature on a few steps.")] = False,
    data: Annotated[str | None, typer.Option(help="For --all: something to predict.", metavar="PATH")] = None,
) -> None:
    """Validate the file, read the data, train one batch, and print the plan."""
    from orchestration.planning.outline import read_outline

    document, outline = read_outline(experiment, overrides or (), searching=None)
    from orchestration.api import search_plan
    from orchestration.planning.code_plan import CodePlan
    from orchestration.planning.code_preview import preview_code
    from orchestration.planning.folder_choice import plan_for
    from orchestration.planning.preview import preview

    search_plan(plan := plan_for(document, outline))
    if isinstance(plan, CodePlan):
        if resume or everything:
            raise InputError("--resume and --all try out our loop, and so need a Trainable.")
        echo(preview_code(plan))
        return
    echo(preview(plan, resume))
    if everything:
        from orchestration.feature_check import check_all

        outcomes = set()
        for feature, outcome, detail in check_all(experiment, overrides or (), data=data):
            echo(f"{feature:<20}{outcome}: {detail}")
            outcomes.add(outcome)
        raise typer.Exit("failed" in outcomes)


@app.command()
def init(
    example: Annotated[
        str | None, typer.Argument(help="A shipped example, or your own train.py or train.py:function.")
    ] = None,
    from_gandlf: Annotated[Path | None, typer.Option(help="Convert this GaNDLF file.", metavar="CONFIG")] = None,
) -> None:
    """Write an experiment file for your script, or copy an example; by default, a starter for your own model."""
    from orchestration.cli.examples import CONVERTED, NOTEBOOK, convert_gandlf, copy_example, write_starter

    if example and from_gandlf:
        raise InputError("Give an example or --from-gandlf, not both.")
    if from_gandlf:
        if left_out := convert_gandlf(from_gandlf):
            echo("\n  ".join(["Not carried over:", *left_out]))
        echo(f"Wrote {CONVERTED}. Next: orchestrate check {CONVERTED} data.train=YOUR_MANIFEST.csv")
    elif example and example.partition(".py:")[0].removesuffix(".py") != example:
        name = write_starter(example)
        echo(f"Wrote {name}. Check its objective and its search. Next: orchestrate check {name}")
    else:
        copied = copy_example(example or "own_model")
        then = "open it in Jupyter" if copied == [NOTEBOOK] else f"orchestrate check {copied[0]}"
        echo(f"Wrote {' and '.join(copied)}. Next: {then}")


@app.command("list")
def list_experiments(storage: Storage = None, json: Json = False) -> None:
    """List all experiments."""
    from orchestration.console import text
    from orchestration.records.folder import all_folders, storage_root
    from orchestration.records.summary import inspect_for_damage, summarise

    root = storage_root(storage)
    ledgers = {folder: inspect_for_damage(folder) for folder in all_folders(root)}
    found = [(summarise(folder, ledger), ledger, folder.last_used) for folder, ledger in ledgers.items()]
    if json:
        echo(f"[{', '.join(result.model_dump_json(indent=2) for result, _, _ in found)}]")
    elif found:
        text.show(text.listing(sorted(found, key=lambda entry: entry[2])))
    else:
        echo(f"There are no experiments in {root}.")


@app.command()
def status(folder: FolderName, watch: Watch = False, storage: Storage = None, json: Json = False) -> None:
    """Show an experiment's state and leaderboard, also while it runs."""
    from orchestration.console.status import show_status, watch_status
    from orchestration.records.folder import find_folder, storage_root
    from orchestration.records.summary import inspect_for_damage, summarise
    from orchestration.records.tracking import end_stale_runs

    found = find_folder(folder, storage_root(storage))
    if watch:
        with stdout_to_stderr() if json else nullcontext():
            watch_status(found)
    end_stale_runs(found, warn)
    ledger = inspect_for_damage(found)
    if json:
        echo(summarise(found, ledger).model_dump_json(indent=2))
    if ledger.damage:
        raise ExperimentError(ledger.damage)
    if not json:
        show_status(found, ledger)


@app.command()
def report(
    folder: FolderName,
    out: Annotated[
        str | None, typer.Option(help="Write here, and not to the folder and MLflow.", metavar="PATH")
    ] = None,
    watch: Watch = False,
    storage: Storage = None,
) -> None:
    """Write report.html, which works offline; also while the experiment runs."""
    from orchestration.reporting import page

    for count, written in enumerate(page.watch_report(folder, out, storage) if watch else ()):
        if not count:
            echo(f"Open {written}. It reloads itself until the experiment ends.")
    echo(f"Wrote {page.report(folder, out, storage=storage, warn=warn)}")


@app.command()
def compare(
    folders: Annotated[list[str], typer.Argument(help="Experiments' folders, or their names.", metavar="FOLDER...")],
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Show what differs between experiments in settings, code, data and results."""
    from orchestration.reporting import comparison

    found = comparison.compare(*folders, storage=storage)
    if json:
        echo(found.model_dump_json(indent=2))
    else:
        comparison.show(found)


app.command()(control_commands.stop)
app.command()(control_commands.add)
app.command()(control_commands.clean)
app.command()(model_commands.evaluate)
app.command()(model_commands.predict)
app.command()(model_commands.export)


@app.command()
def ui(
    folder: FolderName,
    storage: Storage = None,
    port: Annotated[int, typer.Option(help="The port, on 127.0.0.1.")] = 5000,
) -> None:
    """Open MLflow's UI on an experiment."""
    from orchestration.cli.mlflow_commands import serve_ui

    serve_ui(folder, storage, port)


@app.command()
def sync(folder: FolderName, storage: Storage = None) -> None:
    """Bring MLflow up to date from an experiment's folder."""
    from orchestration.cli.mlflow_commands import sync_folder

    link = sync_folder(folder, storage)
    echo(f"MLflow is up to date: {link.uri}, run {link.run_id}")


def main() -> None:
    faulthandler.enable()  # a segfault under --local then shows where it happened
    atexit.register(skip_last_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # an ASCII log mustn't end a run
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="orchestrate")
    except (InputError, ExperimentError) as error:
        warn(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        warn(describe(error))
        sys.exit(1)
