"""The checks that need neither torch nor the user's code, so that their errors come at once."""

import os
from dataclasses import replace

from orchestration import credentials
from orchestration.config import keys, references
from orchestration.config.document import Document, Given, Overrides, read_document
from orchestration.config.experiment import Experiment
from orchestration.config.search import Search
from orchestration.config.search_checks import SEARCHABLE, check_comparable, check_refit, check_replicates, check_search
from orchestration.config.source import resolve, shipped_trainables
from orchestration.config.space import as_settings, meets, searched_keys
from orchestration.config.validation import validate
from orchestration.errors import SettingError
from orchestration.planning.frames import with_frames_saved


def read_outline(experiment: Given, overrides: Overrides, searching: bool | None) -> tuple[Document, Experiment]:
    """Reads and checks the file. If `searching` is None, it is a sweep if the file has a `search` section."""
    document = read_document(experiment, overrides)
    if searching is False:
        document = replace(document, values=document.values | {"search": None})
    with document.blame():
        document = _with_references(with_frames_saved(document))
        outline = validate(Experiment, document.values)
        _require_one_runner(outline)
        if searching or outline.search:
            if outline.search and not outline.search.space:
                document = _with_trainables_space(document, outline)
                outline = validate(Experiment, document.values)
            if outline.search:
                document = _with_settled_space(document, outline)
                outline = validate(Experiment, document.values)
            check_search(outline.search)
            for key, values in outline.search.space.items() if outline.search else ():
                if credentials.scrubbed(given := {key: values.variants or values.choice}) != given:
                    fix = "Put them in environment variables, and name those in environment.env."
                    raise SettingError(
                        f"search.space.{key}", f"has credentials, and searched values are recorded. {fix}"
                    )
        for key in credentials.still_hidden({name: document.values.get(name) for name in (*SEARCHABLE, "command")}):
            fix = f"Give it again: as {key}=... after the file's name, or in {credentials.variable_for(key)}."
            raise SettingError(key, f"had a secret, which wasn't saved. {fix}")
        check_comparable(outline)
        check_replicates(outline)
        check_refit(outline)
        for index, name in enumerate(outline.environment.env):
            if name not in os.environ:
                raise SettingError(f"environment.env.{index}", f"{name} is not set. Export it, or take it out.")
            credentials.remember({name: os.environ[name]})
    return document, outline


def _require_one_runner(outline: Experiment) -> None:
    if outline.trainable and outline.command:
        raise SettingError("command", "takes the place of trainable. Keep one.")
    if not (outline.trainable or outline.command):
        raise SettingError(
            "trainable", "is missing, and has no default. Name a class or a function, or give a command."
        )


def _with_references(document: Document) -> Document:
    """Fills in every `${...}` but the command's. Those that differ between trials are also kept, to be filled again."""
    values = document.values
    if not (templates := references.templates_in({key: part for key, part in values.items() if key != "command"})):
        return document
    in_search = {key: text for key, text in templates.items() if keys.is_within(key, "search")}
    defaults = dict(references.default_values())
    search = values.get("search") and validate(
        Search, references.filled(values, in_search, defaults)["search"], "search"
    )
    space = {key: part for key, part in (search.space if search else {}).items() if key not in document.overridden}
    # A key may be given in the search space alone.
    defaults |= as_settings(space, {key: part.extremes[0] for key, part in space.items()})
    defaults |= {key: None for key in searched_keys(space) if key not in defaults}
    varying = references.depending_on([*searched_keys(space), "seed"], templates)
    for key in varying:
        if key.partition(".")[0] not in SEARCHABLE:
            raise SettingError(key, "refers to a value that differs between trials, and is itself the same for all.")
    kept = {key: text for key, text in varying.items() if not any(keys.is_within(key, name) for name in space)}
    return replace(
        document, values=references.filled(values, templates, defaults), references=kept, has_references=True
    )


def _with_trainables_space(document: Document, outline: Experiment) -> Document:
    """A trainable that is offered by name may have a space of its own. What the file sets stays as it is."""
    if not (path := shipped_trainables().get(outline.trainable)):
        return document
    space = getattr(resolve("trainable", path), "search_space", {})
    left_open = {key: values for key, values in space.items() if keys.value_at(document.values, key) is None}
    return document.with_value("search.space", left_open, document.origin("search"))


def _with_settled_space(document: Document, outline: Experiment) -> Document:
    """Takes keys that the command line sets out of the search space, and settles conditions on them."""
    assert outline.search
    space = {key: values for key, values in outline.search.space.items() if key not in document.overridden}
    fixed = {key: value for key, value in keys.flatten(outline.dump()).items() if key not in space}
    rest = {}
    for key, values in space.items():
        conditions = values.when or {}
        if all(meets(fixed[parent], wanted) for parent, wanted in conditions.items() if parent in fixed):
            still_open = {parent: wanted for parent, wanted in conditions.items() if parent not in fixed}
            rest[key] = values.model_copy(update={"when": still_open or None}).model_dump(
                by_alias=True, exclude_none=True
            )
    dropped = set(outline.search.space) - set(rest)
    starts = [{key: value for key, value in point.items() if key not in dropped} for point in outline.search.start]
    return replace(
        document,
        values=keys.with_values(document.values, {"search.space": rest, "search.start": starts, "search.variants": {}}),
    )
