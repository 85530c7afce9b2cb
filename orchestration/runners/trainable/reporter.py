"""Turns runs into files and reports, and gives them to the session."""

from typing import Any

from orchestration import devices
from orchestration.data import files, opened
from orchestration.data.seen_rows import encode_seen_rows, united
from orchestration.data.transfer import tensors_in
from orchestration.ranks import Ranks
from orchestration.runners.files_read import FilesRead
from orchestration.training.artifacts import Take
from orchestration.training.checkpointing import checkpoints, resuming
from orchestration.training.checkpointing.snapshots import Snapshot
from orchestration.training.cohort import Cohort
from orchestration.training.evaluation import observations
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Run
from orchestration.trial.messages import Report, RunId, RunReport, beside
from orchestration.trial.session import Files, Session

_MOST_UNSENT_BYTES = 2**26
_FEWEST_BYTES_FOR_A_SNAPSHOT = 2**22  # below this, encoding is as quick as copying
_MOST_BYTES_IN_A_SNAPSHOT = 2**31  # it takes pinned memory
_MOST_BYTES_IN_A_COPY = 2**28


class Reporter:
    """Every rank has one and calls it alike. Only the first rank's sends anything."""

    def __init__(self, job: Job, ranks: Ranks, session: Session, take_artifacts: Take, files_read: FilesRead) -> None:
        self.job, self.ranks, self.session, self.take_artifacts = job, ranks, session, take_artifacts
        self.files_read = files_read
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
            run.report, run.notes = RunReport(run.id), []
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
                if sum(len(bytes(content)) for content in saved.values()) > _MOST_UNSENT_BYTES:
                    self.session.send(Report(), saved)
                    saved = {}
            run.report.side_files = run.side_files()
            saved |= self.checkpoint(run, self.state_of(run))
        return saved

    def state_of(self, run: Run) -> dict[str, Any]:
        return run.state_dict() | resuming.provenance(run, self.job)

    def checkpoint(self, run: Run, state: dict[str, Any]) -> Files:
        if self.ranks.rank:
            return {}
        if not self.state_is_loadable:
            users_own = [state["extra"], state["schedules"], state["iterables"]]
            checkpoints.require_loadable(users_own, "The trainable's state()")
            self.state_is_loadable = True
        run.report.checkpoint = run.id.checkpoint(run.progress.step)
        run.report.numbered = run.progress.step in run.timeline.numbered
        return self._seen_rows(run.workload, state["exposure"]) | self._file(run.report.checkpoint, state)

    def _file(self, name: str, state: dict[str, Any]) -> Files:
        """A copy for the session to store, so that training can go on; but no second copy of a large model."""
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state))
        if self.ranks.device != devices.CPU and _FEWEST_BYTES_FOR_A_SNAPSHOT < size < _MOST_BYTES_IN_A_SNAPSHOT:
            return {name: Snapshot(state, self.ranks.device)}
        if size < _MOST_BYTES_IN_A_COPY:
            return {name: checkpoints.encode(state)}
        with files.storage_errors(), files.drafting(files.join(self.job.folder, name)) as file:
            checkpoints.save(state, file)
        return {}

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
