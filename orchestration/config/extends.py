"""`extends`: an experiment file on top of others."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestration.config import keys
from orchestration.config.sections import merged
from orchestration.errors import InputError

if TYPE_CHECKING:
    from orchestration.config.document import Document

MAX_FILES = 100


def with_bases(document: Document, read: Callable[[Path], Document], find: Callable[[str, Path], Path]) -> Document:
    """Later bases go on top of earlier ones, and the document on top of them all."""
    count = 0

    def extended(document: Document, chain: list[Path]) -> Document:
        nonlocal count
        values, place = dict(document.values), document.origin("extends")
        written = values.pop("extends", None) or []
        names = written if isinstance(written, list) else [written]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{place.label}: extends: should be a file, or a list of files.")
        whole = replace(document, values={}, origins={})
        for name in names:
            try:
                path = find(name, place.folder)
            except InputError as error:
                raise InputError(f"{place.label}: extends: {error}") from None
            if path.resolve() in chain:
                circle = [*chain[chain.index(path.resolve()) :], path]
                raise InputError(
                    f"{place.label}: extends: goes in a circle: {' -> '.join(file.name for file in circle)}."
                )
            if (count := count + 1) > MAX_FILES:
                raise InputError(f"{place.label}: extends: leads to over {MAX_FILES} files.")
            whole = _on_top(whole, extended(read(path), [*chain, path.resolve()]))
        return _on_top(whole, replace(document, values=values))

    return extended(document, [document.file.resolve()])


def _on_top(base: Document, top: Document) -> Document:
    # What the top file has replaced as a whole has no lines in the base any more.
    replaced = [key for key, value in keys.flatten(top.values).items() if not isinstance(value, dict)]
    kept = {key: place for key, place in base.origins.items() if not any(keys.is_within(key, new) for new in replaced)}
    values: dict[str, Any] = merged(base.values, top.values)
    return replace(top, values=values, origins=kept | top.origins)
