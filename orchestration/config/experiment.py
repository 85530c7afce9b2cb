"""Every key of the experiment file."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from orchestration.config.curriculum import MOST_STAGES, Stage
from orchestration.config.roles import Actors, Auxiliary, Role
from orchestration.config.search import Replicates, Search
from orchestration.config.sections import optimizer_on_top_of
from orchestration.config.values import AnySpan, Duration, Interval, Location, Named, NumericArgument, Settings, Span

DEFAULT_EPOCHS = 10
# These mean nothing to a function or a command.
LOOP_SECTIONS = (
    *("data", "model", "sources", "curriculum", "tasks", "actors"),
    *("optimizer", "optimizers", "lr_scheduler", "trainer", "inference", "refit"),
)

Mode = Literal["min", "max"]

_LOWER_IS_BETTER = {
    "loss",
    "error",
    "mse",
    "rmse",
    "mae",
    "mape",
    "nll",
    "perplexity",
    "wer",
    "latency",
    "hausdorff",
    "hausdorff95",
}
_HIGHER_IS_BETTER = {
    "accuracy",
    "acc",
    "f1",
    "auroc",
    "auc",
    "precision",
    "recall",
    "r2",
    "dice",
    "iou",
    "return",
    "reward",
}


def known_mode(metric: str) -> Mode | None:
    """The direction of a metric whose name leaves no doubt: `val/dice_loss` is a loss."""
    if metric == "parameter_count":
        return "min"
    *others, last_word = re.split(r"[^a-z0-9]+", metric.lower().rpartition("/")[2])
    if {"neg", "negative", "minus"} & set(others):
        return None
    return "min" if last_word in _LOWER_IS_BETTER else "max" if last_word in _HIGHER_IS_BETTER else None


class ParameterGroup(Settings):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, NumericArgument]
    match: Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]


class Optimizer(Named):
    __pydantic_extra__: dict[str, NumericArgument]
    name: str = "AdamW"
    groups: list[ParameterGroup] = Field([])


class LrScheduler(Named):
    __pydantic_extra__: dict[str, NumericArgument]
    interval: Literal["step", "epoch", "validation"] | None = None
    metric: str | None = None


class Trainer(Settings):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 64
    micro_batches: PositiveInt = 1
    shuffle: bool = True
    drop_last: bool = False
    validate_every: Interval = Span(1, "epochs")
    validate_first: bool = False
    evaluator: bool | None = None  # validates in a process of its own; by default, if there are actors
    val_batch_size: PositiveInt | None = None
    val_batches: PositiveInt | None = None
    log_every: Interval = Span(1, "epochs")
    histograms_every: Interval | None = None
    patience: PositiveInt | None = None
    min_delta: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    clip_value: PositiveFloat | None = None
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    strategy: Literal["ddp", "fsdp"] = "ddp"
    activation_checkpointing: bool = False
    compile: bool = False
    cuda_graphs: bool = True
    loader_workers: NonNegativeInt = 0
    init: Literal["xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal", "orthogonal"] | None = None
    deterministic: bool = False
    resume_from: Location | None = None
    pretrained: Location | None = None

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.resume_from and self.pretrained:
            raise ValueError("has both resume_from (the whole state) and pretrained (weights only); keep one")
        return self

    def total_steps(self, steps_per_epoch: int) -> int:
        by_epochs = (self.epochs or DEFAULT_EPOCHS) * steps_per_epoch
        return min(self.steps, by_epochs) if self.steps and self.epochs else self.steps or by_epochs


class Checkpoint(Settings):
    every: AnySpan = Span(600, "seconds")
    keep: PositiveInt = 5
    numbered: Interval | None = None


class Goal(Settings):
    metric: str = "val/loss"
    mode: Mode = "min"

    @model_validator(mode="before")
    @classmethod
    def _infer_mode(cls, value: Any) -> Any:
        value = {"metric": value} if isinstance(value, str) else value
        if not isinstance(value, dict) or value.get("mode") or not isinstance(value.get("metric"), str):
            return value
        if not (mode := known_mode(value["metric"])):
            raise ValueError(f"doesn't say whether '{value['metric']}' should rise or fall; add mode: max or min")
        return {**value, "mode": mode}

    @field_validator("metric")
    @classmethod
    def _not_test_data(cls, metric: str) -> str:
        if metric.startswith("test/"):
            raise ValueError("can't be a test metric, since test data is scored only after selection; use val/")
        return metric

    @property
    def deciding_keys(self) -> tuple[str, ...]:
        """The settings that change what this metric measures, so that scores under them can't be compared."""
        is_the_loss = self.metric.endswith(("/loss", "/perplexity"))
        return ("data.weighted_loss", "data.tokenizer", "model.loss") if is_the_loss else ()

    def cost(self, score: float) -> float:
        """The score on a scale where lower is better, and anything that isn't finite is worst."""
        return math.inf if not math.isfinite(score) else float(score if self.mode == "min" else -score)


