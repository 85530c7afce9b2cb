"""A trainable with its data, loaded once in a process and shared by the trials that it runs."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from orchestration.config.experiment import Experiment
from orchestration.config.source import Source, resolve
from orchestration.config.validation import locations, typed_experiment
from orchestration.config.values import DataSettings, Fold, Settings
from orchestration.data import files
from orchestration.data.batches import Fetcher
from orchestration.data.datasets import Columns, Splits, as_splits
from orchestration.data.layout import Layout, layout_of
from orchestration.data.order import Chances, Draw, derive_seed
from orchestration.data.randomness import seed_all
from orchestration.data.splits import watching_splits
from orchestration.errors import ExperimentError, SettingError
from orchestration.training import checkpoints
from orchestration.training.trainable import Trainable, overrides

_DEVICE_SHARE_FOR_DATA = 0.05
_MEMORY_PERCENT_FOR_FOLDS = 50


@dataclass(frozen=True)
class Job:
    """What a worker needs to know about the whole experiment."""

    source: Source
    folder: str
    data_fingerprint: str
    data_is_repeatable: bool  # if not, it has state of its own, and each trial needs it afresh
    step_limit: int | None = None  # for --debug
    profile: bool = False


class DataOutOfSight(ExperimentError):
    pass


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
        with watching_splits() as populations:
            returned = self._prototype.data(settings)
            _require_folds_followed(returned, settings, has_split=bool(populations))
            self.splits: Splits = as_splits(returned, settings)
        self.population = next(iter(populations), None)
        labels, weights = self.splits.labels, self.splits.class_weights
        self.class_weights = weights and weights.as_lists()
        balances = settings.balanced_sampling and weights and labels is not None
        self.chances = Chances(weights.penalty[labels]) if balances and weights else None
        checkpoints.require_loadable(self.splits.info, "Splits.info")
        self._made_by_data = [v for name, v in vars(self._prototype).items() if v is not before.get(name)]
        self._fetchers: dict[tuple[str, torch.device], Fetcher] = {}

    @property
    def nbytes(self) -> float:
        """Infinite unless all of the data is whole columns in memory."""
        return sum(rows.nbytes if isinstance(rows, Columns) else math.inf for rows in self.splits.present().values())

    @functools.cached_property
    def layout(self) -> Layout | None:
        splits = self.splits
        fetcher = self.fetcher("train" if splits.val is None else "val", torch.device("cpu"))
        return layout_of(fetcher.fetch(Draw(torch.zeros(1, dtype=torch.int64), 0)))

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
    """Keeps the most recently used data: every fold of it, while memory is ample."""

    def __init__(self, job: Job, preloaded: Callable[[], Workload | None]) -> None:
        self.job = job
        self.preloaded = preloaded  # what the driver has read; it can be asked for only after the code's import
        self.kept: list[Workload] = []
        self._import = functools.cache(functools.partial(import_trainable, job.source))

    def typed(self, settings: dict[str, Any]) -> Experiment:
        return typed_experiment(settings, self._import(settings["trainable"]))

    def prepare(self, settings: dict[str, Any]) -> tuple[Experiment, Workload]:
        experiment, trainable = self.typed(settings), self._import(settings["trainable"])
        self.kept = self.kept or list(filter(None, [self.preloaded()]))
        for workload in self.kept if self.job.data_is_repeatable else ():
            if workload.settings == experiment.data:
                return experiment, workload
        for key, location in locations(experiment.data, "data"):
            if not files.is_reachable(location):
                fix = "Put the data in a place that every node shares."
                raise DataOutOfSight(f"{key}, {files.without_credentials(location)}, can't be seen from there. {fix}")
        # The old data goes first.
        has_room = self.job.data_is_repeatable and psutil.virtual_memory().percent < _MEMORY_PERCENT_FOR_FOLDS
        self.kept = [old for old in self.kept if has_room and _but_folds(old.settings) == _but_folds(experiment.data)]
        self.kept.append(Workload(trainable, experiment.data))
        return experiment, self.kept[-1]


def _but_folds(settings: DataSettings) -> dict[str, Any]:
    return {name: value for name, value in settings if not isinstance(value, Fold)}


def _require_folds_followed(returned: Any, settings: DataSettings, has_split: bool) -> None:
    for name in ("val", "test") if isinstance(returned, Splits) and not has_split else ():
        if isinstance(getattr(settings, name), Fold) and getattr(returned, name) is not None:
            fix = f"Return no {name} data, or choose its rows with orchestration.split_rows."
            raise SettingError("replicates", f"asks for folds, but the trainable's {name} data is fixed. {fix}")


def _near(dataset: Any, device: torch.device) -> Any:
    """Small data lives on the GPU."""
    if device.type != "cuda" or not isinstance(dataset, Columns):
        return dataset
    is_small = dataset.nbytes < _DEVICE_SHARE_FOR_DATA * torch.cuda.mem_get_info(device)[0]
    return dataset.to(device) if is_small and all(map(torch.is_tensor, dataset.columns)) else dataset
