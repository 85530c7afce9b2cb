"""Which checkpoints stay on disk."""

from orchestration.data import files
from orchestration.records.folder import Folder
from orchestration.records.ledger import Ledger, Trial


class Retention:
    """Keeps what unfinished trials need to resume, and the last and best of the `keep` best ended trials."""

    def __init__(self, folder: Folder, ledger: Ledger, keep: int) -> None:
        self.folder = folder
        self.ledger = ledger
        self.keep = keep
        self.stored: dict[int, set[str]] = {}
        for entry in files.listing(folder / "checkpoints", recursive=True):
            name = "checkpoints" + entry.path.rpartition("/checkpoints")[2]
            trial = name.split("/")[1].removeprefix("trial-")
            if entry.is_file and trial.isdigit() and entry.base_name.startswith(("step-", ".")):
                self.stored.setdefault(int(trial), set()).add(name)

    @property
    def kept(self) -> set[str]:
        return set().union(*self.stored.values())

    def add(self, trial: int, checkpoint: str) -> None:
        self.stored.setdefault(trial, set()).add(checkpoint)

    def to_resume(self, trial: Trial) -> tuple[str, ...]:
        """Newest first."""
        if not self.stored.get(trial.number):
            return ()
        recent = list(trial.checkpoints.values())[-2:]
        return tuple(
            name for name in trial.checkpoints.values() if name in self.stored[trial.number] or name in recent
        )[::-1]

    def prune(self) -> None:
        """Call this only once the journal has recorded what replaces them."""
        holders = [self.ledger.trials[number] for number in self.stored if number in self.ledger.trials]
        failed = [trial for trial in holders if trial.state == "failed"]  # a retry would go on from these
        ended = [trial for trial in holders if trial.has_ended]
        favoured = {trial.number for trial in self.ledger.ranked(self.keep, ended) + failed[: self.keep]}
        for trial in holders:
            needed = trial.numbered | self.ledger.winners
            if not trial.has_ended or trial.number in favoured:
                needed |= self._needed(trial)
            for name in self.stored[trial.number] - needed:
                files.remove(self.folder / name)
            self.stored[trial.number] &= needed
            if not self.stored[trial.number]:
                del self.stored[trial.number]
                files.remove_if_empty(self.folder / f"checkpoints/trial-{trial.number:04d}")

    def _needed(self, trial: Trial) -> set[str]:
        needed = {trial.last_checkpoint, trial.best and trial.best.checkpoint}
        if trial.state in ("waiting", "running", "failed") and len(trial.checkpoints) > 1:
            # If the last turns out to be damaged, the one before takes over, with the best up to then.
            steps = reversed(trial.checkpoints)
            last, before = next(steps), next(steps)
            needed.add(trial.checkpoints[before])
            if trial.best and trial.best.step == last and len(trial.validations) > 1:
                needed.add(min(trial.validations[:-1], key=self.ledger.cost).checkpoint)
        return {name for name in needed if isinstance(name, str)}
