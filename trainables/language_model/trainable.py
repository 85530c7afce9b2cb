import functools
import os
from collections.abc import Mapping
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
from trainables.common.pretrained import LORA_RATE, WHOLE_RATE
from trainables.language_model import conversations
from trainables.language_model.data import TextSettings, packed, text_splits, token_stream
from trainables.language_model.networks import GPT, Gpt, HuggingFace, NetworkSettings
from trainables.language_model.tokenizers import decode, encode, for_transformers, token_names

_CONTINUATION_TOKENS = 32
_CONVERSATION_TOKENS = 1024
_CONVERSATIONS_IN_A_BATCH = 8
_IGNORED = -100


class LanguageModel(Trainable):
    Data: ClassVar[type[DataSettings]] = TextSettings
    Model = NetworkSettings
    loss_is_per_sample = True

    @classmethod
    def defaults(cls, data: Any, model: Any) -> Mapping[str, Any]:
        if not (isinstance(data, TextSettings) and isinstance(model, NetworkSettings)):  # a subclass's own
            return {}
        found: dict[str, Any] = {"data.sequence_length": _CONVERSATION_TOKENS} if data.has_answers else {}
        if model.name == GPT:
            return found
        is_open = data.tokenizer is None or "tokenizer" not in data.model_fields_set
        has_one = not os.path.isdir(model.name) or os.path.exists(os.path.join(model.name, "tokenizer.json"))
        takes_its_tokenizer = is_open and has_one and not (data.tokenizer_file or data.vocabulary)
        if takes_its_tokenizer or data.tokenizer == model.name:
            found |= {"data.tokenizer": str(model.name), "data.tokenizer_revision": model.revision}
        # A file that release 0.1.0 could run keeps the rate that it had there.
        if takes_its_tokenizer or data.has_answers or model.lora:
            found["optimizer.lr"] = LORA_RATE if model.lora else WHOLE_RATE
        return found

    def default_batch_size(self, data: Splits) -> int | None:
        return _CONVERSATIONS_IN_A_BATCH if _has_answers(data.info) else None

    def data(self, settings: Any) -> Splits:
        return (
            conversations.conversation_splits(settings) if settings.has_answers else text_splits(settings, self.fitted)
        )

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.settings, self.info, vocabulary = settings, data.info, data.info["vocabulary"]
        if settings.name == GPT:
            return Gpt(settings, vocabulary)
        has_rows = _has_answers(data.info) and isinstance(data.train, list)
        rows = [row for split in data.present().values() for row in split] if has_rows else []
        return HuggingFace(settings, vocabulary, max((len(row.tokens) - 1 for row in rows), default=0))

    def adapt(self, weights: Weights, model: nn.Module, old: dict[str, Any], new: dict[str, Any]) -> Weights:
        if not (isinstance(model, Gpt) and old.get("tokenizer") and new.get("tokenizer")):
            return weights
        wider = functools.partial(Gpt, self.settings, new["vocabulary"] + 1)
        return moved_by_name(weights, model, wider, token_names(old), token_names(new))

    def loss(self, model: nn.Module, batch: Any) -> Output:
        if isinstance(batch, dict):
            return _loss_on_answers(model, **batch)
        tokens = batch[0].long()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        return Output(loss, loss.detach(), tokens[:, 1:].numel())

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        from trainables.language_model.perplexity import Perplexity

        return {"perplexity": Perplexity()}

    def read(self, location: str, settings: Any, info: dict[str, Any], labelled: bool) -> Any:
        """To score, any data that training takes. To predict, a table of texts or a text file's lines."""
        if _has_answers(info) and labelled:
            examples = conversations.tokenized(conversations.read_conversations(location, info), info, location)
            return conversations.fitted_in(examples, info, "new")
        if _has_answers(info):
            return _prompts(read_table(location, text=True), info, location)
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
        names = info["columns"] if _has_answers(info) else {}
        return pa.schema([pa.field(names.get("messages") or names.get("prompt", "text"), pa.string(), nullable=False)])

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        return _prompts(table, info, "The input") if _has_answers(info) else table

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """For each text: how surprising it is, and the likeliest way on. For a prompt: the likeliest answer."""
        if _has_answers(self.info) and "asked" in batch:
            return {"prompt": batch["prompt"], "prediction": self._answers(model, list(batch["asked"]))}
        if _has_answers(self.info):
            rows = zip(batch["tokens"].split(1), batch["is_answer"].split(1), strict=True)
            return {"loss": torch.stack([_loss_on_answers(model, *row).loss for row in rows])}
        if not isinstance(batch, dict):
            return {"loss": torch.stack([self.loss(model, [row[None]]).loss for row in batch[0]])}
        texts = [(text or "").removesuffix("\n") for text in batch["text"]]
        losses, continuations = zip(*(self._read_on(model, text) for text in texts), strict=True)
        return {"text": texts, "loss": torch.tensor(losses), "continuation": continuations}

    def graph(self, model: nn.Module, info: dict[str, Any]) -> Graph:
        example = torch.arange(15).reshape(3, 5)
        return Graph(_Scores(model), {"tokens": example}, {"tokens": {0: "batch", 1: "position"}})

    def huggingface(self, model: Any, info: dict[str, Any]) -> tuple[Any, Any]:
        if not isinstance(model, HuggingFace):
            raise InputError(f"Only a pretrained model has this format, and model.name is {GPT}. Use --format mlflow.")
        if not _has_answers(info):
            return model.network, for_transformers(info, self.settings.name, self.settings.revision)
        model.network.generation_config.eos_token_id = self._ends(model)
        return model.network, conversations.tokenizer_for(info, is_shared=False)

    def _ends(self, model: Any) -> list[int]:
        """The tokens that end an answer."""
        own = model.network.generation_config.eos_token_id if isinstance(model, HuggingFace) else None
        ends = [*(own if isinstance(own, list) else [own]), *conversations.ends_of_answers(self.info)]
        return [number for number in dict.fromkeys(ends) if number is not None]

    def _answers(self, model: Any, texts: list[str]) -> list[str]:
        tokenizer, ends, most = conversations.tokenizer_for(self.info), self._ends(model), self.info["answer_tokens"]
        rows = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        limit = getattr(model.network.config, "max_position_embeddings", 0) if isinstance(model, HuggingFace) else 0
        by_room: dict[int, list[int]] = {}  # a prompt near the model's limit mustn't cut the others' answers short
        for place, (text, row) in enumerate(zip(texts, rows, strict=True)):
            if limit and len(row) >= limit:
                raise InputError(f"A prompt has {len(row):,} tokens, and the model reads {limit:,}: {text[:60]!r}...")
            by_room.setdefault(min(most, limit - len(row)) if limit else most, []).append(place)
        answers = [""] * len(rows)
        for room, places in by_room.items():
            for place, found in zip(places, model.continued([rows[n] for n in places], room, ends), strict=True):
                answers[place] = tokenizer.decode([token for token in found if token not in ends]).strip()
        return answers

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
            window = torch.tensor([tokens[-length:]], device=device)
            scores = model(window, window.shape[1] - 1) if isinstance(model, HuggingFace) else model(window)
            if (following := int(scores[0, -1].argmax())) == separator:
                break
            tokens.append(following)
        return loss, decode(tokens[known:], info)


def _has_answers(info: dict[str, Any]) -> bool:
    return "tokenizer_from" in info


def _loss_on_answers(model: nn.Module, tokens: Tensor, is_answer: Tensor) -> Output:
    first = int(is_answer[:, 1:].any(0).int().argmax())  # no row's answer begins before the token after this
    targets = tokens.where(is_answer, _IGNORED)[:, first + 1 :]
    loss = F.cross_entropy(model(tokens[:, :-1], first).flatten(0, 1), targets.flatten(), ignore_index=_IGNORED)
    count = (targets != _IGNORED).sum()
    return Output(loss, loss.detach(), count, weight=count)


def _prompts(table: pa.Table, info: dict[str, Any], location: str) -> pa.Table:
    """Each row's last prompt, and the whole text that the model is to go on from."""
    every, tokenizer = conversations.conversations_in(table, info, location, False), conversations.tokenizer_for(info)
    shown = files.without_credentials(location)
    asked = [
        conversations.rendered(tokenizer, turns, f"{shown}, row {row}") for row, turns in enumerate(every, start=1)
    ]
    return pa.table({"prompt": [turns[-1]["content"] for turns in every], "asked": asked})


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
