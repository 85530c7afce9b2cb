"""Turns runs into files and reports, and sends them to the driver."""

from typing import Any, Protocol, SupportsBytes

from orchestration import devices
from orchestration.data import files, opened
from orchestration.data.exposure import encode_exposure, united
from orchestration.data.transfer import tensors_in
from orchestration.messages import News, Report, RunId, beside
from orchestration.training import checkpoints, observations, starts
from orchestration.training.artifacts import Take
from orchestration.training.cohort import Cohort
from orchestration.training.files_read import FilesRead
from orchestration.training.profiling import stopwatch
from orchestration.training.ranks import Ranks
from orchestration.training.run import Run
from orchestration.training.snapshots import Snapshot
from orchestration.training.workload import Job, Workload

Files = dict[str, SupportsBytes]

_MOST_UNSENT_BYTES = 2**26
_FEWEST_BYTES_FOR_A_SNAPSHOT = 2**22  # below this, encoding is as quick as copying
_MOST_BYTES_IN_A_SNAPSHOT = 2**31  # it takes pinned memory
_MOST_BYTES_IN_A_COPY = 2**28


class Link(Protocol):
    """The first rank's line to the driver."""

    @property
    def stop_requested(self) -> bool: ...

    def send(self, report: Report, saved: Files) -> None:
        """Stores the files in the experiment folder, and only then delivers the report."""

    def verdict(self) -> list[RunId]:
        """The members to drop, in answer to the last report."""


class Outbox:
    """Every rank has one and calls it alike. Only the first one's sends anything."""

    def __init__(self, job: Job, ranks: Ranks, link: Link, take_artifacts: Take, files_read: FilesRead) -> None:
        self.job, self.ranks, self.link, self.take_artifacts = job, ranks, link, take_artifacts
        self.files_read = files_read
        self.state_is_loadable = False
        self.exposures: set[str] = set()

    def send(self, runs: list[Run], saved: Files | None = None, **flags: Any) -> None:
        logged = self.take_artifacts(bool(saved or flags.get("last")))
        saved = (saved or {}) | (_as_artifacts(runs[0], logged) if runs else {})
        report = Report(seconds=stopwatch.take(), **flags)
        for run in runs:
            run.news.step = run.progress.step
            report.news.append(run.news)
            report.notes += run.notes
            run.news, run.notes = News(run.id), []
        if self.ranks.rank == 0:
            report.files_read = self.files_read.take()
            with opened.unwatched():  # the driver may be in this process
                self.link.send(report, saved)

    def checkpoints_of(self, cohort: Cohort) -> Files:
        cohort.settle()
        saved: Files = {}
        for run in cohort.runs:
            if run.news.diverged:
                continue
            for name, content in run.heads.take_changed() if run.heads and self.ranks.rank == 0 else ():
                saved[beside(run.id.checkpoint(run.progress.step), name)] = content
                # All heads at once may not fit in memory.
                if sum(len(bytes(one)) for one in saved.values()) > _MOST_UNSENT_BYTES:
                    self.link.send(Report(), saved)
                    saved = {}
            run.news.heads = list(run.heads.saved_as.values()) if run.heads else []
            saved |= self.checkpoint(run, self.state_of(run))
        return saved

    def state_of(self, run: Run) -> dict[str, Any]:
        return run.state_dict() | starts.provenance(run, self.job)

    def checkpoint(self, run: Run, state: dict[str, Any]) -> Files:
        if self.ranks.rank:
            return {}
        if not self.state_is_loadable:
            users_own = [state["extra"], state["schedules"], state["iterables"]]
            checkpoints.require_loadable(users_own, "The trainable's state()")
            self.state_is_loadable = True
        run.news.checkpoint = run.id.checkpoint(run.progress.step)
        run.news.numbered = run.progress.step in run.timeline.numbered
        return self._exposure(run.workload, state["exposure"]) | self._file(run.news.checkpoint, state)

    def _file(self, name: str, state: dict[str, Any]) -> Files:
        """A copy for the link to store, so that training can go on; but no second copy of a large model."""
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state))
        if self.ranks.device != devices.CPU and _FEWEST_BYTES_FOR_A_SNAPSHOT < size < _MOST_BYTES_IN_A_SNAPSHOT:
            return {name: Snapshot(state, self.ranks.device)}
        if size < _MOST_BYTES_IN_A_COPY:
            return {name: checkpoints.encode(state)}
        with files.storage_errors(), files.drafting(files.join(self.job.folder, name)) as file:
            checkpoints.save(state, file)
        return {}

    def _exposure(self, workload: Workload, name: str) -> Files:
        with files.storage_errors():
            is_saved = name in self.exposures or files.exists(files.join(self.job.folder, name))
        self.exposures.add(name)
        return {} if is_saved else {name: encode_exposure(united(own.met for own in workload.populations))}

    def observations_of(self, cohort: Cohort) -> Files:
        cohort.settle()
        saved: Files = {}
        for run in cohort.runs if self.ranks.rank == 0 else ():
            saved |= _as_artifacts(run, observations.observe(run))
        return saved


def _as_artifacts(run: Run, contents: dict[str, bytes]) -> Files:
    named: Files = {run.id.artifact(name): content for name, content in contents.items()}
    run.news.artifacts += named
    return named
