import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor, nn

from orchestration import (
    Figure,
    Graph,
    Output,
    SettingError,
    Splits,
    Trainable,
    class_columns,
    confusion_matrix,
    digest,
)
from orchestration.training.model.modes import evaluating
from trainables.common.by_name import Weights, moved_by_name
from trainables.graphs import datasets, sampling, serving
from trainables.graphs.blocks import LargeGraph
from trainables.graphs.collection import Collection, from_arrays
from trainables.graphs.encoding import Info, feature_names
from trainables.graphs.losses import Loss, inconsistency
from trainables.graphs.neighbourhoods import AllNeighbours, Memo, SampledTrees
from trainables.graphs.networks import build_network
from trainables.graphs.reading import read_graphs
from trainables.graphs.settings import FileSettings, GraphSettings, NetworkSettings
from trainables.graphs.structure import Batch, Compressed, WholeGraph, structure_of


class Graphs(Trainable):
    Data: ClassVar[type[GraphSettings]] = FileSettings
    Model = NetworkSettings

    @classmethod
    def defaults(cls, data: GraphSettings, model: NetworkSettings) -> Mapping[str, Any]:
        return {"data.sample_neighbours": True} if model.neighbours else {}

    def graphs(self, settings: Any) -> Any:
        """Override this for graphs from code: a list of dicts, or of PyTorch Geometric's `Data`."""
        return read_graphs(settings)

    def data(self, settings: GraphSettings) -> Splits:
        given = self.graphs(settings)
        found = given if isinstance(given, Collection) else from_arrays(given, f"{type(self).__name__}.graphs()")
        splits, graphs = datasets.make_splits(found, settings, self.fitted, self.inherited)
        self.ids = found.names
        if found.level == "graph":
            return splits
        # It stays out of the batches, so that fused trials share it even if their batches differ.
        self.whole = (LargeGraph if "is_sampled" in splits.info else WholeGraph)(graphs)
        if found is given:
            return splits
        parts = (hashlib.sha256(part.contiguous().numpy()).hexdigest() for part in graphs.values())
        return replace(splits, contents=digest(list(parts)))

    def default_batch_size(self, data: Splits) -> int | None:
        return sampling.batch_size(data.info["features"]) if "is_sampled" in data.info else None

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.settings, self.level, self.labels = settings, data.info["level"], data.info.get("labels")
        self.criterion = Loss(settings.loss, data.info, data.loss_weights)
        if "is_sampled" in data.info:
            self.neighbours, self.memo = settings.neighbours_by_hop(), Memo()
        if settings.consistency and (self.level == "graph" or not self.labels or "is_sampled" in data.info):
            raise SettingError("model.consistency", "is for classes of nodes, without sampled neighbours.")
        return build_network(settings, data.info)

    def adapt(self, weights: Weights, model: nn.Module, old: Info, new: Info) -> Weights:
        if "node_features" not in old:  # another trainable's
            return weights
        wider = functools.partial(build_network, self.settings, new | {"features": new["features"] + 1})
        weights = moved_by_name(weights, model, wider, *feature_names(old, new))
        if not (classes := new.get("classes")) or len(classes) != len(old.get("classes", ())):
            return weights
        wider = functools.partial(build_network, self.settings, new | {"classes": [*classes, ""]})
        return moved_by_name(weights, model, wider, old["classes"], classes)

    def collate(self, samples: list[Any]) -> Batch:
        return datasets.collate(samples)

    def scores(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.level == "graph":
            return model(structure_of(batch))
        whole, rows = batch.get("whole") or self.whole, batch["rows"]
        if isinstance(whole, WholeGraph):
            return model(Compressed(whole), rows)
        if "seeds" not in batch:
            return model(AllNeighbours(whole, rows), rows)
        if model.training:
            return model(SampledTrees(whole, rows, batch["seeds"], self.neighbours), rows)
        return model(AllNeighbours(whole, rows, self.memo), rows)  # the training split is scored in batches

    def loss(self, model: nn.Module, batch: Batch) -> Output:
        if model.training and self.settings.consistency:
            return self._loss_with_consistency(model, batch)
        scores = self.scores(model, batch)
        loss, weight = self.criterion(scores, batch["target"])
        return Output(loss, scores, batch["target"], weight)

    def _loss_with_consistency(self, model: nn.Module, batch: Batch) -> Output:
        everyone = {"rows": torch.arange(len(self.ids), device=batch["rows"].device)}
        with evaluating(model):
            without_dropout = self.criterion.prediction(self.scores(model, everyone))
        all_scores = self.scores(model, everyone)
        scores = all_scores.index_select(0, batch["rows"])
        loss, weight = self.criterion(scores, batch["target"])
        penalty = inconsistency(self.criterion.prediction(all_scores), without_dropout)
        return Output(loss + self.settings.consistency * penalty, scores, batch["target"], weight)

    def evaluate(self, model: nn.Module, batch: Batch) -> Output:
        output = self.loss(model, batch)
        prediction, target = self.criterion.prediction(output.prediction), output.target
        if not self.labels:  # sums of squares lose their digits far from zero
            prediction, target = prediction - self.criterion.mean, target - self.criterion.mean
        return output._replace(prediction=prediction, target=target)

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        from trainables.graphs.metrics import metrics_for

        return metrics_for(data.info)

    def figures(self, model: nn.Module, data: Splits, batches: Iterable[Batch]) -> list[Figure]:
        if not self.labels:
            return []
        predicted, true = zip(*((self.scores(model, one).argmax(1), one["target"]) for one in batches), strict=True)
        return confusion_matrix(torch.cat(predicted), torch.cat(true), data.info["classes"])

    def predict(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        prediction = self.criterion.prediction(self.scores(model, batch))
        ids = batch["ids"] if "ids" in batch else self.ids.take(batch["rows"].cpu().numpy())
        return {"id": ids} | (class_columns(prediction, self.labels) if self.labels else {"prediction": prediction})

    def read(self, location: str, settings: GraphSettings, info: Info, labelled: bool) -> Any:
        changed = dict(settings) | info["reader"] | {"path": location, "train": None}
        if location != getattr(settings, "path", None):  # other graphs have edges and labels of their own
            changed |= {"edges": None} | ({} if info["nodes"] else {"labels": None})
        known = {name: value for name, value in changed.items() if name in FileSettings.model_fields}
        found = read_graphs(FileSettings.model_construct(**known), labelled, info["level"])
        return datasets.encode_new(found, info, labelled)

    def schema(self, info: Info, labelled: bool) -> pa.Schema:
        return serving.request_schema(info)

    def encode(self, table: pa.Table, info: Info, labelled: bool) -> Any:
        return datasets.encode_new(serving.from_request(table, info), info, labelled)

    def graph(self, model: nn.Module, info: Info) -> Graph:
        return serving.onnx_graph(model, self.criterion, info)
