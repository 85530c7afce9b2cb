"""All that the search is given."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from orchestration.config.experiment import Experiment
from orchestration.config.space import Space
from orchestration.trial.runner import RunnerPlan


@dataclass(frozen=True)
class SearchPlan:
    experiment: Experiment
    runner: RunnerPlan
    importable: Mapping[str, str] = field(default_factory=dict)  # the module path of each class that the file names
    callbacks: Sequence[Any] = ()  # instances of `ray.tune.Callback`
    pip: Sequence[str] = ()  # for the workers to install
    blame: Callable[[], AbstractContextManager[Any]] = nullcontext  # adds the file and line to a `SettingError`
    own_values: dict[str, Any] = field(default_factory=dict)  # the point in the space that the file itself sets

    @property
    def space(self) -> Space:
        return self.experiment.search.space if self.experiment.search else {}
