"""The `curriculum` section: stages that follow each other."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from orchestration.config.values import Length, Settings
from orchestration.errors import SettingError, suggest

PLAIN = "data"  # the source of a stage that names none: the `data` section as it is
MOST_STAGES = 1000


class Stage(Settings):
    """A key that a stage leaves out takes the file's own value, and not the previous stage's."""

    duration: Length
    data: dict[str, NonNegativeFloat] = {PLAIN: 1.0}  # noqa: RUF012  # a weight for each source
    lr: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    sequence_length: PositiveInt | None = None
    cut_at: PositiveInt | None = None  # the step at which `resume_from` has ended it

    @field_validator("data", mode="before")
    @classmethod
    def _one_source(cls, value: Any) -> Any:
        return {value: 1.0} if isinstance(value, str) else value

    @field_validator("data")
    @classmethod
    def _has_weight(cls, weights: dict[str, float]) -> dict[str, float]:
        if not 0 < sum(weights.values()) < float("inf"):
            raise ValueError("needs a source with a weight above 0")
        return dict(sorted(weights.items()))  # the order in which they were written decides nothing

    @property
    def weights(self) -> dict[str, float]:
        return {name: weight for name, weight in self.data.items() if weight}


def all_sources(sources: Mapping[str, Any], stages: list[Stage]) -> dict[str, Any]:
    """Each source's changes to the `data` section. Preprocessing is fitted on the first source."""
    is_plain_used = bool(sources or stages) and (not stages or any(PLAIN in stage.data for stage in stages))
    found: dict[str, Any] = ({PLAIN: {}} if is_plain_used else {}) | {
        name: changes or {} for name, changes in sources.items()
    }
    for name, changes in found.items():
        if not isinstance(changes, dict) or not name.replace("-", "_").isidentifier():
            raise SettingError(
                f"sources.{name}", "should be a plain word, with the keys of data: that differ under it."
            )
    for index, stage in enumerate(stages):
        for name in set(stage.data) - set(found):
            raise SettingError(
                f"curriculum.{index}.data", f"names '{name}', which is not in sources. {suggest(name, found)}"
            )
    return found
