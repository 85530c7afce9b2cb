"""A trained model, rebuilt from its source and its checkpoint. An exported model loads through this too."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch.utils.data import Dataset

from orchestration import credentials
from orchestration.config.experiment import Trainer
from orchestration.config.source import Source
from orchestration.config.validation import validate
from orchestration.data import layout, randomness
from orchestration.data.batches import Fetcher
from orchestration.data.columns import Columns
from orchestration.data.datasets import Splits, as_dataset
from orchestration.data.imbalance import ClassWeights
from orchestration.data.samples import content_digest
from orchestration.data.transfer import to_device
from orchestration.errors import InputError, describe
from orchestration.ranks import Ranks
from orchestration.training.evaluation.prediction import (
    DefaultPrediction,
    as_table,
    capturing,
    joined_batches,
    predictor,
)
from orchestration.training.evaluation.scoring import batches_of, score
from orchestration.training.loading.workload import Workload, import_trainable
from orchestration.training.model.modes import autocast, evaluating, float32_precision
from orchestration.training.multitask.model import Multitask
from orchestration.training.trainable import File, Trainable, build_model, metrics_on, overrides

# What a checkpoint holds for using the model, as against training it further.
FOR_USE = (
    "model",
    "evaluation_model",
    "extra",
    "acting_at",
    "info",
    "layout",
    "class_weights",
    "weighted_loss",
    "tasks",
    "settings",
)


_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError)


class Collated(Columns):
    """Tensors as `loss` gets them."""


class NeedsData(InputError):
    pass


@dataclass(frozen=True)
class Blueprint:
    source: Source
    state: dict[str, Any]
    with_secrets: dict[str, Any] | None = None  # the state's settings, as the user's code gets them

    @property
    def trainable(self) -> type[Trainable]:
        return import_trainable(self.source, self.state["settings"]["trainable"])


def trained_models(
    blueprint: Blueprint, device: torch.device, workload: Workload | None = None
) -> dict[str, TrainedModel]:
    """A model for each task, around the same shared module. Without tasks there is one, named ""."""
    models: dict[str, TrainedModel] = {}
    for task in blueprint.state.get("tasks", [""]):
        models[task] = TrainedModel(blueprint, device, workload, task, next(iter(models.values()), None))
    return models


def side_by_side(tables: Mapping[str, pa.Table]) -> pa.Table:
    """Each task's columns, under its name."""
    return pa.table(
        {
            (f"{task}_" if len(tables) > 1 else "") + name: table[name]
            for task, table in tables.items()
            for name in table.column_names
        }
    )


