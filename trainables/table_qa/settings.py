from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from orchestration import DataSettings, Location, NameOrFolder, Settings, ShareOrFile

SMALL = "small"


class QuestionSettings(DataSettings):
    path: Location | None = None  # a file of questions, or a data set's folder
    train: str | None = None  # in a folder: a pattern for the training files
    # By default, the folder's development set, or else a fifth of the tables.
    val: ShareOrFile | None = None  # type: ignore[assignment]
    tables: Location | None = None  # the folder that the questions' paths start from, or a tables.jsonl
    programs: Location | None = None  # a saved_programs.json
    generate: int | None = Field(None, ge=100, le=1_000_000)  # made-up questions, in place of a path
    search: NonNegativeInt = 1000  # the beginnings of programs that the warm start tries for each question
    keep: PositiveInt = 10  # the programs that it keeps

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.generate:
            raise ValueError("has both path and generate; keep one")
        return self


class ParserSettings(Settings):
    encoder: NameOrFolder = SMALL  # or a Hugging Face name
    revision: str | None = None  # of that model
    tune_after: NonNegativeInt | None = None  # the step from which a Hugging Face model's own weights learn
    parser: Literal["plain", "sketch_first"] = "plain"
    width: int = Field(128, ge=2, multiple_of=2)
    dropout: float = Field(0.2, ge=0, lt=1)
    beam: PositiveInt = 5

    # A file that leaves it out gets `default_method`. Stored folders are named by their differences from this value,
    # so it has to stay.
    method: Literal["mapo", "mml"] | None = Field("mapo", json_schema_extra={"default": "mml"})
    least_replay_weight: float = Field(0.1, ge=0, le=1)
    replay_from: PositiveInt = 3  # the likeliest programs of the buffer
    replay_samples: PositiveInt = 1
    policy_samples: NonNegativeInt = 1
    explore: NonNegativeInt = 5  # programs to try that haven't been tried
    explore_by: Literal["sampling", "beam"] = "sampling"
    buffer: PositiveInt = 20  # the most programs for one question
    consistency: NonNegativeFloat = 0.0  # the weight of similar questions' support
    sketches: NonNegativeInt = 0  # how many predicted sketches guide exploration

    @property
    def default_method(self) -> str:
        """MML learns faster, but would ignore MAPO's own keys."""
        return "mapo" if self.model_fields_set & {"least_replay_weight", "replay_samples", "policy_samples"} else "mml"

    def hub_models(self) -> dict[str, str]:
        return {} if self.encoder == SMALL or isinstance(self.encoder, Location) else {"revision": self.encoder}

    @model_validator(mode="after")
    def _has_weights_to_tune(self) -> Self:
        if self.tune_after is not None and self.encoder == SMALL:
            raise ValueError("has tune_after, which is for a Hugging Face encoder")
        return self
