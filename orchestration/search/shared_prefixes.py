"""Trials that are the same up to some validation train that far once. The later ones go on from a copy."""

from collections import defaultdict
from typing import Any, NamedTuple

from orchestration.config.space import point_key
from orchestration.records.recorder import Recorder
from orchestration.records.trials import RunRecord
from orchestration.search.plan import SearchPlan
from orchestration.search.searchers import Random
from orchestration.trial.messages import RunId

_SAMPLED_TRIALS = 6

Chain = dict[int, bytes]  # by the step of each validation, a digest of the training up to it


class Start(NamedTuple):
    step: int = 0
    donor: RunId | None = None


def can_share(plan: SearchPlan) -> bool:
    """Not under a scheduler that pauses trials, since the others would wait for a paused one."""
    search, prefixes = plan.experiment.search, plan.runner.prefixes
    if not (search and search.share and prefixes and any(map(prefixes.may_differ_later, search.space))):
        return False
    return search.scheduler.name in ("none", "asha", "median") and not search.scheduler.promote


class SharedPrefixes:
    def __init__(self, plan: SearchPlan, recorder: Recorder) -> None:
        self.recorder, self.ledger = recorder, recorder.ledger
        assert plan.runner.prefixes
        self.prefixes = plan.runner.prefixes
        may_differ_later = self.prefixes.may_differ_later
        # Working out a chain is slow, so it waits until a second run has the same early settings.
        self.alone: dict[Any, tuple[RunId, dict[str, Any]] | None] = {}
        self.chains: dict[RunId, Chain] = {}
        self.through: dict[bytes, list[RunId]] = defaultdict(list)  # the runs whose chains have this digest
        self.forks: dict[RunId, bytes] = {}  # for a run not yet begun, the last digest that it shares
        self.is_open = True

        # Where trials that are yet to be suggested will probably branch off.
        sampler = Random(plan.space, plan.experiment.seed)
        points = [sampler.draw(-index) for index in range(1, _SAMPLED_TRIALS + 1)]
        early = {key: value for key, value in points[0].items() if not may_differ_later(key)}
        is_likely = all(values.values is not None or may_differ_later(key) for key, values in plan.space.items())
        first, *rest = [self.prefixes.digests(point | early, 0) for point in points] if is_likely else [{}]
        self.likely_steps = {
            max((step for step in first if other.get(step) == first[step]), default=0) for other in rest
        }

        for number in sorted(self.ledger.trials):
            for replicate in () if (trial := self.ledger.trials[number]).added else trial.replicates:
                self.add(replicate.id, trial.first_params)
        recorder.retention.pinned = self._pinned

    def add(self, run: RunId, params: dict[str, Any]) -> None:
        early = {key: value for key, value in params.items() if not self.prefixes.may_differ_later(key)}
        kind = point_key(early), run.replicate
        if kind not in self.alone:
            self.alone[kind] = run, params
            return
        first, self.alone[kind] = self.alone[kind], None
        for member, settings in filter(None, [first, (run, params)]):
            self.chains[member] = chain = self.prefixes.digests(settings, member.replicate)
            if not self._has_begun(member) and (shared := [node for node in chain.values() if self.through[node]]):
                self.forks[member] = shared[-1]
            for node in chain.values():
                self.through[node].append(member)

    def start_of(self, run: RunId) -> Start | None:
        """None while an earlier trial is on its way to a point that this one can go on from."""
        if run not in self.forks:
            return Start()
        for step, node in reversed(self.chains[run].items()):
            earlier = [other for other in self.through[node] if other.trial < run.trial]
            if donor := next((other for other in earlier if self._has_files(other, step)), None):
                return Start(step, donor)
            if any(self._will_reach(other, step) for other in earlier):
                return None
        return Start()

    def branch(self, run: RunId) -> bool:
        """Gives a run that is about to begin the history and checkpoint of its donor, if it has one."""
        start = self.start_of(run)
        self.forks.pop(run, None)
        if not (start and start.donor):
            return False
        names = {
            name: run.copy_of(step, start.donor, name)
            for name, step in self._files(self.ledger[start.donor], start.step).items()
        }
        for theirs, ours in names.items():
            self.recorder.adopt(self.recorder.folder / theirs, self.ledger.side_files.get(theirs, ()), run.trial, ours)
        self.recorder.record("branch", **run._asdict(), donor=start.donor, step=start.step, checkpoints=names)
        return True

    def _pinned(self) -> set[str]:
        wanted = {
            node: step
            for run, node in self.forks.items()
            for step, digest in self.chains[run].items()
            if digest == node
        }
        holders = [(self.through[node], step) for node, step in wanted.items()]
        for step in self.likely_steps:
            holders += [
                (self.through[node], step) for node in {chain[step] for chain in self.chains.values() if step in chain}
            ]
            holders += [([entry[0]], step) for entry in self.alone.values() if entry]
        pinned: set[str] = set()
        for runs, step in holders if self.is_open else ():
            # The best so far may be at any validation until the donor gets there, and is kept anyway until then.
            if holder := next((run for run in runs if self._has_files(run, step)), None):
                pinned |= set(self._files(self.ledger[holder], step))
        return pinned

    def _files(self, replicate: RunRecord, step: int) -> dict[str, int]:
        """The checkpoint at a step, and the best up to then."""
        past = [validation for validation in replicate.validations if validation.step <= step]
        ends = [past[-1], min(past, key=self.ledger.cost)] if past and past[-1].step == step else []
        return {validation.checkpoint: validation.step for validation in ends}

    def _has_files(self, run: RunId, step: int) -> bool:
        names = run.trial in self.ledger.trials and self._files(self.ledger[run], step)
        return bool(names and set(names) <= self.recorder.retention.stored.get(run.trial, set()))

    def _has_begun(self, run: RunId) -> bool:
        return run.trial in self.ledger.trials and bool(self.ledger[run].checkpoints or self.ledger[run].has_ended)

    def _will_reach(self, run: RunId, step: int) -> bool:
        if run.trial not in self.ledger.trials:
            return True
        replicate = self.ledger[run]
        is_over = replicate.has_ended or self.ledger.trials[run.trial].has_ended
        return not is_over and max(replicate.checkpoints, default=0) < step
