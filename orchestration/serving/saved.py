"""Picks a model out of an experiment's folder."""

import contextlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from orchestration import credentials
from orchestration.config import keys, references
from orchestration.config.document import Document, Origin, Overrides, parse_overrides, read_yaml
from orchestration.config.experiment import Experiment
from orchestration.config.refit import refit_settings
from orchestration.config.sections import on_top_of
from orchestration.config.source import Source
from orchestration.config.space import as_settings
from orchestration.config.validation import locations, with_absolute_locations
from orchestration.data import files, rules
from orchestration.data.fingerprints import fingerprint
from orchestration.data.seen_rows import inherited_seen_rows
from orchestration.errors import ExperimentError, InputError, describe, suggest
from orchestration.planning import packages
from orchestration.planning.completion import completed
from orchestration.records.damage import describe_loss
from orchestration.records.folder import Folder, find_folder, storage_root
from orchestration.records.identity import INPUTS, SECTIONS_KEPT
from orchestration.records.provenance import PACKAGES
from orchestration.records.trials import RunRecord, Trial
from orchestration.serving.model import FOR_USE, Blueprint, TrainedModel, trained_models
from orchestration.training.checkpointing import checkpoints
from orchestration.training.loading.cache import assemble
from orchestration.training.loading.workload import Inheritance, Workload
from orchestration.training.trainable import Trainable


@dataclass(frozen=True)
class Choice:
    """The flags that `evaluate`, `predict` and `export` share, which the Python calls take as keywords."""

    trial: int | None = None  # by default, the best
    replicate: int | None = None
    checkpoint: str | int = "best"  # or last, or a step, or a file
    task: str | None = None  # by default, all
    storage: str | None = None


class DataIsGone(InputError):
    pass


def _data_locations(experiment: Experiment) -> dict[str, str]:
    return {key: location for key, location in locations(experiment) if key.startswith(("data.", "sources."))}


