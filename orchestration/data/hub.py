"""Which commit of a model on the Hugging Face Hub a name stands for."""

import os
import re
from contextlib import suppress
from pathlib import Path

MAIN = "main"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PLACE = "hf://"  # among the files that were read: hf://NAME@REVISION
_SECONDS_TO_ANSWER = 10


def cache_folder() -> str:
    """As huggingface_hub finds it, which is too slow to import for this."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return os.path.abspath(os.path.expanduser(folder))


def commit_of(name: str, revision: str | None) -> str | None:
    """What `from_pretrained` would load now: the Hub's commit, or without the Hub, the cache's."""
    if _COMMIT.fullmatch(revision := revision or MAIN):
        return revision
    with suppress(Exception):  # offline, or no such model, which loading it will explain
        from huggingface_hub import constants, model_info

        if not constants.HF_HUB_OFFLINE:
            return model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER).sha
    return cached_commit(name, revision)


def remember(name: str, revision: str | None, commit: str) -> None:
    """Loading by a commit doesn't update the cache's branch, so offline the name would lead elsewhere."""
    with suppress(OSError):
        if not _COMMIT.fullmatch(revision or MAIN) and cached_commit(name, revision or MAIN) != commit:
            (file := _reference(name, revision or MAIN)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(commit)


def cached_commit(name: str, revision: str) -> str | None:
    with suppress(OSError, ValueError):
        return _reference(name, revision).read_text().strip()
    return None


def place_of(path: str) -> str | None:
    """If the path is the cache's record of a branch or a tag, a name for that which is the same on every machine."""
    if "/refs/" not in path:
        return None
    for root in {cache_folder(), os.path.realpath(cache_folder())}:
        if found := re.fullmatch(rf"{re.escape(root)}/models--([^/]+)/refs/(.+)(?<!\.tmp)", path):
            return f"{_PLACE}{found[1].replace('--', '/')}@{found[2]}"
    return None


def model_at(place: str) -> tuple[str, str] | None:
    """The name and the revision in what `place_of` gave. None for any other place."""
    name, _, revision = place.removeprefix(_PLACE).partition("@")
    return (name, revision) if place.startswith(_PLACE) else None


def _reference(name: str, revision: str) -> Path:
    return Path(cache_folder(), f"models--{name.replace('/', '--')}", "refs", revision)
