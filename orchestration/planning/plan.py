"""Reads the data, checks all that can be checked, and works out which question is being asked."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from orchestration import credentials
from orchestration.config import keys
from orchestration.config.curriculum import PLAIN
from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.config.references import ABSENT
from orchestration.config.space import searched_keys
from orchestration.config.validation import locations
from orchestration.config.values import Fold
from orchestration.data import files, opened, randomness, rules
from orchestration.data.evidence import DataEvidence
from orchestration.data.fingerprints import digest, fingerprint
from orchestration.data.samples import content_digest, sample_digest
from orchestration.data.seen_rows import save_inherited
from orchestration.data.splits import SplitRows
from orchestration.errors import InputError, SettingError, describe
from orchestration.planning.base_plan import BasePlan, deciding_settings, find_earlier_sweep, named_folder
from orchestration.planning.code_plan import CodePlan, make_code_plan
from orchestration.planning.completion import hub_models, left_open
from orchestration.planning.dry_run import check_names_and_starts, cuts_after
from orchestration.planning.inputs import OF_THE_DATA, Inputs
from orchestration.planning.project import STARTS, Project
from orchestration.planning.refit import require_data_to_refit
from orchestration.records.folder import Folder, storage_root
from orchestration.records.identity import SECTIONS_KEPT, Identity, identity_of
from orchestration.records.provenance import describe_data
from orchestration.records.tracking import tracking_uri
from orchestration.records.trials import Validation
from orchestration.records.user_mlflow import inbox_for
from orchestration.training.actor_learner.checks import roles_of
from orchestration.training.checkpointing import checkpoints
from orchestration.training.checkpointing.resuming import is_scored_alike
from orchestration.training.loading.cache import assemble
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.model.modes import torch_settings

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan(BasePlan):
    """For a `Trainable`."""

    workload: Workload
    job: Job  # its folder is still to be chosen
    inherited: Validation | None  # the best of the run that this one continues, with its checkpoint's location

    @property
    def facts(self) -> dict[str, Any]:
        facts = {"data_fingerprint": self.job.data_fingerprint, "data_rules": self.job.data_rules}
        return facts | ({"warnings": self.warnings} if self.warnings else {})

    @cached_property
    def warnings(self) -> list[str]:
        return self.workload.warnings()

    def describe_data(self, folder: Folder) -> None:
        describe_data(folder, self.folds, self.workload.class_weights)
        save_inherited(folder.location, self.workload.seen_rows)

    @property
    def notes(self) -> Iterator[str]:
        if description := self.workload.splits.description:
            yield f"Data: {description.splitlines()[0]}"
        yield from self.warnings
        if not self.job.data_is_repeatable and (changed := self.inputs.changed_in_place()):
            yield (
                f"The data set changes what it stores ({', '.join(changed)}) in place when an item is fetched, so the "
                "change piles up over epochs. In __getitem__, clone or copy the item before changing it."
            )
        elif not self.job.data_is_repeatable:
            yield (
                "The data set draws from a random generator of its own, so a resumed run won't repeat it exactly. "
                "The global generators of random, numpy and torch are seeded for each sample."
            )
        if not all(iterable.can_resume for iterable in self.workload.iterables.values()):
            yield (
                "The iterable data set has no state_dict and load_state_dict, so it can't resume. After a stop, "
                "it is read again from its start, and the items that were used are skipped."
            )
        if _redrawn(self.workload):
            yield "The held-out rows are drawn from those that the pretrained model hasn't trained on."
        for index, stage in enumerate(self.experiment.curriculum):
            if stage.cut_at:
                yield f"Stage {index} has had more than its {stage.duration}, and ends at step {stage.cut_at}."

    @property
    def roles(self) -> tuple[str, ...]:
        return roles_of(self.experiment, self.workload)

    @cached_property
    def folds(self) -> list[SplitRows]:
        """Each fold's rows, if the splits were drawn by our code."""
        design, population = self.experiment.replicates, self.workload.population
        held_out = (
            {key.removeprefix("data."): Fold(**fold) for key, fold in design.changes(index, 0).items()}
            for index in range(design.splits)
        )
        return [population.split(**fold) for fold in held_out] if population else []


