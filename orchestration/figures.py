"""What a trainable can show in the report. Figures are stored as JSON, so that the report runs no user code."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

_Plain = BeforeValidator(lambda values: values.tolist() if hasattr(values, "tolist") else values)


class Heatmap(BaseModel, coerce_numbers_to_str=True):
    """A matrix with named rows and columns, such as a confusion matrix."""

    kind: Literal["heatmap"] = "heatmap"
    title: str
    values: Annotated[list[list[float | None]], _Plain]
    rows: list[str]
    columns: list[str]
    row_title: str = ""
    column_title: str = ""


class Picture(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    kind: Literal["picture"] = "picture"
    title: str
    png: bytes


Figure = Heatmap | Picture
FIGURES = TypeAdapter(list[Annotated[Figure, Field(discriminator="kind")]])
FIGURES_FILE = "figures.json"
_MOST_CLASSES = 50


def confusion_matrix(predicted: Any, true: Any, names: list[str]) -> list[Figure]:
    """From tensors of class numbers. Past 50 classes it would be unreadable, and there is none."""
    if (count := len(names)) > _MOST_CLASSES:
        return []
    values = (true * count + predicted).flatten().bincount(minlength=count**2).reshape(count, count)
    titles = {"title": "Confusion matrix", "row_title": "true", "column_title": "predicted"}
    return [Heatmap.model_validate(titles | {"values": values, "rows": names, "columns": names})]
