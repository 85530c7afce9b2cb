"""The checks that need neither torch nor the user's code, so that their errors come at once."""

import os
from dataclasses import replace

from orchestration.config import keys
from orchestration.config.document import Document, Overrides, read_document
from orchestration.config.experiment import Experiment
from orchestration.config.validation import check_search, validate
from orchestration.errors import SettingError


def read_outline(
    experiment: str | os.PathLike[str], overrides: Overrides, searching: bool | None
) -> tuple[Document, Experiment]:
    """With `searching` None, the file decides."""
    document = read_document(experiment, overrides)
    if searching is False:
        document = replace(document, values=document.values | {"search": None})
    with document.blame():
        outline = validate(Experiment, document.values)
        if searching or outline.search:
            space = outline.search.space if outline.search else {}
            # A value given on the command line holds, even where the file would search it.
            if pinned := [key for key in space if key in document.overridden]:
                rest = {key: values for key, values in document.values["search"]["space"].items() if key not in pinned}
                document = replace(document, values=keys.with_values(document.values, {"search.space": rest}))
                outline = validate(Experiment, document.values)
            check_search(outline.search)
        for index, name in enumerate(outline.environment.env):
            if name not in os.environ:
                raise SettingError(f"environment.env.{index}", f"{name} is not set. Export it, or take it out.")
    return document, outline
