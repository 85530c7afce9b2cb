"""`orchestrate init`."""

import shutil
from pathlib import Path

from orchestration.cli.starter import starter_for
from orchestration.config import gandlf, yaml_text
from orchestration.config.document import read_document, read_yaml, shipped_files
from orchestration.config.schema import SCHEMA_FILE
from orchestration.errors import InputError, suggest

CONVERTED = "experiment.yaml"
NOTEBOOK = "notebook.ipynb"


def copy_example(name: str) -> list[str]:
    """Copies a shipped experiment file, and the code that it names, into the current folder."""
    shipped = shipped_files()
    if name in (NOTEBOOK, Path(NOTEBOOK).stem):
        _require_free([NOTEBOOK])
        shutil.copyfile(shipped["digits"].with_name(NOTEBOOK), NOTEBOOK)
        return [NOTEBOOK]
    if not (experiment := shipped.get(name.removesuffix(".yaml"))):
        raise InputError(f"There is no example '{name}'. {suggest(name, [*shipped, NOTEBOOK])}")
    code = read_document(experiment).values["trainable"].partition(":")[0]
    names = [experiment.name, *([code] if code.endswith(".py") else [])]
    if Path(code).is_file() and Path(code).read_bytes() == experiment.with_name(code).read_bytes():
        names.remove(code)  # another example has brought it
    _require_free(names)
    _write_experiment(experiment.name, experiment.read_text("utf-8"))
    for name in names[1:]:
        shutil.copyfile(experiment.with_name(name), name)
    return names


def write_starter(reference: str) -> str:
    name, text = starter_for(reference)
    _require_free([name])
    _write_experiment(name, text)
    return name


def convert_gandlf(config: Path) -> list[str]:
    """Writes the equivalent experiment file into the current folder. Returns what it could not carry over."""
    values, _ = read_yaml(config)
    try:
        settings, left_out = gandlf.convert(values)
    except InputError as error:
        raise InputError(f"{config}: {error}") from None
    _require_free([CONVERTED])
    comments = ["Converted from a GaNDLF configuration. data.train names the manifest.", "Not carried over:"]
    comments = comments[: 1 + bool(left_out)] + [f"  {' '.join(line.split())}" for line in left_out]
    _write_experiment(CONVERTED, "".join(f"# {line}\n" for line in comments) + yaml_text.dump(settings))
    return left_out


def _write_experiment(name: str, text: str) -> None:
    """With this release's schema beside it, from which editors complete and check its keys."""
    try:
        shutil.copyfile(SCHEMA_FILE, SCHEMA_FILE.name)
        Path(name).write_text(f"# yaml-language-server: $schema=./{SCHEMA_FILE.name}\n{text}", "utf-8")
    except OSError as error:
        raise InputError(f"Can't write {error.filename}: {error.strerror}.") from None


def _require_free(names: list[str]) -> None:
    if taken := [name for name in names if Path(name).exists()]:
        raise InputError(f"{taken[0]} is already here. Move it, or run this in another folder.")
