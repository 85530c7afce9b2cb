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
from orchestration.trial.messages import REFIT, Fusion, Lockstep, RunId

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
_LEAVE_BATCHES_ALONE = ("model.", "optimizer", *(key for key in _MAY_ALWAYS_DIFFER if key != "seed"))
_HOPED_FOR_SPEEDUP = 4  # from fusing, until it has been timed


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
        self.widest_in_lockstep = WIDEST if fuse == "auto" else int(fuse)
        may_step_together = plan.runner.can_step_together and self.widest_in_lockstep > 1 and trial_limit > 1
        self.lockstep = None if may_step_together else Lockstep()  # None until a worker has found out
        self.have_raised: set[RunId] = set()  # in a cohort

        self.waiting: OrderedDict[RunId, Waiting] = OrderedDict()
        self.is_open = True
        self.trial_limit = trial_limit
        self.unsuggested = deque(number for number in range(trial_limit) if number not in ledger.trials)
        if sharing and not self.is_adaptive:  # before retention removes what they could go on from
            self._suggest(_LOOKAHEAD, may_wait=True)

    def __len__(self) -> int:
        return len(self.waiting) + self._upcoming * self.design.count

    @property
    def _upcoming(self) -> int:
        """How many new trials could be suggested now."""
        return int(min(len(self.unsuggested), self.scheduling.room))

    def reserve_number(self) -> int:
        """For a trial that the user adds. The search gets as many trials as before."""
        self.unsuggested.append(self.trial_limit)
        self.trial_limit += 1
        return self.unsuggested.popleft()

    def put_back(self, runs: list[RunId]) -> None:
        """They go to the front of the queue."""
        for run in reversed(runs):
            replicate, params = self.ledger[run], self.ledger.trials[run.trial].params
            self.waiting[run] = Waiting(
                run,
                params,
                next(reversed(replicate.checkpoints), 0),
                bool(replicate.halvings) or run in self.have_raised or run.replicate == REFIT,
            )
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

    def take(self, slots: int, running: int, unfinished: float) -> tuple[list[Waiting], dict[str, Any]]:
        """The next cohort, and the fields of its `Assignment` that say how it is to step.

        `running` runs have a worker already, and `unfinished` whole runs' worth of work is left in them.
        """
        if self.obstacle and self.lockstep:
            self._say_why_not_fused("Trials", self.obstacle)
        in_flight = self._most_in_flight(slots)
        self._suggest(max(1, in_flight - running), may_wait=bool(running))
        if not (first := next(self._ready(), None)):
            return [], {}
        together = self.design.count

        def even_width(most: int) -> int:
            """Cohorts of one size that come out even, so that all slots finish together."""
            widest = min(most, max(together, math.ceil(in_flight / slots)))
            fair_share = (len(self) + unfinished) / slots
            return min(widest, math.ceil(fair_share / max(1, math.ceil(fair_share / widest - 0.2))))

        learnt = self.learnt.get(self._shape(first.params))
        width = even_width(min(self.fixed_width or WIDEST, learnt.width if learnt else WIDEST))
        width = width // together * together or width  # replicates that are apart have to wait for each other
        cohort = self._alike(first, self._cohort_key, width)
        if learnt and len(cohort) < learnt.narrowest:
            cohort = [first]
        how: dict[str, Any] = {"measure_up_to": 0 if len(cohort) == 1 or learnt or self.fixed_width else width}
        if self._steps_together and self.lockstep:
            in_step = self._alike(first, self._batch_key, even_width(min(self.widest_in_lockstep, self.lockstep.width)))
            if len(cohort) == 1:  # it shouldn't take trials of other shapes that are known to gain from fusing
                shape = self._shape(first.params)
                in_step = [one for one in in_step if self._shape(one.params) == shape or not self._speedup_of(one)]
            speedup = 1 if len(cohort) == 1 else self._speedup_of(first) or _HOPED_FOR_SPEEDUP
            share = self.lockstep.share
            if share / len(in_step) + 1 - share < share / len(cohort) + (1 - share) / speedup:  # time for each trial
                cohort, how = in_step, {"is_in_lockstep": True}
        self.remove([waiting.run for waiting in cohort])
        return cohort, how | {"lockstep": self.lockstep}

    def learn_lockstep(self, lockstep: Lockstep) -> None:
        if self.lockstep and lockstep.width >= self.lockstep.width and lockstep.share:  # two slots have measured
            return
        if lockstep.width > 1 and not self.lockstep:
            what = "batches and the outputs of frozen modules" if lockstep.has_frozen_modules else "batches"
            self.say(f"Trials share their {what}, which are {lockstep.share:.0%} of a step's time.")
            if lockstep.has_frozen_modules:  # what is left to fuse is small
                self.fixed_width, self.obstacle = 1, None
        if lockstep.reason:
            self.say(f"Trials don't step together on shared batches, since {lockstep.reason}.")
        self.lockstep = lockstep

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
            self._say_why_not_fused("Some trials" if shape else "Trials", fusion.reason)
        if not (fusion.speedup and shape in self.learnt):  # two slots may both have measured
            self.learnt[shape] = fusion

    @property
    def _steps_together(self) -> bool:
        return bool(self.lockstep and self.lockstep.width > 1)

    def _say_why_not_fused(self, which: str, reason: str) -> None:
        self.say(f"{which} {"aren't fused" if self._steps_together else 'run one at a time'}, since {reason}.")

    def _speedup_of(self, waiting: Waiting) -> float | None:
        return self.learnt.get(self._shape(waiting.params), Fusion()).speedup

    def _alike(self, first: Waiting, key: Callable[[Waiting], Hashable], most: int) -> list[Waiting]:
        return list(itertools.islice((other for other in self._ready() if key(other) == key(first)), most))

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

    def _batch_key(self, waiting: Waiting) -> Hashable:
        """Runs with the same key get the same batches."""
        settings = (repr(waiting.params.get(key)) for key in self.space if not key.startswith(_LEAVE_BATCHES_ALONE))
        return *settings, waiting.step, waiting.run.replicate, waiting.must_run_alone and waiting.run

    def _most_in_flight(self, slots: int) -> int:
        """How many runs may be suggested but unfinished. TPE has to choose those without each other's results."""
        nothing_fuses = self.fixed_width == 1 or (self.learnt and all(f.width < 2 for f in self.learnt.values()))
        is_alone = self.fixed_width == 1 and not self._steps_together
        if not (self.is_adaptive and self.is_open) or self.is_one_population:
            return 1 if is_alone and not self.sharing else max(_LOOKAHEAD, slots * WIDEST)
        # With only a time budget, the trials so far stand in for the total.
        allowed = min(self.expected_trials, max(256, 2 * len(self.ledger.trials))) // _SHARE_IN_FLIGHT
        if self._steps_together:
            return max(slots, allowed * self.design.count)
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
