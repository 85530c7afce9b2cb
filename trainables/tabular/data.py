"""Tables to encoded splits."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import TensorDataset

from orchestration import InputError, SettingError, Splits, Tasks, find_columns, split_rows
from orchestration.data import rules
from orchestration.data.cells import with_dates
from orchestration.data.splits import note_as_trained_on, refitting
from trainables.common import columns
from trainables.common.targets import find_classes, is_classification, require_weighted_rows
from trainables.tabular.giveaways import copies_in, is_identifier
from trainables.tabular.reading import TableSettings, by_name_or_place, read_file
from trainables.tabular.splitting import groups_in, times_in

_BINS = 16  # between the quantiles of each numeric column
_ROWS_FOR_MORE_BINS = 10_000
_MOST_RANGES_TO_THE_MEAN = 1000  # interquartile ones
_KINDS = {
    "timestamp[us]": pa.types.is_temporal,
    "int64": pa.types.is_integer,
    "bool": pa.types.is_boolean,
    "double": lambda kind: pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind),
}


def encode_splits(
    table: pa.Table,
    source: str,
    settings: TableSettings,
    fitted: dict[str, Any] | None,
    inherited: dict[str, Any] | None,
) -> Splits | Tasks:
    """Several targets become tasks, each with the rows that have its label. All share one split of the rows."""

    def named(key: str, names: list[str]) -> list[str]:
        try:
            return by_name_or_place(table, names)
        except LookupError as error:
            raise SettingError(f"data.{key}", f"{source} {error.args[0]}") from None

    targets = list(
        dict.fromkeys(named("target", [settings.target] if isinstance(settings.target, str) else settings.target))
    )
    categorical = named("categorical", settings.categorical)
    group = named("group", [settings.group] if settings.group else [])
    time = named("time", [settings.time] if settings.time else [])
    unused = {*targets, *group, *named("drop", settings.drop)}
    features = [name for name in named("features", settings.features or table.column_names) if name not in unused]
    doubtful = {
        name: "an identifier" for name in features if name not in categorical and is_identifier(name, table[name])
    }
    # A network can't know what to make of times that are later than all it has seen.
    doubtful |= {name: "the time" for name in features if name in time}
    features = [name for name in features if settings.features or name not in doubtful] or features
    if not features:
        raise SettingError("data.target", f"is the only column of {source} that is left to use.")
    groups = groups_in(table, group[0], source, settings) if group else None
    times = times_in(table, time[0], source, settings) if time else None
    if not (has_several := not isinstance(settings.target, str)):
        _require_targets(table[targets[0]], f"{source}, column '{targets[0]}'")
    if fitted:
        features, written, targets = [*fitted["numeric"], *fitted["categorical"]], targets, [fitted["target"]]
        table = table.select([*named("features", features), *written]).rename_columns([*features, *targets])

    classes = {
        name: fitted.get("classes")
        if fitted
        else _classes(table[name], settings, name in categorical, f"{source}, column '{name}'")
        for name in targets
    }
    strata = next((columns.codes(table[name], known) for name, known in classes.items() if known), None)
    known_by = fitted.get("known_by", features) if fitted else features
    with contextlib.suppress(LookupError):  # a pretrained model knows a row by its own features, whatever ours are
        known_by = find_columns(table, (inherited or {})["known_by"])
    copies = None if group or time else copies_in(table.select(features))
    rows = split_rows(
        table.num_rows,
        settings,
        strata,
        groups,
        copies=copies,
        contents=[table[name] for name in known_by if table.schema.get_field_index(name) >= 0],
        times=times,
    )
    shared = fitted or _as_before(_fit_features(table.select(features), rows.train, categorical, source), inherited) | {
        "known_by": known_by
    } | ({} if settings.header else {"headerless": {"columns": table.column_names, "targets": targets}})
    whole = columns.encode_features(table, shared, source)
    parts = {name: (table, whole, split_rows, source) for name, split_rows in rows._asdict().items()}
    for name in ("val", "test"):
        if isinstance(location := getattr(settings, name), str):
            other = _read_like(location, [*features, *targets], settings, has_several)
            parts[name] = other, columns.encode_features(other, shared, location), np.arange(len(other)), location
            if name == "val" and refitting.get():  # by the file's own values, as `contents` above
                note_as_trained_on(len(other), [other[column] for column in known_by if column in features])

    tasks, left_out = {}, {name: role for name, role in doubtful.items() if name not in features}
    for target in targets:
        info = fitted or {"target": target, **shared} | _fit_target(
            table[target], rows.train, classes[target], f"{source}, column '{target}'"
        )
        info |= {"may_be_missing": True} if has_several else {}
        # A task with no labels in a split keeps it, empty, or it would get one from rows that other tasks train on.
        splits = {name: _labelled(*part, info) for name, part in parts.items() if len(part[2])}
        datasets: dict[str, Any] = {name: TensorDataset(*tensors) for name, tensors in splits.items()}
        labels = splits["train"][-1] if classes[target] else None
        if labels is not None and "val" in splits and len(splits["val"][-1]) and not fitted:
            require_weighted_rows(settings, labels, splits["val"][-1])
        tasks[target] = Splits(**datasets, info=info, description=_describe(info, splits, left_out), labels=labels)
    return Tasks(tasks, shared) if has_several else tasks[targets[0]]


def _classes(column: pa.ChunkedArray, settings: TableSettings, is_declared: bool, where: str) -> list[str] | None:
    if not len(known := column.filter(_is_there(column))):
        raise InputError(f"{where}: is empty.")
    return find_classes(known) if is_classification(known, settings.task, is_declared, where) else None


def _fit_features(table: pa.Table, rows: np.ndarray, categorical: list[str], source: str) -> dict[str, Any]:
    info: dict[str, Any] = {"numeric": {}, "categorical": {}, "kinds": {}, "quantiles": {}}
    for name, column in zip(table.column_names, table.columns, strict=True):
        where = f"{source}, column '{name}'"
        info["kinds"][name] = next((kind for kind, matches in _KINDS.items() if matches(column.type)), "string")
        if name not in categorical and columns.is_numeric(column):
            info["numeric"][name], info["quantiles"][name] = _fit_numbers(columns.as_numbers(column, where)[rows])
            continue
        if name not in categorical:
            columns.require_categories(column, where)
        info["categorical"][name] = columns.fit_categories(column.take(rows))
    return info


def _fit_numbers(numbers: np.ndarray) -> tuple[dict[str, Any], list[float]]:
    fit, known = columns.fit_numeric(numbers), numbers[~np.isnan(numbers)]
    bins = _BINS if len(numbers) < _ROWS_FOR_MORE_BINS else 2 * _BINS
    quantiles = np.quantile(known if len(known) else [0.0], np.linspace(0, 1, bins + 1))
    low, median, high = quantiles[bins // 4 : -1 : bins // 4].tolist()
    # Around a mean that outliers have pulled so far away, float32 couldn't tell the usual values apart.
    is_pulled_away = abs(fit["mean"] - median) > _MOST_RANGES_TO_THE_MEAN * (high - low) > 0
    return fit | ({"mean": median} if is_pulled_away and rules.current().apply_latest() else {}), quantiles.tolist()


def _as_before(info: dict[str, Any], inherited: dict[str, Any] | None) -> dict[str, Any]:
    """A trained model has to get its columns in the order, on the scale and with the codes that it knows."""
    if not inherited or any(set(info[part]) != set(inherited.get(part, ())) for part in ("numeric", "categorical")):
        return info
    known = inherited["categorical"]
    categorical = {name: list(dict.fromkeys([*known[name], *info["categorical"][name]])) for name in known}
    return {part: inherited[part] for part in info if part in inherited} | {"categorical": categorical}


def _fit_target(column: pa.ChunkedArray, rows: np.ndarray, classes: list[str] | None, where: str) -> dict[str, Any]:
    if not _is_there(column)[rows].any():
        raise InputError(f"{where}: has no label among the training rows.")
    if not classes:
        return {"target_fit": columns.fit_numeric(columns.as_numbers(column, where)[rows])}
    is_plain = pa.types.is_primitive(column.type) and not pa.types.is_temporal(column.type)
    return {"classes": classes, "labels": pc.cast(pa.array(classes), column.type).to_pylist() if is_plain else classes}


def _is_there(column: pa.ChunkedArray) -> np.ndarray:
    return ~pc.is_null(column, nan_is_null=True).to_numpy(zero_copy_only=False)


def table_schema(info: dict[str, Any], labelled: bool) -> pa.Schema:
    kinds = {name: pa.type_for_alias(kind) for name, kind in info["kinds"].items()}
    is_a_number = type(info.get("labels", [0])[0]) in (int, float)
    return pa.schema(kinds | ({info["target"]: pa.float64() if is_a_number else pa.string()} if labelled else {}))


def encode_new(table: pa.Table, info: dict[str, Any], labelled: bool) -> TensorDataset:
    source, table = "The new data", with_dates(table, {*info["categorical"], info.get("target", "")})
    if not labelled:
        return TensorDataset(*columns.encode_features(table, info, source))
    if not info.get("may_be_missing"):
        _require_targets(table[info["target"]], f"{source}, column '{info['target']}'")
    return TensorDataset(
        *_labelled(table, columns.encode_features(table, info, source), np.arange(len(table)), source, info)
    )


def _require_targets(column: pa.ChunkedArray, where: str) -> None:
    missing = pc.is_null(column, nan_is_null=True)
    if count := pc.sum(missing).as_py():
        raise InputError(
            f"{where}, row {pc.index(missing, True).as_py() + 1}: has no target ({count} such in all). Fill them in "
            "or remove them; if a word such as NA is a class, name the column in data.categorical."
        )


def _read_like(location: str, names: list[str], settings: TableSettings, may_lack_targets: bool) -> pa.Table:
    table = read_file(location, settings)
    try:
        table = table.select(find_columns(table, names)).rename_columns(names)
    except LookupError as error:
        raise InputError(f"{location} {error.args[0]}") from None
    if not may_lack_targets:
        _require_targets(table[names[-1]], f"{location}, column '{names[-1]}'")
    return table


def _labelled(
    table: pa.Table, features: Sequence[torch.Tensor], rows: np.ndarray, source: str, info: dict[str, Any]
) -> list[torch.Tensor]:
    """The features and the target, for those of the rows that have one."""
    column, where = table[info["target"]], f"{source}, column '{info['target']}'"
    rows = rows[_is_there(column)[rows]]
    target = (columns.codes(column, info["classes"]) if "classes" in info else columns.as_numbers(column, where))[rows]
    if "classes" in info and (target < 0).any():
        row = int(rows[target.argmin()])
        raise InputError(f"{where}, row {row + 1}: '{column[row]}' is not a class of the training file.")
    return [*(tensor[rows] for tensor in features), torch.tensor(target)]


def _describe(info: dict[str, Any], splits: dict[str, list[torch.Tensor]], left_out: dict[str, str]) -> str:
    task = "classification" if "classes" in info else "regression"
    kinds = f"{len(info['numeric'])} numeric and {len(info['categorical'])} categorical columns"
    lines = [
        f"{task} of '{info['target']}' from {kinds}"
        + "".join(f"; '{name}' is left out, as {role}" for name, role in left_out.items())
    ]
    for name, (*_, target) in splits.items() if "classes" in info else ():
        counts = zip(info["classes"][:20], target.bincount(minlength=len(info["classes"])).tolist(), strict=False)
        lines.append(f"{name} classes: " + ", ".join(f"{label}: {count:,}" for label, count in counts))
    return "\n".join(lines)
