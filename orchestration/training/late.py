"""Validation by an evaluator in another process, while the learner goes on.

The run's state and news are held back until the scores come. They are then judged, saved and reported as of that
step, so the record reads as if the learner had waited. A validation that finds the evaluator busy is skipped.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from orchestration.messages import News
from orchestration.training import checkpoints
from orchestration.training.run import WEIGHTS, Progress, Run


class Evaluator(Protocol):
    def submit(self, weights: dict[str, Any]) -> None: ...

    def is_done(self) -> bool: ...

    def scores(self) -> dict[str, float]:
        """Waits for them."""


class Held(NamedTuple):
    progress: Progress
    news: News
    state: dict[str, Any]
    observed: dict[str, bytes]


class LateValidation:
    def __init__(self, run: Run, evaluator: Evaluator | None) -> None:
        self.run = run
        self.evaluator = evaluator  # the first rank's
        self.held: Held | None = None

    @property
    def is_scored(self) -> bool:
        return bool(self.held and self.evaluator and self.evaluator.is_done())

    def hold(self, state: dict[str, Any], observed: dict[str, bytes]) -> None:
        run = self.run
        self.held = Held(copy.deepcopy(run.progress), run.news, checkpoints.copied(state), observed)
        run.news = News(run.id)
        if self.evaluator:
            self.evaluator.submit({name: part for name, part in self.held.state.items() if name in WEIGHTS})

    def abandon(self) -> dict[str, bytes]:
        """For a stop that can't wait. Returns the files that were held."""
        held, self.held, news = self.held, None, self.run.news
        assert held
        news.rows[:0], news.artifacts[:0] = held.news.rows, held.news.artifacts
        return held.observed

    @contextmanager
    def back_then(self) -> Iterator[Held]:
        """Waits for the scores. Inside, the run is as it was at the held step, and has been judged by them."""
        run, held, self.held = self.run, self.held, None
        assert held
        scores = run.ranks.from_first(self.evaluator.scores() if self.evaluator else {})
        progress, news = run.progress, run.news
        run.progress, run.news = held.progress, held.news
        metrics = run.news.rows[-1].metrics
        metrics |= scores
        run.judge(metrics)
        held.state["progress"] = dict(vars(run.progress))
        yield held
        progress.best_cost, progress.waited = run.progress.best_cost, run.progress.waited
        run.progress, run.news = progress, news
