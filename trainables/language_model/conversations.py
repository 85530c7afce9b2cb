"""Prompts with their answers, or whole conversations, to tokens of which only the answers count."""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from orchestration import InputError, SettingError, Splits, files, read_table, split_rows
from trainables.common.pretrained import load_tokenizer, shared_tokenizer
from trainables.common.texts import column_of, composed, copies_among, texts_in
from trainables.language_model.data import TextSettings
from trainables.language_model.tokenizers import BYTES

Conversation = list[dict[str, Any]]
Info = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = {role: role for role in ("system", "developer", "user", ASSISTANT, "tool")}
_ROLES |= {"human": "user", "gpt": ASSISTANT}  # as in ShareGPT's files
# For a tokenizer that has no template: a line break after each prompt, and the end-of-text token after each answer.
_PLAIN = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' else '\\n' }}{% endfor %}"
_ROWS_AT_ONCE = 1000


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    is_answer: np.ndarray


def padded(examples: Sequence[Example], **_: Any) -> dict[str, torch.Tensor]:
    """To the longest row. A causal model needs no mask for padding at the end, since no real token sees it."""
    shape = len(examples), max(len(example.tokens) for example in examples)
    tokens, is_answer = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)], is_answer[row, : len(example.tokens)] = example.tokens, example.is_answer
    return {"tokens": torch.from_numpy(tokens), "is_answer": torch.from_numpy(is_answer)}


# With a `collate` on the trainable, packed text would be fetched row by row as well.
default_collate_fn_map[Example] = padded


def tokenizer_for(info: Info, is_shared: bool = True) -> Any:
    """With a chat template, its own or the plain one."""
    tokenizer = (shared_tokenizer if is_shared else load_tokenizer)(*info["tokenizer_from"])
    if not tokenizer.chat_template:
        if not tokenizer.eos_token:
            raise SettingError("data.tokenizer", "has neither a chat template nor a token for the end of a text.")
        has_start = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = ("{{ bos_token }}" if has_start else "") + _PLAIN
    return tokenizer


def conversation_splits(settings: TextSettings) -> Splits:
    if settings.tokenizer in (None, BYTES) or settings.tokenizer_file:
        problem = "should be a Hugging Face name or folder, to train on answers."
        raise SettingError("data.tokenizer", f"{problem} It is that of model.name, if that is a pretrained model.")
    info: Info = {
        "tokenizer_from": [str(settings.tokenizer), settings.tokenizer_revision],
        "columns": settings.dump(include={"prompt", "answer", "messages"}, exclude_none=True),
        **settings.dump(include={"system", "sequence_length", "answer_tokens"}),
    }
    info["vocabulary"] = len(tokenizer_for(info))
    every = read_conversations(settings.path, info)
    prompts = [json.dumps(list(itertools.takewhile(lambda turn: turn["role"] != ASSISTANT, one))) for one in every]
    rows = split_rows(len(every), settings, copies=copies_among(prompts), contents=[prompts])
    whole = tokenized(every, info, settings.path)
    parts = {name: [whole[row] for row in chosen] for name, chosen in rows._asdict().items() if len(chosen)}
    for name in ("val", "test"):
        if isinstance(location := getattr(settings, name), str):
            parts[name] = tokenized(read_conversations(location, info), info, location)
    datasets: dict[str, Any] = {name: fitted_in(examples, info, name) for name, examples in parts.items()}

    answers = sum(int(example.is_answer.sum()) for example in datasets["train"])
    description = f"{len(datasets['train']):,} training rows, with {answers:,} tokens of answers"
    if cut := sum(len(example.tokens) > settings.sequence_length for part in parts.values() for example in part):
        description += f"; {cut:,} rows are cut at data.sequence_length"
    if lost := sum(len(parts[name]) - len(datasets[name]) for name in parts):
        description += f", and {lost:,} of them left out, since no answer remains"
    return Splits(**datasets, info=info, description=description)


def read_conversations(location: str, info: Info, labelled: bool = True) -> list[Conversation]:
    return conversations_in(read_table(location, text=True), info, location, labelled)


def conversations_in(table: pa.Table, info: Info, location: str, labelled: bool) -> list[Conversation]:
    """With labels, each ends in its last answer. Without, a last answer is taken off."""
    shown, names = files.without_credentials(location), info["columns"]

    def cells(key: str) -> Any:
        column = column_of(table, f"data.{key}", names[key], location)
        return column.to_pylist() if key == "messages" else texts_in(column, f"{shown}, column '{names[key]}'")

    if "messages" in names:
        every = [_turns(cell, f"{shown}, row {row}") for row, cell in enumerate(cells("messages"), start=1)]
    else:
        every = [[{"role": "user", "content": prompt}] for prompt in cells("prompt")]
        for turns, answer in zip(every, cells("answer"), strict=True) if labelled else ():
            turns.append({"role": ASSISTANT, "content": answer})
    for row, turns in enumerate(every, start=1):
        while turns and (turns[-1]["role"] == ASSISTANT) != labelled:
            turns.pop()
        if labelled and not (turns and _has_content(turns[-1])):
            raise InputError(f"{shown}, row {row}: has no answer. Fill it in, or remove the row.")
        if not turns or turns[0]["role"] == ASSISTANT or (labelled and not any(map(_has_content, turns[:-1]))):
            raise InputError(f"{shown}, row {row}: has no prompt before its answer. Fill it in, or remove the row.")
        if info["system"] and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": info["system"]})
    return every


