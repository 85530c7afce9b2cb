"""The state of an experiment and its trials, as the sum of its journal's events."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestration.config.experiment import Objective
from orchestration.messages import Row
from orchestration.records.journal import Event

ENDINGS = ("finished", "pruned", "failed")


class Validation(NamedTuple):
    number: int  # counted from 1; 0 for the best of the run that this one continues
    step: int
    metrics: dict[str, float]
    checkpoint: str


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    state: str = "waiting"  # then running, then one of ENDINGS
    step: int = 0
    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    best: Validation | None = None
    checkpoints: dict[int, str] = field(default_factory=dict)  # by step, oldest first
    numbered: set[str] = field(default_factory=set)
    test: Row | None = None
    error: str | None = None
    diverged: bool = False
    started: float | None = None
    updated: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ENDINGS

    @property
    def share_done(self) -> float:
        return 1.0 if self.has_ended else self.step / self.facts.get("total_steps", 1)

    @property
    def best_metrics(self) -> dict[str, float]:
        return (self.best.metrics if self.best else {}) | (self.test.metrics if self.is_tested and self.test else {})

    @property
    def is_tested(self) -> bool:
        return bool(self.test and self.best and self.test.step == self.best.step)

    @property
    def last_checkpoint(self) -> str | None:
        return next(reversed(self.checkpoints.values()), None)


class Ledger:
    def __init__(self, objective: Objective, events: Iterable[Event] = ()) -> None:
        self.objective = objective
        self.trials: dict[int, Trial] = {}
        self.state = "running"
        self.error: str | None = None
        self.budget: int | None = None
        self.winners: set[str] = set()  # checkpoints that a finished command has named as the best
        self.seconds = 0.0  # with workers at work, over all commands
        self._clock: float | None = None
        for event in events:
            self.apply(event)

    def apply(self, event: Event) -> None:
        kind, now = event["event"], event["time"]
        if kind == "opened":
            self.state, self.error, self.budget, self._clock = "running", None, event["trials"], None
        elif kind == "closed":
            self.state, self.error = event["state"], event["error"]
            if self.state == "finished" and (best := self.best) and best.best:
                self.winners.add(best.best.checkpoint)
        elif kind == "trial":
            self.trials[event["trial"]] = trial = Trial(event["trial"], event["params"])
            if inherited := event.get("inherited"):
                self._add_validation(trial, Validation(0, **inherited))
        elif kind == "retry":
            trial = self.trials[event["trial"]]
            trial.state, trial.error, trial.diverged = "waiting", None, False
        elif kind == "test":
            self.trials[event["trial"]].test = Row(*event["row"])
        elif kind == "news":
            self._apply_news(self.trials[event["trial"]], event)
        if kind == "news" or (kind == "closed" and self._clock):
            self.seconds += now - (self._clock or now)
            self._clock = now

    def seconds_at(self, now: float) -> float:
        return self.seconds + now - (self._clock or now)

    def cost(self, validation: Validation) -> float:
        return self.objective.cost(validation.metrics[self.objective.metric])

    def ranked(self, most: int, among: Iterable[Trial] | None = None) -> list[Trial]:
        """The best trials first. Failed ones aren't ranked; of equals, the earlier trial wins."""
        trials = self.trials.values() if among is None else among
        scored = ((self.cost(t.best), t.number) for t in trials if t.best and t.state != "failed")
        return [self.trials[number] for _, number in heapq.nsmallest(most, scored)]

    @property
    def best(self) -> Trial | None:
        return next(iter(self.ranked(1)), None)

    def counts(self) -> Counter[str]:
        return Counter(trial.state for trial in self.trials.values())

    def _apply_news(self, trial: Trial, news: Event) -> None:
        trial.step, trial.updated = news.get("step", 0), news["time"]
        if "started" in news:
            trial.state, trial.facts, trial.started = ("running", news["started"], trial.started or news["time"])
            self._rewind(trial)
        trial.rows += [Row(*row) for row in news.get("rows", ())]
        if checkpoint := news.get("checkpoint"):
            trial.checkpoints[trial.step] = checkpoint
            if news.get("numbered"):
                trial.numbered.add(checkpoint)
            if "validation" in news:
                metrics = {
                    name: value
                    for name, value in trial.rows[-1].metrics.items()
                    if not name.startswith("train/") or name == self.objective.metric
                }
                self._add_validation(trial, Validation(news["validation"], trial.step, metrics, checkpoint))
        if "ended" in news:
            trial.state, trial.error, trial.diverged = news["ended"], news.get("error"), "diverged" in news

    def _add_validation(self, trial: Trial, validation: Validation) -> None:
        trial.validations.append(validation)
        if trial.best is None or self.cost(validation) < self.cost(trial.best):
            trial.best = validation

    def _rewind(self, trial: Trial) -> None:
        """What came after the step that a trial restarts from is about to happen again."""
        trial.rows = [row for row in trial.rows if row.step <= trial.step]
        trial.checkpoints = {step: name for step, name in trial.checkpoints.items() if step <= trial.step}
        trial.validations = [validation for validation in trial.validations if validation.step <= trial.step]
        trial.best = min(trial.validations, key=self.cost, default=None)
