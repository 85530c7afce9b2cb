"""Raw values to typed settings, with errors in a researcher's words."""

import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails

from orchestration import credentials
from orchestration.config import keys
from orchestration.config.curriculum import all_sources
from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.config.values import DataSettings, Location, Settings
from orchestration.errors import SettingError, suggest

# What other tools call our keys.
OTHER_NAMES = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "max_epochs": "trainer.epochs",
    "max_steps": "trainer.steps",
    "accumulate": "trainer.micro_batches",
    "accumulate_grad_batches": "trainer.micro_batches",
    "gradient_accumulation_steps": "trainer.micro_batches",
    "early_stopping": "trainer.patience",
    "points_to_evaluate": "search.start",
    "stratified": "replicates.folds",
    "num_samples": "search.trials",
}


class Schemas(Protocol):
    """The part of a trainable that types its two sections."""

    @property
    def Data(self) -> type[DataSettings]: ...
    @property
    def Model(self) -> type[Settings]: ...


def validate[SettingsT: BaseModel](schema: type[SettingsT], values: Any, prefix: str = "") -> SettingsT:
    """Raises a group with a SettingError for each wrong key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            path = _written_path(detail, values)
            key = ".".join(filter(None, [prefix, *path]))
            problems.setdefault(key, []).append(_problem(detail, schema, path))
        found = [SettingError(key, " Or: ".join(dict.fromkeys(texts))) for key, texts in problems.items()]
        raise ExceptionGroup("invalid settings", found) from None


def typed_experiment(values: dict[str, Any], trainable: Schemas) -> Experiment:
    credentials.remember(values)
    experiment = validate(Experiment, values)
    sources = {}
    for name, changes in all_sources(experiment.sources, experiment.curriculum).items():
        try:
            sources[name] = validate(trainable.Data, experiment.data | changes, "data")
        except* SettingError as group:
            raise ExceptionGroup(
                "invalid source", [_blamed_on(name, changes, error) for error in group.exceptions]
            ) from None
    for index, stage in enumerate(experiment.curriculum):
        if stage.sequence_length and "sequence_length" not in trainable.Data.model_fields:
            raise SettingError(f"curriculum.{index}.sequence_length", "needs a trainable with data.sequence_length.")
    if experiment.curriculum and experiment.trainer.epochs:
        raise SettingError("trainer.epochs", "can't go with a curriculum, whose stages set the length. Set it to null.")
    sections = {
        "data": next(iter(sources.values()), None) or validate(trainable.Data, experiment.data, "data"),
        "model": validate(trainable.Model, experiment.model, "model"),
    }
    credentials.remember({"secret": list(_declared_secrets([sections, sources]))})
    return experiment.model_copy(update=sections | {"sources": sources})


def _declared_secrets(value: Any) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel | dict | list):
        for part in value if isinstance(value, list) else dict(value).values():
            yield from _declared_secrets(part)


def _blamed_on(source: str, changes: Any, error: Any) -> SettingError:
    key = error.key.removeprefix("data.")
    return SettingError(f"sources.{source}.{key}", error.problem) if key.partition(".")[0] in changes else error


def locations(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The dotted key and text of each path and URI in typed settings."""
    if isinstance(value, Path | Location):
        yield key, str(value)
    elif isinstance(value, BaseModel | dict | list | tuple):
        parts = enumerate(value) if isinstance(value, list | tuple) else dict(value).items()
        for name, part in parts:
            yield from locations(part, f"{key}.{name}" if key else str(name))


def _as_written(experiment: Experiment, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The key at which a source's path was written: in the source itself, or in the `data` section."""
    for key, location in locations(experiment):
        section, _, rest = key.partition(".")
        if section == "sources":
            name, _, rest = rest.partition(".")
            is_own = rest.partition(".")[0] in ((values.get("sources") or {}).get(name) or {})
            yield key if is_own else f"data.{rest}", location
        elif section != "data" or not experiment.sources:
            yield key, location


def with_absolute_locations(document: Document, trainable: Schemas) -> tuple[dict[str, Any], Experiment]:
    """The document's values with every path made absolute: plain, and typed."""
    experiment = typed_experiment(document.values, trainable)
    written = {key: document.absolute(key, location) for key, location in _as_written(experiment, document.values)}
    # A default list of paths has to exist before one of its items can be set.
    lists = {key.rpartition(".")[0] for key in written if key.rpartition(".")[2].isdigit()}
    whole_lists = (
        {key: value for key, value in keys.flatten(experiment.dump()).items() if key in lists} if lists else {}
    )
    values = keys.with_values(document.values, whole_lists | written)
    return values, typed_experiment(values, trainable)


def dotted_keys(schema: type[BaseModel], sections: tuple[str, ...] | None = None) -> list[str]:
    found = []
    for name, field in schema.model_fields.items():
        if sections is None or name in sections:
            inner = _settings_in(field.annotation)
            found += [name, *(f"{name}.{key}" for key in (inner.model_fields if inner else ()))]
    return found


def _written_path(detail: ErrorDetails, values: Any) -> list[str]:
    """The error's place, without the labels that pydantic adds for the sides of a union."""
    path = []
    for index, part in enumerate(detail["loc"]):
        is_missing_key = detail["type"] == "missing" and index == len(detail["loc"]) - 1
        if (isinstance(values, dict) and part in values) or (
            isinstance(values, list) and isinstance(part, int) and part < len(values)
        ):
            values = values[part]  # type: ignore[index]
            path.append(str(part))
        elif is_missing_key and isinstance(part, str):
            path.append(part)
    return path


def _problem(detail: ErrorDetails, schema: type[BaseModel], path: list[str]) -> str:
    if detail["type"] == "missing":
        return "is missing, and has no default." if isinstance(detail["loc"][-1], str) else "is too short."
    if detail["type"] == "extra_forbidden":
        return f"is not a known key. {_nearest_key(schema, path)}"
    if detail["type"] == "value_error":
        return f"{detail['ctx']['error']}."
    message = "should be a section of keys" if detail["type"] == "model_type" else detail["msg"]
    return f"{message.removeprefix('Input ')}, but is {credentials.redacted(repr(detail['input'])):.80}."


def _nearest_key(schema: type[BaseModel], path: list[str]) -> str:
    for part in path[:-1]:
        if (field := schema.model_fields.get(part)) and (inner := _settings_in(field.annotation)):
            schema = inner
    if path[-1].isdigit():
        return "Write a number with a decimal point, and not a comma."
    if re.search("[:=]", path[-1]):
        return "Write a key, a colon and a space, and then its value."
    if "." in path[-1]:
        return "In a file, nest it: 'a: {b: 1}' in place of 'a.b: 1'."
    siblings = [field.alias or name for name, field in schema.model_fields.items()]
    declare = "Declare this section's keys in the trainable's Model or Data class."
    return elsewhere(path[-1]) or suggest(path[-1], siblings) or declare


def elsewhere(name: str) -> str:
    """The right place for a key that was put in the wrong section, or given another tool's name."""
    homes = [key for key in dotted_keys(Experiment) if key.rpartition(".")[2] == name]
    home = OTHER_NAMES.get(name) or (homes[0] if len(homes) == 1 else None)
    return f"Did you mean '{home}'?" if home else ""


def _settings_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_settings_in, typing.get_args(annotation))), None)
