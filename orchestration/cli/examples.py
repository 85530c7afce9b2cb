"""`orchestrate init`."""

import shutil
from pathlib import Path

from orchestration.config.document import read_document, shipped_files
from orchestration.errors import InputError, suggest


def copy_example(name: str) -> list[str]:
    """Copies a shipped experiment file, and the code that it names, into the current folder."""
    shipped = shipped_files()
    if not (experiment := shipped.get(name.removesuffix(".yaml"))):
        raise InputError(f"There is no example '{name}'. {suggest(name, shipped)}")
    code = read_document(experiment).values["trainable"].partition(":")[0]
    names = [experiment.name, *([code] if code.endswith(".py") else [])]
    if taken := [name for name in names if Path(name).exists()]:
        raise InputError(f"{taken[0]} is already here. Move it, or run this in another folder.")
    for name in names:
        shutil.copyfile(experiment.with_name(name), name)
    return names
