"""What the driver and the workers say to each other."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Ending = Literal["finished", "failed"]


COPIED = "-from-"


def beside(checkpoint: str, name: str) -> str:
    return f"{checkpoint.rpartition('/')[0]}/{name}"


class RunId(NamedTuple):
    """One training."""

    trial: int
    replicate: int = 0

    def __str__(self) -> str:
        return f"{self.trial}" + f" (replicate {self.replicate})" * bool(self.replicate)

    def checkpoint(self, step: int) -> str:
        replicate = f"-replicate-{self.replicate}" * bool(self.replicate)
        return f"checkpoints/trial-{self.trial:04d}/step-{step:07d}{replicate}.pt"

    def copy_of(self, step: int, donor: RunId) -> str:
        """Its own copy of another trial's checkpoint."""
        return self.checkpoint(step).replace(".pt", f"{COPIED}{donor.trial}.pt")

    def artifact(self, name: str) -> str:
        return f"artifacts/trial-{self.trial:04d}/" + f"replicate-{self.replicate}/" * bool(self.replicate) + name


@dataclass(frozen=True)
class Member:
    """One training of a cohort."""

    run: RunId
    settings: dict[str, Any]
    checkpoints: tuple[str, ...] = ()  # to continue from, newest first; relative to the experiment folder


@dataclass(frozen=True)
class Assignment:
    """Work for one worker group: a cohort of trials that step together."""

    number: int
    members: tuple[Member, ...]
    task: Literal["train", "confirm", "test", "figures"] = "train"
    judged: range | frozenset[int] = frozenset()  # the validations after which to wait for a verdict
    measure_up_to: int = 0  # find the best width, up to this one
    measure_within: float = math.inf  # for a cohort that takes no more seconds than this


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
class News:
    """What has happened to one training since its last news."""

    run: RunId
    step: int = 0
    started: dict[str, Any] | None = None  # facts about how it runs; it goes on from `step`
    rows: list[Row] = field(default_factory=list)
    checkpoint: str | None = None  # holds the state at `step`
    heads: list[str] = field(default_factory=list)  # the files beside the checkpoint that belong to it
    numbered: bool = False  # the user asked to keep this checkpoint
    validation: int | None = None  # this is the trial's n-th validation, and the last row has its metrics
    ended: Ending | None = None
    error: str | None = None
    diverged: bool = False
    out_of_memory: bool = False  # and smaller micro-batches would give the same result
    artifacts: list[str] = field(default_factory=list)


@dataclass
class Report:
    """One message from a worker group about its assignment."""

    news: list[News] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # ours, each shown once
    fusion: Fusion | None = None
    handed_back: list[RunId] = field(default_factory=list)  # members that the cohort has left out
    seconds: dict[str, float] = field(default_factory=dict)  # by activity, under --profile
    files_read: dict[str, str] = field(default_factory=dict)  # by the user's code, with their digests
    awaits_verdict: bool = False
    last: bool = False
    lost: str | None = None  # why the group died
    fatal: str | None = None  # why no trial can go on


def mean_metrics(each: list[dict[str, float]]) -> dict[str, float]:
    if len(each) < 2:
        return dict(*each)
    return {name: sum(own[name] for own in each) / len(each) for name in each[0] if all(name in own for own in each)}
