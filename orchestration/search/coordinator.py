"""Hands out assignments and takes in reports. The local and the Tune driver both run on this."""

import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestration.console.profile import Profile
from orchestration.console.progress import Progress
from orchestration.credentials import redacted
from orchestration.data import files
from orchestration.errors import InputError, cause_of
from orchestration.messages import Assignment, Member, News, Report, RunId
from orchestration.planning.plan import Plan
from orchestration.records.damage import describe_loss, lost_checkpoints
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Replicate, Trial
from orchestration.search.backlog import Backlog, Waiting
from orchestration.search.earlier_sweep import take_over
from orchestration.search.failures import Failures
from orchestration.search.finale import Finale
from orchestration.search.sharing import Sharing, can_share
from orchestration.search.signals import StopSignal
from orchestration.search.suggestions import Suggestions
from orchestration.training import checkpoints

if TYPE_CHECKING:
    from orchestration.search.referee import Referee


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
        self.profile = profile
        search = plan.experiment.search
        self.time_budget = search.time.amount if search and search.time else None
        self.active: dict[int, Assignment] = {}
        self.numbers = itertools.count()
        self.announced: set[int] = set()
        self.fatal: str | None = None
        self.failures = Failures(plan, ledger, progress)
        self.finale = Finale(plan, recorder)
        self.retrained: set[RunId] = set()

        if recorder.repair:
            progress.warn(recorder.repair)
        for trial in ledger.trials.values() if retry_failed or ledger.state == "failed" else ():
            if any(replicate.state == "failed" for replicate in trial.trainings):
                recorder.record("retry", trial=trial.number)
        if plan.earlier_sweep and ledger.priors is None:
            progress.say(take_over(plan.earlier_sweep, plan, recorder))
        budget = search.budget_after(sum(bool(trial.origin) for trial in ledger.trials.values())) if search else 1
        if search and (search.trials or 0) > budget:
            progress.say(f"The space has only {budget:,} points, and none is trained twice.")
        self.referee: Referee | None = None
        if search and search.scheduler.name != "none":
            from orchestration.search import referee  # imports Tune

            self.referee = referee.Referee(plan, recorder, budget)
            budget = max(budget, self.referee.population_end)
        recorder.record("opened", trials=max(budget, len(ledger.trials)))
        self.judged = self.referee.judged if self.referee else frozenset()
        self.suggestions = Suggestions(plan, ledger)
        self.sharing = Sharing(plan, recorder) if can_share(plan) else None
        self.backlog = Backlog(plan, ledger, self.suggestions, self.sharing, budget, progress.say_once)
        self._requeue(self._review(number for number, trial in ledger.trials.items() if not trial.has_ended))
        recorder.commit()

    @property
    def out_of_time(self) -> bool:
        return self.time_budget is not None and self.ledger.seconds_at(time.time()) >= self.time_budget

    def should_stop(self, assignment: Assignment) -> bool:
        return bool(self.signal.number or self.fatal or (self.out_of_time and assignment.task == "train"))

    @property
    def work_left(self) -> int:
        """How many more assignments there could be, if each had one member. Moves on to the next stage when idle."""
        if self.signal.number or self.fatal:
            return 0
        if not self.finale.has_begun:
            if self.referee and not (self.active or self.backlog or self.out_of_time or self.retrained):
                self._requeue(self._conclude(self.referee.break_stall()))
            if self.active or (self.backlog and not self.out_of_time):
                return 0 if self.out_of_time else len(self.backlog)
            self.backlog.close()
            if self._retrain_lost():
                return len(self.backlog)
            self.backlog.put_back(self.finale.begin())
        return len(self.backlog) + len(self.finale.tasks)

    @property
    def is_done(self) -> bool:
        return not (self.active or self.work_left)

    def assign(self, slots: int) -> Assignment | None:
        """More work, if there is any now. `slots` is how many assignments can run at once."""
        while self.work_left:
            if self.finale.tasks:
                task, replicate = self.finale.tasks.pop(0)
                assert replicate.best
                params = self.ledger.trials[replicate.id.trial].params_at(replicate.best.step)
                member = Member(replicate.id, self._settings(replicate, params), (replicate.best.checkpoint,))
                return self._issue(Assignment(next(self.numbers), (member,), task))
            running = [self.ledger[run] for run in self._out() if not self.ledger[run].has_ended]
            cohort, measure = self.backlog.take(slots, len(running), sum(1 - one.share_done for one in running))
            if not cohort and self.active:
                return None
            if members := tuple(filter(None, map(self._member, cohort))):
                if self.finale.has_begun:
                    return self._issue(Assignment(next(self.numbers), members, "confirm", measure_up_to=measure))
                within = (self.time_budget or math.inf) / 4  # a cohort should leave most of the time for others
                return self._issue(Assignment(next(self.numbers), members, "train", self.judged, measure, within))
        return None

    def receive(self, number: int, report: Report) -> list[RunId]:
        """Records a report, short of committing it. Returns the members that are to leave their cohort."""
        assignment = self.active[number]
        for note in report.notes:
            self.progress.say_once(note)
        self.fatal = self.fatal or report.fatal
        self.profile.add(report.seconds)
        if report.files_read:
            self.recorder.record("read", files=report.files_read)
        if report.last:
            del self.active[number]
        if assignment.task in ("test", "figures"):
            self._take_scores(assignment, report)
            return []
        if report.fusion:
            self.backlog.learn(assignment.members[0].run, report.fusion)

        members = [member.run for member in assignment.members]
        heard = [news for news in report.news if self._take_news(news)]
        for run in members if report.lost else ():
            if self._may_train(run) and (error := self.failures.after_loss(run, report.lost or "")):
                self._take_news(news := News(run, ended="failed", error=error))
                heard.append(news)
        clones = {run: len(self.ledger.trials[run.trial].clones) for run in members}
        changed = self._review(news.run.trial for news in heard if news.validation or news.ended)

        leaving = list(report.handed_back)
        for run in members if report.awaits_verdict else ():
            if not self._may_train(run) or len(self.ledger.trials[run.trial].clones) > clones[run]:
                leaving.append(run)
        if not report.last:
            staying = tuple(member for member in assignment.members if member.run not in leaving)
            self.active[number] = replace(assignment, members=staying)
        self._requeue(changed | {run.trial for run in (members if report.last else leaving)})
        return leaving

    def close(self, crash: str | None = None) -> None:
        self.ledger.damage = describe_loss(self.recorder.folder, self.ledger)
        error = crash or self.fatal or self.ledger.damage or self.failures.overall()
        was_cut_short = self.signal.number and not self.fatal
        state = "stopped" if was_cut_short else "failed" if error else "finished"
        shown = None if was_cut_short else error and redacted(error)
        self.recorder.record("closed", state=state, error=shown)
        self.recorder.commit()

    def _retrain_lost(self) -> bool:
        """A result needs its checkpoint, so a training that has lost it runs again, once, and whatever the time."""
        with files.storage_errors():
            lost = [(one.id, problem) for one, problem in lost_checkpoints(self.recorder.folder, self.ledger)]
        for run, problem in (lost := [entry for entry in lost if entry[0] not in self.retrained]):
            self.progress.warn(f"{problem} Trial {run} is trained again.")
            self.recorder.record("lost", **run._asdict())
            self.retrained.add(run)
            self.time_budget = None
        self._requeue({run.trial for run, _ in lost})
        return bool(self.backlog)

    def _issue(self, assignment: Assignment) -> Assignment:
        self.active[assignment.number] = assignment
        with files.storage_errors():
            self.recorder.journal.flush()
        return assignment

    def _out(self) -> set[RunId]:
        return {member.run for assignment in self.active.values() for member in assignment.members}

    def _is_confirmation(self, run: RunId) -> bool:
        return run.replicate >= self.ledger.design.count

    def _may_train(self, run: RunId) -> bool:
        trial, replicate = self.ledger.trials[run.trial], self.ledger[run]
        if replicate.has_ended or self._is_confirmation(run):
            return not replicate.has_ended
        awaits_siblings = replicate.validated > trial.judged and replicate.validated in self.judged
        return not (trial.has_ended or trial.verdict == "paused" or awaits_siblings)

    def _requeue(self, numbers: set[int]) -> None:
        """Brings the backlog in line with what these trials may do now."""
        trials, out = (self.ledger.trials[number] for number in sorted(numbers)), self._out()
        stage = "confirmations" if self.finale.has_begun else "replicates"
        runs = {one.id: self._may_train(one.id) for trial in trials for one in getattr(trial, stage)}
        self.backlog.remove([run for run in runs if not runs[run]])
        self.backlog.put_back([run for run in runs if runs[run] and run not in out])

    def _review(self, numbers: Iterable[int]) -> set[int]:
        changed = set(numbers)
        for number in sorted(changed) if self.referee and not self.finale.has_begun else ():
            assert self.referee
            changed |= self.referee.review(self.ledger.trials[number])
        return changed if self.finale.has_begun else self._conclude(changed)

    def _conclude(self, numbers: set[int]) -> set[int]:
        for trial in (self.ledger.trials[number] for number in sorted(numbers)):
            self.suggestions.learn(trial)
            if trial.has_ended and trial.number not in self.announced:
                self.announced.add(trial.number)
                self.progress.tell_ending(trial)
        return numbers

    def _settings(self, replicate: Replicate, params: dict[str, Any]) -> dict[str, Any]:
        return self.plan.project.settings_of(params, replicate.id.replicate, replicate.halvings)

    def _member(self, waiting: Waiting) -> Member | None:
        run = waiting.run
        trial = self.ledger.trials.get(run.trial) or self._new_trial(run.trial, waiting.params)
        if self.sharing and self.sharing.branch(run):
            self.progress.say_once("Trials that begin alike train that part once, and branch from its checkpoint.")
            self._requeue(self._review([run.trial]))
            self.backlog.remove([run])
        if not self._may_train(run):
            return None
        try:
            replicate = self.ledger[run]
            return Member(run, self._settings(replicate, trial.params), self.recorder.retention.to_resume(replicate))
        except InputError as error:  # values that are fine alone, but not together
            self._take_news(News(run, ended="failed", error=str(error)))
            self._requeue(self._review([run.trial]))
            return None

    def _new_trial(self, number: int, params: dict[str, Any]) -> Trial:
        details = {}
        if best := self.plan.inherited:
            heads = checkpoints.load_ours(best.checkpoint)["heads"] if self.plan.workload.tasks else {"files": {}}
            checkpoint = RunId(number).checkpoint(best.step)
            self.recorder.adopt(best.checkpoint, list(heads["files"].values()), number, checkpoint)
            details["inherited"] = {"step": best.step, "metrics": best.metrics, "checkpoint": checkpoint}
        self.recorder.record("trial", trial=number, params=params, **details)
        return self.ledger.trials[number]

    def _take_news(self, news: News) -> bool:
        """False if it came too late to matter."""
        trial, replicate = self.ledger.trials[news.run.trial], self.ledger[news.run]
        if replicate.has_ended or (trial.has_ended and not self._is_confirmation(news.run)):
            if news.checkpoint:
                self.recorder.retention.add(trial.number, news.checkpoint)
            return False
        if news.error or news.out_of_memory:
            news.step, news.error = max(news.step, replicate.step), news.error and redacted(news.error)
        self.recorder.record_news(news)
        self.progress.tell(news)
        if news.out_of_memory:
            self.progress.say(f"Trial {news.run} ran out of memory, and goes on with micro-batches half the size.")
        if news.error:
            self.fatal = self.failures.after_error(news.run, news.error) or self.fatal
        return True

    def _take_scores(self, assignment: Assignment, report: Report) -> None:
        member = assignment.members[0]
        news = report.news[0] if report.news else News(member.run)
        error = news.error or (report.lost and self.failures.after_loss(member.run, report.lost))
        if error:
            self.progress.warn(error)
            if assignment.task == "test":
                self.fatal = f"Scoring the test data failed: {cause_of(error)}"
        elif report.news and assignment.task == "figures":
            self.recorder.record("figures", checkpoint=member.checkpoints[0])
        elif news.rows:
            self.recorder.record("test", **member.run._asdict(), row=news.rows[0])
        elif report.last:
            self.finale.tasks.append(("test" if assignment.task == "test" else "figures", self.ledger[member.run]))
