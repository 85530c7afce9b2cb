"""The trials that are waiting to run, and which of them go out together."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from orchestration.config.space import Range
from orchestration.messages import Fusion
from orchestration.planning.plan import Plan
from orchestration.records.ledger import Ledger
from orchestration.search.searchers import Searcher
from orchestration.training.trainable import overrides

WIDEST = 128
_LOOKAHEAD = 1024
_SHARE_IN_FLIGHT = 8  # TPE learns little if more than an eighth of its budget is running at once
_ALWAYS_FREE = (
    "seed",
    "lr_scheduler",
    "trainer.clip_norm",
    "trainer.clip_value",
    "trainer.patience",
    "trainer.min_delta",
)


class Waiting(NamedTuple):
    number: int
    params: dict[str, Any]
    step: int = 0


class Backlog:
    def __init__(self, plan: Plan, ledger: Ledger, searcher: Searcher, budget: int, say: Callable[[str], None]) -> None:
        self.ledger = ledger
        self.searcher = searcher
        self.budget = budget
        self.say = say
        self.space = plan.project.space
        self.free = {key for key, values in self.space.items() if _may_differ_in_a_cohort(key, values)}
        self.learnt: dict[Hashable, Fusion] = {}
        fuse = plan.experiment.search.fuse if plan.experiment.search else False
        self.fixed_width = None if fuse == "auto" else int(fuse) or 1
        self.obstacle = _obstacle(plan) if self.fixed_width != 1 and budget > 1 else None
        if self.obstacle:
            self.fixed_width = 1

        self.waiting: deque[Waiting] = deque()
        self.put_back([number for number in sorted(ledger.trials) if not ledger.trials[number].has_ended])
        known = set(ledger.trials)
        self.unsuggested = (number for number in range(budget) if number not in known)
        self.unsuggested_count = budget - sum(number < budget for number in known)

    def __len__(self) -> int:
        return len(self.waiting) + self.unsuggested_count

    def put_back(self, numbers: list[int]) -> None:
        for trial in (self.ledger.trials[number] for number in reversed(numbers)):
            self.waiting.appendleft(Waiting(trial.number, trial.params, next(reversed(trial.checkpoints), 0)))

    def take(self, slots: int, running: int, unfinished: float) -> tuple[list[Waiting], int]:
        """The next cohort, and up to what width its worker should measure, if that is still to do.

        `running` trials are out already, with `unfinished` trials' worth of work left in them.
        """
        if self.obstacle:
            self.say(f"Trials run one at a time, since {self.obstacle}.")
        in_flight = self._most_in_flight(slots)
        room = max(1, in_flight - running) - len(self.waiting)
        for number in itertools.islice(self.unsuggested, max(0, room)):
            self.waiting.append(Waiting(number, self.searcher.suggest(number)))
            self.unsuggested_count -= 1

        first = self.waiting[0]
        learnt = self.learnt.get(self._shape(first.params))
        widest = min(self.fixed_width or WIDEST, learnt.width if learnt else WIDEST, math.ceil(in_flight / slots))
        # Cohorts of one size that come out even, so that all slots finish together.
        fair_share = (len(self) + unfinished) / slots
        width = min(widest, math.ceil(fair_share / max(1, math.ceil(fair_share / widest - 0.2))))
        kind = self._shape(first.params), first.step
        alike = (trial for trial in self.waiting if (self._shape(trial.params), trial.step) == kind)
        cohort = list(itertools.islice(alike, width))
        if learnt and len(cohort) < learnt.narrowest:
            cohort = [first]
        for trial in cohort:
            self.waiting.remove(trial)
        return cohort, 0 if len(cohort) == 1 or learnt or self.fixed_width else width

    def learn(self, params: dict[str, Any], fusion: Fusion) -> None:
        if fusion.members_differ and (suspects := sorted(key for key in self.free if key.startswith("model."))):
            self.free -= set(suspects)
            self.say(f"Only trials with the same {' and '.join(suspects)} are fused: more than dropout depends on it.")
        shape = self._shape(params)
        if fusion.speedup and shape not in self.learnt:
            self.say(f"Fusing up to {fusion.width} trials at a time, which steps {fusion.speedup:.1f} times as fast.")
        if fusion.reason and not (shape in self.learnt and self.learnt[shape].reason):
            which = "Trials" if not shape else "Some trials"
            self.say(f"{which} run one at a time, since {fusion.reason}.")
        if not (fusion.speedup and shape in self.learnt):  # two slots may both have measured
            self.learnt[shape] = fusion

    def _shape(self, params: dict[str, Any]) -> Hashable:
        return tuple(repr(params[key]) for key in self.space if key not in self.free)

    def _most_in_flight(self, slots: int) -> int:
        """Counting those that wait, which for TPE have been chosen without the results still to come."""
        nothing_fuses = self.fixed_width == 1 or (self.learnt and all(f.width < 2 for f in self.learnt.values()))
        if not self.searcher.is_adaptive:
            return 1 if self.fixed_width == 1 else max(_LOOKAHEAD, slots * WIDEST)
        # With only a time budget, the trials so far stand in for the total.
        allowed = min(self.budget, max(256, 2 * len(self.ledger.trials))) // _SHARE_IN_FLIGHT
        shapes = math.prod(
            len(values.values or range(WIDEST)) for k, values in self.space.items() if k not in self.free
        )
        if not nothing_fuses and allowed < 2 * max(shapes, slots):
            self.say("Trials run one at a time, since TPE needs results early and too few alike would be in flight.")
        return slots if nothing_fuses or allowed < 2 * max(shapes, slots) else allowed


def _may_differ_in_a_cohort(key: str, values: Range) -> bool:
    if key.startswith("model."):
        # Perhaps a dropout rate; the worker finds out.
        examples = values.extremes
        return all(isinstance(v, int | float) for v in examples) and any(isinstance(v, float) for v in examples)
    is_an_argument = key.startswith("optimizer.") and key not in ("optimizer.name", "optimizer.groups")
    return (is_an_argument and not key.endswith(".match")) or key.startswith(_ALWAYS_FREE)


def _obstacle(plan: Plan) -> str | None:
    """What rules fusion out before any model is built."""
    experiment, trainable = plan.experiment, plan.workload.new_trainable()
    trainer = experiment.trainer
    own = [method for method in ("step", "parameters", "state", "evaluation_model") if overrides(trainable, method)]
    unfusable = {f"trainer.{key}" for key in ("compile", "micro_batches", "precision")} & set(plan.project.space)
    obstacles = {
        "each has several workers": experiment.resources.workers > 1,
        f"the trainable has its own {' and '.join(own)}": bool(own),
        "trainer.compile is on": trainer.compile,
        "trainer.micro_batches is above 1": trainer.micro_batches > 1,
        "fp16 scales each one's loss differently": trainer.precision == "fp16",
        f"the search varies {', '.join(sorted(unfusable))}": bool(unfusable),
        "the data set has a random generator of its own": not plan.job.data_is_repeatable,
    }
    return next((why for why, applies in obstacles.items() if applies), None)
