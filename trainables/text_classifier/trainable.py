from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import DataSettings, Figure, Graph, Output, Splits, Trainable, class_columns, confusion_matrix
from trainables.common.by_name import Weights, moved_by_name
from trainables.common.pretrained import LORA_RATE, WHOLE_RATE, load_tokenizer
from trainables.text_classifier.data import Row, TextSettings, encode, padded, text_splits
from trainables.text_classifier.networks import EncoderSettings, Probabilities, classifier

Batch = dict[str, Tensor]
_HEAD_RATE = 1e-3


class TextClassifier(Trainable):
    Data: ClassVar[type[DataSettings]] = TextSettings
    Model = EncoderSettings
    loss_is_per_sample = True

    @classmethod
    def defaults(cls, data: Any, model: EncoderSettings) -> Mapping[str, Any]:
        rate = {"optimizer.lr": _HEAD_RATE if model.freeze else LORA_RATE if model.lora else WHOLE_RATE}
        if not isinstance(data, TextSettings) or data.tokenizer not in (None, model.name):
            return rate
        return rate | {"data.tokenizer": str(model.name), "data.tokenizer_revision": model.revision}

    def default_batch_size(self, data: Splits) -> int:
        return 16

    def data(self, settings: Any) -> Splits:
        splits = text_splits(settings, self.fitted)
        self.info = splits.info
        return splits

    def model(self, settings: EncoderSettings, data: Splits) -> nn.Module:
        self.settings, self.info, self.penalty = settings, data.info, _Penalty(data.loss_weights)
        return classifier(settings, data.info)

    def adapt(self, weights: Weights, model: nn.Module, old: dict[str, Any], new: dict[str, Any]) -> Weights:
        wider = lambda: classifier(self.settings, new | {"classes": [*new["classes"], ""]})  # noqa: E731
        return moved_by_name(weights, model, wider, old["classes"], new["classes"]) if "classes" in old else weights

    def collate(self, samples: list[Row]) -> Batch:
        return padded(samples, self.info["padding"])

    def loss(self, model: nn.Module, batch: Batch) -> Output:
        logits, target, penalty = _logits(model, batch), batch["label"], self.penalty.by_class
        weight = None if penalty is None else penalty[target].sum()
        return Output(F.cross_entropy(logits, target, penalty), logits.detach().softmax(1), target, weight)

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        from trainables.common.metrics import classification_metrics

        return classification_metrics(len(data.info["classes"]))

    def figures(self, model: nn.Module, data: Splits, batches: Iterable[Batch]) -> list[Figure]:
        predicted, true = zip(*((_logits(model, batch).argmax(1), batch["label"]) for batch in batches), strict=True)
        return confusion_matrix(torch.cat(predicted), torch.cat(true), data.info["classes"])

    def predict(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        return class_columns(_logits(model, batch).softmax(1), self.info["labels"])

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        texts = [pa.field(name, pa.string(), nullable=False) for name in info["text"]]
        is_a_number = type(info["labels"][0]) in (int, float)
        return pa.schema(texts + labelled * [pa.field(info["target"], pa.float64() if is_a_number else pa.string())])

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        return encode(table, info, "The new data", labelled)

    def graph(self, model: nn.Module, info: dict[str, Any]) -> Graph:
        texts = pa.table(dict.fromkeys(info["text"], ("a", "a b c d e", "a b")))
        example = self.collate(self.encode(texts, info, labelled=False))
        return Graph(Probabilities(model), example, {name: {0: "batch", 1: "position"} for name in example})

    def huggingface(self, model: nn.Module, info: dict[str, Any]) -> tuple[Any, Any]:
        tokenizer = load_tokenizer(*info["tokenizer_from"])
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(info["padding"])
        tokenizer.model_max_length, tokenizer.padding_side = info["max_tokens"], "right"
        return model, tokenizer


class _Penalty(nn.Module):
    """A module, so that it follows the model to its device."""

    by_class: Tensor | None

    def __init__(self, by_class: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("by_class", by_class)


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    return model(**{name: part for name, part in batch.items() if name != "label"}).logits.float()
