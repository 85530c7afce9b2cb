"""Requests to the command that trains an experiment. They are files in its folder, so any machine can make one."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from orchestration.data import files
from orchestration.records.folder import Folder

_FOLDER = "requests"


class Request(BaseModel):
    action: Literal["stop", "add"]
    trial: int | None = None  # the one to stop, or to take weights from
    params: dict[str, Any] = {}


def submit(folder: Folder, request: Request) -> str:
    """Returns its name, under which the journal will have the answer."""
    name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json"
    files.write(folder / f"{_FOLDER}/{name}", request.model_dump_json().encode())
    return name


def pending(folder: Folder) -> Iterator[tuple[str, Request]]:
    """The oldest first."""
    for entry in files.listing(folder / _FOLDER):
        if entry.extension == "json":
            with contextlib.suppress(FileNotFoundError, ValidationError):
                yield entry.base_name, Request.model_validate_json(files.read(folder / f"{_FOLDER}/{entry.base_name}"))


def remove(folder: Folder, name: str) -> None:
    files.remove(folder / f"{_FOLDER}/{name}")
