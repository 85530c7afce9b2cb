"""Tune's ASHA and median rule, asked about each member of a cohort."""

from typing import Any, NamedTuple

from orchestration.config.experiment import Scheduler
from orchestration.records.ledger import Ledger, Validation

_ENDLESS = 10**9


class _Member(NamedTuple):
    """All that these schedulers use of a Tune trial."""

    trial_id: str


class Pruner:
    def __init__(self, settings: Scheduler, ledger: Ledger) -> None:
        self.ledger = ledger
        self.seen: dict[int, int] = {}
        self.judged: range | frozenset[int] = frozenset()  # the validations at which a trial can be stopped
        if settings.name == "none":
            return
        from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

        shared: dict[str, Any] = {
            "time_attr": "validation",
            "metric": "cost",
            "mode": "min",
            "grace_period": settings.grace_period,
        }
        if settings.name == "asha":
            last, factor = settings.max_t or _ENDLESS, settings.reduction_factor
            self.scheduler: Any = ASHAScheduler(max_t=last, reduction_factor=factor, **shared)
            rungs = (settings.grace_period * factor**power for power in range(30))
            self.judged = frozenset({last, *(rung for rung in rungs if rung < last)})
            remember = self.scheduler.on_trial_result
        else:
            self.scheduler = MedianStoppingRule(min_samples_required=settings.min_samples_required, **shared)
            self.judged = range(settings.grace_period, _ENDLESS)
            remember = self.scheduler.on_trial_complete  # adds a result without judging it
        for trial in ledger.trials.values():
            for validation in trial.validations:
                self._tell(remember, trial.number, validation)

    def stops(self, trial: int, validation: Validation) -> bool:
        return bool(self.judged) and self._tell(self.scheduler.on_trial_result, trial, validation) == "STOP"

    def get_live_trials(self) -> list[Any]:
        """The median rule asks its controller this, to pause a trial in favour of waiting ones. We never do."""
        return []

    def _tell(self, method: Any, trial: int, validation: Validation) -> str | None:
        # A trial that went back to an earlier checkpoint repeats validations that have been judged.
        if validation.number not in self.judged or validation.number <= self.seen.get(trial, 0):
            return None
        if trial not in self.seen:
            self.scheduler.on_trial_add(self, _Member(str(trial)))
        self.seen[trial] = validation.number
        return method(
            self, _Member(str(trial)), {"validation": validation.number, "cost": self.ledger.cost(validation)}
        )
