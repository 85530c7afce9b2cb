"""The kinds of value that settings are made of."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    model_validator,
)
from pydantic_core import core_schema


class Settings(BaseModel):
    """A section of the experiment file. Subclass it and annotate its keys; any other key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)
    code_keys: ClassVar[tuple[str, ...]] = ()  # keys of `model:` that may name the user's code, for `resolve`

    def dump(self, **options: Any) -> dict[str, Any]:
        """Plain values, as they would be written in a file."""
        return self.model_dump(mode="json", by_alias=True, **options)

    def hub_models(self) -> dict[str, str]:
        """The Hugging Face models that this section names, each by its key for a revision, which is set to a commit."""
        return {}


def _truth_of_a_word(value: Any) -> Any:
    words = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


# A value that goes unchecked to someone else's code, where the text "no" would count as true.
Argument = Annotated[Any, BeforeValidator(_truth_of_a_word)]


def _number_in_quotes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_number_in_quotes, value))
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", value):
        return float(value) if set(value) & set(".eE") else int(value)
    return value


# For optimizers and schedules, which take no text that looks like a number.
NumericArgument = Annotated[Argument, BeforeValidator(_number_in_quotes)]


class Named(Settings):
    """Something chosen by name. Keys that aren't declared are its own arguments."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Argument]
    name: str

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def names_code(name: object) -> bool:
    """Whether a name is a dotted path or `file.py:Class`."""
    return isinstance(name, str) and bool(set(name) & {".", ":"})


class Location(str):
    """A path or a URI that pyarrow opens. Like a `Path` setting, it is made absolute and fingerprinted."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        text = core_schema.str_schema(min_length=1, coerce_numbers_to_str=True)
        return core_schema.no_info_after_validator_function(cls, text)


def _as_location_if_local(name: str) -> str:
    return Location(name) if os.path.isabs(name) or name.startswith((".", "~")) or os.path.isdir(name) else name


# A model's name on a hub, or its folder.
NameOrFolder = Annotated[str, AfterValidator(_as_location_if_local)]


def is_uri(location: str) -> bool:
    return "://" in location


class Fold(NamedTuple):
    """One of several parts of the rows, counted from 0."""

    fold: int
    of: int


def _share_or_file(value: Any) -> float | Location | Fold:
    if isinstance(value, dict | Fold):
        given = value._asdict() if isinstance(value, Fold) else value
        if set(given) != set(Fold._fields) or any(type(number) is not int for number in given.values()):
            raise ValueError("should name a fold as {fold: 0, of: 5}")
        if not 0 <= given["fold"] < given["of"] > 1:
            raise ValueError("needs at least 2 folds, and counts them from 0")
        return Fold(**given)
    if isinstance(value, str):
        number = re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", value)
        if not number:
            return Location(value)
        value = float(number[1]) / (100 if number[2] else 1)
    if value is None or value is False:
        return 0.0
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    raise ValueError("should be a share below 1, such as 0.2, or a file")


ShareOrFile = Annotated[
    float | Location | Fold,
    PlainValidator(_share_or_file),
    PlainSerializer(lambda part: part._asdict() if isinstance(part, Fold) else part),
]


class DataSettings(Settings):
    """The keys that every `data:` section has."""

    val: ShareOrFile = 0.2
    test: ShareOrFile = 0.0
    split_seed: int = 0
    weighted_loss: bool = False
    balanced_sampling: bool = False


class Span(NamedTuple):
    """A length of training, with its unit."""

    amount: float
    unit: Literal["steps", "epochs", "seconds", "samples", "tokens"]

    def __str__(self) -> str:
        return f"{self.amount:.12g} {self.unit}"

    def in_steps(self, steps_per_epoch: int) -> int:
        return max(1, round(self.amount * (steps_per_epoch if self.unit == "epochs" else 1)))


_UNITS = {
    "step": Span(1, "steps"),
    "epoch": Span(1, "epochs"),
    "sample": Span(1, "samples"),
    "token": Span(1, "tokens"),
    **dict.fromkeys(["", "sec", "second"], Span(1, "seconds")),
    **dict.fromkeys(["m", "min", "minute"], Span(60, "seconds")),
    **dict.fromkeys(["h", "hour"], Span(3600, "seconds")),
    **dict.fromkeys(["d", "day"], Span(86400, "seconds")),
}


def _in_digits(text: str) -> str:
    """Rewrites amounts such as "2.5M tokens" and "10_000 steps" as plain numbers."""
    powers = {"k": "e3 ", "m": "e6 ", "b": "e9 "}
    return re.sub(r"(?<=\d) ?([kmb]) ?(?=step|sample|token)", lambda found: powers[found[1]], text.replace("_", ""))


def _span_in(*units: str, example: str) -> PlainValidator:
    def parse(value: Any) -> Span:
        parts = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?)?\s*([a-z]+)", _in_digits(str(value).strip().lower()))
        unit = _UNITS.get(parts[2].removesuffix("s")) if parts else None
        if not parts or not unit or unit.unit not in units or float(parts[1] or 1) == 0:
            raise ValueError(f"should be a positive number with its unit, such as {example}")
        return Span(float(parts[1] or 1) * unit.amount, unit.unit)

    return PlainValidator(parse)


_AS_TEXT = PlainSerializer(str)
Interval = Annotated[Span, _span_in("steps", "epochs", example="200 steps or 1 epoch"), _AS_TEXT]
Duration = Annotated[Span, _span_in("seconds", example="90s, 30min or 2h"), _AS_TEXT]
Length = Annotated[Span, _span_in("steps", "epochs", "samples", "tokens", example="2 epochs or 5M tokens"), _AS_TEXT]
AnySpan = Annotated[Span, _span_in("steps", "epochs", "seconds", example="10min or 500 steps"), _AS_TEXT]
