from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from orchestration import DataSettings, Location, Settings

Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Generation(Settings):
    seed: NonNegativeInt = 0
    train: Count = 5000  # graphs in each world
    valid: Count = 500
    test: Count = 1000
    longest: int = Field(6, ge=4, le=10)  # relations in a chain; shorter ones are too few to split
    noise: int = Field(8, ge=0, le=100)  # the most nodes off the path, each with two edges


class WorldSettings(DataSettings):
    path: Location | None = None
    worlds: PositiveInt | Annotated[list[str], Field(min_length=1)] | None = None  # names, or the first so many
    generate: Generation = Generation()
    val: float = 0.0
    test: float = 0.0

    @field_validator("worlds", mode="before")
    @classmethod
    def _names_in_one_text(cls, worlds: Any) -> Any:
        return [name.strip() for name in worlds.split(",")] if isinstance(worlds, str) else worlds

    @field_validator("val", "test", mode="before")
    @classmethod
    def _has_its_own_splits(cls, share: Any) -> float:
        if share:
            raise ValueError("can't be set, nor folded: each world has its own splits, which share no rule chain")
        return 0.0

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.generate != Generation():
            raise ValueError("has both path and generate; keep one")
        return self


class NetworkSettings(Settings):
    representation: Literal["param", "gcn", "gat"] = "param"
    composition: Literal["egat", "rgcn"] = "egat"
    per_world: Literal["composition", "representation", "nothing"] = "composition"
    width: PositiveInt = 32
    layers: PositiveInt = 6
    representation_layers: PositiveInt = 2
    attention_heads: PositiveInt = 2
    dropout: float = Field(0.0, ge=0, lt=1)
    hidden: list[PositiveInt] = Field([64])  # of the classifier
    nodes: Literal["marked", "random"] = "marked"
