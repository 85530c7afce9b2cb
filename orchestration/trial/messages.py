"""What the driver sends to a worker group, and what comes back."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

COPIED = "-from-"  # in the name of a checkpoint that was taken over from another trial
FROZEN = "frozen-"  # begins the name of a side file of frozen weights
REFIT = -1  # as a replicate's number: the winner's training on training and validation data, which is its last run

Task = Literal["train", "confirm", "test", "baseline", "figures"]
FINAL_TASKS = ("test", "baseline", "figures")  # these train nothing


def checkpoint_folder(trial: int) -> str:
    return f"checkpoints/trial-{trial:04d}"


def beside(checkpoint: str, name: str) -> str:
    """Where a side file is. Frozen weights serve every trial, and so lie one folder up."""
    return f"checkpoints/{name}" if name.startswith(FROZEN) else f"{checkpoint.rpartition('/')[0]}/{name}"


class RunId(NamedTuple):
    """A run is one training of a trial's settings, with one seed and one fold."""

    trial: int
    replicate: int = 0

    def __str__(self) -> str:
        return f"{self.trial} ({self.label.replace('-', ' ')})" if self.replicate else str(self.trial)

    @property
    def label(self) -> str:
        return "refit" if self.replicate == REFIT else f"replicate-{self.replicate}"

    def checkpoint(self, step: int, ending: str = ".pt") -> str:
        replicate = f"-{self.label}" if self.replicate else ""
        return f"{checkpoint_folder(self.trial)}/step-{step:07d}{replicate}{ending}"

    def copy_of(self, step: int, donor: RunId, checkpoint: str) -> str:
        """The name for this run's copy of a checkpoint of `donor`."""
        return self.checkpoint(step, f"{COPIED}{donor.trial}.{checkpoint.rpartition('.')[2]}")

    @property
    def folder(self) -> str:
        """For the files that a function or a command writes itself."""
        return f"trials/trial-{self.trial:04d}" + (f"/{self.label}" if self.replicate else "")

    def artifact(self, name: str) -> str:
        replicate = f"{self.label}/" if self.replicate else ""
        return f"artifacts/trial-{self.trial:04d}/{replicate}{name}"


@dataclass(frozen=True)
class RunSpec:
    """All that a runner is told about one run."""

    run: RunId
    settings: dict[str, Any]
    checkpoints: tuple[str, ...] = ()  # to continue from, newest first; relative to the experiment folder
    first_weights: str | None = None  # another trial's checkpoint to take weights from, likewise


@dataclass(frozen=True)
class Lockstep:
    """What a worker has found out about sharing batches and the outputs of frozen modules among trials."""

    width: int = 1
    share: float = 0.0  # of a step's time; 0 if sharing doesn't pay
    has_frozen_modules: bool = False
    reason: str | None = None  # why trials don't step together, if they have anything to share


@dataclass(frozen=True)
class Assignment:
    """Work for one worker group: a single run, or a cohort of runs that step together."""

    number: int
    members: tuple[RunSpec, ...]
    objective: str  # the metric that makes a report a validation
    task: Task = "train"
    rungs: range | frozenset[int] = frozenset()  # the validations after which to wait for the scheduler
    measure_up_to: int = 0  # if set, time cohorts of up to this width, to find the best
    measure_within: float = math.inf  # a cohort of that width should take no more seconds than this
    lockstep: Lockstep | None = Lockstep()  # None asks the worker to find out
    is_in_lockstep: bool = False  # if not, several members are fused


@dataclass(frozen=True)
class Fusion:
    """What a worker has found out about fusing trials of one shape."""

    width: int = 1
    narrowest: int = 2  # below this, single trials are faster
    speedup: float | None = None
    reason: str | None = None  # why they can't be fused
    members_differ: bool = False  # in more than their dropout rates


class Row(NamedTuple):
    """The metrics logged at one step."""

    step: int
    epoch: int
    time: float
    metrics: dict[str, float]


@dataclass
class RunReport:
    """What has happened to one run since it last reported."""

    run: RunId
    step: int = 0
    started: dict[str, Any] | None = None  # facts about how it runs, sent as it starts or resumes at `step`
    rows: list[Row] = field(default_factory=list)
    validation: int | None = None  # set if the last row has the metrics of the run's n-th validation
    checkpoint: str | None = None  # holds the state at `step`
    side_files: list[str] = field(default_factory=list)  # in the checkpoint's folder, and needed to load it
    numbered: bool = False  # the user asked to keep this checkpoint
    ended: Literal["finished", "failed"] | None = None
    error: str | None = None
    diverged: bool = False
    out_of_memory: bool = False  # and smaller micro-batches would give the same result
    artifacts: list[str] = field(default_factory=list)
    logged: dict[str, dict[str, str]] = field(default_factory=dict)  # the "params" and "tags" of its own MLflow calls


@dataclass
class Report:
    """One message from a worker group about its assignment."""

    runs: list[RunReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user; each is shown once
    fusion: Fusion | None = None
    lockstep: Lockstep | None = None
    must_run_alone: RunId | None = None  # the member whose error has ended its cohort
    handed_back: list[RunId] = field(default_factory=list)  # members that the cohort has left out
    seconds: dict[str, float] = field(default_factory=dict)  # by activity, under --profile
    files_read: dict[str, str] = field(default_factory=dict)  # by the user's code, with their digests
    awaits_decision: bool = False  # the group waits to hear which runs the scheduler stops or pauses
    last: bool = False
    lost: str | None = None  # why the group died
    fatal: str | None = None  # why no trial can go on
