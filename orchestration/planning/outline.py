"""The checks that need neither torch nor the user's code, so that their errors come at once."""

import os
from dataclasses import replace

from orchestration import credentials
from orchestration.config import keys
from orchestration.config.document import Document, Overrides, read_document
from orchestration.config.experiment import Experiment
from orchestration.config.search_checks import SEARCHABLE, check_comparable, check_replicates, check_search
from orchestration.config.space import meets
from orchestration.config.validation import validate
from orchestration.errors import SettingError


def read_outline(
    experiment: str | os.PathLike[str], overrides: Overrides, searching: bool | None
) -> tuple[Document, Experiment]:
    """Reads and checks the file. If `searching` is None, it is a sweep if the file has a `search` section."""
    document = read_document(experiment, overrides)
    if searching is False:
        document = replace(document, values=document.values | {"search": None})
    with document.blame():
        outline = validate(Experiment, document.values)
        if searching or outline.search:
            if outline.search:
                document = _with_settled_space(document, outline)
                outline = validate(Experiment, document.values)
            check_search(outline.search)
            for key, values in outline.search.space.items() if outline.search else ():
                if credentials.scrubbed({key: values.choice}) != {key: values.choice}:
                    fix = "Put them in environment variables, and name those in environment.env."
                    raise SettingError(
                        f"search.space.{key}", f"has credentials, and searched values are recorded. {fix}"
                    )
        for key in credentials.still_hidden({name: document.values.get(name) for name in SEARCHABLE}):
            fix = f"Give it again: as {key}=... after the file's name, or in {credentials.variable_for(key)}."
            raise SettingError(key, f"had a secret, which wasn't saved. {fix}")
        check_comparable(outline)
        check_replicates(outline)
        for index, name in enumerate(outline.environment.env):
            if name not in os.environ:
                raise SettingError(f"environment.env.{index}", f"{name} is not set. Export it, or take it out.")
            credentials.remember({name: os.environ[name]})
    return document, outline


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
    return replace(document, values=keys.with_values(document.values, {"search.space": rest, "search.start": starts}))
