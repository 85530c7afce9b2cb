"""The trials' learning curves, in the form that the model and the scheduler read them."""

import math

from orchestration.records.ledger import Ledger
from orchestration.records.trials import Trial

END = math.inf  # as a validation to train to
LAST_PAUSE = 0.7  # the share of a run beyond which a pause isn't worth its cost

_FIRST_RUNG = 0.1  # of a whole run
_SHORTEST_FOR_A_LATER_RUNG = 64  # than 4, while the length is known only to be longer
_FEWEST_TO_COMPARE = 4
_BEHIND = 0.6  # a trial that this share of the others beat is behind


class Curves:
    def __init__(self, ledger: Ledger, usual_length: int | None) -> None:
        """`usual_length` is the number of validations in a whole run, if the runner knows it."""
        self.ledger, self.usual_length = ledger, usual_length
        self.best_so_far: dict[int, list[float]] = {}  # by trial, after each validation
        self.leader: Trial | None = None
        self.changes = 0
        self._trusted_from = (-1, 0.0)
        for trial in ledger.trials.values():
            self.update(trial)

    def update(self, trial: Trial) -> None:
        curve, validated = self.best_so_far.setdefault(trial.number, []), trial.validated
        self.changes += len(curve) != validated or trial.has_ended
        del curve[validated:]  # a run may have gone back to a checkpoint
        first = trial.slowest.validations[0].number if validated else 0  # an evaluator may have skipped some
        for validation in range(len(curve) + 1, validated + 1):
            curve.append(min([self.ledger.cost_at(trial, max(first, validation)), *curve[-1:]]))
        if trial is self.leader and (trial.state == "failed" or trial.cost is None or trial.cost > self._leading_cost):
            self.leader = self.ledger.best
        else:
            self.leader = next(iter(self.ledger.ranked(1, filter(None, [self.leader, trial]))), None)
        self._leading_cost: float = self.leader.cost or 0 if self.leader else 0

    @property
    def knows_length(self) -> bool:
        return bool(self.usual_length or self.ledger.spending.finished)

    def length(self, trial: Trial | None = None) -> float:
        """The validations in a whole run of this trial, or of a usual one."""
        if trial and (latest := trial.lead.validations[-1:]) and (steps := trial.lead.facts.get("total_steps")):
            return float(latest[0].number * steps / latest[0].step)
        return self.usual_length or self.ledger.spending.length

    def share_ahead(self, number: int, validation: int) -> float:
        """The share of the trials that were better than this one at a validation. NaN if too few got there."""
        scores = [curve[validation - 1] for curve in self.best_so_far.values() if len(curve) >= validation]
        if len(scores) < _FEWEST_TO_COMPARE or len(self.best_so_far[number]) < validation:
            return math.nan
        own = self.best_so_far[number][validation - 1]
        return sum((score < own) + (score == own) / 2 for score in scores) / len(scores)

    def is_behind(self, number: int, validation: int) -> bool:
        return self.share_ahead(number, validation) > _BEHIND

    @property
    def first_rung(self) -> float:
        """The validation at which a new trial is first judged. Rungs are powers of two."""
        rung = self.trusted_from or self._usual_first_rung
        return END if self.knows_length and rung >= LAST_PAUSE * self.length() else rung

    @property
    def trusted_from(self) -> float:
        """0, unless the leader was behind at first. Then early scores mislead, and this is twice as far as it took
        to catch up, since better trials may be slower still.
        """
        if self._trusted_from[0] != self.changes:
            rung = usual = self._usual_first_rung
            # One trial that has finished leads only because it has trained for longest.
            while self.leader and self.ledger.spending.finished > 1 and self.is_behind(self.leader.number, rung):
                rung *= 2
            self._trusted_from = self.changes, min(2 * rung, self.length()) if rung > usual else 0
        return self._trusted_from[1]

    @property
    def _usual_first_rung(self) -> int:
        if not self.knows_length and self.length() < _SHORTEST_FOR_A_LATER_RUNG:
            return 1 if self.length() <= 4 else 4
        return int(2 ** max(0, round(math.log2(_FIRST_RUNG * self.length()))))
