"""Tables to encoded splits."""

from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import Field, field_validator
from torch.utils.data import TensorDataset

from orchestration import DataSettings, InputError, Location, SettingError, Splits, find_column, read_table, split_rows
from trainables.tabular import columns
from trainables.tabular.targets import find_classes, is_classification


class TableSettings(DataSettings):
    target: str
    task: Literal["auto", "classification", "regression"] = "auto"
    group: str | None = None  # a column, such as the subject, whose rows stay in one split
    features: list[str] | None = None
    drop: list[str] = Field([])
    categorical: list[str] = Field([])

    @field_validator("features", "drop", "categorical", mode="before")
    @classmethod
    def _one_or_many(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names


class FileSettings(TableSettings):
    path: Location


def encode_splits(table: pa.Table, source: str, settings: TableSettings, fitted: dict[str, Any] | None) -> Splits:
    def named(key: str, names: list[str]) -> list[str]:
        try:
            return [find_column(table, name) for name in names]
        except LookupError as error:
            raise SettingError(f"data.{key}", f"{source} {error.args[0]}") from None

    [target] = named("target", [settings.target])
    categorical, unused = named("categorical", settings.categorical), {target, *named("drop", settings.drop)}
    groups = None
    for group in named("group", [settings.group] if settings.group else []):
        unused.add(group)
        if (groups := columns.as_text(table[group])).null_count:
            raise InputError(
                f"{source}, column '{group}', row {pc.index(groups.is_null(), True).as_py() + 1}: has no group."
            )
    features = [name for name in named("features", settings.features or table.column_names) if name not in unused]
    if not features:
        raise SettingError("data.target", f"is the only column of {source} that is left to use.")
    _require_targets(table[target], where := f"{source}, column '{target}'")
    if fitted:
        features, classes = [*fitted["numeric"], *fitted["categorical"]], fitted.get("classes")
        own = dict(zip([*features, fitted["target"]], [*named("features", features), target], strict=True))
        table = pa.table({name: table[spelling] for name, spelling in own.items()})
        target = fitted["target"]
    else:
        classifies = is_classification(table[target], settings.task, target in categorical, where)
        classes = find_classes(table[target]) if classifies else None
    rows = split_rows(table.num_rows, settings, columns.codes(table[target], classes) if classes else None, groups)
    info = fitted or _fit(table.select([*features, target]), rows.train, categorical, classes, source)

    whole = _encode(table, info, source)
    splits = {name: [tensor[own] for tensor in whole] for name, own in rows._asdict().items() if len(own)}
    for name in ("val", "test"):
        if isinstance(location := getattr(settings, name), str):
            splits[name] = _encode(_read_like(location, [*features, target], settings), info, location)
    datasets: dict[str, Any] = {name: TensorDataset(*tensors) for name, tensors in splits.items()}
    labels = splits["train"][-1] if classes else None
    return Splits(**datasets, info=info, description=_describe(info, splits), labels=labels)


def _fit(table: pa.Table, rows: Any, categorical: list[str], classes: list[str] | None, source: str) -> dict[str, Any]:
    """On these rows. The last column is the target."""
    *features, target = table.column_names
    training = table.take(rows)
    info: dict[str, Any] = {"target": target, "numeric": {}, "categorical": {}, "dates": []}
    for name in features:
        where = f"{source}, column '{name}'"
        if name not in categorical and columns.is_numeric(table[name]):
            info["numeric"][name] = columns.fit_numeric(columns.as_numbers(table[name], where)[rows])
            info["dates"] += [name] * pa.types.is_temporal(table[name].type)
            continue
        if name not in categorical:
            columns.require_categories(table[name], where)
        info["categorical"][name] = columns.fit_categories(training[name])
    if classes:
        info["classes"] = classes
        is_plain = pa.types.is_primitive(table[target].type) and not pa.types.is_temporal(table[target].type)
        info["labels"] = pc.cast(pa.array(classes), table[target].type).to_pylist() if is_plain else classes
    else:
        info["target_fit"] = columns.fit_numeric(
            columns.as_numbers(table[target], f"{source}, column '{target}'")[rows]
        )
    return info


def table_schema(info: dict[str, Any], labelled: bool) -> pa.Schema:
    kinds = {name: pa.timestamp("us") if name in info["dates"] else pa.float64() for name in info["numeric"]}
    kinds |= dict.fromkeys(info["categorical"], pa.string())
    is_a_number = type(info.get("labels", [0])[0]) in (int, float)
    return pa.schema(kinds | ({info["target"]: pa.float64() if is_a_number else pa.string()} if labelled else {}))


def encode_new(table: pa.Table, info: dict[str, Any], labelled: bool) -> TensorDataset:
    source = "The new data"
    if not labelled:
        return TensorDataset(*columns.encode_features(table, info, source))
    _require_targets(table[info["target"]], f"{source}, column '{info['target']}'")
    return TensorDataset(*_encode(table, info, source))


def _require_targets(column: pa.ChunkedArray, where: str) -> None:
    missing = pc.is_null(column, nan_is_null=True)
    if count := pc.sum(missing).as_py():
        raise InputError(
            f"{where}, row {pc.index(missing, True).as_py() + 1}: has no target ({count} such in all). Fill them in "
            "or remove them; if a word such as NA is a class, name the column in data.categorical."
        )


def _read_like(location: str, names: list[str], settings: TableSettings) -> pa.Table:
    table = read_table(location, text=settings.categorical)
    try:
        table = pa.table({name: table[find_column(table, name)] for name in names})
    except LookupError as error:
        raise InputError(f"{location} {error.args[0]}") from None
    _require_targets(table[names[-1]], f"{location}, column '{names[-1]}'")
    return table


def _encode(table: pa.Table, info: dict[str, Any], source: str) -> list[torch.Tensor]:
    column, where = table[info["target"]], f"{source}, column '{info['target']}'"
    if "classes" in info:
        target = columns.codes(column, info["classes"])
        if (target < 0).any():
            row = int(target.argmin())
            raise InputError(f"{where}, row {row + 1}: '{column[row]}' is not a class of the training file.")
    else:
        target = columns.as_numbers(column, where)
    return [*columns.encode_features(table, info, source), torch.tensor(target)]


def _describe(info: dict[str, Any], splits: dict[str, list[torch.Tensor]]) -> str:
    task = "classification" if "classes" in info else "regression"
    kinds = f"{len(info['numeric'])} numeric and {len(info['categorical'])} categorical columns"
    lines = [f"{task} of '{info['target']}' from {kinds}"]
    for name, (*_, target) in splits.items() if "classes" in info else ():
        counts = zip(info["classes"][:20], target.bincount(minlength=len(info["classes"])).tolist(), strict=False)
        lines.append(f"{name} classes: " + ", ".join(f"{label}: {count:,}" for label, count in counts))
    return "\n".join(lines)
