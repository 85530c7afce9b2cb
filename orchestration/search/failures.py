"""What to say and do when trainings fail or lose their workers."""

from collections import Counter

from orchestration.console.progress import Progress
from orchestration.errors import cause_of
from orchestration.records.ledger import Ledger
from orchestration.search.plan import SearchPlan
from orchestration.trial.messages import RunId

FAILURES_BEFORE_GIVING_UP = 5


class Failures:
    def __init__(self, plan: SearchPlan, ledger: Ledger, progress: Progress) -> None:
        self.space = plan.space
        self.retries = plan.experiment.resources.retries
        self.ledger = ledger
        self.progress = progress
        self.losses: Counter[RunId] = Counter()
        self.furthest_saved: Counter[RunId] = Counter()
        self.places_shown: set[str] = set()

    def after_loss(self, run: RunId, why: str) -> str | None:
        """The error to fail it with, once its retries are used up. They count from its last progress."""
        saved_step = max(self.ledger[run].checkpoints, default=0)
        if saved_step > self.furthest_saved[run]:
            self.furthest_saved[run], self.losses[run] = saved_step, 0
        self.losses[run] += 1
        if self.losses[run] > self.retries:
            return f"Its worker was lost {self.losses[run]} times in a row (resources.retries): {why}"
        self.progress.say(f"Trial {run} lost its worker, and will go on from its last checkpoint.")
        return None

    def after_error(self, run: RunId, error: str) -> str | None:
        """Shows each traceback once. Returns a reason to give up the whole sweep, if there is one."""
        frames, cause = error.splitlines()[:-1], cause_of(error)
        place = "\n".join(line for line in frames if line.startswith("  File")) or cause
        shown = cause if place in self.places_shown else ("\n" if frames else "") + error
        self.progress.warn(f"Trial {run} failed: {shown}")
        self.places_shown.add(place)

        trials = self.ledger.trials.values()
        failed = [t for t in trials if t.state == "failed" and not any(one.diverged for one in t.replicates)]
        # Don't blame the whole sweep for what one value of one setting may have done.
        varying = (key for key, values in self.space.items() if len(values.extremes) > 1)
        varied = all(len({repr(trial.params.get(key)) for trial in failed}) > 1 for key in varying)
        none_ended_well = not any(trial.state in ("finished", "pruned") for trial in trials)
        if len(failed) >= FAILURES_BEFORE_GIVING_UP and varied and none_ended_well and not self.ledger.best:
            return f"Gave up, since the first {len(failed)} trials all failed: {cause}"
        return None

    def overall(self) -> str | None:
        """Why the experiment as a whole has failed, if it has."""
        counts = self.ledger.counts()
        ended = counts["finished"] + counts["pruned"] + counts["failed"]
        if 2 * counts["failed"] > ended:
            last = [trial.error or "" for trial in self.ledger.trials.values() if trial.state == "failed"][-1]
            return (f"{counts['failed']} of {ended} trials failed: " if ended > 1 else "") + cause_of(last)
        if not self.ledger.best and any(trial.was_stopped for trial in self.ledger.trials.values()):
            return "There is no result, since no trial was validated before it was stopped."
        if not self.ledger.best:
            return "The time budget ran out before any trial was validated. Raise search.time."
        return None
