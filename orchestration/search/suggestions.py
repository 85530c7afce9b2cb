"""Each new trial's settings: starting points first, then the searcher's, and never the same twice."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from orchestration.config.space import point_key, within
from orchestration.config.values import Named
from orchestration.records.ledger import Ledger
from orchestration.records.trials import Trial
from orchestration.search.plan import SearchPlan
from orchestration.search.searchers import Grid, Params, Random, Searcher

if TYPE_CHECKING:
    from orchestration.search.budget.model import ScoreModel


class Suggestions:
    def __init__(
        self, plan: SearchPlan, ledger: Ledger, trial_id: Callable[[int], str], model: ScoreModel | None
    ) -> None:
        self.ledger, self.trial_id, self.space = ledger, trial_id, plan.space
        self.searcher = make_searcher(plan, trial_id, model)
        search = plan.experiment.search
        # With promotion most trials stay paused until the end, so the searcher learns each one's first rung.
        self.learns_at = search.scheduler.grace_period if search and search.scheduler.promote else None
        self.seen: set[str] = set()
        self.told: set[int] = set()  # the trials whose final score the searcher has had

        priors = ledger.priors or []
        own = [plan.own_values] if search and search.budget and plan.own_values else []
        given = [*own, *(search.start if search else ()), *(params for params, _ in priors[:1])]
        filler = Random(plan.space, plan.experiment.seed)  # for the keys that a starting point leaves out
        self.starts = [filler.draw(index, given=point) for index, point in enumerate(given)]
        for index, (params, costs) in enumerate(priors, start=1):
            self.searcher.accept(-index, params)
            self.searcher.learn(-index, costs)
        for number in sorted(ledger.trials):
            self.accept(number, (trial := ledger.trials[number]).first_params)
            if trial.has_ended or self._is_at_rung(trial):
                self.learn(trial)

    def suggest(self, number: int) -> Params | None:
        """None if the searcher has to wait for results. Raises Exhausted."""
        params: Params | None
        if params := next(filter(self._is_new, self.starts), None):
            self.searcher.accept(number, params)
        elif (params := self.searcher.propose(number, self._is_new)) is None:
            return None
        self.seen.add(point_key(params))
        return params

    def accept(self, number: int, params: Params) -> None:
        """Takes in a trial from before a resume, or one that the user has added."""
        self.seen.add(point_key(params))
        self.searcher.accept(number, within(self.space, params))

    def observe(self, trial: Trial, result: dict[str, Any]) -> None:
        """Takes in one validation."""
        if trial.number not in self.told:
            self.searcher.observe(trial.number, result)
        if self._is_at_rung(trial):
            self.learn(trial)

    def learn(self, trial: Trial) -> None:
        """Gives the searcher a trial's final score, once."""
        if trial.number in self.told:
            return
        self.told.add(trial.number)
        # A failure counts as the worst result; ignored, it would make its region look unexplored.
        has_failed = trial.cost is None or (trial.state == "failed" and not self._is_at_rung(trial))
        costs = [math.inf] * len(self.ledger.objective.goals) if has_failed else self.ledger.costs(trial)
        if self.learns_at and not has_failed:
            costs[0] = self.ledger.cost_at(trial, self.learns_at)
        self.searcher.learn(trial.number, costs)

    def _is_at_rung(self, trial: Trial) -> bool:
        return self.learns_at is not None and trial.last_rung >= self.learns_at

    def _is_new(self, params: dict[str, Any]) -> bool:
        return point_key(params) not in self.seen


def make_searcher(plan: SearchPlan, trial_id: Callable[[int], str], model: ScoreModel | None = None) -> Searcher:
    """Ray and Optuna are imported only for the searchers that need them."""
    search, seed = plan.experiment.search, plan.experiment.seed
    if search is None:
        return Searcher()
    if isinstance(search.algorithm, Named):
        from orchestration.search.tune_searcher import TuneSearcher

        return TuneSearcher(search.algorithm, plan.importable[search.algorithm.name], search.space, seed, trial_id)
    if search.algorithm == "gp" and model:
        from orchestration.search.budget.searcher import ModelSearcher, design_size

        return ModelSearcher(model, seed, design_size(search))
    if search.algorithm == "tpe":
        from orchestration.search.tpe import Tpe

        return Tpe(search.space, seed, len(plan.experiment.objective.goals))
    return Grid(search.space) if search.algorithm == "grid" else Random(search.space, seed)
