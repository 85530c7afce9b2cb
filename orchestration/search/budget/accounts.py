"""What is left of the budget, once the trials under way have reached their next rungs."""

import math

from orchestration.search.budget.curves import END, Curves

_ROUNDING = 1e-6


class Accounts:
    """Enough is always held back to train the leader to its end, or any running trial that may take the lead."""

    def __init__(self, budget: float, curves: Curves) -> None:
        self.budget, self.curves, self.ledger = budget, curves, curves.ledger
        self.targets: dict[int, float] = {}  # for each trial that is suggested or running, its next rung
        self.can_pause = True

    def can_afford(self, number: int, target: float) -> bool:
        return self._spare(self.targets | {number: target}) >= 0

    def can_overrun(self, number: int) -> bool:
        return self.ledger.spending.total + self._cost(number, END) <= self.budget + 1 + _ROUNDING

    def room(self, target: float) -> int:
        """How many new trials could train as far as the target."""
        spare = self._spare(self.targets | {-1: target})
        return 0 if spare < 0 else 1 + int(spare / self._cost(-1, target))

    def _spare(self, targets: dict[int, float]) -> float:
        # Many workers could otherwise spend it all before there is one whole curve to learn from.
        if not self.curves.knows_length and self.ledger.spending.total > self.budget / 2 + 1:
            return -math.inf
        promised = {number: self._cost(number, target) for number, target in targets.items()}
        leader = self.curves.leader.number if self.curves.leader else None
        rests = {number: self._rest(number, targets[number]) for number in targets}
        leaders_rest = 0.0 if leader is None else rests.pop(leader) if leader in rests else self._rest(leader, 0)
        others_rest = max(rests.values(), default=0)
        # A leader that can't wait in a pause goes on spending while another trial may overtake it.
        held_back = max(leaders_rest, others_rest) if self.can_pause else leaders_rest + others_rest
        return self.budget - self.ledger.spending.total - math.fsum(promised.values()) - held_back + _ROUNDING

    def _cost(self, number: int, target: float) -> float:
        """In whole runs, from where the trial is."""
        trial = self.ledger.trials.get(number)
        if trial and trial.has_ended:
            return 0.0
        length = self.curves.length(trial)
        stop = min(target, length) if target == END or self.curves.knows_length else target
        done = sum(run.validated for run in trial.replicates) / len(trial.replicates) if trial else 0
        return max(0.0, stop - done) / length

    def _rest(self, number: int, target: float) -> float:
        """From the target to the end. While the length is unknown, that may be nearly all of a run."""
        if not self.curves.knows_length:
            return float(target != END)
        return self._cost(number, END) - self._cost(number, target)
