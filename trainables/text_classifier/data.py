"""A table of texts and labels to splits of tokens."""

from collections import Counter
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import BeforeValidator, Field

from orchestration import (
    DataSettings,
    InputError,
    Location,
    NameOrFolder,
    SettingError,
    Splits,
    files,
    read_table,
    split_rows,
)
from trainables.common import columns
from trainables.common.pretrained import on_the_hub, shared_tokenizer
from trainables.common.targets import find_classes, require_weighted_rows
from trainables.common.texts import column_of, copies_among, texts_in

Info = dict[str, Any]
_ROWS_AT_ONCE = 1000
_FEW_CLASSES = 20  # so many may be as rare as they like


class TextSettings(DataSettings):
    path: Location
    # Two columns are a pair of texts.
    text: Annotated[
        list[str],
        Field(min_length=1, max_length=2),
        BeforeValidator(lambda names: names if isinstance(names, list) else [names]),
    ] = Field(["text"])
    target: str = "label"
    group: str | None = None  # a column, such as the author, whose rows stay in one split
    max_tokens: int = Field(256, ge=8)
    tokenizer: NameOrFolder | None = None  # by default, the model's
    tokenizer_revision: str | None = None

    def hub_models(self) -> dict[str, str]:
        return on_the_hub("tokenizer_revision", self.tokenizer)


class Row(NamedTuple):
    inputs: dict[str, np.ndarray]
    label: int | None


def text_splits(settings: TextSettings, fitted: Info | None) -> Splits:
    table, shown = _read(settings.path, settings), files.without_credentials(settings.path)
    info: Info = {
        "tokenizer_from": [str(settings.tokenizer), settings.tokenizer_revision],
        **settings.dump(include={"text", "target", "max_tokens"}),
    }
    tokenizer = shared_tokenizer(*info["tokenizer_from"])
    padding = next((n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n is not None), None)
    if padding is None:
        raise SettingError("data.tokenizer", "has no token to pad with.")
    info |= {"padding": padding, "vocabulary": len(tokenizer)}
    info["max_tokens"] = min(settings.max_tokens, tokenizer.model_max_length)
    texts = _texts(table, info, settings.path)
    for name, cells in zip(settings.text, texts, strict=True):
        if not any(cells):
            raise InputError(f"{shown}, column '{name}': is empty.")
    info |= {key: fitted[key] for key in ("classes", "labels")} if fitted else _classes(table, info, settings.path)

    whole = encode(table, info, settings.path, labelled=True)
    labels, joined = np.array([row.label for row in whole]), ["\0".join(parts) for parts in zip(*texts, strict=True)]
    groups = _groups(table, settings, settings.path)
    rows = split_rows(len(whole), settings, labels, groups, copies=copies_among(joined), contents=[joined])
    parts: dict[str, Any] = {name: [whole[n] for n in chosen] for name, chosen in rows._asdict().items() if len(chosen)}
    for name in ("val", "test"):
        if isinstance(location := getattr(settings, name), str):
            parts[name] = encode(other := _read(location, settings), info, location, labelled=True)
            if both := sorted({*(groups or ())} & {*(_groups(other, settings, location) or ())}):
                problem = (
                    f"shares {len(both):,} values of '{settings.group}' with the training file, such as '{both[0]}'."
                )
                raise SettingError(f"data.{name}", f"{problem} Remove them from one, or take out data.group.")
    if not fitted:
        require_weighted_rows(settings, labels[rows.train], [row.label for row in parts.get("val", ())])
    return Splits(**parts, info=info, description=_describe(info, parts), labels=labels[rows.train])


