"""`command`: a program and its arguments. It is split into words before they are filled in, and no shell sees it."""

import shlex
from collections.abc import Mapping
from typing import Any

from orchestration.config import keys, references
from orchestration.errors import SettingError, suggest

TRIAL_NAMES = ("trial.folder", "trial.number")  # known only once a run starts
_SHELL_WORDS = ("|", "||", "&&", "&", ";", ">", ">>", "<", "2>", "2>&1")


def split(command: str | list[str]) -> list[str]:
    try:
        words = command if isinstance(command, list) else shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise SettingError("command", f"can't be split into words: {error}.") from None
    if not words:
        raise SettingError("command", "is empty.")
    if references.names_in(words[0]):
        raise SettingError("command", "has to begin with a program's name, and not with a reference.")
    for word in words if isinstance(command, str) else ():
        if word in _SHELL_WORDS:
            raise SettingError("command", f"has '{word}', but no shell runs it. Put it in a script, and run that.")
    if "=" in words[0] and words[0].partition("=")[0].isidentifier():
        raise SettingError("command", f"sets a variable, but no shell runs it. Write: env {words[0]} ...")
    return words


def filled(words: list[str], settings: Mapping[str, Any]) -> list[str]:
    """Each value stays within its word, whatever spaces or quotes it has. A null that stands alone gives no word."""

    def look_up(name: str) -> Any:
        if (value := keys.value_at(settings, name, references.ABSENT)) is references.ABSENT:
            hint = suggest(name if "." in name else f"params.{name}", keys.flatten(settings))
            raise SettingError("command", f"refers to {name}, which isn't set. {hint}")
        return value

    values = (references.fill(word, look_up) for word in words)
    return [references.as_text(value) for value in values if value is not None]


def with_hydra_folder(words: list[str]) -> list[str]:
    """Hydra names its output folder after the time, so trials that start together would share one."""
    if any("hydra.run.dir=" in word for word in words):
        return words
    overrides = [place for place, word in enumerate(words) if "=" in word and not word.startswith("-")]
    place = overrides[-1] if overrides else len(words)  # Hydra's parser wants them side by side
    return [*words[:place], 'hydra.run.dir="${trial.folder}"', *words[place:]]


def python_script(words: list[str]) -> str | None:
    """The file that `python FILE` or `python -m MODULE` runs, relative to the command's folder."""
    rest = words[2:] if words[1:2] == ["-u"] else words[1:]
    if words[0] not in ("python", "python3") or not rest:
        return None
    if rest[0] == "-m":
        return f"{rest[1].replace('.', '/')}.py" if rest[1:] else None
    return rest[0] if rest[0].endswith(".py") else None
