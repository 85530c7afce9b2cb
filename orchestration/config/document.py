"""An experiment as it was written: raw values, and where each came from."""

import importlib.resources
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestration import credentials
from orchestration.config import keys, yaml_text
from orchestration.config.extends import with_bases
from orchestration.config.python_values import plain
from orchestration.config.sections import without_displaced
from orchestration.config.values import is_uri
from orchestration.errors import InputError, SettingError, suggest

Given = str | os.PathLike[str] | Mapping[str, Any]  # a file, a shipped example's name, or the settings themselves
Overrides = Sequence[str] | Mapping[str, Any]


class Origin(NamedTuple):
    label: str  # "pulsars.yaml, line 7"
    folder: Path  # what a relative path is relative to


@dataclass(frozen=True)
class Document:
    values: dict[str, Any]
    origins: dict[str, Origin]  # by dotted key; "" is the whole file
    overridden: tuple[str, ...] = ()
    objects: dict[str, Any] = field(default_factory=dict)  # a caller's classes and functions that have no file
    references: dict[str, str] = field(default_factory=dict)  # by key, the `${...}` that differ between trials
    has_references: bool = False  # of any kind

    def origin(self, key: str) -> Origin:
        while key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins[key]

    @property
    def file(self) -> Path:
        return self.origin("").folder / Path(self.origin("").label).name

    def absolute(self, key: str, location: str) -> str:
        return absolute(location, self.origin(key).folder)

    def with_value(self, key: str, value: Any, origin: Origin) -> Document:
        kept = {known: place for known, place in self.origins.items() if not keys.is_within(known, key)}
        changed = replace(self, origins={**kept, key: origin})
        with changed.blame():
            return replace(changed, values=keys.with_values(self.values, {key: value}))

    def explain(self, error: SettingError) -> str:
        return credentials.redacted(f"{self.origin(error.key).label}: {error}")

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Adds the file and line to errors about settings."""
        try:
            yield
        except* SettingError as group:
            lines = [self.explain(error) for error in group.exceptions if isinstance(error, SettingError)]
            raise InputError("\n".join(lines)) from None


def absolute(location: str, base: Path = Path()) -> str:
    return location if is_uri(location) else os.path.abspath(base / os.path.expanduser(location))


def shipped_files() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("search_spaces")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_yaml(path: Path) -> tuple[Any, dict[str, int]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return yaml_text.parse(file.read(yaml_text.MAX_CHARACTERS + 1), str(path))
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def read_document(experiment: Given, overrides: Overrides = ()) -> Document:
    objects: dict[str, Any] = {}
    document = _from_dict(experiment, objects) if isinstance(experiment, Mapping) else _from_file(_find(experiment))
    document = with_bases(document, _from_file, _find)
    if (values := document.values).get("name") is None:
        document = replace(document, values=values | {"name": _default_name(experiment, values)})
    changes = parse_overrides(overrides, objects)
    credentials.remember([values, changes])
    if "objective.metric" in changes:  # the file's direction was another metric's
        changes = {"objective.mode": None} | changes
    if isinstance(search := document.values.get("search"), dict):
        searching = {key.split(".")[1]: value for key, value in changes.items() if key.startswith("search.")}
        document = replace(document, values=document.values | {"search": without_displaced(search, searching)})
    for key, value in changes.items():
        document = document.with_value(key, value, Origin(f"the override of {key}", Path.cwd()))
    given = keys.flatten(changes)  # a key inside a section counts too, unless an override searches it
    inner = [key for key in given if not any(keys.is_within(override, f"search.space.{key}") for override in given)]
    return replace(document, overridden=(*changes, *inner), objects=objects)


def _from_file(path: Path) -> Document:
    values, lines = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: should hold keys such as 'trainable:'. `orchestrate init` writes a starter.")
    folder = path.absolute().parent
    origins = {key: Origin(f"{path}, line {line}", folder) for key, line in lines.items()}
    return Document(credentials.restored(values), {**origins, "": Origin(str(path), folder)})


def _from_dict(experiment: Mapping[str, Any], objects: dict[str, Any]) -> Document:
    values = plain(experiment, "", objects)
    return Document(values, dict.fromkeys(["", *keys.flatten(values)], Origin("the experiment", Path.cwd())))


def _default_name(experiment: Given, values: dict[str, Any]) -> str:
    if not isinstance(experiment, Mapping):
        return _find(experiment).stem
    return re.split("[.:]", str(values.get("trainable") or "experiment"))[-1]


def _find(given: str | os.PathLike[str], folder: Path = Path()) -> Path:
    path = folder / Path(experiment := os.fspath(given)).expanduser()
    if path.is_file():
        return path
    shipped = shipped_files()
    if (name := experiment.removesuffix(".yaml")) in shipped:
        return shipped[name]
    nearby = [str(Path(experiment).parent / file.name) for file in path.parent.glob("*.y*ml")]
    hint = suggest(experiment, [*nearby, *shipped])
    raise InputError(f"{experiment}: no such experiment file or shipped example. {hint}")


def parse_overrides(overrides: Overrides, objects: dict[str, Any] | None = None) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {key: plain(value, key, {} if objects is None else objects) for key, value in overrides.items()}
    parsed: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"'{override}' is not an override. Write KEY=VALUE, such as optimizer.lr=1e-3.")
        keeps_its_hash = "#" in text and not text.lstrip().startswith(tuple("[{\"'"))  # as in tags.note="run #2"
        parsed.pop(key.strip(), None)  # so that it comes after an override of its whole section
        parsed[key.strip()] = text.strip() if keeps_its_hash else yaml_text.parse(text, f"the override of {key}")[0]
    return parsed
