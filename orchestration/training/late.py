"""Validation by an evaluator in another process, while the learner goes on.

The run's state and news are held back until the scores come. They are then judged, saved and reported as of that
step, so the record reads as if the learner had waited. A validation that finds the evaluator busy is skipped.
"""

import copy
from collections.abc import Container
from typing import Any, NamedTuple, Protocol

from orchestration.messages import News
from orchestration.training import checkpoints
from orchestration.training.cohort import Cohort
from orchestration.training.outbox import Files, Outbox
from orchestration.training.pacing import Pacer
from orchestration.training.profiling import stopwatch
from orchestration.training.run import WEIGHTS, Progress


class Evaluator(Protocol):
    def submit(self, weights: dict[str, Any]) -> None: ...

    def is_done(self) -> bool: ...

    def scores(self) -> dict[str, float]:
        """Waits for them."""


class Held(NamedTuple):
    progress: Progress
    news: News
    state: dict[str, Any]
    observed: Files


class LatePacer(Pacer):
    def __init__(self, cohort: Cohort, outbox: Outbox, judged: Container[int], evaluator: Evaluator | None) -> None:
        super().__init__(cohort, outbox, judged)
        self.run = cohort.runs[0]
        self.evaluator = evaluator  # the first rank's
        self.held: Held | None = None

    def ends_after(self, step: int) -> bool:
        due, timeline, saved = self.due(step), self.timeline, {}
        is_last = step == timeline.total
        is_judged = self.run.experiment.trainer.patience or self.run.progress.validations in self.judged
        cannot_be_skipped = is_last or (timeline.validates(step) and is_judged)
        if held := self.held:
            is_scored = step == self.agreed_step and self.ranks.from_first(
                bool(self.evaluator and self.evaluator.is_done())
            )
            has_files = timeline.observes(step) or step in timeline.numbered or step in timeline.saved
            if is_scored or cannot_be_skipped or has_files or (due.stop and held.progress.validations in self.judged):
                if self._report_held(held):
                    return True
            elif due.stop:
                saved = self._abandon(held)
            else:
                return False
        if cannot_be_skipped or (timeline.validates(step) and not due.stop):
            held = self._hold(step)
            return (due.stop or is_last) and self._report_held(held, stopping=True)
        return self.catch_up(step, due, saved)

    def _hold(self, step: int) -> Held:
        run = self.run
        self.cohort.settle()
        state = checkpoints.copied(self.outbox.state_of(run))
        observed = self.outbox.observations_of(self.cohort) if self.timeline.observes(step) else {}
        self.held, run.news = Held(copy.deepcopy(run.progress), run.news, state, observed), News(run.id)
        if self.evaluator:
            self.evaluator.submit({name: part for name, part in state.items() if name in WEIGHTS})
        return self.held

    def _abandon(self, held: Held) -> Files:
        """A stop may have only seconds."""
        self.held, news = None, self.run.news
        news.rows[:0], news.artifacts[:0] = held.news.rows, held.news.artifacts
        return held.observed

    def _report_held(self, held: Held, stopping: bool = False) -> bool:
        """Waits for the scores. To be judged and reported, the run goes back to the held step."""
        run, self.held = self.run, None
        scores = self.ranks.from_first(self.evaluator.scores() if self.evaluator else {})
        stopwatch.lap("validation")
        progress, news = run.progress, run.news
        run.progress, run.news = held.progress, held.news
        run.news.rows[-1].metrics.update(scores)
        run.judge(run.news.rows[-1].metrics)
        state = held.state | {"progress": dict(vars(run.progress))}
        saved = {} if run.news.diverged else self.outbox.checkpoint(run, state)
        is_over = self.report(saved | held.observed, saving=True, stopping=stopping)
        progress.best_cost, progress.waited = run.progress.best_cost, run.progress.waited
        run.progress, run.news = progress, news
        return is_over
