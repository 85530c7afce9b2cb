"""A trainable with its data, loaded once in a process and shared by the trials that it runs."""

import copy
import functools
import math
import os
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from orchestration import credentials, devices, lazy_imports, torchscript
from orchestration.config.curriculum import PLAIN
from orchestration.config.experiment import Experiment
from orchestration.config.source import Source, resolve
from orchestration.config.values import DataSettings, Fold, Settings
from orchestration.data import rules
from orchestration.data.batches import Fetcher
from orchestration.data.columns import Columns
from orchestration.data.datasets import Splits, Tasks, as_splits, shuffler_of
from orchestration.data.fingerprints import digest
from orchestration.data.imbalance import ClassWeights
from orchestration.data.layout import Layout, layout_of
from orchestration.data.mixtures import joined
from orchestration.data.order import Chances, Draw, derive_seed
from orchestration.data.overlap import Keys, input_keys, keys_of
from orchestration.data.randomness import seed_all
from orchestration.data.samples import sampled_rows
from orchestration.data.seen_rows import SEEN_ROWS_FOLDER, SeenRows
from orchestration.data.splits import SplitRows, avoiding, refitting, watching_splits
from orchestration.data.streams.sequential import Sequential
from orchestration.data.streams.stream import Cuts, keeping_cuts
from orchestration.errors import InputError, SettingError
from orchestration.training.checkpointing import checkpoints
from orchestration.training.multitask.splits import split_alike
from orchestration.training.trainable import Trainable, overrides

_DEVICE_SHARE_FOR_DATA = 0.05


@dataclass(frozen=True)
class Job:
    """What a worker needs to know about the whole experiment."""

    source: Source
    folder: str
    data_fingerprint: str
    data_is_repeatable: bool  # if not, it has state of its own, and each trial needs it afresh
    files: dict[str, str] = field(default_factory=dict)  # the fingerprint of each that the settings name
    samples: dict[str, str | None] = field(default_factory=dict)  # a digest of some items, by source
    step_limit: int | None = None  # for --debug
    profile: bool = False
    needs_dry_run: bool = False  # on a worker, since the model is too large for the driver
    data_rules: int = rules.LATEST
    working_folder: str = field(default_factory=os.getcwd)  # the command's, for relative paths in the user's code


class Inheritance(NamedTuple):
    """What the model that a run starts from means for its data."""

    info: dict[str, Any] | None
    seen_rows: SeenRows


def import_code(source: Source, reference: str) -> Any:
    source.activate()
    torchscript.restore_class_decorators()
    lazy_imports.defer_slow_imports_in_torchmetrics()
    seed_all(0)  # a module may draw random constants as it is imported
    return resolve("trainable", reference)


def import_trainable(source: Source, reference: str) -> type[Trainable]:
    found = import_code(source, reference)
    if not (isinstance(found, type) and issubclass(found, Trainable)):
        raise SettingError("trainable", f"{reference} should be a subclass of orchestration.Trainable, or a function.")
    if missing := sorted(found.__abstractmethods__):
        raise SettingError("trainable", f"{found.__name__} has to define {' and '.join(missing)}.")
    for name, base in (("Data", DataSettings), ("Model", Settings)):
        if not issubclass(getattr(found, name), base):
            raise SettingError("trainable", f"{found.__name__}.{name} should subclass orchestration.{base.__name__}.")
    return found