class Objective(Goal):
    """The first goal picks checkpoints, prunes and ranks. With more, there is also a Pareto front."""

    also: list[Goal] = Field([])

    @model_validator(mode="before")
    @classmethod
    def _from_a_list(cls, value: Any) -> Any:
        if not (isinstance(value, list) and value):
            return value
        return (value[0] if isinstance(value[0], dict) else {"metric": value[0]}) | {"also": value[1:]}

    def of_each(self, tasks: Iterable[str]) -> Goal:
        """The per-task metric that forgetting is measured in: the objective if tasks have it, and else the loss."""
        split, _, name = self.metric.partition("/")
        name = next((name.removeprefix(f"{task}/") for task in tasks if name.startswith(f"{task}/")), name)
        return Goal(metric=f"val/{name}", mode=self.mode) if split == "val" and name != "forgetting" else Goal()

    @property
    def goals(self) -> list[Goal]:
        return [self, *self.also]


class Inference(Settings):
    """Predictions written during training."""

    every: Interval = Span(1, "epochs")
    start: Interval | None = None
    split: Literal["train", "val"] = "val"
    embeddings: str | None = None  # the name of a module, whose output is written too


class TaskSettings(Settings):
    """For a trainable whose data is Tasks."""

    order: Literal["uniform", "size", "temperature", "rotation", "sequence"] = "uniform"
    temperature: PositiveFloat = 2.0
    turn: Interval | None = None
    memory: ByteSize = ByteSize(10**9)  # for idle heads; the rest wait on disk
    freeze: Literal["shared", "heads"] | None = None
    head_from: str | None = None  # the task of `trainer.pretrained` whose head every task starts from


class Resources(Settings):
    workers: PositiveInt = 1
    cpus: PositiveFloat = 1
    gpus: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = "auto"
    retries: NonNegativeInt = 3
    timeout: Duration = Span(1800, "seconds")  # without a batch done, after which a worker counts as hung
    actors: Role = Role()
    evaluator: Role = Role()
    server: Role = Role()
    auxiliary: Auxiliary | None = None


class Environment(Settings):
    pip: list[str] = Field([])
    env: list[str] = Field([])
    code: list[Path] = Field([])

    @field_validator("env", mode="before")
    @classmethod
    def _names_only(cls, names: Any) -> Any:
        if not isinstance(names, list) or not all(str(name).isidentifier() for name in names):
            raise ValueError("should list names only, such as [HF_TOKEN]; the values come from your shell")
        return names


class Mlflow(Settings):
    uri: str | None = None
    experiment: str | None = Field(None, min_length=1)  # by default, `name`
    enabled: bool = True


class Experiment(Settings):
    name: str
    tags: dict[str, str | bool | None] = Field({})
    seed: NonNegativeInt = 0
    trainable: str = ""
    command: str | list[str] | None = None  # in place of a trainable
    params: dict[str, Any] = Field({})  # for a function or a command
    data: Any = Field({})  # validated by the trainable's own Data and Model classes
    model: Any = Field({})
    sources: dict[str, Any] = Field({})  # named changes to `data`
    curriculum: list[Stage] = Field([], max_length=MOST_STAGES)
    tasks: TaskSettings = TaskSettings()
    actors: Actors = Actors()
    optimizer: Optimizer = Optimizer()
    optimizers: dict[str, Optimizer] = Field({})
    lr_scheduler: LrScheduler | None = None
    trainer: Trainer = Trainer()
    checkpoint: Checkpoint = Checkpoint()
    objective: Objective = Objective()
    replicates: Replicates = Replicates()
    inference: Inference | None = None
    search: Search | None = None
    refit: bool = False  # train the winner's settings again, on training and validation data
    # Set by us in that training alone: the share of its steps after which the winner was at its best.
    refit_share: SkipJsonSchema[float | None] = Field(None, exclude=True)
    callbacks: list[Named] = Field([])  # subclasses of `ray.tune.Callback`
    resources: Resources = Resources()
    environment: Environment = Environment()
    storage: Location | None = None
    mlflow: Mlflow = Mlflow()

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, value: Any) -> Any:
        """A heading with nothing under it, such as `model:`, means the defaults."""
        return {key: part for key, part in value.items() if part is not None or key not in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _named_optimizers_inherit(cls, value: Any) -> Any:
        if not isinstance(named := value.get("optimizers"), dict):
            return value
        base = value.get("optimizer") or {}
        return value | {"optimizers": {name: optimizer_on_top_of(base, section) for name, section in named.items()}}

    @model_validator(mode="before")
    @classmethod
    def _keep_test_folds_out_of_the_search(cls, value: Any) -> Any:
        """A searcher would learn from every fold's validation rows, which are the other folds' test rows."""
        search, replicates = value.get("search"), value.get("replicates")
        is_nested = isinstance(replicates, dict) and replicates.get("test_folds", 1) != 1
        is_drawn = isinstance(search, dict) and any(map(search.get, ("budget", "trials", "time")))
        if is_nested and is_drawn and not search.get("algorithm"):
            return {**value, "search": {**search, "algorithm": "random"}}
        return value

    @field_validator("name")
    @classmethod
    def _fits_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"[^./\\?#\x00-\x1f][^/\\?#\x00-\x1f]*", name) or len(name.encode()) > 200:
            raise ValueError("names a folder, so keep it under 200 bytes, without / \\ ? # or a leading dot")
        return name

    def for_dry_run(self) -> Self:
        """A copy with compilation, CUDA graphs and loader processes turned off, for trying one batch."""
        quick = self.trainer.model_copy(update={"compile": False, "cuda_graphs": False, "loader_workers": 0})
        return self.model_copy(update={"trainer": quick})
