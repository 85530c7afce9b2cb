"""Hands out assignments and takes in reports, for either backend."""

import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from orchestration.config.refit import refit_settings
from orchestration.console.profile import Profile
from orchestration.console.progress import Progress
from orchestration.credentials import redacted
from orchestration.data import files
from orchestration.errors import InputError, cause_of
from orchestration.records.damage import describe_loss, lost_checkpoints, remove_damaged_frozen_file
from orchestration.records.recorder import Recorder
from orchestration.records.trials import RunRecord, Trial
from orchestration.search.failures import Failures
from orchestration.search.final_evaluation import FinalEvaluation
from orchestration.search.plan import SearchPlan
from orchestration.search.run_queue import RunQueue, Waiting
from orchestration.search.scheduling import choose_scheduling
from orchestration.search.shared_prefixes import SharedPrefixes, can_share
from orchestration.search.signals import StopSignal
from orchestration.search.steering import Steering
from orchestration.trial.messages import FINAL_TASKS, Assignment, Report, RunId, RunReport, RunSpec, Task

_SEEDS_IGNORED = (
    "A trial's replicates all gave the same numbers, so its interval says nothing. If your code sets a seed of its "
    "own, give it ${seed} or orchestration.current_trial().seed."
)


class Coordinator:
    def __init__(
        self,
        plan: SearchPlan,
        recorder: Recorder,
        progress: Progress,
        signal: StopSignal,
        profile: Profile,
        retry_failed: bool,
        is_local: bool,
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
        self.final = FinalEvaluation(plan, recorder)
        self.retrained: set[RunId] = set()

        for trial in ledger.trials.values() if retry_failed or ledger.state == "failed" else ():
            if any(replicate.state == "failed" for replicate in trial.runs):
                recorder.record("retry", trial=trial.number)
        limit = search.trial_limit(sum(bool(trial.origin) for trial in ledger.trials.values())) if search else 1
        if search and (search.trials or 0) > limit and not search.budget:
            progress.say(f"The space has only {limit:,} points, and none is trained twice.")
        limit += sum(bool(trial.added) for trial in ledger.trials.values())
        self.scheduling = choose_scheduling(plan, recorder, progress, limit, is_local)
        limit = max(limit, self.scheduling.population_end)
        recorder.record("opened", trials=max(limit, len(ledger.trials)), budget=search and search.budget)
        self.sharing = SharedPrefixes(plan, recorder) if can_share(plan) else None
        self.queue = RunQueue(plan, ledger, self.scheduling, self.sharing, limit, progress.say_once)
        self._requeue(self._review(number for number, trial in ledger.trials.items() if not trial.has_ended))
        self.steering = Steering(self)
        self.steering.take_requests(is_opening=True)
        recorder.commit()

    @property
    def out_of_time(self) -> bool:
        return self.time_budget is not None and self.ledger.seconds_at(time.time()) >= self.time_budget

    def should_stop(self, assignment: Assignment) -> bool:
        """Stopping one trial ends its cohort's assignment. The others go back into the queue."""
        if self.is_ending or assignment.task != "train":
            return self.is_ending
        return self.out_of_time or any(self.ledger.trials[one.run.trial].was_stopped for one in assignment.members)

    @property
    def is_ending(self) -> bool:
        return bool(self.signal.number or self.fatal)

    @property
    def work_left(self) -> int:
        """How many more assignments there could be, if each had one member. Moves on to the next stage when idle."""
        if self.is_ending:
            return 0
        if not self.final.has_begun:
            if not (self.active or self.queue or self.out_of_time or self.retrained):
                self._requeue(self._announce_endings(self.scheduling.break_stall()))
            if self.active or (self.queue and not self.out_of_time):
                return 0 if self.out_of_time else len(self.queue)
            self.queue.close()
            if self._retrain_lost():
                return len(self.queue)
            self.queue.put_back(self.final.begin())
        return len(self.queue) + len(self.final.tasks)

    @property
    def is_done(self) -> bool:
        return not (self.active or self.work_left)

    def assign(self, slots: int) -> Assignment | None:
        """More work, if there is any now. `slots` is how many assignments can run at once."""
        self.scheduling.slots = slots
        while self.work_left:
            if self.final.tasks:
                task, replicate = self.final.tasks.pop(0)
                assert replicate.best
                params = self.ledger.trials[replicate.id.trial].params_at(replicate.best.step)
                member = RunSpec(replicate.id, self._settings(replicate, params), (replicate.best.checkpoint,))
                return self._issue((member,), task)
            running = [self.ledger[run] for run in self._assigned() if not self.ledger[run].has_ended]
            cohort, how = self.queue.take(slots, len(running), sum(1 - run.share_done for run in running))
            if not cohort and self.active:
                return None
            if members := tuple(filter(None, map(self._spec_for, cohort))):
                if self.final.has_begun:
                    return self._issue(members, "confirm", **how)
                within = (self.time_budget or math.inf) / 4  # a cohort should leave most of the time for others
                return self._issue(members, "train", rungs=self.scheduling.rungs, measure_within=within, **how)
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
        if assignment.task in FINAL_TASKS:
            self._take_scores(assignment, report)
            return []
        if report.lockstep:
            self.queue.learn_lockstep(report.lockstep)
        if report.must_run_alone:
            self.queue.have_raised.add(report.must_run_alone)
        if report.fusion:
            self.queue.learn(assignment.members[0].run, report.fusion)

        members = [member.run for member in assignment.members]
        accepted = [run_report for run_report in report.runs if self._take_run_report(run_report)]
        for run in members if report.lost else ():
            if self._may_train(run) and (error := self.failures.after_loss(run, report.lost or "")):
                self._take_run_report(run_report := RunReport(run, ended="failed", error=error))
                accepted.append(run_report)
        clones = {run: len(self.ledger.trials[run.trial].clones) for run in members}
        changed = self._review(
            run_report.run.trial for run_report in accepted if run_report.validation or run_report.ended
        )

        leaving = list(report.handed_back)
        for run in members if report.awaits_decision else ():
            if not self._may_train(run) or len(self.ledger.trials[run.trial].clones) > clones[run]:
                leaving.append(run)
        if not report.last:
            staying = tuple(member for member in assignment.members if member.run not in leaving)
            self.active[number] = replace(assignment, members=staying)
        gone = members if report.last else leaving
        if unfinished := [
            run for run in gone if not (self.ledger[run].has_ended or self.ledger.trials[run.trial].has_ended)
        ]:
            self.recorder.record("left", runs=unfinished)  # so that `status` can tell who waits for a worker
        self._requeue(changed | {run.trial for run in gone})
        return leaving

    def reconsider(self, number: int) -> None:
        """Call this after a change to a trial that no report has brought."""
        self._requeue(self._review([number]))

    def tick(self) -> None:
        """A backend calls this once it is ready, and often from then on."""
        self.scheduling.tick()
        with files.storage_errors():
            self.steering.take_requests()
        self.progress.tick()

    def close(self, crash: str | None = None) -> None:
        if not (crash or self.fatal):  # which may be a full disk
            self._make_winner_whole()
        self.ledger.damage = describe_loss(self.recorder.folder, self.ledger)
        error = crash or self.fatal or self.ledger.damage or self.failures.overall() or self.final.error
        was_cut_short = self.signal.number and not self.fatal
        state = "stopped" if was_cut_short else "failed" if error else "finished"
        shown = None if was_cut_short else error and redacted(error)
        self.recorder.record("closed", state=state, error=shown)
        self.recorder.commit()
        self.scheduling.close()

    def _make_winner_whole(self) -> None:
        runs = [trial.lead, trial.finished_refit] if (trial := self.ledger.best) else []
        for checkpoint in filter(self.ledger.frozen_file_of, [run.best.checkpoint for run in runs if run and run.best]):
            self.recorder.journal.flush()
            if self.plan.runner.make_whole(self.recorder.folder / checkpoint):
                self.recorder.record("heads", checkpoint=checkpoint, heads=[])

    def _retrain_lost(self) -> bool:
        """A result needs its checkpoint, so a run that has lost it runs again, once, and whatever the time."""
        with files.storage_errors():
            lost = [(record.id, problem) for record, problem in lost_checkpoints(self.recorder.folder, self.ledger)]
        for run, problem in (lost := [entry for entry in lost if entry[0] not in self.retrained]):
            self.progress.warn(f"{problem} Trial {run} is trained again.")
            remove_damaged_frozen_file(self.recorder.folder, self.ledger, self.ledger[run])
            self.recorder.record("lost", **run._asdict())
            self.retrained.add(run)
            self.time_budget = None
        self._requeue({run.trial for run, _ in lost})
        return bool(self.queue)

    def _issue(self, members: tuple[RunSpec, ...], task: Task, **details: Any) -> Assignment:
        assignment = Assignment(next(self.numbers), members, self.ledger.objective.metric, task, **details)
        self.active[assignment.number] = assignment
        with files.storage_errors():
            self.recorder.journal.flush()
        return assignment

    def _assigned(self) -> set[RunId]:
        return {member.run for assignment in self.active.values() for member in assignment.members}

    def _follows_search(self, run: RunId) -> bool:
        return run.replicate not in range(self.ledger.design.count)

    def _may_train(self, run: RunId) -> bool:
        trial, replicate = self.ledger.trials[run.trial], self.ledger[run]
        if replicate.has_ended or self._follows_search(run):
            return not replicate.has_ended
        latest = replicate.validated
        awaits_siblings = latest > trial.last_rung and self.scheduling.is_rung(run.trial, latest)
        return not (trial.has_ended or trial.decision == "paused" or awaits_siblings)

    def _requeue(self, numbers: set[int]) -> None:
        """Brings the queue in line with what these trials may do now."""
        trials, assigned = (self.ledger.trials[number] for number in sorted(numbers)), self._assigned()
        stage = "runs_after_search" if self.final.has_begun else "replicates"
        runs = {record.id: self._may_train(record.id) for trial in trials for record in getattr(trial, stage)}
        self.queue.remove([run for run in runs if not runs[run]])
        self.queue.put_back([run for run in runs if runs[run] and run not in assigned])

    def _review(self, numbers: Iterable[int]) -> set[int]:
        """Passes on these trials' new results. Returns them, with any others that the scheduler has acted on."""
        changed = set(numbers)
        if self.final.has_begun:
            return changed
        for number in sorted(changed):
            changed |= self.scheduling.review(self.ledger.trials[number])
        return self._announce_endings(changed)

    def _announce_endings(self, numbers: set[int]) -> set[int]:
        for trial in (self.ledger.trials[number] for number in sorted(numbers)):
            if trial.has_ended and trial.number not in self.announced:
                self.announced.add(trial.number)
                self.progress.tell_ending(trial)
                if trial.ignores_its_seeds and not self.plan.runner.can_ever_fuse:
                    self.progress.say_once(_SEEDS_IGNORED)
        return numbers

    def _settings(self, replicate: RunRecord, params: dict[str, Any]) -> dict[str, Any]:
        settings = self.plan.runner.settings_of(params, replicate.id.replicate, replicate.halvings)
        trial = self.ledger.trials[replicate.id.trial]
        return refit_settings(settings, trial.best_share) if replicate is trial.refit else settings

    def _spec_for(self, waiting: Waiting) -> RunSpec | None:
        run = waiting.run
        trial = self.ledger.trials.get(run.trial) or self._new_trial(run.trial, waiting.params)
        if not self.final.has_begun:
            self.scheduling.start(trial)
        if self.sharing and self.sharing.branch(run):
            self.progress.say_once("Trials that begin alike train that part once, and branch from its checkpoint.")
            self.reconsider(run.trial)
            self.queue.remove([run])
        if not self._may_train(run):
            return None
        try:
            replicate = self.ledger[run]
            if replicate.validations and not replicate.checkpoints:
                self.progress.say_once("A trial that has given no checkpoint starts again from its beginning.")
            settings, weights = self._settings(replicate, trial.params), trial.first_weights
            first_weights = weights[run.replicate % len(weights)] if weights else None
            return RunSpec(run, settings, self.recorder.retention.to_resume(replicate), first_weights)
        except InputError as error:  # values that are fine alone, but not together
            self._take_run_report(RunReport(run, ended="failed", error=str(error)))
            self.reconsider(run.trial)
            return None

    def _new_trial(self, number: int, params: dict[str, Any]) -> Trial:
        details = {}
        if best := self.plan.runner.inherited:
            checkpoint = RunId(number).checkpoint(best.step)
            self.recorder.adopt(best.location, best.side_files, number, checkpoint)
            details["inherited"] = {"step": best.step, "metrics": best.metrics, "checkpoint": checkpoint}
        self.recorder.record("trial", trial=number, params=params, **details)
        return self.ledger.trials[number]

    def _take_run_report(self, run_report: RunReport) -> bool:
        """False if it came too late to matter."""
        trial, replicate = self.ledger.trials[run_report.run.trial], self.ledger[run_report.run]
        if replicate.has_ended or (trial.has_ended and not self._follows_search(run_report.run)):
            if run_report.checkpoint:
                self.recorder.retention.add(trial.number, run_report.checkpoint)
            return False
        if run_report.error or run_report.out_of_memory:
            run_report.step, run_report.error = (
                max(run_report.step, replicate.step),
                run_report.error and redacted(run_report.error),
            )
        self.recorder.record_report(run_report)
        self.progress.tell(run_report)
        if replicate is trial.refit:
            self.final.follow_refit(replicate)
        if run_report.out_of_memory:
            self.progress.say(
                f"Trial {run_report.run} ran out of memory, and goes on with micro-batches half the size."
            )
        if run_report.error:
            self.fatal = self.failures.after_error(run_report.run, run_report.error) or self.fatal
        return True

    def _take_scores(self, assignment: Assignment, report: Report) -> None:
        member = assignment.members[0]
        run_report = report.runs[0] if report.runs else RunReport(member.run)
        error = run_report.error or (report.lost and self.failures.after_loss(member.run, report.lost))
        if error:
            self.progress.warn(error)
            if assignment.task == "test":
                self.fatal = f"Scoring the test data failed: {cause_of(error)}"
        elif report.runs and assignment.task == "figures":
            self.recorder.record("figures", checkpoint=member.checkpoints[0])
        elif run_report.rows:
            self.recorder.record(assignment.task, **member.run._asdict(), row=run_report.rows[0])
        elif report.last:
            self.final.tasks.append((assignment.task, self.ledger[member.run]))
