"""The runs that wait for a worker, and which of them go out together as a cohort."""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from orchestration.config.space import Range
from orchestration.records.ledger import Ledger
from orchestration.search.plan import SearchPlan
from orchestration.search.scheduling import Scheduling
from orchestration.search.searchers import Exhausted
from orchestration.search.shared_prefixes import SharedPrefixes
from orchestration.trial.messages import Fusion, RunId

WIDEST = 128
_LOOKAHEAD = 1024
_SHARE_IN_FLIGHT = 8  # TPE learns little if more than an eighth of its trials are running at once
_FEWEST_TRIALS_TO_SUGGEST_AHEAD = 500
_TRIALS_IN_A_RUN = 6  # about what each whole run of `search.budget` pays for
_MAY_ALWAYS_DIFFER = (  # among the members of a cohort
    "seed",
    "lr_scheduler",
    "trainer.clip_norm",
    "trainer.clip_value",
    "trainer.patience",
    "trainer.min_delta",
)


class Waiting(NamedTuple):
    run: RunId
    params: dict[str, Any]
    step: int = 0
    must_run_alone: bool = False


class RunQueue:
    def __init__(
        self,
        plan: SearchPlan,
        ledger: Ledger,
        scheduling: Scheduling,
        sharing: SharedPrefixes | None,
        trial_limit: int,
        say: Callable[[str], None],
    ) -> None:
        self.ledger = ledger
        self.scheduling = scheduling
        self.is_adaptive = scheduling.suggestions.searcher.is_adaptive
        self.sharing = sharing
        self.say = say
        self.space = plan.space
        self.may_differ = {key for key, values in self.space.items() if _may_differ_in_a_cohort(key, values)}
        self.learnt: dict[Hashable, Fusion] = {}
        self.design = design = plan.experiment.replicates
        self.fold_kinds: Sequence[int] = (
            plan.runner.fold_sizes or [0] * design.splits
        )  # folds of one size can share a cohort
        search = plan.experiment.search
        self.expected_trials = min(trial_limit, int(_TRIALS_IN_A_RUN * ((search and search.budget) or trial_limit)))
        fuse = design.fuse and (search.fuse if search else "auto")
        self.is_one_population = bool(search and search.scheduler.name == "pbt")  # no result comes before the end
        self.fixed_width = None if fuse == "auto" else int(fuse) or 1
        runs = trial_limit * design.count + (search.confirm if search else 0)
        self.obstacle = plan.runner.fusion_obstacle if self.fixed_width != 1 and runs > 1 else None
        if self.obstacle:
            self.fixed_width = 1
        if not plan.runner.can_ever_fuse:
            self.obstacle = None

        self.waiting: OrderedDict[RunId, Waiting] = OrderedDict()
        self.is_open = True
        self.unsuggested = deque(number for number in range(trial_limit) if number not in ledger.trials)
        if sharing and not self.is_adaptive:  # before retention removes what they could go on from
            self._suggest(_LOOKAHEAD, may_wait=True)

    def __len__(self) -> int:
        return len(self.waiting) + self._upcoming * self.design.count

    @property
    def _upcoming(self) -> int:
        """How many new trials could be suggested now."""
        return int(min(len(self.unsuggested), self.scheduling.room))

    def put_back(self, runs: list[RunId]) -> None:
        """They go to the front of the queue."""
        for run in reversed(runs):
            replicate, params = self.ledger[run], self.ledger.trials[run.trial].params
            self.waiting[run] = Waiting(run, params, next(reversed(replicate.checkpoints), 0), bool(replicate.halvings))
            self.waiting.move_to_end(run, last=False)

    def remove(self, runs: list[RunId]) -> None:
        for run in runs:
            self.waiting.pop(run, None)

    def close(self) -> None:
        self.is_open = False
        if self.sharing:
            self.sharing.is_open = False
        self.waiting.clear()
        self.unsuggested.clear()

    def take(self, slots: int, running: int, unfinished: float) -> tuple[list[Waiting], int]:
        """The next cohort, and up to what width its worker should measure, if that is still to do.

        `running` runs have a worker already, and `unfinished` whole runs' worth of work is left in them.
        """
        if self.obstacle:
            self.say(f"Trials run one at a time, since {self.obstacle}.")
        in_flight = self._most_in_flight(slots)
        self._suggest(max(1, in_flight - running), may_wait=bool(running))
        if not (first := next(self._ready(), None)):
            return [], 0

        together = self.design.count
        learnt = self.learnt.get(self._shape(first.params))
        share_in_flight = max(together, math.ceil(in_flight / slots))
        widest = min(self.fixed_width or WIDEST, learnt.width if learnt else WIDEST, share_in_flight)
        # Cohorts of one size that come out even, so that all slots finish together.
        fair_share = (len(self) + unfinished) / slots
        width = min(widest, math.ceil(fair_share / max(1, math.ceil(fair_share / widest - 0.2))))
        width = width // together * together or width  # replicates that are apart have to wait for each other
        alike = (other for other in self._ready() if self._cohort_key(other) == self._cohort_key(first))
        cohort = list(itertools.islice(alike, width))
        if learnt and len(cohort) < learnt.narrowest:
            cohort = [first]
        self.remove([waiting.run for waiting in cohort])
        return cohort, 0 if len(cohort) == 1 or learnt or self.fixed_width else width

    def suggest_ahead(self, slots: int) -> None:
        """One at a time. In a large sweep a suggestion loses little by missing the latest results."""
        if self.is_adaptive and len(self.ledger.trials) >= _FEWEST_TRIALS_TO_SUGGEST_AHEAD:
            self._suggest(min(slots, len(self.waiting) + 1), may_wait=True)

    def learn(self, run: RunId, fusion: Fusion) -> None:
        if fusion.members_differ and len(set(self.fold_kinds)) < len(self.fold_kinds):
            self.fold_kinds = range(len(self.fold_kinds))  # perhaps constants fitted to each fold are the cause
        elif fusion.members_differ and (suspects := sorted(key for key in self.may_differ if key.startswith("model."))):
            self.may_differ -= set(suspects)
            self.say(f"Only trials with the same {' and '.join(suspects)} are fused: more than dropout depends on it.")
        shape = self._shape(self.ledger.trials[run.trial].params)
        if fusion.speedup and shape not in self.learnt:
            self.say(f"Fusing up to {fusion.width} trials at a time, which steps {fusion.speedup:.1f} times as fast.")
        if fusion.reason and not (shape in self.learnt and self.learnt[shape].reason):
            which = "Trials" if not shape else "Some trials"
            self.say(f"{which} run one at a time, since {fusion.reason}.")
        if not (fusion.speedup and shape in self.learnt):  # two slots may both have measured
            self.learnt[shape] = fusion

    def _suggest(self, enough: int, may_wait: bool) -> None:
        while len(self.waiting) < enough and self._upcoming:
            try:
                params = self.scheduling.suggest(self.unsuggested[0])
            except Exhausted:
                params, may_wait = None, False
            if params is None:
                if not (may_wait or self.waiting):
                    self.say("The searcher has nothing new to suggest.")
                    self.unsuggested.clear()
                return
            number = self.unsuggested.popleft()
            for run in (RunId(number, replicate) for replicate in range(self.design.count)):
                self.waiting[run] = Waiting(run, params)
                if self.sharing:
                    self.sharing.add(run, params)

    def _ready(self) -> Iterator[Waiting]:
        """Leaves out the runs that wait for another trial to train their first steps."""
        for waiting in self.waiting.values():
            if not self.sharing or waiting.step:
                yield waiting
            elif start := self.sharing.start_of(waiting.run):
                yield waiting._replace(step=start.step)

    def _shape(self, params: dict[str, Any]) -> Hashable:
        """The settings that the members of a cohort have to share. A dropout rate of 0 leaves out an operation."""
        zeros = (key for key in sorted(self.may_differ) if key.startswith("model.") and params.get(key) == 0)
        return (*(repr(params.get(key)) for key in self.space if key not in self.may_differ), *zeros)

    def _cohort_key(self, waiting: Waiting) -> Hashable:
        """Runs with the same key can be fused."""
        fold = self.fold_kinds[waiting.run.replicate % self.design.splits]
        return self._shape(waiting.params), waiting.step, fold, waiting.must_run_alone and waiting.run

    def _most_in_flight(self, slots: int) -> int:
        """How many runs may be suggested but unfinished. TPE has to choose those without each other's results."""
        nothing_fuses = self.fixed_width == 1 or (self.learnt and all(f.width < 2 for f in self.learnt.values()))
        if not (self.is_adaptive and self.is_open) or self.is_one_population:
            return 1 if self.fixed_width == 1 and not self.sharing else max(_LOOKAHEAD, slots * WIDEST)
        # With only a time budget, the trials so far stand in for the total.
        allowed = min(self.expected_trials, max(256, 2 * len(self.ledger.trials))) // _SHARE_IN_FLIGHT
        shapes = math.prod(
            len(values.values or range(WIDEST)) for k, values in self.space.items() if k not in self.may_differ
        )
        if nothing_fuses or allowed >= 2 * max(shapes, slots):
            return slots if nothing_fuses else allowed * self.design.count
        if self.design.count == 1:
            self.say(
                "Trials run one at a time, since the search needs results early and too few alike would be in flight."
            )
        return slots * self.design.count


def _may_differ_in_a_cohort(key: str, values: Range) -> bool:
    if key.startswith("model."):
        return values.is_fractional  # perhaps a dropout rate; the worker finds out
    is_an_argument = key.startswith("optimizer.") and key not in ("optimizer.name", "optimizer.groups")
    return (is_an_argument and not key.endswith(".match")) or key.startswith(_MAY_ALWAYS_DIFFER)
