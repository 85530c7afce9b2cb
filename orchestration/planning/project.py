"""An experiment file together with the user's code: every trial's settings come from here."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestration.config import command, keys, references
from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.config.sections import on_top_of
from orchestration.config.source import Source, is_users_module, module_name, resolve, shipped_trainables
from orchestration.config.space import VARIANT, as_settings, branches
from orchestration.config.validation import locations, typed_experiment, with_absolute_locations
from orchestration.config.values import names_code
from orchestration.data import files, hub, opened
from orchestration.data.fingerprints import digest, fingerprint
from orchestration.data.object_digests import ObjectDigest
from orchestration.errors import SettingError, suggest
from orchestration.planning import packages
from orchestration.planning.completion import completed
from orchestration.records.folder import in_ray_job
from orchestration.training.loading.workload import import_code, import_trainable
from orchestration.training.optim.optimizers import build_optimizer, optimizer_class
from orchestration.training.optim.schedules import follows_a_metric, scheduler_class
from orchestration.training.trainable import Trainable

STARTS = ("trainer.resume_from", "trainer.pretrained")

_reading_at_import: set[str] = set()  # trainables that have to be imported again, in case those files have changed


class Project:
    def __init__(self, document: Document, outline: Experiment) -> None:
        """`outline` is the document validated without the trainable's own sections."""
        self.search = outline.search
        self.design = outline.replicates
        self.space = outline.search.space if outline.search else {}
        local = {line: document.absolute("environment.pip", line) for line in outline.environment.pip}
        self.pip = [
            path if line.endswith((".whl", ".tar.gz")) and os.path.isfile(path) else line
            for line, path in local.items()
        ]
        packages.provide(self.pip)
        wheels = {os.path.basename(line): fingerprint(line) for line in self.pip if os.path.isfile(line)}
        # Ray keeps an environment for as long as its requirements read the same.
        self.pip += [f"# {digest(wheels)}"] if wheels else []
        self.source = Source(
            objects={name: part for name, part in document.objects.items() if _is_code(name, document)}
        )
        self.importable: dict[str, str] = {}
        self.commits: dict[tuple[str, str | None], str | None] = {}  # of the Hub's models, by name and revision
        self._filled: list[dict[str, Any]] = []  # the different sets of defaults that trials have been given
        self._collect_code(document, outline)
        shipped = shipped_trainables().get(outline.trainable)
        self.is_shipped = shipped is not None
        self._trainable = shipped or self.importable.get(outline.trainable, "")
        self.is_ours = self.is_shipped and self._trainable.startswith("trainables.")
        self._installed = self._fingerprint_installed()
        self.source.activate(afresh=packages.forget_changed(self._installed) or self._trainable in _reading_at_import)
        with opened.watching() as importing:
            found = import_code(self.source, self._trainable) if self._trainable else None
            self.has_own_loop = not isinstance(found, type)
            self.function = found if self.has_own_loop else None
            self.trainable: Any = Trainable if self.has_own_loop else import_trainable(self.source, self._trainable)
            if self._trainable and not callable(found):
                raise SettingError("trainable", f"{outline.trainable} should be a Trainable class, or a function.")
            self._collect_named_classes(document)
        self.read_at_import = importing.inputs() - set(self.source.originals.values())
        if self.read_at_import:
            _reading_at_import.add(self._trainable)
        self.other_code = wheels | self._installed | self._fingerprint_unsaved()  # all that isn't in `source`

        # A key without a default may be given in the search space alone.
        self.document = replace(
            document, values={key: part for key, part in document.values.items() if key != "search"}
        )
        self._only_searched: set[str] = set()
        schemas = {"data": self.trainable.Data, "model": self.trainable.Model}
        for key, values in self.space.items():
            section, _, name = key.partition(".")
            field = schemas[section].model_fields.get(name) if section in schemas else None
            is_needed = section == "params" or (field and field.is_required())
            if is_needed and keys.value_at(document.values, key, references.ABSENT) is references.ABSENT:
                self.document = self._with_params({key: values.extremes[0]})
                self._only_searched.add(key)

    def own_values(self, experiment: Experiment) -> dict[str, Any]:
        """The point of the space that is closest to the file's settings. A key that has none is in mid-range."""
        written, typed = self.document.values, experiment.dump()
        point = {}
        for key, values in self.space.items():
            found = keys.value_at(written, key, keys.value_at(typed, key, references.ABSENT))
            point[key] = values.at(0.5) if key in self._only_searched else values.closest(found)
        return point

    def configure(self, params: dict[str, Any], seed: int | None = None) -> tuple[dict[str, Any], Experiment]:
        """One trial's settings: plain, to send to a worker, and typed."""
        document = self._with_params(params, seed)
        names = {key: self.importable[name] for key, name in _class_names(document.values) if name in self.importable}
        written = keys.flatten(document.values) if self.code_keys else {}
        names |= {key: self.importable[written[key]] for key in self.code_keys if names_code(written.get(key))}
        values = keys.with_values(document.values, names | {"trainable": self._trainable})
        with document.blame():
            values, typed = with_absolute_locations(replace(document, values=values), self.trainable)
            values, typed, filled = completed(values, typed, self.trainable, self._commit_of)
        self._filled += [] if filled in self._filled else [filled]
        return values, typed

    @property
    def varying_defaults(self) -> list[str]:
        """The keys that the file leaves open, and that the trials seen so far don't all fill alike."""
        first, *others = self._filled
        unlike = [key for key, value in first.items() if any(other.get(key, value) != value for other in others)]
        # A trial's data is read again from the saved settings, so those mustn't stand in the way of its defaults.
        return unlike + [key for other in others for key in other if key.startswith("data.") and key not in first]

    def _commit_of(self, name: str, revision: str | None) -> str | None:
        """Asked once, so that every trial gets the same weights."""
        if (name, revision) not in self.commits:
            self.commits[name, revision] = commit = hub.commit_of(name, revision)
            if commit:
                hub.remember(name, revision, commit)
        return self.commits[name, revision]

    def settings_of(self, params: dict[str, Any], replicate: int, halvings: int = 0) -> dict[str, Any]:
        """One run's settings, after its micro-batches have been halved so many times."""
        settings, typed = self.configure(params)
        changes = self.design.changes(replicate, typed.seed)
        if "seed" in changes and self.document.references:
            settings, typed = self.configure(params, changes["seed"])
        if halvings:
            changes["trainer.micro_batches"] = typed.trainer.micro_batches * 2**halvings
            if size := typed.trainer.val_batch_size or self.trainable.val_batch_size:
                changes["trainer.val_batch_size"] = max(1, size // 2**halvings)
        return keys.with_values(settings, changes) if changes else settings

    def first_replicate(self) -> Experiment:
        return typed_experiment(self.settings_of({}, 0), self.trainable)

    def check_variants(self) -> Iterator[tuple[str, str]]:
        """Checks the settings as written, and at each range's extremes. Yields the files that they name."""
        variants = [
            (next(filter(values.applies, branches(self.space)), {}) if values.when else {}) | {key: value}
            for key, values in self.space.items()
            for value in values.extremes
        ]
        for params in [{}, *variants]:
            experiment = self.configure(params)[1]
            with self._with_params(params).blame():
                self._check_classes(experiment, try_values=not params)
                for key, location in locations(experiment):
                    if key.startswith(("data.", "model.", "sources.")):
                        _require_file(key, location)
                        yield key, location

    def keys_on_top(self) -> list[str]:
        """Searched keys under which a trial keeps some of the file's settings. Release 0.1.0 dropped those."""
        values = self.document.values

        def keeps_some(key: str, choice: Any) -> bool:
            if key.startswith("optimizers") and values.get("optimizer"):
                return True
            if key == VARIANT:
                return True
            whole, on_top = ({key: choice}, on_top_of(values, {key: choice}))
            return keys.value_at(values, key) is not None and (
                keys.with_values(values, whole) != keys.with_values(values, on_top)
            )

        return [
            key
            for key, searched in sorted(self.space.items())
            if any(keeps_some(key, one) for one in searched.extremes)
        ]

    def _with_params(self, params: dict[str, Any], seed: int | None = None) -> Document:
        document, chosen = self.document, as_settings(self.space, params)
        for searched, choice in chosen.items():
            written_at = (
                f"search.space.{searched}" if searched in params else f"search.variants.{params[VARIANT]}.{searched}"
            )
            for key, value in on_top_of(document.values, {searched: choice}).items():
                document = document.with_value(key, value, self.document.origin(written_at))
        if not document.references:
            return document
        with document.blame():
            values = document.values | ({} if seed is None else {"seed": seed})
            return replace(document, values=references.for_trial(values, document.references, chosen))

    def _collect_code(self, document: Document, outline: Experiment) -> None:
        named = list(_class_names(document.values))
        for key, values in self.space.items():
            for choice in values.choice or ():
                found = _class_names(keys.with_values({}, as_settings(self.space, {key: choice})))
                named += [(f"search.space.{key}", name) for _, name in found]
        if search := outline.search:
            plug_ins = {"search.algorithm": search.algorithm_name, "search.scheduler": search.scheduler.name}
            named += [(key, name) for key, name in plug_ins.items() if names_code(name)]
        if outline.command:
            words = command.split(outline.command)
            self.source.add_command(words, command.python_script(words), document.origin("command").folder)
        elif outline.trainable not in shipped_trainables():
            if not names_code(outline.trainable):
                how = "For your own, write my_file.py:MyClass."
                hint = suggest(outline.trainable, shipped_trainables())
                raise SettingError("trainable", f"'{outline.trainable}' is not a shipped trainable. {hint} {how}")
            named.insert(0, ("trainable", outline.trainable))
        for key, reference in named:
            self.importable[reference] = self.source.add_reference(key, reference, document.origin(key).folder)
            if (name := reference.removeprefix("__main__")[1:]) in vars(
                sys.modules["__main__"]
            ) and reference.startswith("__main__"):
                self.source.objects.setdefault(name, vars(sys.modules["__main__"])[name])
        for index, path in enumerate(outline.environment.code):
            key = f"environment.code.{index}"
            self.source.add_extra(key, type(path)(document.absolute(key, str(path))))

    def _collect_named_classes(self, document: Document) -> None:
        """The user's code that a trainable's own keys name, such as a network, or that its own `sys.path` leads to."""
        self.code_keys = [f"model.{name}" for name in self.trainable.Model.code_keys]
        written, known = keys.flatten(document.values), set(self.source.files)
        self.source.follow_imports_again()
        for key in self.code_keys:
            choices = self.space[key].choice or () if key in self.space else ()
            for name in filter(names_code, [written.get(key, ""), *choices]):
                self.importable[name] = self.source.add_reference(key, name, document.origin(key).folder)
        if self.source.files.keys() != known or self.code_keys:
            self._installed = self._fingerprint_installed()
        if self.source.files.keys() != known and not self.has_own_loop:
            self.trainable = import_trainable(self.source, self._trainable)

    def _fingerprint_installed(self) -> dict[str, str]:
        named = {re.split("[.:]", reference)[0] for reference in [self._trainable, *self.importable.values()]}
        saved = {module_name(name).partition(".")[0] for name in self.source.files}
        return packages.fingerprints_of(named | self.source.imports(), saved)

    def _fingerprint_unsaved(self) -> dict[str, str]:
        """Classes from a notebook or a script have no file to go by, so they are known by what they do now."""
        found = {}
        for reference in (name for name in self.importable.values() if name.startswith("__main__")):
            digested = ObjectDigest(resolve("trainable", reference), with_code=True)
            found[reference] = digest([digested.whole, list(map(os.path.basename, digested.paths))])
            found |= packages.fingerprints_of(name for name in digested.modules if not is_users_module(name))
        return found

    @staticmethod
    def _check_classes(experiment: Experiment, try_values: bool) -> None:
        named = {f"optimizers.{name}": chosen for name, chosen in experiment.optimizers.items()}
        for key, chosen in ({"optimizer": experiment.optimizer} | named).items():
            optimizer_class(key, chosen)
            if try_values and not names_code(chosen.name):
                try:  # torch checks its arguments first, and given parameters would go on to a slow import
                    build_optimizer(key, chosen, [])
                except SettingError as error:
                    if "empty parameter list" not in error.problem:
                        raise
        factory = experiment.lr_scheduler and scheduler_class(experiment.lr_scheduler)
        if experiment.refit and follows_a_metric(factory):
            raise SettingError("refit", "can't go with a plateau schedule, which needs validation data. Use cosine.")


def _is_code(name: str, document: Document) -> bool:
    """Callbacks stay in the driver."""
    return any(
        value == f"__main__:{name}"
        for key, value in keys.leaves(document.values)
        if not keys.is_within(key, "callbacks")
    )


def _class_names(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The optimizers and schedulers that are named by a dotted path or a file."""
    for key, name in keys.flatten(values).items():
        section = key.removesuffix(".name")
        names_a_class = section in ("optimizer", "lr_scheduler") or section.rpartition(".")[0] == "optimizers"
        if names_a_class and names_code(name):
            yield key, name


def _require_file(key: str, location: str) -> None:
    try:
        if files.exists(location):
            return
        folder, _, name = location.rpartition("/")
        hint = suggest(name, [entry.base_name for entry in files.listing(folder)])
    except OSError as error:
        raise SettingError(key, files.without_credentials(f"{location} can't be reached: {error}")) from None
    rule = "A path in a file is relative to that file; in an override, to the current folder."
    rule += " A job doesn't get the files that .gitignore names." if in_ray_job() else ""
    raise SettingError(key, f"there is no {files.without_credentials(location)}. {hint if 'mean' in hint else rule}")
