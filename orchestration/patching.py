"""Temporary changes to an attribute or to the environment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable. Whatever else is set in the meantime is undone too."""
    original = dict(os.environ)
    _set(variables)
    try:
        yield
    finally:
        _set(dict.fromkeys(os.environ) | original)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