class TrainedModel:
    def __init__(
        self,
        blueprint: Blueprint,
        device: torch.device,
        workload: Workload | None,
        task: str,
        sibling: TrainedModel | None,
    ) -> None:
        """Without a workload, the trainable's `data()` isn't called."""
        state, self.ranks, self.has_data = blueprint.state, Ranks(device), workload is not None
        facts = state["tasks"][task] if "tasks" in state else state
        self.task, self.info, self.layout = task, facts["info"], facts["layout"]
        self.trainer = validate(Trainer, state["settings"]["trainer"])
        self.autocast = autocast(self.trainer.precision, device)
        self.splits = workload.tasks.get(task, workload).splits if workload else _stand_in(facts)
        self.trainable: Trainable = (
            sibling.trainable if sibling else workload.new_trainable() if workload else blueprint.trainable()
        )
        settings = validate(
            self.trainable.Model, credentials.restored(state["settings"], blueprint.with_secrets)["model"], "model"
        )
        try:
            whole = workload.splits if workload else _stand_in(state)
            self.core: torch.nn.Module = (
                sibling.core if sibling else build_model(self.trainable, settings, whole, device)
            )
            trained = self.core
            if not sibling:
                trained.load_state_dict(state["model"])
            if "tasks" in state:
                (head := self.trainable.head(settings, self.splits)).load_state_dict(state["heads"][task])
                (trained := Multitask(trained)).set_task(task, head.to(device))
        except Exception as error:
            raise error if workload else _needs_data(error) from None
        for name, part in self.trainable.state(trained).items():
            part.load_state_dict(state["extra"][name])
        self.module = self.trainable.evaluation_model(trained)
        if "evaluation_model" in state:
            self.module.load_state_dict(state["evaluation_model"])
        if self.has("act"):
            self.trainable.acting_at = state["acting_at"]
        self.module.eval()
        self._predict = predictor(self.trainable, self.module, self.info)

    def has(self, method: str) -> bool:
        return overrides(self.trainable, method)

    def batches(self, dataset: Any, most: int | None = None) -> Iterator[tuple[Any, int]]:
        collates = self.has("collate") and not isinstance(dataset, Collated)
        fetcher = Fetcher(as_dataset("new", dataset), self.trainable.collate if collates else None)
        return batches_of(fetcher, self.trainable, self.trainer, self.ranks, most)

    def score(self, batches: Iterator[tuple[Any, int]]) -> dict[str, float]:
        metrics = metrics_on(self.ranks.device, self.trainable, self.splits)
        return score(self.trainable, self.module, metrics, batches, self.ranks, self.autocast)

    def table(self, dataset: Any, keep: Callable[[File], Any]) -> pa.Table:
        return joined_batches(as_table(self.predict(batch), keep) for batch, _ in self.batches(dataset))

    def predict(self, batch: Any) -> Mapping[str, Any]:
        try:
            with evaluating(self.module), float32_precision(self.trainer.precision), self.autocast():
                return self._predict(batch)
        except AttributeError as error:
            raise error if self.has_data or error.obj is not self.trainable else _needs_data(error) from None

    def predict_repeatably(self, parts: dict[str, torch.Tensor]) -> Mapping[str, Any]:
        """Predicts under a fixed seed, so that the predictions of a model that samples can be compared."""
        with randomness.preserved(self.ranks.device):
            randomness.seed_all(0)
            return self.predict(layout.joined(self.layout, copy.deepcopy(parts)))

    @cached_property
    def inputs(self) -> list[str]:
        """The tensors of a batch that a layer or the prediction depends on. The rest, labels, may be left out."""
        needs = "so for new data it needs read(), or encode() and schema(); and for ONNX, graph()."
        if self.layout is None:
            raise InputError(f"The trainable's batches aren't plain tensors, {needs}")
        parts = to_device(layout.made_up(self.layout, 8), self.ranks.device)
        try:
            usual = self._computed_from(parts)
        except _REFUSALS as error:
            raise InputError(f"The model refuses made-up values, {needs}\n{describe(error)}") from None

        def matters(name: str, fill: Callable[[torch.Tensor], torch.Tensor]) -> bool:
            try:
                return self._computed_from(parts | {name: fill(parts[name])}) != usual
            except _REFUSALS:
                return True

        found = [name for name in parts if matters(name, torch.zeros_like) or matters(name, torch.ones_like)]
        return found or list(parts)[:1]

    def _computed_from(self, parts: dict[str, torch.Tensor]) -> str:
        """A digest of the prediction and the layers' outputs. A class alone may not show a changed input."""
        leaves = (
            module for module in self.module.modules() if list(module.parameters()) and not list(module.children())
        )
        with ExitStack() as stack:
            outputs = [
                stack.enter_context(capturing(leaf)) for leaf in leaves if not isinstance(leaf, torch.jit.ScriptModule)
            ]
            columns = dict(self.predict_repeatably(parts))
        # The default prediction comes with the loss, whose own layers may take the labels.
        has_scores = any(torch.is_tensor(column) and column.is_floating_point() for column in columns.values())
        return content_digest([columns, [] if has_scores and not self.has("predict") else outputs])

    def as_module(self) -> torch.nn.Module:
        """From the input tensors, by name, to the prediction: the trainable's own, if that is all tensors."""
        columns = self.predict(layout.joined(self.layout, layout.made_up(self.layout, 8)))
        is_own = self.has("predict") and all(map(torch.is_tensor, columns.values()))
        prediction = self._predict if is_own else DefaultPrediction(self.trainable, self.module)
        return _FromTensors(self.module, prediction, self.layout)


class _FromTensors(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, prediction: Callable[[Any], Any], shapes: layout.Layout) -> None:
        super().__init__()
        self.model, self.prediction, self.shapes = model, prediction, shapes

    def forward(self, **inputs: torch.Tensor) -> Any:
        return self.prediction(layout.joined(self.shapes, inputs))


class _Shapes(Dataset[Any]):
    """In place of the training data, for a `model()` that takes its sizes from a sample."""

    def __init__(self, shapes: layout.Layout | None) -> None:
        self.shapes = shapes

    def __getitem__(self, row: int) -> Any:
        if self.shapes is None or row:
            raise LookupError("the training data isn't here")
        return layout.arranged(self.shapes, {name: part[0] for name, part in layout.made_up(self.shapes, 1).items()})


def _stand_in(state: dict[str, Any]) -> Splits:
    lists = state["class_weights"]
    weights = lists and ClassWeights(**{name: torch.tensor(lists[name], dtype=torch.float64) for name in lists})
    penalty = weights.penalty.float() if state["weighted_loss"] else None
    return Splits(_Shapes(state["layout"]), info=state["info"], class_weights=weights, loss_weights=penalty)


def _needs_data(error: Exception) -> NeedsData:
    fix = "Have data() put what the model needs in Splits.info, and model() take it from there."
    return NeedsData(f"The model can't be rebuilt without its training data. {fix}\n{describe(error)}")