class Saved:
    def __init__(self, folder: str | os.PathLike[str], choice: Choice, overrides: Overrides = ()) -> None:
        self.folder: Folder = find_folder(os.fspath(folder), storage_root(choice.storage))
        if self.folder.runner != "trainable":
            fix = "`orchestrate status` names the checkpoint that it gave, if any."
            raise InputError(
                f"Only a Trainable's model can be used here, and {self.folder} ran a {self.folder.runner}. {fix}"
            )
        self.ledger = self.folder.read_ledger()
        self.choice = choice
        self.moved = parse_overrides(overrides)
        self.trial, chosen = self._choose()
        self.replicates = [chosen] if chosen else self.trial.replicates
        # The refit is the model to use, unless the choice names something else.
        is_default = (choice.trial, choice.checkpoint) == (None, "best")
        self.lead = chosen or (self.trial.finished_refit if is_default else None) or self.trial.lead

    @cached_property
    def source(self) -> Source:
        root = files.locate(self.folder / "code")[1]
        entries = files.listing(self.folder / "code", recursive=True)
        names = [entry.path.removeprefix(root + "/") for entry in entries if entry.is_file]
        wanted = [name for name in names if f"code/{name}" != PACKAGES and "__pycache__" not in name]
        requirements = self.folder.read_settings()["environment"]["pip"]
        packages.provide([line for line in requirements if not line.endswith((".whl", ".tar.gz"))])
        saved = {name: files.read(self.folder / f"code/{name}") for name in wanted}
        # While the originals are unchanged they run in its place, and find the files beside them.
        return Source(files=saved, **self.folder.manifest.get("code_from", {}))

    def checkpoint(self, replicate: RunRecord) -> tuple[int, str]:
        """The step and the name of the chosen checkpoint."""
        named = {name: step for step, name in replicate.checkpoints.items()}
        named |= {validation.checkpoint: validation.step for validation in replicate.validations}
        kept = {name: step for name, step in named.items() if files.exists(self.folder / name)}
        aliases = {"best": replicate.best and replicate.best.checkpoint, "last": replicate.last_checkpoint}
        wanted = str(self.choice.checkpoint).partition("?")[0]
        for name, step in kept.items():
            if name == aliases.get(wanted) or wanted == str(step) or wanted.endswith(name):
                return step, name
        if wanted == "best" and self.trial is self.ledger.best and (loss := describe_loss(self.folder, self.ledger)):
            raise ExperimentError(loss)
        steps = ", ".join(map(str, sorted(set(kept.values()))))
        have = f"It has steps {steps}." if kept else "Only the checkpoint.keep best trials keep theirs."
        raise InputError(f"Trial {replicate.id} has no checkpoint '{wanted}'. {have}")

    def blueprint(self, replicate: RunRecord) -> Blueprint:
        state = checkpoints.load_ours(location := self.folder / self.checkpoint(replicate)[1])
        used = {part: state[part] for part in FOR_USE if part in state}
        if (task := self.choice.task) is not None:
            if task not in (known := state.get("tasks", {})):
                raise InputError(f"The model has no task '{task}'. {suggest(task, known)}")
            used["tasks"] = {task: known[task]}
        if "tasks" in used:
            used["heads"] = {
                name: checkpoints.load_head(location, state["heads"]["files"][name])["model"] for name in used["tasks"]
            }
        stored = used["settings"]
        return Blueprint(self.source, used | {"settings": credentials.scrubbed(stored)}, self._with_secrets(stored))

    def _with_secrets(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Restores secrets from overrides, environment variables, or the experiment's file if it still exists."""
        written: Any = {}
        with contextlib.suppress(InputError, KeyError):
            written = read_yaml(Path(self.folder.manifest["file"]))[0]
        credentials.remember(written)
        settings = credentials.restored(credentials.restored(stored, keys.with_values({}, self.moved)), written)
        credentials.remember(settings)
        return dict(settings)

    def experiment(self, replicate: RunRecord, trainable: type[Trainable]) -> Experiment:
        trial = self.ledger.trials[replicate.id.trial]
        params = as_settings(self.folder.read_space(), trial.params_at(self.checkpoint(replicate)[0]))
        values = self._with_secrets(self.folder.read_settings_as_stored() | {"search": None})
        is_on_top = SECTIONS_KEPT in self.folder.manifest["identity"]["settings"]
        values = keys.with_values(values, on_top_of(values, params) if is_on_top else params)
        values = keys.with_values(values, self.ledger.design.changes(replicate.id.replicate, values["seed"]))
        values = references.for_trial(values, self.folder.references, params)
        if replicate is trial.refit:
            values = refit_settings(values, trial.best_share)
        document = Document(values, {"": Origin(self.folder.shown("experiment.yaml"), Path.cwd())})
        values, typed, _ = completed(*with_absolute_locations(document, trainable), trainable, self._commit_of)
        paths = _data_locations(typed)
        for key in set(self.moved) - {*paths, *credentials.still_hidden(self.folder.read_settings())}:
            raise InputError(f"{key} can't be set here, only where the data is now. {suggest(key, paths)}")
        with document.blame():
            return with_absolute_locations(replace(document, values=keys.with_values(values, self.moved)), trainable)[1]

    def _commit_of(self, name: str, revision: str | None) -> str | None:
        commits = self.folder.manifest.get(INPUTS, {}).get("models", {}).get(name, ())
        return commits[0] if len(commits) == 1 else revision

    def workload(self, replicate: RunRecord, blueprint: Blueprint) -> Workload:
        """The data that it was trained on."""
        trainable = blueprint.trainable
        experiment, known = self.experiment(replicate, trainable), self.folder.manifest["identity"]["data"]
        storage = files.parent(files.parent(self.folder.location))
        fix = "Say where it is with {}=PATH, or score other data with --data."
        for key, location in _data_locations(experiment).items():
            shown = files.without_credentials(location)
            if not files.exists(location):
                raise DataIsGone(f"The experiment's data is no longer at {shown}. {fix.format(key)}")
            if key in known and fingerprint(location, storage) not in known[key]:
                raise DataIsGone(f"{shown} is not the data that the experiment had. {fix.format(key)}")
        saved = Inheritance(blueprint.state["info"], inherited_seen_rows(self.folder.location))
        try:
            with rules.following(self.folder.data_rules):
                workload = assemble(trainable, experiment, [], saved)
        except FileNotFoundError as error:
            fix = "Name it in a key of data:, or in environment.code; or score other data with --data."
            raise DataIsGone(f"The trainable's data() reads a file that isn't here: {error}. {fix}") from None
        except Exception as error:
            for key in credentials.still_hidden(experiment.dump(include={"data", "sources"})):
                fix = f"Give it as {key}=..., or in {credentials.variable_for(key)}."
                raise DataIsGone(
                    f"data() failed, and {key} had a secret, which wasn't saved. {fix}\n{describe(error)}"
                ) from None
            raise
        if workload.splits.contents != known.get("data.files", workload.splits.contents):
            raise DataIsGone("The files that the experiment's data lists have changed. Score them with --data.")
        return workload

    def models(self, replicate: RunRecord, device: torch.device) -> dict[str, TrainedModel]:
        """The trained models.

        They get the training data if it still exists, unless the trainable reads new data itself.
        """
        blueprint, workload = self.blueprint(replicate), None
        trainable = blueprint.trainable
        if trainable.read is Trainable.read and trainable.encode is Trainable.encode:
            with contextlib.suppress(DataIsGone, OSError):
                workload = self.workload(replicate, blueprint)
        return trained_models(blueprint, device, workload)

    def _choose(self) -> tuple[Trial, RunRecord | None]:
        choice, trials = self.choice, self.ledger.trials
        file = str(choice.checkpoint).partition("?")[0]
        for trial in trials.values() if file.endswith(".pt") else ():
            for replicate in trial.runs:
                names = [*replicate.checkpoints.values(), *(one.checkpoint for one in replicate.validations)]
                if file.endswith(tuple(names)):
                    return trial, replicate
        found = self.ledger.best if choice.trial is None else trials.get(choice.trial)
        if found is None:
            lacks = "no validated trial that hasn't failed" if choice.trial is None else f"no trial {choice.trial}"
            raise InputError(f"{self.folder} has {lacks}.")
        if choice.replicate is not None and choice.replicate not in range(count := len(found.replicates)):
            raise InputError(f"There is no replicate {choice.replicate}: they count from 0 to {count - 1}.")
        return found, None if choice.replicate is None else found.replicates[choice.replicate]
