"""An experiment as it was written: raw values, and where each came from."""

import importlib.resources
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestration import credentials
from orchestration.config import keys, yaml_text
from orchestration.config.values import is_uri
from orchestration.errors import InputError, SettingError, suggest

Overrides = Sequence[str] | Mapping[str, Any]


class Origin(NamedTuple):
    label: str  # "pulsars.yaml, line 7"
    folder: Path  # what a relative path is relative to


@dataclass(frozen=True)
class Document:
    values: dict[str, Any]
    origins: dict[str, Origin]  # by dotted key; "" is the whole file
    overridden: tuple[str, ...] = ()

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


def read_document(experiment: str | os.PathLike[str], overrides: Overrides = ()) -> Document:
    path = _find(os.fspath(experiment))
    values, lines = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: should hold keys such as 'trainable:'. `orchestrate init` writes a starter.")
    folder, values = path.absolute().parent, credentials.restored(values)
    origins = {key: Origin(f"{path}, line {line}", folder) for key, line in lines.items()}
    document = Document(
        values | ({} if values.get("name") is not None else {"name": path.stem}),
        {**origins, "": Origin(str(path), folder)},
    )
    changes = parse_overrides(overrides)
    credentials.remember([values, changes])
    if "objective.metric" in changes:  # the file's direction was another metric's
        changes = {"objective.mode": None} | changes
    for key, value in changes.items():
        document = document.with_value(key, value, Origin(f"the override of {key}", Path.cwd()))
    given = keys.flatten(changes)  # a key inside a section counts too, unless an override searches it
    inner = [key for key in given if not any(keys.is_within(override, f"search.space.{key}") for override in given)]
    return replace(document, overridden=(*changes, *inner))


def _find(experiment: str) -> Path:
    path = Path(experiment).expanduser()
    if path.is_file():
        return path
    shipped = shipped_files()
    if (name := experiment.removesuffix(".yaml")) in shipped:
        return shipped[name]
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    hint = suggest(experiment, [*nearby, *shipped])
    raise InputError(f"{experiment}: no such experiment file or shipped example. {hint}")


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {key: _plain(value) for key, value in overrides.items()}
    parsed: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"'{override}' is not an override. Write KEY=VALUE, such as optimizer.lr=1e-3.")
        keeps_its_hash = "#" in text and not text.lstrip().startswith(tuple("[{\"'"))  # as in tags.note="run #2"
        parsed.pop(key.strip(), None)  # so that it comes after an override of its whole section
        parsed[key.strip()] = text.strip() if keeps_its_hash else yaml_text.parse(text, f"the override of {key}")[0]
    return parsed


def _plain(value: Any) -> Any:
    """A Python caller's value as YAML would have given it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
