"""The data that a process has loaded, and how an experiment's sources come together."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import psutil

from orchestration.config.experiment import Experiment, Trainer
from orchestration.config.validation import locations, typed_experiment
from orchestration.config.values import DataSettings, Fold
from orchestration.data import files, rules
from orchestration.data.overlap import agreed, share_trained_on
from orchestration.data.samples import content_digest
from orchestration.data.seen_rows import SHARE_BY_CHANCE, SeenRows, inherited_seen_rows, seen_rows_of
from orchestration.data.streams.stream import Stream
from orchestration.errors import NotOnThisNode, SettingError
from orchestration.training.actor_learner.checks import require_fit_for_roles
from orchestration.training.loading.workload import Inheritance, Job, Workload, import_trainable
from orchestration.training.model.weights import saved_facts
from orchestration.training.multitask.checks import require_fit_for_tasks
from orchestration.training.trainable import Trainable

_MEMORY_PERCENT_FOR_FOLDS = 50


class WorkloadCache:
    """Keeps the most recently used data: every fold of it, while memory is ample."""

    def __init__(self, job: Job, preloaded: Callable[[], Workload | None]) -> None:
        self.job = job
        with contextlib.suppress(OSError):  # another node may not have it
            os.chdir(job.working_folder)
        self.preloaded = preloaded  # what the driver has read; it can be asked for only after the code's import
        self.kept: list[Workload] = []
        self._import = functools.cache(functools.partial(import_trainable, job.source))

    def typed(self, settings: dict[str, Any]) -> Experiment:
        return typed_experiment(settings, self._import(settings["trainable"]))

    def prepare(self, settings: dict[str, Any]) -> tuple[Experiment, Workload]:
        experiment, trainable = self.typed(settings), self._import(settings["trainable"])
        if not self.kept and (ready := self.preloaded()):
            loaded = [] if ready.tasks else [*ready.sources.values(), *ready.parts.values()]
            self.kept = list(dict.fromkeys(loaded)) or [ready]
        wanted = [experiment.data, *experiment.sources.values(), *_parts(experiment).values()]
        has_room = psutil.virtual_memory().percent < _MEMORY_PERCENT_FOR_FOLDS
        self.kept = [  # the old data goes first
            old
            for old in self.kept
            if self.job.data_is_repeatable
            and (old.settings in wanted or (has_room and _but_folds(old.settings) in map(_but_folds, wanted)))
        ]
        with rules.following(self.job.data_rules):
            return experiment, assemble(trainable, experiment, self.kept)


def assemble(
    trainable: type[Trainable], experiment: Experiment, known: list[Workload], saved: Inheritance | None = None
) -> Workload:
    """What it has to load joins `known`. What a trained model has `saved` spares the one that it started from."""
    is_for_refit = experiment.refit_share is not None

    def load(key: str, settings: DataSettings, earlier: list[Workload]) -> Workload:
        follows = [source.settings for source in earlier]
        for workload in known:
            if (workload.settings, workload.follows, workload.is_for_refit) == (settings, follows, is_for_refit):
                return workload
        for name, location in locations(settings, key):
            if not files.is_reachable(location):
                fix = "Put the data in a place that every node shares."
                raise NotOnThisNode(f"{name}, {files.without_credentials(location)}, can't be seen from there. {fix}")
        if earlier:
            workload = _further_source(trainable, key, settings, earlier)
        else:
            inheritance = _inheritance(experiment.trainer, saved)
            workload = Workload(trainable, settings, inheritance=inheritance, is_for_refit=is_for_refit)
        workload.follows = follows
        known.append(workload)
        return workload

    first = load("data", experiment.data, [])
    require_fit_for_tasks(first, experiment)
    require_fit_for_roles(experiment, first)
    if not experiment.sources:
        return first

    loaded, sources = [first], {}
    for name, settings in experiment.sources.items():
        if not (source := next((workload for workload in loaded if workload.settings == settings), None)):
            loaded.append(source := load(f"sources.{name}", settings, loaded))
        sources[name] = source
    parts = {}
    for key, settings in _parts(experiment).items():
        parts[key] = source = sources[key[0]]
        if settings != source.settings:
            _require_split_by_place(source)
            parts[key] = load(f"sources.{key[0]}", settings, [source])
    _require_files_unseen(sources, list(dict.fromkeys(name for name, _ in parts)) or list(sources)[:1])
    return first.with_sources(sources, parts)


def _inheritance(trainer: Trainer, saved: Inheritance | None) -> Inheritance | None:
    if not (start := trainer.resume_from or trainer.pretrained):
        return None
    if saved:
        return saved
    info, seen_rows_file = saved_facts(start)
    folder = files.parent(checkpoints := files.parent(files.parent(start)))
    if files.name_of(checkpoints) != "checkpoints":
        return Inheritance(info, SeenRows())
    # A run that goes on from another has to get the same splits.
    return Inheritance(
        info, inherited_seen_rows(folder) if trainer.resume_from else seen_rows_of(folder, seen_rows_file)
    )


def _further_source(trainable: type[Trainable], key: str, settings: DataSettings, earlier: list[Workload]) -> Workload:
    if settings.weighted_loss != earlier[0].settings.weighted_loss:
        raise SettingError(
            f"{key}.weighted_loss", "differs from the first source's. One loss serves all; set it in data."
        )
    fitted = earlier[0].splits.info
    source = Workload(trainable, settings, earlier[-1])
    if content_digest(info := source.splits.info) != content_digest(fitted):
        names = [name for name in fitted | info if content_digest(info.get(name)) != content_digest(fitted.get(name))]
        fix = "One model serves all sources. A data() of your own finds the first one's info in self.fitted."
        raise SettingError(key, f"differs from the first source in {', '.join(names)}, in Splits.info. {fix}")
    population = source.population
    if population and (rows := agreed(population, source.row_keys, [before.row_keys for before in earlier])):
        for name, before, after in zip(rows._fields, population.rows, rows, strict=True):
            if len(before) and not len(after):
                raise _left_without(key, name)
        return Workload(trainable, settings, earlier[-1], imposed=rows)
    if isinstance(source.splits.train, Stream) and settings.val and source.splits.val is None:
        raise _left_without(key, "val")
    return source


def _left_without(key: str, split: str) -> SettingError:
    fix = "" if split == "train" else f" Hold out more of those, or set its {split} to 0."
    return SettingError(key, f"has no {split} data left, since earlier sources have all of it in other splits.{fix}")


def _require_files_unseen(sources: dict[str, Workload], trained: list[str]) -> None:
    """Rows of a held-out file can't be moved. A few may be repeats by chance."""
    for (name, holder), split, other in itertools.product(sources.items(), ("val", "test"), trained):
        if not isinstance(file := getattr(holder.settings, split), str) or sources[other] is holder:
            continue
        if (share := share_trained_on(holder.input_keys, split, sources[other].input_keys)) > SHARE_BY_CHANCE:
            problem = f"trains on {share:.0%} of {files.name_of(file)}, which {name} holds out."
            raise SettingError("sources", f"{other} {problem} Take those rows out, or hold out that file there too.")


def _require_split_by_place(source: Workload) -> None:
    if source.population and len(source.population.rows.train) < source.population.size:
        problem = "changes sequence_length, so rows that are held out at random would overlap the new training rows."
        raise SettingError("curriculum", f"{problem} Have data() return its own validation data, or a stream.")


def _parts(experiment: Experiment) -> dict[tuple[str, int | None], DataSettings]:
    return {
        (name, length): experiment.sources[name].model_copy(update={"sequence_length": length} if length else {})
        for stage in experiment.curriculum
        for length in [stage.sequence_length]
        for name in stage.weights
    }


def _but_folds(settings: DataSettings) -> dict[str, Any]:
    return {name: value for name, value in settings if not isinstance(value, Fold)}