def encode(table: pa.Table, info: Info, location: str, labelled: bool) -> list[Row]:
    tokenizer, texts = shared_tokenizer(*info["tokenizer_from"]), _texts(table, info, location)
    inputs: list[dict[str, np.ndarray]] = []
    for first in range(0, len(table), _ROWS_AT_ONCE):
        piece = [cells[first : first + _ROWS_AT_ONCE] for cells in texts]
        encoded = tokenizer(*piece, truncation=True, max_length=info["max_tokens"], return_attention_mask=False)
        inputs += (
            {name: np.array(numbers, np.int32) for name, numbers in zip(encoded, row, strict=True)}
            for row in zip(*encoded.values(), strict=True)
        )
    if not labelled:
        return [Row(one, None) for one in inputs]
    column, where = _target(table, info, location)
    if ((labels := columns.codes(column, info["classes"])) < 0).any():
        row = int(labels.argmin())
        raise InputError(f"{where}, row {row + 1}: '{column[row]}' is not a class of the training file.")
    return list(map(Row, inputs, labels.tolist()))


def padded(rows: list[Row], padding: int) -> dict[str, torch.Tensor]:
    """To the longest row."""
    lengths = np.array([len(row.inputs["input_ids"]) for row in rows])
    is_real = np.arange(lengths.max(initial=1)) < lengths[:, None]
    batch = {name: np.full(is_real.shape, padding if name == "input_ids" else 0, np.int64) for name in rows[0].inputs}
    for name, array in batch.items():
        array[is_real] = np.concatenate([row.inputs[name] for row in rows])
    batch["attention_mask"] = is_real.astype(np.int64)
    batch |= {} if rows[0].label is None else {"label": np.array([row.label for row in rows], np.int64)}
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def _read(location: str, settings: TextSettings) -> pa.Table:
    return read_table(location, [*settings.text, *filter(None, [settings.group])])


def _texts(table: pa.Table, info: Info, location: str) -> list[list[str]]:
    shown = files.without_credentials(location)
    return [
        texts_in(column_of(table, "data.text", name, location), f"{shown}, column '{name}'") for name in info["text"]
    ]


def _target(table: pa.Table, info: Info, location: str) -> tuple[pa.ChunkedArray, str]:
    column = column_of(table, "data.target", info["target"], location)
    where = f"{files.without_credentials(location)}, column '{info['target']}'"
    if pa.types.is_nested(column.type):
        raise InputError(f"{where}: should hold one class in each row, and holds lists or records.")
    if count := (missing := columns.as_text(column)).null_count:
        raise InputError(
            f"{where}, row {pc.index(missing.is_null(), True).as_py() + 1}: has no label ({count} such in all). "
            "Fill them in or remove them; if a word such as NA is a class, spell it out."
        )
    return column, where


def _classes(table: pa.Table, info: Info, location: str) -> Info:
    column, _ = _target(table, info, location)
    if (count := pc.count_distinct(column).as_py()) > max(_FEW_CLASSES, len(column) / 2):
        problem = f"has {count:,} different values in {len(column):,} rows, so they aren't classes."
        raise SettingError("data.target", f"{problem} Name the column that holds the labels.")
    classes = find_classes(column)
    is_plain = pa.types.is_primitive(column.type) and not pa.types.is_temporal(column.type)
    return {"classes": classes, "labels": pc.cast(pa.array(classes), column.type).to_pylist() if is_plain else classes}


def _groups(table: pa.Table, settings: TextSettings, location: str) -> list[str] | None:
    if not settings.group:
        return None
    where = f"{files.without_credentials(location)}, column '{settings.group}'"
    if "" in (groups := texts_in(column_of(table, "data.group", settings.group, location), where)):
        raise InputError(f"{where}, row {groups.index('') + 1}: has no group.")
    return groups


def _describe(info: Info, parts: dict[str, list[Row]]) -> str:
    lines = [f"{len(info['classes'])} classes of '{info['target']}' from '{"' and '".join(info['text'])}'"]
    if full := sum(len(row.inputs["input_ids"]) == info["max_tokens"] for rows in parts.values() for row in rows):
        lines[0] += f"; {full:,} texts reach the limit of {info['max_tokens']} tokens, and are cut there"
    for name, rows in parts.items():
        counts = Counter(row.label for row in rows)
        lines.append(f"{name} classes: " + ", ".join(f"{c}: {counts[n]:,}" for n, c in enumerate(info["classes"][:20])))
    return "\n".join(lines)
