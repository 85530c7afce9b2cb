"""The settings of the processes that work beside a trial's learner: actors, the evaluator and the server."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from orchestration.config.values import Settings

MOST_ACTORS = 1000
RESERVING_KEYS = ("actors.count", "actors.server", "trainer.evaluator")  # all trials of a sweep reserve alike


class Psi(Settings):
    """Learned weights over the data's categories."""

    lr: PositiveFloat = 1.0
    every: PositiveInt = 10


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class Actors(Settings):
    """For a trainable that has `act`."""

    count: Annotated[int, Field(ge=1, le=MOST_ACTORS)] = 2
    queue: PositiveInt | None = None  # batches asked for ahead of the learner; by default two for each actor
    sync_every: PositiveInt = 4  # steps between versions of the weights
    max_lag: NonNegativeInt | None = None  # steps; by default, what the two above allow
    patience: PositiveInt | None = None  # batches in a row without experience; by default two epochs, or 200
    server: str | None = None  # the module that one server runs for all actors
    psi: Annotated[Psi | None, BeforeValidator(_switch)] = None


class Role(Settings):
    """What each process of one kind reserves."""

    cpus: Literal["auto"] | NonNegativeFloat = "auto"
    gpus: Annotated[float, Field(ge=0, le=1)] = 0


class Auxiliary(Settings):
    """A module that the learner trains on another device than the rest: a second GPU, or the CPU."""

    module: str
    gpus: Literal[0, 1] = 1
