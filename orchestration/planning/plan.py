"""Reads the data, checks all that can be checked, and works out which question is being asked."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from orchestration.config import keys
from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.config.validation import locations
from orchestration.config.values import Fold, is_uri
from orchestration.data import files, randomness
from orchestration.data.fingerprints import digest, fingerprint
from orchestration.data.order import Order
from orchestration.data.samples import sample_digest
from orchestration.data.splits import SplitRows
from orchestration.errors import InputError, SettingError
from orchestration.planning.project import STARTS, Project
from orchestration.planning.rehearsal import check_names_and_starts
from orchestration.records.folder import Folder, find_folder, folders_in, storage_root
from orchestration.records.identity import Identity, identity_of
from orchestration.records.tracking import tracking_uri
from orchestration.records.trials import Validation
from orchestration.records.user_mlflow import inbox_for
from orchestration.training.timeline import Timeline
from orchestration.training.worker import torch_settings
from orchestration.training.workload import Job, Workload

# None of these changes a result.
_UNHASHED: dict[str, Any] = {
    **dict.fromkeys(["name", "tags", "storage", "mlflow", "resources", "checkpoint"], True),
    "trainer": {"log_every", "loader_workers"},
    "search": {"trials", "time", "fuse", "confirm", "confirm_top", "start_from"},
    "replicates": {"fuse"},
    "environment": {"env", "code"},
}
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    project: Project
    experiment: Experiment
    workload: Workload
    identity: Identity
    job: Job  # its folder is still to be chosen
    storage: str
    mlflow_uri: str
    inherited: Validation | None  # the best of the run that this one continues, with its checkpoint's location
    earlier_sweep: Folder | None

    @property
    def training_rows(self) -> list[int]:
        """For each fold."""
        return [len(rows.train) for rows in self.folds] or [0] * self.experiment.replicates.splits

    @cached_property
    def folds(self) -> list[SplitRows]:
        """Each fold's rows, if the splits were drawn by our code."""
        design, population, data = self.experiment.replicates, self.workload.population, self.workload.settings
        held_out = (
            {key.removeprefix("data."): Fold(**fold) for key, fold in design.changes(index, 0).items()}
            for index in range(design.splits)
        )
        return [population.split(data.model_copy(update=own)) for own in held_out] if population else []

    @property
    def validations(self) -> int:
        """How many a trial has under the file's own settings."""
        trainer = self.experiment.trainer
        order = Order(len(self.workload.splits.train), trainer.batch_size, 0, drop_last=trainer.drop_last)
        timeline = Timeline.of(self.experiment, order.steps_per_epoch)
        return -(-timeline.total // timeline.validate_every)


def make_plan(document: Document, outline: Experiment) -> Plan:
    storage = storage_root(outline.storage, document.origin("storage").folder)
    with document.blame(), randomness.preserved(CPU):
        document, inherited = _with_start_files(document, outline, storage)
        project = Project(document, outline)
        named_files = sorted(set(project.check_variants()))
        experiment, first = project.configure({})[1], project.first_replicate()
        earlier_sweep = _earlier_sweep(document, outline, storage)
        # With one thread, so that sums in the user's preprocessing come out the same on any machine.
        with (
            torch_settings(experiment.model_copy(update={"resources": type(experiment.resources)()})),
            inbox_for(project.source)(),
        ):
            workload = Workload(project.trainable, first.data)
            samples = "" if project.is_shipped else sample_digest(workload.splits)

            contents: dict[str, Any] = {"rows": {name: len(rows) for name, rows in workload.splits.present().items()}}
            contents |= {"data.files": workload.splits.contents} if workload.splits.contents else {}
            for key, location in named_files:
                found = fingerprint(location, leave_out=[storage + "/"])
                contents[key] = sorted([*contents.get(key, []), found])
            settings = _hashed_settings(experiment.model_copy(update={"search": outline.search}))
            of_data = [
                {k: v for k, v in part.items() if k.startswith(("data.", "rows"))} for part in (settings, contents)
            ]
            job = Job(project.source, "", digest([*of_data, samples])[:16], data_is_repeatable=samples is not None)
            check_names_and_starts(first, workload, job)

    contents |= {key: [fingerprint(location)] for key, location in locations(experiment) if key in STARTS}
    contents |= {"search.start_from": [earlier_sweep.manifest["id"]]} if earlier_sweep else {}
    code = {name: digest(content) for name, content in project.source.files.items()}
    trainable = outline.trainable if project.is_shipped else experiment.trainable
    identity = Identity(
        "sweep" if outline.search else "run", settings | {"trainable": trainable}, contents, samples, code
    )
    uri = tracking_uri(outline.mlflow.uri, document.origin("mlflow.uri").folder, storage)
    shown = {"search": outline.search, "trainable": trainable, "storage": storage}
    return Plan(
        project, experiment.model_copy(update=shown), workload, identity, job, storage, uri, inherited, earlier_sweep
    )


def _hashed_settings(experiment: Experiment) -> dict[str, Any]:
    """Settings at their default are left out, so that a new key in a later release changes no hash."""
    settings = experiment.dump(exclude_defaults=True, exclude=_UNHASHED)
    places = {key: "(a file)" for key, _ in locations(experiment) if key.startswith(("data.", "model.", "trainer."))}
    return keys.flatten(files.scrubbed(keys.with_values(settings, places)))


def _with_start_files(document: Document, outline: Experiment, storage: str) -> tuple[Document, Validation | None]:
    """Replaces a folder in `resume_from` or `pretrained` by the checkpoint that it stands for."""
    resumes = outline.trainer.resume_from is not None
    key, written = STARTS[not resumes], outline.trainer.resume_from or outline.trainer.pretrained
    if not written:
        return document, None
    if files.info(document.absolute(key, written)).is_file:
        return document, None
    folder = _named_folder(document, key, written, storage)
    ledger = folder.read_ledger()
    trial = next((trial.lead for trial in [ledger.best, *ledger.trials.values()] if trial), None)
    name = trial and (trial.last_checkpoint if resumes or not trial.best else trial.best.checkpoint)
    if not trial or not name or not files.exists(folder / name):
        raise SettingError(key, f"{folder} has no checkpoint yet.")
    inherits = resumes and trial.best and ledger.objective == outline.objective
    best = trial.best._replace(checkpoint=folder / trial.best.checkpoint) if inherits and trial.best else None
    return replace(document, values=keys.with_values(document.values, {key: folder / name})), best


def _earlier_sweep(document: Document, outline: Experiment, storage: str) -> Folder | None:
    written = outline.search and outline.search.start_from
    return _named_folder(document, "search.start_from", written, storage) if written else None


def _named_folder(document: Document, key: str, written: str, storage: str) -> Folder:
    location = document.absolute(key, written)
    is_a_name = not (files.exists(location) or is_uri(written) or "/" in written)
    if is_a_name and written == document.values["name"]:
        # The latest may be this very experiment's, and the same command has to mean the same again.
        own = [one for one in folders_in(files.join(storage, written)) if key not in identity_of(one).data]
        if own:
            return own[-1]
    try:
        return find_folder(written if is_a_name else location, storage)
    except InputError as error:
        raise SettingError(key, str(error)) from None
