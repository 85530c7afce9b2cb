"""Which checkpoints stay on disk."""

from collections.abc import Callable

from orchestration.data import files
from orchestration.records import standings
from orchestration.records.folder import Folder
from orchestration.records.ledger import Ledger
from orchestration.records.trials import RunRecord
from orchestration.trial.messages import FROZEN, checkpoint_folder


class Retention:
    """Keeps what unfinished trials need to resume, and the last and best of the `keep` best ended trials."""

    def __init__(self, folder: Folder, ledger: Ledger, keep: int) -> None:
        self.folder = folder
        self.ledger = ledger
        self.keep = keep
        self.pinned: Callable[[], set[str]] = set  # what other trials are to go on from
        self.stored: dict[int, set[str]] = {}
        self.frozen: set[str] = set()  # the files of frozen weights, which belong to no one trial
        for entry in files.listing(folder / "checkpoints", recursive=True):
            name = "checkpoints" + entry.path.rpartition("/checkpoints")[2]
            trial = name.split("/")[1].removeprefix("trial-")
            if entry.is_file and trial.isdigit() and entry.base_name.startswith(("step-", "head-", ".")):
                self.stored.setdefault(int(trial), set()).add(name)
            elif entry.is_file and (trial.startswith(FROZEN) or trial.endswith(".draft")):
                self.frozen.add(name)

    @property
    def kept(self) -> set[str]:
        return set().union(*self.stored.values())

    def add(self, trial: int, checkpoint: str) -> None:
        frozen = set(filter(None, [self.ledger.frozen_file_of(checkpoint)]))
        self.frozen |= frozen
        self.stored.setdefault(trial, set()).update(set(self.ledger.files_of(checkpoint)) - frozen)

    def to_resume(self, replicate: RunRecord) -> tuple[str, ...]:
        """The checkpoints that a run can resume from, newest first."""
        if not (stored := self.stored.get(replicate.id.trial)):
            return ()
        names = list(replicate.checkpoints.values())
        return tuple(name for name in reversed(names) if name in stored or name in names[-2:])

    def prune(self) -> None:
        """Call this only once the journal has recorded what replaces them."""
        if not (surplus := self.surplus()):
            return
        for name in surplus:
            files.remove(self.folder / name)
        self.frozen -= surplus
        for number, names in list(self.stored.items()):
            names -= surplus
            if not names:
                del self.stored[number]
                files.remove_if_empty(self.folder / checkpoint_folder(number))

    def surplus(self) -> set[str]:
        ledger, always = self.ledger, self.ledger.winners | self.pinned()
        holders = [ledger.trials[number] for number in self.stored if number in ledger.trials]
        failed = [trial for trial in holders if trial.state == "failed"]  # a retry would go on from these
        ended = [trial for trial in holders if trial.has_ended]
        leaders = ledger.ranked(self.keep, ended) + standings.pareto_front(ledger, ended) + failed[: self.keep]
        favoured = {trial.number for trial in leaders} | {one.id.trial for one in standings.selected(ledger, ended)}
        surplus: set[str] = set()
        for trial in holders:
            needed = always.union(*(replicate.numbered for replicate in trial.runs))
            wanted = [replicate for replicate in trial.runs_after_search if not replicate.has_ended]
            keeps_its_checkpoints = not trial.has_ended or trial.number in favoured
            results = filter(None, [*trial.replicates, trial.refit]) if keeps_its_checkpoints else ()
            for replicate in [*wanted, *results]:
                needed |= self._needed(replicate, may_resume=trial.state != "pruned" or replicate in wanted)
            needed.update(trial.first_weights if keeps_its_checkpoints or wanted else ())
            needed.update(*map(ledger.files_of, needed & ledger.side_files.keys()))
            surplus |= self.stored[trial.number] - needed
        # A worker writes frozen weights again if it finds them gone.
        return surplus | (self.frozen and self.frozen - set(map(ledger.frozen_file_of, self.kept - surplus)))

    def _needed(self, replicate: RunRecord, may_resume: bool) -> set[str]:
        needed = {replicate.last_checkpoint, replicate.best and replicate.best.checkpoint}
        if may_resume and replicate.state != "finished" and len(replicate.checkpoints) > 1:
            # If the last turns out to be damaged, the one before takes over, with the best up to then.
            steps = reversed(replicate.checkpoints)
            last, before = next(steps), next(steps)
            needed.add(replicate.checkpoints[before])
            is_newest = replicate.best and replicate.best.step == last
            if is_newest and (earlier := self.ledger.best_of(replicate, replicate.validations[:-1])):
                needed.add(earlier.checkpoint)
        return {name for name in needed if isinstance(name, str)}
