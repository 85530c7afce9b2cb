"""What a way of running trials has to provide: a `RunnerPlan` in the driver, and a `Runner` in each worker."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from orchestration.trial.messages import Assignment
from orchestration.trial.session import Session

if TYPE_CHECKING:
    from orchestration.ranks import Ranks


class Runner(ABC):
    """It lives as long as its worker, and takes one assignment after another."""

    @abstractmethod
    def run(self, assignment: Assignment, session: Session) -> None:
        """Every rank calls this. An exception fails the run, and an `ExperimentError` the whole experiment."""

    def release_memory(self) -> None:  # noqa: B027
        """Called after each assignment, once no traceback refers to its objects."""

    def close(self) -> None:  # noqa: B027
        """Called when the worker has no more assignments."""


class HelperProcesses(Protocol):
    """Room that a backend has reserved beside a worker group, one place for each of `RunnerPlan.roles`."""

    @property
    def roles(self) -> Sequence[str]: ...

    def start(self, index: int, actor_class: Any, *arguments: Any) -> Any:
        """Starts a Ray actor in that place. It gets the arguments, and then a `HelperContext`."""


class HelperContext(NamedTuple):
    cpus: float
    gpus: float
    variables: dict[str, str]  # to set in its environment
    shared_data: Callable[[], Any]


@dataclass(frozen=True)
class WorkerContext:
    folder: str  # the experiment's
    ranks: Ranks
    shared_data: Callable[[], Any]  # `RunnerPlan.shared_data`, or None if it couldn't be sent
    helpers: HelperProcesses | None = None  # on Ray, for the first rank


class Prefixes(Protocol):
    """Tells how far two trials train alike, so that the search can train that part once."""

    def may_differ_later(self, key: str) -> bool:
        """Whether trials that differ only in this key may begin alike."""

    def digests(self, params: dict[str, Any], replicate: int) -> dict[int, bytes]:
        """For the step of each validation, a digest of all that has led up to it."""


class InheritedBest(NamedTuple):
    """The best validation of an earlier run that every trial continues."""

    step: int
    metrics: dict[str, float]
    location: str
    side_files: list[str]


class RunnerPlan(ABC):
    """All that the search and the backends know about a runner. The defaults turn each optional feature off."""

    fusion_obstacle: str | None = "this kind of trial can't be fused"  # completes "Trials run one at a time, since"
    can_ever_fuse = True  # if not, the obstacle isn't worth a line
    can_step_together = False  # in lockstep, even where they can't be fused
    may_use_ray = False  # even with `--local`
    fold_sizes: Sequence[int] = ()  # each fold's training rows; only folds of one size can be fused
    validations: int | None = None  # in a whole run, if that is known beforehand
    final_tasks: Sequence[str] = ()  # those of FINAL_TASKS that it can do, for the winner
    roles: tuple[str, ...] = ()  # a helper process for each, as `resources` names them
    shared_data: Any = None  # loaded by the driver, so that workers need not load it again
    shared_bytes: float = math.inf
    prefixes: Prefixes | None = None
    inherited: InheritedBest | None = None

    @abstractmethod
    def settings_of(self, params: dict[str, Any], replicate: int, halvings: int) -> dict[str, Any]:
        """A run's `RunSpec.settings`, given its trial's searched values and how often it has run out of memory."""

    @abstractmethod
    def runner_factory(self) -> Callable[[WorkerContext], Runner]:
        """It is pickled and sent to each worker."""

    def make_whole(self, checkpoint: str) -> bool:
        """Writes the frozen weights that a checkpoint refers to into it. False if one of the files is damaged."""
        raise NotImplementedError
