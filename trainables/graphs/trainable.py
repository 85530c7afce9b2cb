import functools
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
    Splits,
    Trainable,
    class_columns,
    confusion_matrix,
    digest,
)
from trainables.common.by_name import Weights, moved_by_name
from trainables.graphs import datasets, serving
from trainables.graphs.collection import Collection, from_arrays
from trainables.graphs.encoding import Info, feature_names
from trainables.graphs.losses import Loss
from trainables.graphs.networks import build_network
from trainables.graphs.reading import read_graphs
from trainables.graphs.settings import FileSettings, GraphSettings, NetworkSettings
from trainables.graphs.structure import Batch, Compressed, WholeGraph, structure_of


class Graphs(Trainable):
    Data: ClassVar[type[GraphSettings]] = FileSettings
    Model = NetworkSettings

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
        self.whole = WholeGraph(graphs)
        if found is given:
            return splits
        return replace(splits, contents=digest([digest(part.numpy().tobytes()) for part in graphs.values()]))

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.settings, self.level, self.labels = settings, data.info["level"], data.info.get("labels")
        self.criterion = Loss(settings.loss, data.info, data.loss_weights)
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

    def collate(self, samples: list[Batch]) -> Batch:
        return datasets.collate(samples)

    def scores(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.level == "graph":
            return model(structure_of(batch))
        return model(Compressed(batch.get("whole") or self.whole), batch["rows"])

    def loss(self, model: nn.Module, batch: Batch) -> Output:
        scores = self.scores(model, batch)
        loss, weight = self.criterion(scores, batch["target"])
        return Output(loss, scores, batch["target"], weight)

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
