import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric, Metric

from orchestration import (
    DataSettings,
    Graph,
    InputError,
    Output,
    Splits,
    Trainable,
    files,
    find_column,
    read_table,
    stream,
)
from trainables.common.by_name import Weights, moved_by_name
from trainables.language_model.data import TextSettings, packed, text_splits, token_stream
from trainables.language_model.networks import Gpt, HuggingFace, NetworkSettings
from trainables.language_model.tokenizers import decode, encode, token_names

_CONTINUATION_TOKENS = 32


class Perplexity(MeanMetric):
    def compute(self) -> Tensor:
        return super().compute().exp()


class LanguageModel(Trainable):
    Data: ClassVar[type[DataSettings]] = TextSettings
    Model = NetworkSettings
    loss_is_per_sample = True

    def data(self, settings: Any) -> Splits:
        return text_splits(settings, self.fitted)

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.settings, self.info, vocabulary = settings, data.info, data.info["vocabulary"]
        return Gpt(settings, vocabulary) if settings.name == "gpt" else HuggingFace(settings.name, vocabulary)

    def adapt(self, weights: Weights, model: nn.Module, old: dict[str, Any], new: dict[str, Any]) -> Weights:
        if not (isinstance(model, Gpt) and old.get("tokenizer") and new["tokenizer"]):
            return weights
        wider = functools.partial(Gpt, self.settings, new["vocabulary"] + 1)
        return moved_by_name(weights, model, wider, token_names(old), token_names(new))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Output:
        tokens = batch[0].long()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        return Output(loss, loss.detach(), tokens[:, 1:].numel())

    def metrics(self, data: Splits) -> Mapping[str, Metric]:
        return {"perplexity": Perplexity()}

    def read(self, location: str, settings: Any, info: dict[str, Any], labelled: bool) -> Any:
        """To score, any data that training takes. To predict, a table of texts or a text file's lines."""
        if labelled:
            return packed(token_stream(location, None, settings, info), settings.sequence_length, "new")
        name = settings.column or "text"
        if location.lower().endswith((".csv", ".tsv")):
            return _texts(name, location, read_table(location, text=True))
        return stream(
            location,
            columns=[name],
            convert=lambda table, block: _texts("text" if block.is_running_text else name, location, table),
            version="texts 1",
        )

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        return pa.schema([pa.field("text", pa.string(), nullable=False)])

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        return table

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """For each text: how surprising it is, and the likeliest way on."""
        if not isinstance(batch, dict):
            return {"loss": torch.stack([self.loss(model, [row[None]]).loss for row in batch[0]])}
        texts = [(text or "").removesuffix("\n") for text in batch["text"]]
        losses, continuations = zip(*(self._read_on(model, text) for text in texts), strict=True)
        return {"text": texts, "loss": torch.tensor(losses), "continuation": continuations}

    def graph(self, model: nn.Module, info: dict[str, Any]) -> Graph:
        example = torch.arange(15).reshape(3, 5)
        return Graph(_Scores(model), {"tokens": example}, {"tokens": {0: "batch", 1: "position"}})

    def _read_on(self, model: nn.Module, text: str) -> tuple[float, str]:
        info, device = self.info, next(model.parameters()).device
        length, separator = info["sequence_length"], info["separator"]
        tokens = encode(pa.array([text]), info, are_documents=False).tolist() or [separator]
        windows = (
            torch.tensor([tokens[start : start + length + 1]], device=device)
            for start in range(0, len(tokens) - 1, length)
        )
        total = sum(output.loss.item() * output.target for output in (self.loss(model, [window]) for window in windows))
        loss = total / (known - 1) if (known := len(tokens)) > 1 else float("nan")
        for _ in range(_CONTINUATION_TOKENS):
            if (following := int(model(torch.tensor([tokens[-length:]], device=device))[0, -1].argmax())) == separator:
                break
            tokens.append(following)
        return loss, decode(tokens[known:], info)


def _texts(name: str, location: str, table: pa.Table) -> pa.Table:
    try:
        return pa.table({"text": table[find_column(table, name)]})
    except LookupError as error:
        raise InputError(f"{files.without_credentials(location)} {error.args[0]}") from None


class _Scores(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"logits": self.network(tokens)}
