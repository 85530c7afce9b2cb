"""The plan for code that has a loop of its own: a function, or a command."""

import inspect
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestration import credentials
from orchestration.config import command, keys, references
from orchestration.config.document import Document
from orchestration.config.experiment import LOOP_SECTIONS, Experiment
from orchestration.config.space import VARIANT, searched_keys
from orchestration.data import rules
from orchestration.data.fingerprints import digest
from orchestration.errors import SettingError, suggest
from orchestration.planning.base_plan import BasePlan, deciding_settings, find_earlier_sweep
from orchestration.planning.inputs import Inputs
from orchestration.planning.project import Project
from orchestration.records.identity import Identity
from orchestration.records.tracking import tracking_uri

_ONLY_FOR_OUR_LOOP = (
    *LOOP_SECTIONS,
    *("replicates.folds", "replicates.test_folds", "checkpoint.every", "checkpoint.numbered"),
    *("resources.actors", "resources.evaluator", "resources.server", "resources.auxiliary"),
)


@dataclass(frozen=True)
class CodePlan(BasePlan):
    @property
    def facts(self) -> dict[str, Any]:
        runner = "command" if self.experiment.command else "function"
        return {"data_fingerprint": "", "data_rules": rules.LATEST, "runner": runner}


def make_code_plan(project: Project, outline: Experiment, storage: str) -> CodePlan:
    document = project.document = _with_paths_for_the_code(project.document)
    _refuse_settings_of_our_loop(project)
    experiment = project.configure({})[1]
    if project.function:
        arguments_for(project.function, experiment.params)
    else:
        _check_command(project, experiment)
    shown = {"search": outline.search, "storage": storage}
    deciding = deciding_settings(experiment.model_copy(update=shown), document)
    with rules.following(rules.LATEST) as followed:
        inputs = Inputs(project, {}, project.read_at_import, (), deciding, storage, followed)
    earlier_sweep = find_earlier_sweep(document, outline, storage)
    identity = Identity(
        "sweep" if outline.search else "run",
        credentials.scrubbed(deciding),
        {"search.start_from": [earlier_sweep.manifest["id"]]} if earlier_sweep else {},
        "",
        {name: digest(content) for name, content in project.source.files.items()},
    )
    uri = tracking_uri(outline.mlflow.uri, document.origin("mlflow.uri").folder, storage)
    return CodePlan(project, experiment.model_copy(update=shown), identity, inputs, storage, uri, earlier_sweep)


def arguments_for(function: Callable[..., Any], params: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """`params` as one dict; or as keywords, if the function's first parameter is named after one of them."""
    signature = inspect.signature(function)
    first = next(iter(signature.parameters.values()), None)
    if first is None:
        return [], {}
    takes_keywords = first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or first.name in params
    takes_keywords |= first.default is not first.empty and bool(signature.parameters.keys() & params.keys())
    arguments = ([], params) if takes_keywords else ([params], {})
    try:
        signature.bind(*arguments[0], **arguments[1])
    except TypeError as error:
        how = "as keywords" if takes_keywords else "as one dict"
        raise SettingError("trainable", f"takes {signature}, so it can't be given `params` {how}: {error}.") from None
    return arguments


def working_folder(document: Document) -> Path:
    return document.origin("command").folder if document.values.get("command") else Path.cwd()


def _with_paths_for_the_code(document: Document) -> Document:
    """A path among `params` is relative to the file that has it, and the code may run in another folder."""
    working, paths = working_folder(document), {}
    for key, text in keys.leaves({"params": document.values.get("params")}):
        if isinstance(text, str) and not os.path.isabs(text) and (folder := document.origin(key).folder) != working:
            path = os.path.join(folder, text)
            if os.path.isfile(path) or ("/" in text and os.path.isdir(path)):  # a bare word may be a folder by chance
                paths[key] = os.path.relpath(os.path.realpath(path), working.resolve())
    return replace(document, values=keys.with_values(document.values, paths))


def _where_searched(project: Project, key: str) -> str:
    variants = project.space[VARIANT].variants or {} if VARIANT in project.space else {}
    places = (f"search.variants.{name}.{key}" for name, settings in variants.items() if key in settings)
    return next(places, f"search.space.{key}")


def _refuse_settings_of_our_loop(project: Project) -> None:
    kind = "a command" if project.function is None else "a function"
    fix = "Put what your code needs under params."
    for key in project.document.origins:
        if any(keys.is_within(key, section) for section in _ONLY_FOR_OUR_LOOP) and keys.value_at(
            project.document.values, key
        ):
            raise SettingError(key, f"is for a Trainable, and {kind} runs its own loop. {fix}")
    for key in searched_keys(project.space):
        if key != "seed" and not keys.is_within(key, "params"):
            hint = suggest(
                f"params.{key.rpartition('.')[2]}", keys.flatten({"params": project.configure({})[1].params})
            )
            raise SettingError(
                _where_searched(project, key), f"is for a Trainable. With {kind}, search params.NAME. {hint}"
            )


def _check_command(project: Project, experiment: Experiment) -> None:
    assert experiment.command
    words, folder = command.split(experiment.command), project.document.origin("command").folder
    if experiment.resources.workers > 1:
        raise SettingError("resources.workers", "has to be 1 for a command. For several workers, use a function.")
    is_python = re.fullmatch(r"python3?", words[0])
    if not (is_python or shutil.which(str(Path(folder, words[0])) if "/" in words[0] else words[0])):
        fix = f" Write: python {words[0]} ..." if words[0].endswith(".py") else ""
        raise SettingError("command", f"begins with {words[0]}, which isn't a program that can be run here.{fix}")
    trial = keys.with_values({}, dict.fromkeys(command.TRIAL_NAMES, ""))
    for key, values in project.space.items():  # also a key that only the search sets
        command.filled(words, project.configure({key: values.extremes[0]})[1].dump() | trial)
    command.filled(words, experiment.dump() | trial)
    _check_that_values_are_passed(project, experiment, words)


def _check_that_values_are_passed(project: Project, experiment: Experiment, words: list[str]) -> None:
    """One that never reaches the script is a misspelling, or would make all trials the same."""
    document, searched = project.document, searched_keys(project.space)
    given = dict(keys.flatten({"params": experiment.params}))
    for key, value in given.items():
        if value is None and f"${{{key}}}" in words and key not in searched:
            raise SettingError(key, "has no value, and the command needs one.")
    if project.source.mentions("current_trial"):
        return
    passed = [name for text in [*words, *document.references.values()] for name in references.names_in(text)]
    fixed = [] if document.has_references else [key for key, value in given.items() if value not in (None, {})]
    for key in [*searched, *fixed]:
        if key != "seed" and not any(keys.overlap(key, name) for name in passed):
            hint = hint if "Did you mean" in (hint := suggest(key, passed)) else f"Add ${{{key}}} to it."
            where, state = (_where_searched(project, key), "searched") if key in searched else (key, "set")
            raise SettingError(where, f"is {state}, but the command doesn't use it. {hint}")
