"""The `search` and `replicates` sections: which trainings an experiment is made of."""

import math
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from orchestration.config.space import VARIANT, Range, count_points
from orchestration.config.values import Duration, Location, Named, Settings, names_code
from orchestration.errors import suggest

MAX_TRIALS = 1_000_000
MAX_BUDGET = 100_000
MAX_REPLICATES = 10_000
ALGORITHMS = ("grid", "random", "tpe", "gp")
_MOST_TRIALS_IN_A_RUN = 100  # of a budget
_SCHEDULER_OPTIONS = {
    "none": (),
    "budget": (),
    "asha": ("grace_period", "reduction_factor", "max_t", "promote"),
    "median": ("grace_period", "min_samples_required"),
    "hyperband": ("reduction_factor", "max_t"),
    "pbt": ("perturbation_interval", "burn_in_period", "quantile_fraction", "resample_probability"),
}


class Replicates(Settings):
    seeds: PositiveInt = 1
    folds: PositiveInt = 1
    test_folds: PositiveInt = 1  # an outer loop of test folds, around the validation folds or share
    fuse: bool = True

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.count > MAX_REPLICATES:
            raise ValueError(f"makes {self.count:,} trainings of each configuration; the limit is {MAX_REPLICATES:,}")
        return self

    @property
    def splits(self) -> int:
        return self.folds * self.test_folds

    @property
    def count(self) -> int:
        return self.seeds * self.splits

    def test_fold(self, replicate: int) -> int:
        return replicate % self.splits // self.folds

    def changes(self, replicate: int, seed: int) -> dict[str, Any]:
        """A replicate's own settings. Numbers from `count` on have fresh seeds, for `search.confirm`."""
        changes: dict[str, Any] = {"seed": seed + replicate // self.splits} if replicate >= self.splits else {}
        if self.folds > 1:
            changes["data.val"] = {"fold": replicate % self.folds, "of": self.folds}
        if self.test_folds > 1:
            changes["data.test"] = {"fold": self.test_fold(replicate), "of": self.test_folds}
        return changes


class Scheduler(Named):
    """Tune's scheduler and its options. Time is counted in validations."""

    name: str = "none"
    grace_period: PositiveInt = 1
    reduction_factor: int = Field(3, ge=2)
    max_t: PositiveInt | None = None
    promote: bool = False
    min_samples_required: PositiveInt = 3
    perturbation_interval: PositiveInt = 1
    burn_in_period: NonNegativeInt = 0
    quantile_fraction: float = Field(0.25, gt=0, le=0.5)
    resample_probability: float = Field(0.25, ge=0, le=1)

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if names_code(self.name):
            return self
        if self.name not in _SCHEDULER_OPTIONS:
            raise ValueError(f"is '{self.name}', and not a dotted path. {suggest(self.name, _SCHEDULER_OPTIONS)[:-1]}")
        known = _SCHEDULER_OPTIONS[self.name]
        for option in self.dump(exclude_defaults=True, exclude={"name"}):
            if option not in known:
                raise ValueError(f"has {option}, which {self.name} doesn't take. {suggest(option, known)[:-1]}")
        if self.max_t and self.max_t < self.grace_period:
            raise ValueError("needs max_t to be at least grace_period")
        return self


class Search(Settings):
    budget: float | None = Field(None, ge=1, le=MAX_BUDGET)  # in whole runs
    trials: int | None = Field(None, gt=0, le=MAX_TRIALS)
    time: Duration | None = None
    algorithm: Literal["grid", "random", "tpe", "gp"] | Named | None = None
    scheduler: Scheduler = Scheduler()
    fuse: Literal["auto", False] | PositiveInt = "auto"
    share: bool = True
    space: dict[str, Range] = Field({})
    variants: dict[str, dict[str, Any] | None] = Field({})  # becomes a choice in `space`
    start: list[dict[str, Any]] = Field([])
    start_from: Location | None = None
    confirm: int = Field(0, ge=0, le=MAX_REPLICATES)
    confirm_top: PositiveInt = 3

    @model_validator(mode="before")
    @classmethod
    def _choose_algorithm(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("budget") is not None:
            return value | {
                "algorithm": value.get("algorithm") or "gp",
                "scheduler": value.get("scheduler") or "budget",
            }
        if isinstance(value, dict) and not value.get("algorithm"):
            return {**value, "algorithm": "tpe" if value.get("trials") or value.get("time") else "grid"}
        return value

    @model_validator(mode="before")
    @classmethod
    def _variants_are_a_choice(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(variants := value.get("variants"), dict) and variants):
            return value
        if not all(isinstance(settings, dict | None) for settings in variants.values()):
            return value
        choice = {"choice": list(variants), "variants": {name: settings or {} for name, settings in variants.items()}}
        return value | {"variants": {}, "space": (value.get("space") or {}) | {VARIANT: choice}}

    @field_validator("algorithm", mode="before")
    @classmethod
    def _ours_or_dotted(cls, value: Any) -> Any:
        name = str(value.get("name") if isinstance(value, dict) else value)
        if name in ALGORITHMS and value in (name, {"name": name}):
            return name
        if not names_code(name):
            names = f"{', '.join(ALGORITHMS[:-1])} or {ALGORITHMS[-1]}"
            raise ValueError(f"should be {names}, which take no options, or a dotted path, but is {value}")
        return value

    @field_validator("fuse", mode="before")
    @classmethod
    def _true_is_auto(cls, value: Any) -> Any:
        return "auto" if value is True else value

    @property
    def algorithm_name(self) -> str:
        return self.algorithm.name if isinstance(self.algorithm, Named) else str(self.algorithm)

    def trial_limit(self, imported: int = 0) -> int:
        """The most trials there will be. None is run twice, so a small space may be the limit."""
        unasked = math.inf if self.algorithm == "grid" else MAX_TRIALS
        if self.budget:
            unasked = min(MAX_TRIALS, self.budget * _MOST_TRIALS_IN_A_RUN)
        return int(min(count_points(self.space), imported + (self.trials or unasked)))