def make_plan(document: Document, outline: Experiment, data_rules: int = rules.LATEST) -> Plan | CodePlan:
    storage = storage_root(outline.storage, document.origin("storage").folder)
    with document.blame(), randomness.preserved(CPU), _exit_as_error():
        document, inherited = _with_start_files(document, outline, storage)
        project = Project(document, outline)
        if project.has_own_loop:
            return make_code_plan(project, outline, storage)
        if outline.params and not document.has_references:
            raise SettingError(
                "params", "is for a function or a command. A Trainable's own keys go under data or model."
            )
        named_files = sorted(set(project.check_variants()))
        experiment, first = project.configure({})[1], project.first_replicate()
        earlier_sweep = find_earlier_sweep(document, outline, storage)
        data_rules = continued.data_rules if (continued := _continued_folder(first)) else data_rules
        # With one thread, so that sums in the user's preprocessing come out the same on any machine.
        with (
            torch_settings(experiment.model_copy(update={"resources": type(experiment.resources)()})),
            inbox_for(project.source)(),
            rules.following(data_rules) as followed,
        ):
            workload, read = _load(project, first)
            for key, value in _defaults_from_data(project, first, workload).items():
                project.document = project.document.with_value(key, value, document.origin("trainable"))
            experiment, first = project.configure({})[1], project.first_replicate()
            sources = workload.sources or {PLAIN: workload}
            evidence = {
                name: DataEvidence(source.splits, source.fetcher("train", CPU).collate)
                for name, source in ({} if project.is_ours else sources).items()
            }
            for of_source in evidence.values():
                of_source.sample()
            sampled = {
                name: "" if project.is_shipped else sample_digest(source.splits) for name, source in sources.items()
            }
            samples = None if None in sampled.values() else "".join(filter(None, sampled.values()))
            fingerprints = {place: fingerprint(place, storage) for place in dict.fromkeys(p for _, p in named_files)}
            contents = _contents(workload, [(key, fingerprints[location]) for key, location in named_files])
            deciding = deciding_settings(experiment.model_copy(update={"search": outline.search}), document)
            for key, *_ in hub_models(experiment):  # `Inputs` compares the commit, however it was written
                deciding.pop(key, None)
            deciding = {key: value for key, value in deciding.items() if key not in project.varying_defaults}
            known = [*fingerprints, *(place for key, place in locations(experiment) if key in STARTS)]
            inputs = Inputs(project, evidence, read, known, deciding, storage, followed)
            settings = credentials.scrubbed(deciding)
            settings |= {SECTIONS_KEPT: kept} if (kept := project.keys_on_top()) else {}
            of_data = [
                {k: v for k, v in part.items() if k.startswith(("data.", "sources.", "rows"))}
                for part in (settings, contents)
            ]
            job = Job(project.source, "", digest([*of_data, samples])[:16], samples is not None, fingerprints, sampled)
            job = replace(job, data_rules=data_rules)
            code = {name: digest(content) for name, content in project.source.files.items()}
            is_unchanged = _continues_unchanged(first, inputs, code)
            if inherited and not (
                is_unchanged and is_scored_alike(checkpoints.read(inherited.checkpoint), first, workload, job)
            ):
                inherited = None
            if cuts := cuts_after(first, workload, job):
                cut = replace(document, values=keys.with_values(document.values, cuts))
                shortened = make_plan(cut, outline, data_rules)
                assert isinstance(shortened, Plan)
                return replace(shortened, inherited=inherited)
            job = check_names_and_starts(first, workload, job)
            if experiment.refit:
                require_data_to_refit(project, workload)

    contents |= {key: [fingerprint(location)] for key, location in locations(experiment) if key in STARTS}
    contents |= {"search.start_from": [earlier_sweep.manifest["id"]]} if earlier_sweep else {}
    trainable = outline.trainable if project.is_shipped else experiment.trainable
    identity = Identity(
        "sweep" if outline.search else "run", settings | {"trainable": trainable}, contents, samples, code
    )
    uri = tracking_uri(outline.mlflow.uri, document.origin("mlflow.uri").folder, storage)
    shown = {"search": outline.search, "trainable": trainable, "storage": storage}
    return Plan(
        project,
        left_open(experiment, project.varying_defaults).model_copy(update=shown),
        identity,
        inputs,
        storage,
        uri,
        earlier_sweep,
        workload,
        job,
        inherited,
    )


