"""A trainable with its data, loaded once in a process and shared by the trials that it runs."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from orchestration.config.experiment import Experiment
from orchestration.config.source import Source, resolve
from orchestration.config.validation import typed_experiment
from orchestration.config.values import DataSettings, Settings
from orchestration.data.batches import Fetcher
from orchestration.data.datasets import Columns, Splits, as_splits
from orchestration.data.order import derive_seed
from orchestration.data.randomness import seed_all
from orchestration.errors import SettingError
from orchestration.training import checkpoints
from orchestration.training.trainable import Trainable, overrides

_DEVICE_SHARE_FOR_DATA = 0.05


@dataclass(frozen=True)
class Job:
    """What a worker needs to know about the whole experiment."""

    source: Source
    folder: str
    data_fingerprint: str
    data_is_repeatable: bool  # if not, it has state of its own, and each trial needs it afresh
    step_limit: int | None = None  # for --debug
    profile: bool = False


def import_trainable(source: Source, reference: str) -> type[Trainable]:
    source.activate()
    seed_all(0)  # a module may draw random constants as it is imported
    found = resolve("trainable", reference)
    if not (isinstance(found, type) and issubclass(found, Trainable)):
        raise SettingError("trainable", f"{reference} should be a subclass of orchestration.Trainable.")
    if missing := sorted(found.__abstractmethods__):
        raise SettingError("trainable", f"{found.__name__} has to define {' and '.join(missing)}.")
    for name, base in (("Data", DataSettings), ("Model", Settings)):
        if not issubclass(getattr(found, name), base):
            raise SettingError("trainable", f"{found.__name__}.{name} should subclass orchestration.{base.__name__}.")
    return found


class Workload:
    def __init__(self, trainable: type[Trainable], settings: DataSettings) -> None:
        seed_all(derive_seed("data", settings.split_seed))
        self.settings = settings
        self._prototype = trainable()
        before = dict(vars(self._prototype))
        self.splits: Splits = as_splits(self._prototype.data(settings), settings)
        checkpoints.require_loadable(self.splits.info, "Splits.info")
        self._made_by_data = [v for name, v in vars(self._prototype).items() if v is not before.get(name)]
        self._fetchers: dict[tuple[str, torch.device], Fetcher] = {}

    @property
    def nbytes(self) -> float:
        """Infinite unless all of the data is whole columns in memory."""
        return sum(rows.nbytes if isinstance(rows, Columns) else math.inf for rows in self.splits.present().values())

    def fetcher(self, split: str, device: torch.device) -> Fetcher:
        if (split, device) not in self._fetchers:
            dataset = getattr(self.splits, split)
            collate = self._prototype.collate if overrides(self._prototype, "collate") else None
            self._fetchers[split, device] = Fetcher(dataset if collate else _near(dataset, device), collate)
        return self._fetchers[split, device]

    def new_trainable(self) -> Trainable:
        """A trainable as it was after `data()`. Only what `data()` set on it is shared with other trials."""
        return copy.deepcopy(self._prototype, {id(shared): shared for shared in self._made_by_data})


class Workloads:
    """Keeps the most recently used data."""

    def __init__(self, job: Job, preloaded: Callable[[], Workload | None]) -> None:
        self.job = job
        self.preloaded = preloaded  # what the driver has read; it can be asked for only after the code's import
        self.latest: Workload | None = None
        self._import = functools.cache(functools.partial(import_trainable, job.source))

    def typed(self, settings: dict[str, Any]) -> Experiment:
        return typed_experiment(settings, self._import(settings["trainable"]))

    def prepare(self, settings: dict[str, Any]) -> tuple[Experiment, Workload]:
        experiment, trainable = self.typed(settings), self._import(settings["trainable"])
        self.latest = self.latest or self.preloaded()
        if not (self.latest and self.latest.settings == experiment.data and self.job.data_is_repeatable):
            self.latest = None  # free the old data first
            self.latest = Workload(trainable, experiment.data)
        return experiment, self.latest


def _near(dataset: Any, device: torch.device) -> Any:
    """Small data lives on the GPU."""
    if device.type != "cuda" or not isinstance(dataset, Columns):
        return dataset
    is_small = dataset.nbytes < _DEVICE_SHARE_FOR_DATA * torch.cuda.mem_get_info(device)[0]
    return dataset.to(device) if is_small and all(map(torch.is_tensor, dataset.columns)) else dataset
