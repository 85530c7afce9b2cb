"""Errors that are shown to users as a message, and how their own tracebacks are shown."""

import difflib
import shlex
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from orchestration.credentials import redacted


class InputError(Exception):
    """Something that the user gave us is wrong. The command exits with status 2."""


class SettingError(InputError):
    """One setting is wrong. Given its dotted key, we add the file and line that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class ExperimentError(Exception):
    """The experiment as a whole can't go on, though its input is fine. The command exits with status 1."""


class NotOnThisNode(ExperimentError):
    """A file can't be seen from a worker's node. The backend adds which node that is."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    by_lower_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    names = list(by_lower_case.values())
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}." if names else ""


def how_to_install(extra: str) -> str:
    """Names the extra's own packages, so that the command works wherever we were installed from."""
    import importlib.metadata  # slow to import

    listed = (line.partition(";") for line in importlib.metadata.requires("orchestration") or ())
    packages = [package.strip() for package, _, marker in listed if f'"{extra}"' in marker]
    return f"needs the {extra} extra. Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *packages])}"


def describe(error: BaseException) -> str:
    """An input error's message; for any other error, its traceback from the first frame that isn't ours."""
    if isinstance(error, InputError):
        return redacted(str(error))
    ours = (str(Path(__file__).parent) + "/", "<frozen ", "/importlib/", "/typer/")
    frames = error.__traceback__
    while frames and any(part in frames.tb_frame.f_code.co_filename for part in ours):
        frames = frames.tb_next
    return redacted("".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip())


def shortened(text: str, most: int) -> str:
    """Its start and its end, cut between words."""
    if len(text := text.strip()) <= most:
        return text
    return f"{text[: most // 2].rsplit(maxsplit=1)[0]} [...] {text[-most // 2 :].split(maxsplit=1)[-1]}"


def cause_of(described: str) -> str:
    """One line of what `describe` gave: the error's type, and the start of its message."""
    _, frames, last = described.rpartition('\n  File "')
    unindented = [line for line in last.splitlines()[1:] if line[:1].strip()]
    return unindented[0] if frames and unindented else described.strip().rpartition("\n")[2]
