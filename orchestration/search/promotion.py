"""ASHA with pause and promotion (Li et al., 2020). Tune's own ASHA can only stop a trial."""

from collections import defaultdict
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler


class PromotingAsha(FIFOScheduler):
    """Pauses every trial at each rung, and lets one in `factor` go on: the best that hasn't yet."""

    def __init__(self, factor: int, max_t: int) -> None:
        super().__init__()
        self.factor, self.max_t = factor, max_t
        self.costs: dict[int, dict[Any, float]] = defaultdict(dict)  # by rung, then trial
        self.promoted: dict[int, set[Any]] = defaultdict(set)
        self.is_last_call = False  # no further trial will come

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        self.is_last_call = trial in self.costs[result["validation"]]  # results are repeated only when nothing can run
        self.costs[result["validation"]][trial] = result["cost"]
        return TrialScheduler.STOP if result["validation"] >= self.max_t else TrialScheduler.PAUSE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        for rung in sorted(self.costs, reverse=not self.is_last_call):
            costs, promoted = self.costs[rung], self.promoted[rung]
            places = len(costs) // self.factor
            # Without a limit, trials that arrive worst first would all be promoted.
            eligible = places if len(promoted) < places else int(self.is_last_call)
            for trial in sorted(costs, key=costs.__getitem__)[:eligible] if eligible else ():
                if trial not in promoted and trial.status == Trial.PAUSED:
                    promoted.add(trial)
                    self.is_last_call = False
                    return trial
        return None
