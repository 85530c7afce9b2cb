"""How much an experiment has trained, counted in whole runs."""

from statistics import fmean
from typing import NamedTuple

from orchestration.records.trials import Trial

_LEAST_FOR_A_FAILURE = 0.05  # or trials that fail at once would never use a budget up


class Amount(NamedTuple):
    """Our loop knows a run's length beforehand. Other code's is learnt from the trials that finish."""

    runs: float = 0.0
    validations: float = 0.0  # of runs whose length isn't known


class Spending:
    """A whole run is one trial from its start to its end, with all of its replicates."""

    def __init__(self) -> None:
        self.amount = Amount()
        self.furthest = 1  # the most validations of any trial
        self.finished = 0
        self._finished_validations = self._first_length = 0.0
        self._by_trial: dict[int, tuple[Amount, float]] = {}

    @property
    def length(self) -> float:
        """The validations in a whole run: the first finished trial's, or the mean of them all if that is more.

        Poor trials often stop themselves early, and shouldn't shrink a budget. Until one finishes, it is a lower bound.
        """
        return max(self._first_length, self._finished_validations / self.finished) if self.finished else self.furthest

    @property
    def total(self) -> float:
        return self.in_runs(self.amount)

    def in_runs(self, amount: Amount) -> float:
        return amount.runs + amount.validations / self.length

    def update(self, trial: Trial) -> None:
        """Call this after each change to a trial. One from an earlier sweep, or added by hand, costs nothing."""
        validations = fmean([run.validated for run in trial.replicates])
        shares = [run.step / total for run in trial.replicates if (total := run.facts.get("total_steps"))]
        amount = Amount(sum(shares) / len(trial.replicates)) if shares else Amount(0, validations)
        if trial.state == "failed":
            amount = amount._replace(runs=max(amount.runs, _LEAST_FOR_A_FAILURE))
        amount = Amount() if trial.origin or trial.added else amount
        length = validations if trial.state == "finished" else 0
        before, length_before = self._by_trial.get(trial.number, (Amount(), 0))
        self._by_trial[trial.number] = amount, length
        self.amount = Amount(*(whole + new - old for whole, new, old in zip(self.amount, amount, before, strict=True)))
        self._first_length = self._first_length or length
        self.finished += bool(length) - bool(length_before)
        self._finished_validations += length - length_before
        self.furthest = max(self.furthest, int(validations))
