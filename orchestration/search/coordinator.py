"""Hands out assignments and takes in reports. The local and the Tune driver both run on this."""

import itertools
import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from orchestration.config.experiment import Scheduler
from orchestration.console.profile import Profile
from orchestration.console.progress import Progress
from orchestration.data import files
from orchestration.errors import InputError
from orchestration.messages import Assignment, Member, News, Report
from orchestration.planning.plan import Plan
from orchestration.records.ledger import Trial
from orchestration.records.recorder import Recorder
from orchestration.search.backlog import Backlog, Waiting
from orchestration.search.pruners import Pruner
from orchestration.search.searchers import make_searcher
from orchestration.search.signals import StopSignal
from orchestration.training.checkpoints import name_for

FAILURES_BEFORE_GIVING_UP = 5


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        progress: Progress,
        signal: StopSignal,
        profile: Profile,
        retry_failed: bool,
    ) -> None:
        self.plan = plan
        self.recorder = recorder
        self.ledger = ledger = recorder.ledger
        self.progress = progress
        self.signal = signal
        search = plan.experiment.search
        self.budget = search.budget if search else 1
        self.time_budget = search.time.amount if search and search.time else None

        for trial in ledger.trials.values():
            if trial.state == "failed" and (retry_failed or ledger.state == "failed"):
                recorder.record("retry", trial=trial.number)
        recorder.record("opened", trials=max(self.budget, len(ledger.trials)))
        self.searcher = make_searcher(plan.experiment, ledger)
        self.pruner = Pruner(search.scheduler if search else Scheduler(), ledger)

        self.backlog = Backlog(plan, ledger, self.searcher, self.budget, progress.say_once)
        self.active: dict[int, Assignment] = {}
        self.numbers = itertools.count()
        self.losses: Counter[int] = Counter()
        self.errors_shown: set[str] = set()
        self.fatal: str | None = None
        self.profile = profile
        recorder.commit()

    @property
    def out_of_time(self) -> bool:
        return self.time_budget is not None and self.ledger.seconds_at(time.time()) >= self.time_budget

    def should_stop(self, assignment: Assignment) -> bool:
        return bool(self.signal.number or self.fatal or (self.out_of_time and assignment.task == "train"))

    @property
    def trials_to_start(self) -> int:
        if self.signal.number or self.fatal or self.out_of_time:
            return 0
        return len(self.backlog)

    @property
    def is_done(self) -> bool:
        return not (self.active or self.trials_to_start or self._needs_test())

    def assign(self, slots: int) -> Assignment | None:
        """More work, if there is any now. `slots` is how many assignments can run at once."""
        while self.trials_to_start:
            running = [trial for assignment in self.active.values() for trial in self._unended(assignment)]
            cohort, measure = self.backlog.take(slots, len(running), sum(1 - trial.share_done for trial in running))
            members = tuple(filter(None, map(self._member, cohort)))
            # A cohort should leave most of a time budget for others.
            within = (self.time_budget or math.inf) / 4
            if members:
                return self._issue(
                    Assignment(next(self.numbers), members, "train", self.pruner.judged, measure, within)
                )
        if not self.active and (best := self._needs_test()) and best.best:
            member = Member(best.number, self._settings(best), (best.best.checkpoint,))
            return self._issue(Assignment(next(self.numbers), (member,), "test"))
        return None

    def receive(self, number: int, report: Report) -> list[int]:
        """Records a report, short of committing it. Returns the trials that it has pruned."""
        assignment = self.active[number]
        for note in report.notes:
            self.progress.say_once(note)
        self.fatal = self.fatal or report.fatal
        self.profile.add(report.seconds)
        if report.fusion:
            self.backlog.learn(self.ledger.trials[assignment.members[0].trial].params, report.fusion)
        if report.handed_back:
            staying = tuple(member for member in assignment.members if member.trial not in report.handed_back)
            self.active[number] = assignment = replace(assignment, members=staying)
            self.backlog.put_back(report.handed_back)
        pruned = []
        for news in report.news:
            if assignment.task == "test":
                self._take_test(news)
            elif not self.ledger.trials[news.trial].has_ended and self._take_news(news):
                pruned.append(news.trial)
        if report.last:
            del self.active[number]
            self._take_back(assignment, report.lost)
        return pruned

    def close(self, crash: str | None = None) -> None:
        counts, error = self.ledger.counts(), crash or self.fatal
        ended = counts["finished"] + counts["pruned"] + counts["failed"]
        if not error and 2 * counts["failed"] > ended:
            last = [trial.error or "" for trial in self.ledger.trials.values() if trial.state == "failed"][-1]
            error = f"{counts['failed']} of {ended} trials failed: " * (ended > 1) + last.splitlines()[-1]
        if not error and not self.ledger.best:
            error = "The time budget ran out before any trial was validated. Raise search.time."
        was_cut_short = self.signal.number and not self.fatal
        state = "stopped" if was_cut_short else "failed" if error else "finished"
        self.recorder.record(
            "closed", state=state, error=None if was_cut_short else error and files.without_credentials(error)
        )
        self.recorder.commit()

    def _issue(self, assignment: Assignment) -> Assignment:
        self.active[assignment.number] = assignment
        with files.storage_errors():
            self.recorder.journal.flush()
        return assignment

    def _settings(self, trial: Trial) -> dict[str, object]:
        return self.plan.project.configure(trial.params)[0]

    def _unended(self, assignment: Assignment) -> list[Trial]:
        trials = (self.ledger.trials[member.trial] for member in assignment.members)
        return [trial for trial in trials if not trial.has_ended]

    def _member(self, waiting: Waiting) -> Member | None:
        trial = self.ledger.trials.get(waiting.number) or self._new_trial(waiting.number, waiting.params)
        try:
            return Member(trial.number, self._settings(trial), self.recorder.retention.to_resume(trial))
        except InputError as error:  # values that are fine alone, but not together
            self._take_news(News(trial.number, ended="failed", error=str(error)))
            return None

    def _new_trial(self, number: int, params: dict[str, Any]) -> Trial:
        details = {}
        if best := self.plan.inherited:
            checkpoint = name_for(number, best.step)
            files.write(self.recorder.folder / checkpoint, files.read(best.checkpoint))
            self.recorder.retention.add(number, checkpoint)
            details["inherited"] = {"step": best.step, "metrics": best.metrics, "checkpoint": checkpoint}
        self.recorder.record("trial", trial=number, params=params, **details)
        return self.ledger.trials[number]

    def _take_news(self, news: News) -> bool:
        trial = self.ledger.trials[news.trial]
        if news.error:
            news.step, news.error = max(news.step, trial.step), files.without_credentials(news.error)
        self.recorder.record_news(news)
        is_pruned = bool(news.validation) and self.pruner.stops(trial.number, trial.validations[-1]) and not news.ended
        if is_pruned:
            self.recorder.record_news(News(trial.number, trial.step, ended="pruned"))
        self.progress.tell(news)
        if trial.has_ended:
            self.searcher.learn(trial)
        if news.error:
            self._handle_failure(trial, news.error)
        return is_pruned

    def _take_test(self, news: News) -> None:
        if news.rows:
            self.recorder.record("test", trial=news.trial, row=news.rows[0])
        elif news.error:
            self.progress.warn(news.error)
            self.fatal = f"Scoring the test data failed: {news.error.splitlines()[-1]}"

    def _take_back(self, assignment: Assignment, lost: str | None) -> None:
        """Members that haven't ended wait for another worker."""
        for trial in (self.ledger.trials[member.trial] for member in assignment.members):
            if lost and (not trial.has_ended or assignment.task == "test"):
                self.losses[trial.number] += 1
                if self.losses[trial.number] > self.plan.experiment.resources.retries:
                    error = f"Its worker was lost {self.losses[trial.number]} times (resources.retries): {lost}"
                    take = self._take_test if assignment.task == "test" else self._take_news
                    take(News(trial.number, ended="failed", error=error))
                    continue
                self.progress.say(f"Trial {trial.number} lost its worker, and will go on from its last checkpoint.")
        self.backlog.put_back([trial.number for trial in self._unended(assignment) if assignment.task == "train"])

    def _handle_failure(self, trial: Trial, error: str) -> None:
        *frames, cause = error.splitlines()
        place = "\n".join(line for line in frames if line.startswith("  File")) or cause
        self.progress.warn(
            f"Trial {trial.number} failed: " + (cause if place in self.errors_shown else "\n" * bool(frames) + error)
        )
        self.errors_shown.add(place)

        failed = [other for other in self.ledger.trials.values() if other.state == "failed" and not other.diverged]
        # Don't blame the whole sweep for what one value of one setting may have done.
        space = self.plan.project.space
        varied = all(
            len({repr(other.params[key]) for other in failed}) > 1 for key in space if len(space[key].extremes) > 1
        )
        none_ended_well = not any(other.state in ("finished", "pruned") for other in self.ledger.trials.values())
        if len(failed) >= FAILURES_BEFORE_GIVING_UP and varied and none_ended_well and not self.ledger.best:
            self.fatal = self.fatal or f"Gave up, since the first {len(failed)} trials all failed: {cause}"

    def _needs_test(self) -> Trial | None:
        if self.signal.number or self.fatal or self.plan.workload.splits.test is None:
            return None
        best = self.ledger.best
        return best if best and not best.is_tested else None
