"""Makes a folder, with what is needed to repeat its experiment: settings, code and package versions."""

import importlib.metadata
import platform
import subprocess
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestration.config import command, keys, yaml_text
from orchestration.config.experiment import LOOP_SECTIONS, Experiment
from orchestration.config.sections import optimizer_on_top_of
from orchestration.config.source import Source
from orchestration.credentials import redacted, scrubbed
from orchestration.data import files
from orchestration.data.outputs import as_parquet
from orchestration.records.folder import FORMAT, MANIFEST, Folder
from orchestration.records.identity import INPUTS, RESUMED_AS, Identity, answers
from orchestration.records.journal import JournalReader, cut_back

PACKAGES = "code/packages.txt"
SPLITS = "splits.parquet"
CLASS_WEIGHTS = "class_weights.json"
_MAIN_PACKAGES = ("orchestration", "torch", "ray", "mlflow", "pyarrow", "numpy")


def describe_experiment(
    folder: Folder,
    experiment: Experiment,
    identity: Identity,
    source: Source,
    project: Path,
    facts: dict[str, Any],
    references: dict[str, str] | None = None,
) -> None:
    """`facts` are for the manifest. A folder that is resumed keeps earlier versions of any file that has changed."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    settings = experiment.dump(exclude={"callbacks"})  # their code isn't saved, and they change no result
    for name, section in settings["sources"].items():  # so that a change to `data` still reaches them
        settings["sources"][name] = {key: value for key, value in section.items() if value != settings["data"][key]}
    for section in settings["optimizers"].values():  # and likewise a change to `optimizer`
        inherited = optimizer_on_top_of(settings["optimizer"], {"name": section["name"]})
        inherited["name"] = settings["optimizer"]["name"]
        for key in [key for key in section if key in inherited and section[key] == inherited[key]]:
            del section[key]
    module, _, attribute = experiment.trainable.partition(":")
    if (file := module.replace(".", "/") + ".py") in source.files:
        settings["trainable"] = f"code/{file}:{attribute}"
    if facts.get("runner"):
        settings = {key: part for key, part in settings.items() if key not in LOOP_SECTIONS and part != ""}
        settings["checkpoint"] = experiment.checkpoint.dump(include={"keep"})
        settings["replicates"] = experiment.replicates.dump(include={"seeds"})
        settings["resources"] = experiment.resources.dump(exclude_unset=True)
    if experiment.command:  # a script is run from the folder of the file that names it
        words, folder_of_file = command.split(experiment.command), source.base
        settings["command"] = [
            f"code/{name}" if (name := source.name_of(word, folder_of_file)) else word for word in words
        ]
    else:
        del settings["command"]
    settings = keys.with_values(settings, references or {})
    settings["search"] = experiment.search and experiment.search.dump(exclude_none=True)
    if experiment.search:  # a scheduler named by its path takes only what was written
        settings["search"]["scheduler"] = experiment.search.scheduler.dump(exclude_unset=True)
    versions = _versions()
    contents = {f"code/{name}": content for name, content in source.files.items()} | {
        PACKAGES: "".join(f"{name}=={version}\n" for name, version in versions.items()).encode(),
        "experiment.yaml": yaml_text.dump(scrubbed(settings)).encode(),
    }
    for name, content in contents.items():
        if files.exists(folder / name):
            if (earlier := files.read(folder / name)) == content:
                continue
            if name == "experiment.yaml":  # release 0.1.0 left secrets in it
                earlier = redacted(earlier.decode(errors="replace")).encode()
            files.write(folder / f"earlier/{stamp}/{name}", earlier)
        files.write(folder / name, content)
    if folder.exists():
        if not answers(folder, identity):  # --resume has brought other code
            facts = facts | {"identity": asdict(identity), RESUMED_AS: identity.folder_name}
        if INPUTS in facts:
            folder.manifest.update(facts)
            folder.write_json(MANIFEST, folder.manifest)
        return
    cut_back(JournalReader(folder.location), f"earlier/{stamp}")  # without a manifest, nothing says what made it
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "name": experiment.name,
        "created": time.time(),
        "objective": experiment.objective.dump(),
        "replicates": experiment.replicates.dump(),
        **facts,
        "code_from": {"folders": source.folders, "originals": source.originals},
        "git_commit": _git_commit(project),
        "versions": {"python": platform.python_version()} | {name: versions.get(name) for name in _MAIN_PACKAGES},
        "identity": asdict(identity),
    }
    folder.write_json(MANIFEST, manifest)


def describe_data(folder: Folder, folds: Sequence[Any], class_weights: dict[str, Any] | None) -> None:
    """Which rows each fold holds out; the rest are for training."""
    parts = [
        pa.table({"fold": pa.repeat(fold, len(rows)), "split": pa.repeat(name, len(rows)), "row": rows})
        for fold, split in enumerate(folds)
        for name, rows in (("val", split.val), ("test", split.test))
    ]
    if parts and not files.exists(folder / SPLITS):
        files.write(folder / SPLITS, as_parquet(pa.concat_tables(parts)))
    if class_weights:
        folder.write_json(CLASS_WEIGHTS, class_weights)


def _versions() -> dict[str, str]:
    versions = {}
    for package in reversed(list(importlib.metadata.distributions())):
        # Parsing whole metadata files, with their long descriptions, would take half a second.
        head = (package.read_text("METADATA") or package.read_text("PKG-INFO") or "")[:1000].splitlines()
        fields = dict(line.split(": ", 1) for line in head if line.startswith(("Name: ", "Version: ")))
        if len(fields) == 2:
            versions[fields["Name"].lower()] = fields["Version"]
    return dict(sorted(versions.items()))


def _git_commit(project: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=project, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        return None
