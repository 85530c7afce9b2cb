"""What a ledger's scores amount to: estimates, ties, the Pareto front, and what the test data may be used on."""

import itertools
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from orchestration.records.intervals import Sample, Standing, against_best
from orchestration.records.ledger import Ledger
from orchestration.records.trials import RunRecord, Trial, mean_metrics


class Estimate(BaseModel):
    mean: float
    interval: tuple[float, float] | None  # 95%
    replicates: int


def estimate(ledger: Ledger, replicates: Sequence[RunRecord]) -> Estimate:
    scores = [replicate.best.metrics[ledger.objective.metric] for replicate in replicates if replicate.best]
    interval = Sample.of(scores, ledger.design).interval_of(ledger.objective.metric)
    return Estimate(mean=fmean(scores), interval=interval, replicates=len(scores))


def confirmed(ledger: Ledger, trial: Trial) -> Estimate | None:
    """The score on fresh seeds. None unless all finished: leaving out diverged runs would flatter the rest."""
    is_complete = {replicate.state for replicate in trial.confirmations} == {"finished"}
    return estimate(ledger, trial.confirmations) if is_complete else None


def against_winner(ledger: Ledger) -> dict[int, Standing]:
    """How each other trial stands. Empty if there are no replicates to tell by."""
    if ledger.design.count == 1 or not (ranked := ledger.ranked()):
        return {}
    winner, *rest = (
        Sample.of([ledger.cost(replicate.best) for replicate in trial.replicates if replicate.best], ledger.design)
        for trial in ranked
    )
    return dict(zip((trial.number for trial in ranked[1:]), against_best(winner, rest, len(rest)), strict=True))


def equals(ledger: Ledger) -> list[Trial]:
    """The other trials with exactly the winner's score."""
    ranked = ledger.ranked()
    return list(itertools.takewhile(lambda trial: trial.cost == ranked[0].cost, ranked[1:]))


def ties(ledger: Ledger) -> list[int] | None:
    """The trials that can't be told apart from the winner. Without replicates, its equals, or None if it has none."""
    if ledger.design.count == 1 or not ledger.best:
        return [trial.number for trial in equals(ledger)] or None
    return [number for number, standing in against_winner(ledger).items() if standing == "can't tell"]


def pareto_front(ledger: Ledger, among: Iterable[Trial] | None = None) -> list[Trial]:
    """The trials that no other beats on one objective while matching on the rest. Empty with one objective."""
    front: list[tuple[list[float], int]] = []
    ranked = ledger.ranked(among=among) if ledger.objective.also else []
    for costs, number in sorted((ledger.costs(trial), trial.number) for trial in ranked):
        if not any(kept != costs and all(map(float.__le__, kept, costs)) for kept, _ in front):
            front.append((costs, number))
    return [ledger.trials[number] for _, number in front]


def selected(ledger: Ledger, among: Iterable[Trial] | None = None) -> list[RunRecord]:
    """The runs that get to see test data, in the order of the replicates.

    One test fold's rows are validation rows under the others, so each test fold picks a winner by itself.
    """
    design = ledger.design
    ranked = ledger.ranked(None if design.test_folds > 1 else 1, among)
    chosen = []
    for fold in range(design.test_folds) if ranked else ():
        of_fold = [index for index in range(design.count) if design.test_fold(index) == fold]
        rivals = ([trial.replicates[index] for index in of_fold] for trial in sorted(ranked, key=lambda t: t.number))
        chosen += min(rivals, key=lambda replicates: sum(ledger.cost(one.best) for one in replicates if one.best))
    return sorted(chosen, key=lambda replicate: replicate.id.replicate)


def tested(ledger: Ledger) -> list[dict[str, float]]:
    """The test metrics of each selected run, once all are there."""
    chosen = selected(ledger)
    return [one.test.metrics for one in chosen if one.test] if all(one.is_tested for one in chosen) else []


def on_each_fold(ledger: Ledger) -> list[RunRecord]:
    """One run of the winner for each split of the data."""
    return best.replicates[: ledger.design.splits] if (best := ledger.best) else []


def baseline(ledger: Ledger) -> dict[str, float]:
    """The means over the folds. Empty until all are there."""
    return mean_metrics([run.baseline or {} for run in on_each_fold(ledger)])


def winning_metrics(ledger: Ledger, best: Trial) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Validation and test means, and their intervals."""
    means, intervals = {}, {}
    for each in ([one.best.metrics for one in best.replicates if one.best], tested(ledger)):
        for name, mean in mean_metrics(each).items():
            means[name] = mean
            if interval := Sample.of([metrics[name] for metrics in each], ledger.design).interval_of(name):
                intervals[name] = interval
    return means, intervals


def schedule(ledger: Ledger, trial: Trial) -> list[dict[str, Any]]:
    """The settings that its best weights were trained under, from donor to donor. Empty if they never changed."""
    stages, step = [], trial.lead.best.step if trial.lead.best else 0
    while clone := next((clone for clone in reversed(trial.clones) if clone.step < step), None):
        stages.append({"from_step": clone.step, "trial": trial.number, "params": clone.params})
        trial, step = ledger.trials[clone.donor], clone.step
    return [{"from_step": 0, "trial": trial.number, "params": trial.first_params}, *reversed(stages)] if stages else []
