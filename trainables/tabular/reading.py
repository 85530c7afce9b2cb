"""The keys of `data:`, and the table that they name."""

import contextlib
import re
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import Field, field_validator, model_validator

from orchestration import DataSettings, Location, SettingError, find_columns, read_table
from orchestration.data.cells import with_dates

_PLACE = re.compile(r"-?\d+")
_NUMBER = re.compile(r"-?[\d.,]+")


class TableSettings(DataSettings):
    target: str | Annotated[list[str], Field(min_length=1)]
    task: Literal["auto", "classification", "regression"] = "auto"
    group: str | None = None  # a column, such as the subject, whose rows stay in one split
    time: str | None = None  # a column of dates or numbers; the latest rows are held out
    features: list[str] | None = None
    drop: list[str] = Field([])
    categorical: list[str] = Field([])
    header: bool = True

    @field_validator("features", "drop", "categorical", mode="before")
    @classmethod
    def _one_or_many(cls, names: Any) -> Any:
        return [names] if isinstance(names, str | int) else names

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.time and self.group:
            raise ValueError("has both time and group. Keep time to score on later rows, or group for other subjects")
        return self

    @property
    def text_columns(self) -> list[str]:
        return [name for name in (*self.categorical, *self.drop) if name.casefold() != (self.time or "").casefold()]


class FileSettings(TableSettings):
    path: Location


def read_file(location: str, settings: TableSettings) -> pa.Table:
    table, text = read_table(location, settings.text_columns, settings.header), set(settings.text_columns)
    targets = [settings.target] if isinstance(settings.target, str) else settings.target
    by_place = {*filter(_PLACE.fullmatch, targets)} - {*table.column_names}
    numbers = [name for place, name in enumerate(table.column_names) if _NUMBER.fullmatch(name) and name != str(place)]
    if by_place and "header" not in settings.model_fields_set and 2 * len(numbers) >= table.num_columns:
        raise SettingError("data.header", f"is needed, since {location} begins with numbers. Set it to false or true.")
    with contextlib.suppress(LookupError):
        text.update(by_name_or_place(table, list(filter(_PLACE.fullmatch, settings.text_columns))))
    if text != set(settings.text_columns):
        table = read_table(location, text, settings.header)
    folded = {name.casefold() for name in text}
    return with_dates(table, {name for name in table.column_names if name.casefold() in folded})


def by_name_or_place(table: pa.Table, names: list[str]) -> list[str]:
    """A number that names no column is a place, counted from 0, or from -1 at the end."""
    written = table.column_names
    places = {name: int(name) for name in set(names) - set(written) if _PLACE.fullmatch(name)}
    for name in (name for name, place in places.items() if place not in range(-len(written), len(written))):
        raise LookupError(f"has no column '{name}', and only {len(written)} columns, counted from 0.")
    return find_columns(table, [written[places[name]] if name in places else name for name in names])