def _load(project: Project, experiment: Experiment) -> tuple[Workload, set[str]]:
    """Loads the data. Also returns the files that the user's code has read so far."""
    if project.is_ours:
        return assemble(project.trainable, experiment, []), set()
    before = opened.held_open()
    with opened.watching() as loading:
        workload = assemble(project.trainable, experiment, [])
    loading.read |= opened.held_open() - before
    return workload, project.read_at_import | loading.inputs()


def _continued_folder(experiment: Experiment) -> Folder | None:
    start = experiment.trainer.resume_from
    return folder if start and (folder := Folder(files.parent(files.parent(files.parent(start))))).exists() else None


def _continues_unchanged(experiment: Experiment, inputs: Inputs, code: dict[str, str]) -> bool:
    """Whether the run that `resume_from` names had this code and data, as far as its folder shows."""
    if not (folder := _continued_folder(experiment)):
        return True
    changes = inputs.changes(folder)
    if OF_THE_DATA[0] in changes and not experiment.sources:
        fix = "To train on other data from here, add a stage. To take only the weights, use trainer.pretrained."
        raise SettingError("trainer.resume_from", f"was trained with other data ({'; '.join(changes)}). {fix}")
    return not changes and identity_of(folder).code == code


@contextmanager
def _exit_as_error() -> Iterator[None]:
    """Otherwise a script's `sys.exit(0)` would end the command as if it had succeeded."""
    try:
        yield
    except SystemExit as error:
        if error.code == 128 + signal.SIGTERM:  # the command's own way to leave
            raise
        raise InputError(f"The trainable's code exited before any training.\n{describe(error)}") from None


def _defaults_from_data(project: Project, experiment: Experiment, workload: Workload) -> dict[str, Any]:
    """For keys that the file leaves open. All trials validate alike, since a loss may depend on the batch."""
    trainer, written = experiment.trainer, project.settings_of({}, 0)
    defaults = workload.default_training(experiment.model_copy(update={"search": project.search}))
    filled = {key: value for key, value in defaults.items() if keys.value_at(written, key, ABSENT) is ABSENT}
    varies = {"trainer.batch_size", "trainer.micro_batches"} & set(searched_keys(project.space))
    if varies and not (trainer.val_batch_size or project.trainable.val_batch_size):
        size = filled.get("trainer.batch_size", trainer.batch_size)
        filled["trainer.val_batch_size"] = -(-size // trainer.micro_batches)
    return filled


def _contents(workload: Workload, named_files: list[tuple[str, str]]) -> dict[str, Any]:
    contents: dict[str, Any] = {"rows": {name: len(rows) for name, rows in workload.splits.present().items()}}
    if redrawn := _redrawn(workload):
        contents["rows.held_out"] = content_digest(redrawn)
    for section, source in [
        ("data", workload),
        *((f"sources.{name}", part) for name, part in workload.sources.items()),
    ]:
        contents |= {f"{section}.files": source.splits.contents} if source.splits.contents else {}
    for key, found in named_files:
        contents[key] = sorted([*contents.get(key, []), found])
    return contents


def _redrawn(workload: Workload) -> list[SplitRows]:
    return [population.rows for population in workload.populations if population.is_redrawn]


def _with_start_files(document: Document, outline: Experiment, storage: str) -> tuple[Document, Validation | None]:
    """Replaces a folder in `resume_from` or `pretrained` by the checkpoint that it stands for."""
    resumes = outline.trainer.resume_from is not None
    key, written = STARTS[not resumes], outline.trainer.resume_from or outline.trainer.pretrained
    if not written:
        return document, None
    if files.info(document.absolute(key, str(keys.flatten(document.values)[key]))).is_file:
        return document, None
    folder = named_folder(document, key, written, storage)
    ledger = folder.read_ledger()
    trial = next((trial.lead for trial in [ledger.best, *ledger.trials.values()] if trial), None)
    name = trial and (trial.last_checkpoint if resumes or not trial.best else trial.best.checkpoint)
    if not trial or not name or not files.exists(folder / name):
        raise SettingError(key, f"{folder} has no checkpoint yet.")
    inherits = resumes and ledger.objective == outline.objective
    best = trial.best._replace(checkpoint=folder / trial.best.checkpoint) if inherits and trial.best else None
    return replace(document, values=keys.with_values(document.values, {key: folder / name})), best