def _has_content(turn: dict[str, Any]) -> bool:
    return bool(turn["content"] or turn.get("tool_calls"))


def _turns(cell: Any, where: str) -> Conversation:
    form = 'should be a list of messages, such as [{"role": "user", "content": "Hi"}, ...]'
    try:
        listed = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {form}, and isn't JSON: {error}.") from None
    if not (isinstance(listed, list) and all(isinstance(turn, dict) for turn in listed)):
        raise InputError(f"{where}: {form}.")
    turns = []
    for given in listed:
        turn = {key: value for key, value in given.items() if value is not None}  # Arrow gives each all keys
        role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", ""))
        if role is None or not isinstance(content, str):
            raise InputError(f"{where}: {form}, each with a role and with text as its content.")
        if (known := _ROLES.get(str(role).strip().lower())) is None:
            raise InputError(f"{where}: has the role '{role}'. It should be system, user, assistant or tool.")
        turns.append(turn | {"role": known, "content": composed(content)})
    return turns


def rendered(tokenizer: Any, turns: Conversation, where: str) -> str:
    """Unless it ends in an answer, the text ends where the answer is to begin."""
    try:
        is_open = turns[-1]["role"] != ASSISTANT
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_open))
    except jinja2.TemplateError as error:
        raise InputError(f"{where}: the tokenizer's chat template refuses it: {error}") from None


def tokenized(every: list[Conversation], info: Info, location: str) -> list[Example]:
    tokenizer, shown, examples = tokenizer_for(info), files.without_credentials(location), []
    for first in range(0, len(every), _ROWS_AT_ONCE):
        piece = enumerate(every[first : first + _ROWS_AT_ONCE], start=first + 1)
        texts, spans = zip(*(_answers(tokenizer, turns, f"{shown}, row {row}") for row, turns in piece), strict=True)
        encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise SettingError("data.tokenizer", "can't tell where its tokens lie. Use one with a tokenizer.json.")
        for tokens, offsets, answers in zip(encoded.input_ids, encoded.offset_mapping, spans, strict=True):
            starts, ends = np.array(offsets).T
            is_answer = np.any([(ends > start) & (starts < end) for start, end in answers], axis=0)
            is_answer[0] = False  # nothing comes before it
            length = len(tokens) - int(is_answer[::-1].argmax())
            examples.append(Example(np.array(tokens[:length], np.int32), is_answer[:length]))
    return examples


def _answers(tokenizer: Any, turns: Conversation, where: str) -> tuple[str, list[tuple[int, int]]]:
    """The text, and where each answer lies in it, with the mark that ends the answer."""
    text, spans = rendered(tokenizer, turns, where), []
    for index in (index for index, turn in enumerate(turns) if turn["role"] == ASSISTANT):
        before = rendered(tokenizer, turns[:index], where)
        through = (text if index == len(turns) - 1 else rendered(tokenizer, turns[: index + 1], where)).rstrip()
        start, end = _in_common(before, text), len(through)
        if not (text.startswith(through) and through.startswith(before)):
            # Some templates write a turn differently once others follow it.
            content = turns[index]["content"].strip()
            if not content or (start := text.find(content, start)) < 0:
                raise InputError(f"{where}: its answer can't be found in what the chat template makes of it.")
            end = start + len(content)
            end += _in_common(text[end:], through.rpartition(content)[2])
        spans.append((start, end))
    return text, spans


def _in_common(first: str, second: str) -> int:
    """How many characters two texts start with alike."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def ends_of_answers(info: Info) -> list[int | None]:
    """The token for the end of a text, and the template's own for the end of a turn."""
    tokenizer = tokenizer_for(info)
    [example] = tokenized([[{"role": "user", "content": "a"}, {"role": ASSISTANT, "content": "b"}]], info, "")
    last = int(example.tokens[-1])
    return [tokenizer.eos_token_id, last if last in tokenizer.added_tokens_decoder else None]


def fitted_in(examples: list[Example], info: Info, split: str) -> list[Example]:
    most = info["sequence_length"]
    cut = (Example(one.tokens[:most], one.is_answer[:most]) for one in examples)
    if not (kept := [example for example in cut if example.is_answer.any()]):
        raise SettingError("data.sequence_length", f"is {most}, and every prompt of the {split} data is as long.")
    return kept
