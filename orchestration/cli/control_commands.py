"""`orchestrate stop`, `add` and `clean`."""

from collections import Counter
from typing import Annotated

import typer

from orchestration.cli.arguments import FolderName, Overrides, Storage
from orchestration.console.terminal import echo


def stop(
    folder: FolderName,
    trial: Annotated[int | None, typer.Option(help="End only this trial, for good.")] = None,
    storage: Storage = None,
) -> None:
    """Stop a running experiment after a checkpoint, or end one of its trials."""
    from orchestration import control

    echo(control.stop(folder, trial, storage=storage).text)


def add(
    folder: FolderName,
    settings: Overrides = None,
    from_trial: Annotated[int | None, typer.Option(help="Start from this trial's best weights.")] = None,
    storage: Storage = None,
) -> None:
    """Add a trial to a sweep, with your own values for searched keys."""
    from orchestration import control

    echo(control.add(folder, settings or (), from_trial=from_trial, storage=storage).text)


def clean(
    folder: FolderName,
    yes: Annotated[bool, typer.Option("--yes", help="Delete the files.")] = False,
    storage: Storage = None,
) -> None:
    """Show which checkpoints and logs can be deleted. The winner and the results stay."""
    from rich.filesize import decimal

    from orchestration import control

    cleaned, by_place = control.clean(folder, yes=yes, storage=storage), Counter[str]()
    for name, size in cleaned.files.items():
        by_place[name.rpartition("/")[0]] += size
    for place, size in by_place.items():
        echo(f"{decimal(size):>10}  in {place}")
    amount = f"{decimal(by_place.total())} in {len(cleaned.files):,} files"
    if not cleaned.files:
        echo("There is nothing to free.")
    else:
        echo(f"Freed {amount}." if cleaned.is_done else f"This would free {amount}. Add --yes to delete them.")
