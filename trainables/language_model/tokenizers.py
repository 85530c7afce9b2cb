"""Text to token numbers and back. A tokenizer is plain data, so that a checkpoint can carry it."""

import contextlib
import functools
import os
from typing import Any

import numpy as np
import pyarrow as pa

from orchestration import SettingError, how_to_install
from trainables.common.pretrained import load_tokenizer

BYTES = "bytes"
_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[SEP]")
_LINES_AT_ONCE = 1000


def describe_tokenizer(name: str, revision: str | None, file: str | None, separator: str | None) -> dict[str, Any]:
    if name == BYTES and not file:
        return {"tokenizer": None, "separator": 256, "vocabulary": 257}
    key = "data.tokenizer_file" if file else "data.tokenizer"
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise SettingError(key, how_to_install("huggingface")) from None
    try:
        file = file or (os.path.join(name, "tokenizer.json") if os.path.isdir(name) else None)
        tokenizer = Tokenizer.from_file(file) if file else Tokenizer.from_pretrained(name, revision or "main")
    except Exception as error:  # the library raises nothing narrower
        raise SettingError(key, f"can't be loaded: {str(error).splitlines()[0]}") from None
    found = [
        number for number in map(tokenizer.token_to_id, [separator] if separator else _SEPARATORS) if number is not None
    ]
    if not found:
        raise SettingError("data.separator", "should be the tokenizer's token for the end of a document.")
    return {"tokenizer": tokenizer.to_str(), "separator": found[0], "vocabulary": tokenizer.get_vocab_size()}


def encode(texts: pa.Array, info: dict[str, Any], are_documents: bool) -> np.ndarray:
    """All tokens in a row. Each document ends in the separator; lines of running text just follow each other."""
    if info["tokenizer"] is None:
        _, offsets, content = (texts := texts.cast(pa.large_binary())).buffers()
        ends = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
        tokens = np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]].astype(np.int16)
        return np.insert(tokens, ends[1:] - ends[0], info["separator"]) if are_documents else tokens
    pieces = texts.to_pylist()
    if not are_documents:
        pieces = ["".join(pieces[start : start + _LINES_AT_ONCE]) for start in range(0, len(pieces), _LINES_AT_ONCE)]
    encoded = _loaded(info["tokenizer"]).encode_batch(pieces, add_special_tokens=False)
    return np.concatenate(
        [np.array([*one.ids, *([info["separator"]] if are_documents else [])], np.int32) for one in encoded]
    )


def decode(tokens: list[int], info: dict[str, Any]) -> str:
    if info["tokenizer"] is None:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")
    return str(_loaded(info["tokenizer"]).decode(tokens))


def for_transformers(info: dict[str, Any], name: str, revision: str | None) -> Any:
    """The model's own tokenizer, with its special tokens and chat template, if that is the one in `info`."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if info["tokenizer"] is None:
        return None
    ours = Tokenizer.from_str(info["tokenizer"])
    with contextlib.suppress(SettingError):
        if (own := load_tokenizer(name, revision)).get_vocab() == ours.get_vocab():
            return own
    return PreTrainedTokenizerFast(tokenizer_object=ours, eos_token=ours.id_to_token(info["separator"]))


def token_names(info: dict[str, Any]) -> list[str | int]:
    """A token that the tokenizer lacks is known by its number."""
    tokenizer = _loaded(info["tokenizer"])
    return [tokenizer.id_to_token(number) or number for number in range(info["vocabulary"])]


@functools.lru_cache(2)
def _loaded(definition: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