class Workload:
    def __init__(
        self,
        trainable: type[Trainable],
        settings: DataSettings,
        after: Workload | None = None,
        inheritance: Inheritance | None = None,
        imposed: SplitRows | None = None,
        is_for_refit: bool = False,
    ) -> None:
        seed_all(derive_seed("data", settings.split_seed))
        self.settings, self.is_for_refit = settings, is_for_refit
        self.follows: list[DataSettings] = []  # the sources before it, which decide its preprocessing and its splits
        self._prototype = trainable()
        inherited, seen = inheritance or (None, SeenRows())
        self.seen_rows: SeenRows = after.seen_rows if after else seen
        self._prototype.fitted, self._prototype.inherited = after.splits.info if after else None, inherited
        before = dict(vars(self._prototype))
        with (
            avoiding(self.seen_rows),
            refitting.set(is_for_refit),
            watching_splits(imposed) as populations,
            keeping_cuts(after.cuts if after else {}) as cuts,
        ):
            self.cuts: Cuts = cuts
            returned = self._prototype.data(settings)
            each = dict(returned.tasks) if isinstance(returned, Tasks) else {"": returned}
            if not each or not all(isinstance(name, str) for name in each):
                raise InputError("Tasks should have at least one task, and text for their names.")
            for data in each.values():
                _require_folds_followed(data, settings, has_split=bool(populations))
            # Tasks that are split one by one have no rows in common to record.
            is_one_split = len(populations) == 1 or not isinstance(returned, Tasks)
            if isinstance(returned, Tasks):
                splits, by_task = split_alike(each, settings)
            else:
                splits, by_task = {"": as_splits(returned, settings)}, []
        self.populations = [*populations, *by_task]
        self.population = next(iter(populations), None) if is_one_split else None
        self._made_by_data = [v for name, v in vars(self._prototype).items() if v is not before.get(name)]
        self.sources: dict[str, Workload] = {}  # a curriculum's, or the tasks
        self.parts: dict[tuple[str, int | None], Workload] = {}  # what is trained on, by source and sequence length
        self._fetchers: dict[tuple[str, torch.device], Fetcher]
        self.tasks: dict[str, Workload] = {}
        if not isinstance(returned, Tasks):
            self._take(splits[""])
            return
        tasks = {name: copy.copy(self)._take(task_splits) for name, task_splits in splits.items()}
        contents = "".join(dict.fromkeys(task_splits.contents for task_splits in splits.values()))
        first = next(iter(splits.values()))
        self._take(Splits(first.train, first.val, first.test, returned.info, contents=contents and digest(contents)))
        self.sources = self.tasks = tasks
        self.parts, self._fetchers = {(name, None): task for name, task in tasks.items()}, {}

    def _take(self, splits: Splits) -> Workload:
        self.splits, labels, weights = splits, splits.labels, splits.class_weights
        self.class_weights = weights and weights.as_lists()
        balances = self.settings.balanced_sampling and weights and labels is not None
        self.shuffler = Chances(weights.penalty[labels]) if balances and weights else shuffler_of(splits.train)
        checkpoints.require_loadable(splits.info, "Splits.info")
        self._fetchers = {}
        if self.iterables:
            _ = self.layout  # later on, it would send them back to their start
        return self

    def facts(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data, to rebuild the model without it."""
        facts: dict[str, Any] = {
            "info": credentials.redacted_facts(self.splits.info),
            "layout": self.layout,
            "class_weights": self.class_weights,
        }
        facts |= {"weighted_loss": self.splits.loss_weights is not None}
        return facts | ({"tasks": {name: task.facts() for name, task in self.tasks.items()}} if self.tasks else {})

    @property
    def seen_rows_file(self) -> str:
        """Where a folder keeps the rows that models on this data have met."""
        settings = [source.settings.dump() for source in (self, *self.sources.values())]
        name = digest(credentials.scrubbed(settings))[:16] + ("-refit" if self.is_for_refit else "")
        return f"{SEEN_ROWS_FOLDER}/{name}.parquet"

    def with_sources(self, sources: dict[str, Workload], parts: dict[tuple[str, int | None], Workload]) -> Workload:
        _ = self.layout
        whole = copy.copy(self)
        whole.sources, whole.parts, whole._fetchers = sources, parts, {}
        trained = [sources[name].splits.class_weights for name in dict(parts.keys())]
        if self.splits.loss_weights is not None and trained:
            pooled = ClassWeights.pooled(list(filter(None, trained)))
            whole.splits = replace(self.splits, class_weights=pooled, loss_weights=pooled.penalty.float())
            whole.class_weights = pooled.as_lists()
        whole.populations = [
            population for source in dict.fromkeys([self, *sources.values()]) for population in source.populations
        ]
        return whole

    def sources_with(self, split: str) -> dict[str, Workload]:
        every = self.sources or {"": self}
        return {name: source for name, source in every.items() if getattr(source.splits, split) is not None}

    def overrides(self, method: str) -> bool:
        return overrides(self._prototype, method)

    @property
    def acts(self) -> bool:
        return self.overrides("act")

    @property
    def iterables(self) -> dict[str, Sequential]:
        parts = {f"{name} {length}": part for (name, length), part in self.parts.items()} or {f"{PLAIN} None": self}
        return {name: part.splits.train for name, part in parts.items() if isinstance(part.splits.train, Sequential)}

    def default_training(self, experiment: Experiment) -> dict[str, Any]:
        size = self._prototype.default_batch_size(self.splits)
        return ({"trainer.batch_size": size} if size else {}) | dict(
            self._prototype.default_training(self.splits, experiment)
        )

    def warnings(self) -> list[str]:
        every = self.sources or {"": self}
        return list(dict.fromkeys(line for one in every.values() for line in self._prototype.warnings(one.splits)))

    @property
    def nbytes(self) -> float:
        """Infinite unless all of the data is whole columns in memory."""
        if self.sources:
            return math.inf
        return sum(rows.nbytes if isinstance(rows, Columns) else math.inf for rows in self.splits.present().values())

    @functools.cached_property
    def layout(self) -> Layout | None:
        if self.tasks:
            return next(iter(self.tasks.values())).layout
        splits = self.splits
        fetcher = self.fetcher("train" if splits.val is None else "val", torch.device("cpu"))
        # Only collate() can join samples of different lengths.
        rows = sampled_rows(fetcher.dataset, len(fetcher.dataset)) if fetcher.collate else torch.zeros(1).long()
        return layout_of(map(fetcher.fetch, Draw(rows, 0).pieces(len(rows))))

    @functools.cached_property
    def row_keys(self) -> Keys:
        return keys_of(self.splits, self.population)

    @functools.cached_property
    def input_keys(self) -> Keys:
        return input_keys(self.splits)

    def fetcher(self, split: str, device: torch.device) -> Fetcher:
        if (split, device) not in self._fetchers:
            dataset = getattr(self.splits, split)
            if split == "train" and self.parts:
                dataset = joined([part.splits.train for part in self.parts.values()])
            collate = self._prototype.collate if overrides(self._prototype, "collate") else None
            self._fetchers[split, device] = Fetcher(dataset if collate else _near(dataset, device), collate)
        return self._fetchers[split, device]

    def require_same_collate(self, trainable: Trainable) -> None:
        """All trials get their batches from one `collate`, which doesn't see what a trial's `model()` sets."""
        for name in getattr(getattr(trainable.collate, "__code__", None), "co_names", ()):
            value = vars(trainable).get(name)
            if isinstance(value, int | float | str) and value != getattr(self._prototype, name, value):
                fix = "Make it a key of data:, and set it in data()."
                raise InputError(f"collate() reads self.{name}, which model() changes for one trial only. {fix}")

    def new_trainable(self) -> Trainable:
        """A trainable as it was after `data()`. Trials share what `data()` set on it, but for weights."""
        shared = [part for part in self._made_by_data if not (isinstance(part, nn.Module) and list(part.parameters()))]
        return copy.deepcopy(self._prototype, {id(part): part for part in shared})


def _require_folds_followed(returned: Any, settings: DataSettings, has_split: bool) -> None:
    for name in ("val", "test") if isinstance(returned, Splits) and not has_split else ():
        if isinstance(getattr(settings, name), Fold) and getattr(returned, name) is not None:
            fix = f"Return no {name} data, or choose its rows with orchestration.split_rows."
            raise SettingError("replicates", f"asks for folds, but the trainable's {name} data is fixed. {fix}")


def _near(dataset: Any, device: torch.device) -> Any:
    """Small data lives on the GPU."""
    if device == devices.CPU or not isinstance(dataset, Columns):
        return dataset
    is_small = dataset.nbytes < _DEVICE_SHARE_FOR_DATA * devices.free_memory(device)
    return dataset.to(device) if is_small and all(map(torch.is_tensor, dataset.columns)) else dataset
