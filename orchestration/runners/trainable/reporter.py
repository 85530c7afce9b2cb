"""Turns runs into files and reports, and gives them to the session."""

from typing import Any

from orchestration.data import files, opened
from orchestration.data.seen_rows import encode_seen_rows, united
from orchestration.runners.files_read import FilesRead
from orchestration.runners.trainable.checkpoint_writer import CheckpointWriter
from orchestration.training.artifacts import Take
from orchestration.training.checkpointing import checkpoints, resuming
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import observations
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Run
from orchestration.trial.messages import Report, RunId, RunReport, beside
from orchestration.trial.session import Files, Session

_MOST_UNSENT_BYTES = 2**26


class Reporter:
    """Every rank has one and calls it alike. Only the first rank's sends anything."""

    def __init__(
        self, job: Job, writer: CheckpointWriter, session: Session, take_artifacts: Take, files_read: FilesRead
    ) -> None:
        self.job, self.writer, self.session, self.take_artifacts = job, writer, session, take_artifacts
        self.ranks, self.files_read = writer.ranks, files_read
        self.state_is_loadable = False
        self.seen_rows_saved: set[str] = set()

    def send(self, runs: list[Run], saved: Files | None = None, **flags: Any) -> list[RunId]:
        """Returns the runs that the scheduler has stopped or paused, if the report awaits its decision."""
        logged = self.take_artifacts(bool(saved or flags.get("last")))
        saved = (saved or {}) | (_as_artifacts(runs[0], logged) if runs else {})
        report = Report(seconds=stopwatch.take(), **flags)
        for run in runs:
            run.report.step = run.progress.step
            report.runs.append(run.report)
            report.notes += run.notes
            run.notes.clear()
            run.report = RunReport(run.id)
        dropped = []
        if self.ranks.rank == 0:
            report.files_read = self.files_read.take()
            with opened.unwatched():  # the driver may be in this process
                dropped = self.session.send(report, saved)
        return self.ranks.from_first(dropped) if report.awaits_decision else []

    def checkpoints_of(self, cohort: Cohort) -> Files:
        cohort.sync_state()
        saved: Files = {}
        for run in cohort.runs:
            if run.report.diverged:
                continue
            for name, content in run.new_side_files() if self.ranks.rank == 0 else ():
                saved[beside(run.id.checkpoint(run.progress.step), name)] = content
                # All of them at once may not fit in memory.
                if sum(len(content) for content in saved.values() if isinstance(content, bytes)) > _MOST_UNSENT_BYTES:
                    self.session.send(Report(), saved)
                    saved = {}
            run.report.side_files = run.side_files()
            saved |= self.checkpoint(run, self.state_of(run))
        return saved

    def state_of(self, run: Run) -> dict[str, Any]:
        return run.state_dict() | resuming.provenance(run, self.job)

    def checkpoint(self, run: Run, state: dict[str, Any]) -> Files:
        name, is_numbered = run.id.checkpoint(run.progress.step), run.progress.step in run.timeline.numbered
        if not (self.state_is_loadable or self.ranks.rank):
            users_own = [state["extra"], state["schedules"], state["iterables"]]
            checkpoints.require_loadable(users_own, "The trainable's state()")
            self.state_is_loadable = True
        saved, side_files = self.writer.files_for(run, name, state, is_whole=is_numbered)
        if self.ranks.rank:
            return {}
        run.report.checkpoint, run.report.numbered = name, is_numbered
        run.report.side_files = [*run.report.side_files, *side_files]
        return self._seen_rows(run.workload, state["exposure"]) | saved

    def _seen_rows(self, workload: Workload, name: str) -> Files:
        with files.storage_errors():
            is_saved = name in self.seen_rows_saved or files.exists(files.join(self.job.folder, name))
        self.seen_rows_saved.add(name)
        return (
            {} if is_saved else {name: encode_seen_rows(united(population.seen for population in workload.populations))}
        )

    def observations_of(self, cohort: Cohort) -> Files:
        cohort.sync_state()
        saved: Files = {}
        for run in cohort.runs if self.ranks.rank == 0 else ():
            saved |= _as_artifacts(run, observations.observe(run))
        return saved


def _as_artifacts(run: Run, contents: dict[str, bytes]) -> Files:
    named: Files = {run.id.artifact(name): content for name, content in contents.items()}
    run.report.artifacts += named
    return named
