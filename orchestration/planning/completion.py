"""Settings that a file leaves open: the trainable's own defaults, and the commit of each model from the Hub."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from orchestration.config import keys
from orchestration.config.experiment import Experiment
from orchestration.config.validation import typed_experiment
from orchestration.training.trainable import Trainable

Pin = Callable[[str, str | None], str | None]  # from a model's name and revision to its commit


def completed(
    values: dict[str, Any], experiment: Experiment, trainable: type[Trainable], pin: Pin
) -> tuple[dict[str, Any], Experiment, dict[str, Any]]:
    """The settings, plain and typed, and what was filled in."""
    defaults = trainable.defaults(experiment.data, experiment.model)
    filled = {key: value for key, value in defaults.items() if value is not None and keys.value_at(values, key) is None}
    if filled:
        experiment = typed_experiment(values := keys.with_values(values, filled), trainable)
    commits = {key: commit for key, name, revision in hub_models(experiment) if (commit := pin(name, revision))}
    if commits:
        experiment = typed_experiment(values := keys.with_values(values, commits), trainable)
    return values, experiment, filled | commits


def hub_models(experiment: Experiment) -> Iterator[tuple[str, str, str | None]]:
    """For each model that the settings name: the key of its revision, its name, and that revision."""
    sections = {"model": experiment.model, "data": experiment.data}
    for prefix, section in (sections | {f"sources.{name}": one for name, one in experiment.sources.items()}).items():
        for key, name in section.hub_models().items():
            yield f"{prefix}.{key}", name, getattr(section, key)


def left_open[Section: BaseModel](section: Section, dotted_keys: Iterable[str]) -> Section:
    """With null at these keys, which stands for the default."""
    for key in dotted_keys:
        name, _, rest = key.partition(".")
        part = section[name] if isinstance(section, dict) else getattr(section, name)
        change = {name: left_open(part, [rest]) if rest else None}
        section = section | change if isinstance(section, dict) else section.model_copy(update=change)
    return section
