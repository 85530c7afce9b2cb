from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from orchestration import Graph, InputError, Multitask, Output, Splits, Tasks, Trainable, class_columns, files
from trainables.graphlog.encoding import PADDING, Encoder, parsed
from trainables.graphlog.networks import Probabilities, World, answer, build_parts
from trainables.graphlog.settings import NetworkSettings, WorldSettings
from trainables.graphlog.worlds import load_worlds, read_lines


class GraphLog(Trainable):
    Data = WorldSettings
    Model = NetworkSettings
    val_batch_size = 256
    loss_is_per_sample = True

    def data(self, settings: WorldSettings) -> Tasks:
        return load_worlds(settings, (self.inherited or {}).get("classes", []))

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.labels = data.info["classes"]
        self.seed_of_heads = int(torch.randint(2**31, ()))
        return nn.ModuleDict(build_parts(settings, len(self.labels), per_world=False))

    def head(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # every world starts from the same weights
            torch.default_generator.manual_seed(self.seed_of_heads)
            return World(settings, data, build_parts(settings, len(self.labels), per_world=True))

    def loss(self, model: Any, batch: list[Tensor]) -> Output:
        edges, query, answers = batch
        logits, penalty = answer(model, edges, query), model.head.penalty
        weight = None if penalty is None else penalty[answers].sum()
        return Output(F.cross_entropy(logits, answers, penalty), logits, answers, weight)

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        from trainables.graphlog.metrics import AccuracyBesideMajority

        return {"": AccuracyBesideMajority(data.info["commonest"])}

    def predict(self, model: Multitask, batch: list[Tensor]) -> Mapping[str, Any]:
        return class_columns(answer(model, batch[0], batch[1]).float().softmax(1), self.labels)

    def read(self, location: str, settings: WorldSettings, info: dict[str, Any], labelled: bool) -> TensorDataset:
        if not files.info(location).is_file:
            raise InputError(
                f"{files.without_credentials(location)}: should be one file, such as a world's test.jsonl."
            )
        return Encoder(info["classes"]).questions(read_lines(location), labelled)

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        """A line of a .jsonl file, as text: no column can hold edges, which mix numbers and names."""
        return pa.schema([pa.field("graph", pa.string(), nullable=False)])

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> TensorDataset:
        records = (parsed(f"Row {number}", text) for number, text in enumerate(table["graph"].to_pylist(), 1))
        return Encoder(info["classes"]).questions(records, labelled)

    def graph(self, model: Multitask, info: dict[str, Any]) -> Graph:
        edges = torch.tensor([[[0, 1, 0], [1, 2, 0], [2, 3, 0], [1, 3, 0]], [[0, 1, 0]] + [[PADDING] * 3] * 3])
        inputs = {"edges": edges, "query": torch.tensor([[0, 3], [0, 1]])}
        return Graph(Probabilities(model), inputs, {"edges": {0: "batch", 1: "edge"}, "query": {0: "batch"}})
