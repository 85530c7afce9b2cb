"""Trials that are the same up to some validation train that far once. The later ones go on from a copy."""

from collections import defaultdict
from typing import Any, NamedTuple

from orchestration.messages import RunId
from orchestration.planning.plan import Plan
from orchestration.planning.prefixes import Chain, Prefixes, beginning, may_differ_later
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Replicate
from orchestration.search.searchers import Random

_SAMPLED_TRIALS = 6


class Start(NamedTuple):
    step: int = 0
    donor: RunId | None = None


def can_share(plan: Plan) -> bool:
    """Not where a scheduler may hold the donor up, or where a trial's own files would be missing."""
    experiment, search = plan.experiment, plan.experiment.search
    if not (search and search.share and any(map(may_differ_later, search.space)) and plan.job.data_is_repeatable):
        return False
    leaves_files = experiment.inference or experiment.trainer.histograms_every or experiment.checkpoint.numbered
    never_pauses = search.scheduler.name in ("none", "asha", "median") and not search.scheduler.promote
    return never_pauses and not (
        leaves_files or plan.workload.tasks or plan.roles or plan.project.source.logs_artifacts()
    )


class Sharing:
    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self.recorder, self.ledger = recorder, recorder.ledger
        self.prefixes = Prefixes(plan)
        self.alone: dict[Any, tuple[RunId, dict[str, Any]] | None] = {}  # a chain is worked out once it has company
        self.chains: dict[RunId, Chain] = {}
        self.through: dict[bytes, list[RunId]] = defaultdict(list)
        self.forks: dict[RunId, bytes] = {}  # the furthest that a training not yet begun has in common with others
        self.is_open = True

        # Where trials that are yet to be suggested will probably branch off.
        sampler = Random(plan.project.space, plan.experiment.seed)
        points = [sampler.draw(-index) for index in range(1, _SAMPLED_TRIALS + 1)]
        early = {key: value for key, value in points[0].items() if not may_differ_later(key)}
        is_likely = all(
            values.values is not None or may_differ_later(key) for key, values in plan.project.space.items()
        )
        first, *rest = [self.prefixes.chain(point | early, 0) for point in points] if is_likely else [{}]
        self.likely_steps = {
            max((step for step in first if other.get(step) == first[step]), default=0) for other in rest
        }

        for number in sorted(self.ledger.trials):
            for replicate in self.ledger.trials[number].replicates:
                self.add(replicate.id, self.ledger.trials[number].first_params)
        recorder.retention.pinned = self._pinned

    def add(self, run: RunId, params: dict[str, Any]) -> None:
        kind = beginning(params), run.replicate
        if kind not in self.alone:
            self.alone[kind] = run, params
            return
        first, self.alone[kind] = self.alone[kind], None
        for own, settings in filter(None, [first, (run, params)]):
            self.chains[own] = chain = self.prefixes.chain(settings, own.replicate)
            if not self._has_begun(own) and (shared := [node for node in chain.values() if self.through[node]]):
                self.forks[own] = shared[-1]
            for node in chain.values():
                self.through[node].append(own)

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
        """Gives a training that is about to begin its donor's past, if it has a donor."""
        start = self.start_of(run)
        self.forks.pop(run, None)
        if not (start and start.donor):
            return False
        names = {
            name: run.copy_of(step, start.donor)
            for name, step in self._files(self.ledger[start.donor], start.step).items()
        }
        for theirs, ours in names.items():
            self.recorder.adopt(self.recorder.folder / theirs, (), run.trial, ours)
        self.recorder.record("branch", **run._asdict(), donor=start.donor, step=start.step, checkpoints=names)
        return True

    def _pinned(self) -> set[str]:
        wanted = {
            node: step for run, node in self.forks.items() for step, own in self.chains[run].items() if own == node
        }
        holders = [(self.through[node], step) for node, step in wanted.items()]
        for step in self.likely_steps:
            holders += [
                (self.through[node], step) for node in {chain[step] for chain in self.chains.values() if step in chain}
            ]
            holders += [([own[0]], step) for own in self.alone.values() if own]
        pinned: set[str] = set()
        for runs, step in holders if self.is_open else ():
            # The best so far may be at any validation until the donor gets there, and is kept anyway until then.
            if holder := next((run for run in runs if self._has_files(run, step)), None):
                pinned |= set(self._files(self.ledger[holder], step))
        return pinned

    def _files(self, replicate: Replicate, step: int) -> dict[str, int]:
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
