"""What several commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

Experiment = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped one.", metavar="EXPERIMENT")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Dotted keys with YAML values.", metavar="[KEY=VALUE]...")]
FolderName = Annotated[
    str, typer.Argument(help="An experiment's folder, or its name for the latest.", metavar="FOLDER")
]
Storage = Annotated[
    str | None, typer.Option(help="Where experiments are. Default: ORCHESTRATION_STORAGE, else ./runs.")
]
Watch = Annotated[bool, typer.Option("--watch", help="Keep it up to date until the experiment ends.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects the file descriptor, so that child processes and C code are redirected too."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
