"""Files to packed sequences of tokens."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import PositiveInt, model_validator
from torch.utils.data import TensorDataset

from orchestration import (
    Block,
    DataSettings,
    InputError,
    Location,
    NameOrFolder,
    SettingError,
    Splits,
    Stream,
    digest,
    stream,
    suggest,
)
from trainables.common.pretrained import on_the_hub
from trainables.language_model.tokenizers import BYTES, describe_tokenizer, encode

_USUAL_COLUMNS = ("tokens", "input_ids", "text")


class TextSettings(DataSettings):
    path: Location
    files: str | None = None  # a pattern, below the folder in `path`
    column: str | None = None
    sequence_length: PositiveInt = 128
    held_out_tokens: PositiveInt = 200_000  # the most in each of the validation and test shares
    tokenizer: NameOrFolder | None = BYTES  # left out, it is that of a pretrained model
    tokenizer_revision: str | None = None
    tokenizer_file: Location | None = None
    separator: str | None = None
    vocabulary: PositiveInt | None = None  # for tokens that no tokenizer here has made
    token_type: Literal["int64", "int32", "uint32", "int16", "uint16", "uint8"] = "int64"  # of tokens stored as bytes
    # To train on answers: two columns of a table, or one of whole conversations.
    prompt: str | None = None
    answer: str | None = None
    messages: str | None = None
    system: str | None = None  # a system message for rows that have none
    answer_tokens: PositiveInt = 128  # the most that `predict` writes

    @property
    def has_answers(self) -> bool:
        return bool(self.prompt or self.messages)

    def hub_models(self) -> dict[str, str]:
        return (
            {} if self.tokenizer == BYTES or self.tokenizer_file else on_the_hub("tokenizer_revision", self.tokenizer)
        )

    @model_validator(mode="after")
    def _one_kind_of_rows(self) -> Self:
        if bool(self.prompt) != bool(self.answer) or (self.prompt and self.messages):
            raise ValueError("should name two columns as prompt and answer, or else one as messages")
        if self.has_answers and (self.files or self.column):
            raise ValueError("takes neither files nor column with answers, which are read from the one table in path")
        if self.system and not self.has_answers:
            raise ValueError("has a system message, which needs prompt and answer, or messages")
        return self


def text_splits(settings: TextSettings, fitted: dict[str, Any] | None) -> Splits:
    info = describe_tokenizer(
        settings.tokenizer or BYTES, settings.tokenizer_revision, settings.tokenizer_file, settings.separator
    )
    info["vocabulary"] = max(info["vocabulary"], settings.vocabulary or 0)
    info["sequence_length"] = fitted["sequence_length"] if fitted else settings.sequence_length
    shares = {name: getattr(settings, name) for name in ("val", "test")}
    held_out = [file for file in shares.values() if isinstance(file, str)]
    whole = token_stream(settings.path, settings.files, settings, info, held_out)
    # Tokens are held out before they are cut into sequences, so that no length of sequence sees them.
    capped = {
        name: min(share, settings.held_out_tokens / len(whole))
        for name, share in shares.items()
        if isinstance(share, float)
    }
    parts = whole.split(settings.model_copy(update=capped))
    parts |= {name: token_stream(file, None, settings, info) for name, file in shares.items() if isinstance(file, str)}
    sequences: dict[str, Any] = {
        name: packed(part, settings.sequence_length, name) if len(part) else part for name, part in parts.items()
    }
    description = f"{len(parts['train']):,} training tokens, of {info['vocabulary']:,} kinds"
    return Splits(**sequences, info=info, description=description, tokens_per_sample=settings.sequence_length)


def token_stream(
    location: str, pattern: str | None, settings: TextSettings, info: dict[str, Any], without: Sequence[str] = ()
) -> Stream:
    columns = [settings.column] if settings.column else list(_USUAL_COLUMNS)
    version = digest(["tokens 1", info["tokenizer"], info["separator"], info["vocabulary"], settings.token_type])
    return stream(
        location, pattern, columns, functools.partial(_tokens, columns, settings.token_type, info), version, without
    )


def packed(tokens: Stream, length: int, split: str) -> Stream:
    """Each sequence has one token more than the model reads: the last one's target, and the next sequence's first."""

    def cut(block: Any) -> TensorDataset:
        [tokens] = block.tensors
        return TensorDataset(
            tokens.unfold(0, length + 1, length) if len(tokens) > length else tokens.new_empty(0, length + 1)
        )

    if not len(sequences := tokens.map(cut, lambda count: max(0, count - 1) // length)):
        problem = f"is {length}, and the {split} data has no run of so many tokens in one file."
        raise SettingError("data.sequence_length", f"{problem} Lower it, join small files, or hold out more.")
    return sequences


def _tokens(columns: list[str], token_type: str, info: dict[str, Any], table: pa.Table, block: Block) -> TensorDataset:
    name = "text" if block.is_running_text else next((name for name in columns if name in table.column_names), None)
    if name is None:
        hint = suggest(columns[-1], table.column_names)
        hint += " For answers, name their columns in data.prompt and data.answer, or in data.messages."
        raise SettingError("data.column", f"{block.file} has no column {' or '.join(columns)}. {hint}")
    column = table[name].drop_null().combine_chunks()
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        tokens = encode(column, info, are_documents=not block.is_running_text)
    elif pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        if any(size % np.dtype(token_type).itemsize for size in pc.binary_length(column).to_pylist()):
            raise SettingError(
                "data.token_type", f"is {token_type}, and the bytes in {block.file} aren't whole such numbers."
            )
        tokens = np.frombuffer(b"".join(column.to_pylist()), token_type)
    elif pa.types.is_nested(column.type) and pa.types.is_integer(getattr(column.type, "value_type", pa.null())):
        tokens = column.flatten().to_numpy()
    else:
        raise InputError(f"{block.file}, column '{name}': should hold text or token numbers, not {column.type}.")
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < info["vocabulary"]:
        span = f"from {tokens.min()} to {tokens.max()}"
        fix = "Set data.tokenizer or data.vocabulary; for tokens stored as bytes, check data.token_type."
        raise InputError(f"{block.file}: has tokens {span}, in a vocabulary of {info['vocabulary']}. {fix}")
    return TensorDataset(
        torch.from_numpy(tokens if tokens.dtype == np.int16 and tokens.flags.writeable else tokens.astype(np.int32))
    )
