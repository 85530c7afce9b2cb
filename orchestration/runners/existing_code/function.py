"""Runs a user's function as a trial."""

import contextlib
import gc
import inspect
import io
import os
import shutil
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet

from orchestration import devices
from orchestration.data import files, opened, randomness
from orchestration.errors import InputError
from orchestration.patching import environment, replaced
from orchestration.planning import frames
from orchestration.planning.code_plan import arguments_for
from orchestration.records.user_mlflow import inbox_for
from orchestration.runners.existing_code.job import Activity, CodeJob, environment_for, run_folder
from orchestration.runners.files_read import FilesRead
from orchestration.training.artifacts import Take, collecting
from orchestration.training.loading.workload import import_code
from orchestration.trial import archives, current
from orchestration.trial.current import CurrentTrial, TrialStopped, numbers_in
from orchestration.trial.heartbeat import heartbeat
from orchestration.trial.messages import Assignment
from orchestration.trial.runner import Runner, WorkerContext
from orchestration.trial.session import Session

_LOOK_SECONDS = 5.0
_SECONDS_THAT_REPAY_A_COLLECTION = 2.0


class FunctionTrial(CurrentTrial):
    """With several workers, every rank has one and calls it alike. The first rank's metrics are recorded."""

    is_active = True

    def __init__(self, runner: FunctionRunner, session: Session, folder: Path, take_artifacts: Take) -> None:
        settings = session.assignment.members[0].settings
        super().__init__(_with_frames(settings.get("params") or {}), settings.get("seed", 0), folder)
        self._session, self._ranks, self._take_artifacts = session, runner.context.ranks, take_artifacts
        self._files_read = runner.files_read
        self.has_several_workers = self._ranks.size > 1
        self.has_returned = False
        self.returned: dict[str, float] | None = None

    @cached_property
    def checkpoint(self) -> Path | None:
        with opened.unwatched():
            if self._ranks.rank == 0:
                path = self._session.checkpoint
            else:
                names = self._session.assignment.members[0].checkpoints
                self._restored = archives.restore_newest(self._session.folder, names)[0]
                path = self._restored.path if self._restored else None
        self._files_read.known.add(str(path))
        return path

    def report(self, metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None = None) -> None:
        heartbeat.beat()
        numbers = numbers_in(metrics)
        # With `--local` the driver runs inside this call, and mustn't draw from the trial's generators.
        with self._of_all_ranks(checkpoint) as folder, opened.unwatched(), randomness.preserved(devices.CPU):
            if self._ranks.rank == 0:
                self.attach_files(is_saving=bool(folder))
                self._session.report(numbers, folder)
        if self._ranks.from_first(self._session.should_stop()):
            raise TrialStopped

    def take_returned(self, returned: Any, objective: str) -> None:
        """Code that has reported along the way may return anything, such as its model, or its best score again."""
        if self._ranks.rank == 0 and not self._session.validations:
            self.returned = _as_metrics(returned, objective, "returned")

    def attach_files(self, is_saving: bool) -> None:
        self._session.attach(self._take_artifacts(is_saving), self._files_read.take())

    @contextlib.contextmanager
    def _of_all_ranks(self, checkpoint: Any) -> Iterator[Any]:
        """As in Ray Train, the files that the ranks give make one checkpoint."""
        if self._ranks.size == 1:
            yield checkpoint
            return
        with opened.unwatched():
            parts = self._ranks.gather(archives.zipped(Path(checkpoint)) if checkpoint and self._ranks.rank else None)
        if self._ranks.rank or not any(parts):
            yield checkpoint
            return
        with tempfile.TemporaryDirectory(prefix="orchestration-") as merged, opened.unwatched():
            for part in filter(None, parts):
                zipfile.ZipFile(io.BytesIO(part)).extractall(merged)
            if checkpoint:
                shutil.copytree(checkpoint, merged, dirs_exist_ok=True)
            yield merged


class FunctionRunner(Runner):
    def __init__(self, job: CodeJob, context: WorkerContext) -> None:
        self.job, self.context = job, context
        with contextlib.suppress(OSError):  # another node may not have it
            os.chdir(job.working_folder)
        self.files_read = FilesRead(job.source, context.folder)
        self.imports_ray = "ray" in job.source.imports()
        self.inbox = inbox_for(job.source)
        self.function: Callable[..., Any] | None = None
        self.uncollected_seconds = 0.0

    def run(self, assignment: Assignment, session: Session) -> None:
        spec, ranks = assignment.members[0], self.context.ranks
        began = os.times().elapsed
        self.function = self.function or import_code(self.job.source, spec.settings["trainable"])
        is_for_ray = self.imports_ray or bool(self.job.source.objects and "ray.tune" in sys.modules)
        with contextlib.ExitStack() as stack:
            stack.enter_context(environment(environment_for(self.context, keeps_ranks=is_for_ray or ranks.size > 1)))
            folder = stack.enter_context(run_folder(session.folder, spec.run))
            trial = FunctionTrial(self, session, folder, stack.enter_context(collecting(self.inbox)))
            stack.enter_context(replaced(current, "running", trial))
            if is_for_ray:
                from orchestration.ray_internals.reporting import reporting_to

                stack.enter_context(reporting_to(trial, ranks, self.job.name, spec.run.trial))
            if self.job.timeout is None:
                stack.enter_context(_beating_while_busy())
            if ranks.rank == 0 and not spec.checkpoints:
                session.start()
            try:
                with contextlib.suppress(TrialStopped), self.files_read.watching():
                    self._call(trial, assignment.objective)
            finally:
                self.uncollected_seconds += os.times().elapsed - began
                if ranks.rank == 0:
                    trial.attach_files(is_saving=True)
        if trial.has_returned and ranks.rank == 0:
            if trial.returned:
                session.report(trial.returned, is_last=True)
            session.finish(has_completed=True)

    def release_memory(self) -> None:
        """Models and trainers are often part of reference cycles. A collection takes longer than a tiny trial."""
        if self.uncollected_seconds > _SECONDS_THAT_REPAY_A_COLLECTION or self.context.ranks.device != devices.CPU:
            self.uncollected_seconds = 0.0
            gc.collect()
        if self.context.ranks.device != devices.CPU:
            devices.gpu_module().empty_cache()

    def _call(self, trial: FunctionTrial, objective: str) -> None:
        assert self.function
        randomness.seed_all(trial.seed)
        arguments, keywords = arguments_for(self.function, trial.params)
        returned = self.function(*arguments, **keywords)
        if inspect.isgenerator(returned):
            with contextlib.closing(returned):
                for metrics in returned:
                    trial.report(_as_metrics(metrics, objective, "yielded"))
        elif returned is not None:
            trial.take_returned(returned, objective)
        trial.has_returned = True


def _as_metrics(value: Any, objective: str, how: str) -> dict[str, float]:
    if metrics := numbers_in(value if isinstance(value, Mapping) else {objective: value}):
        return metrics
    raise InputError(f"The function {how} a {type(value).__name__}. It should give a number, or a dict of numbers.")


def _with_frames(value: Any) -> Any:
    """A copy, so that the function is free to change it, with each saved DataFrame read back."""
    if isinstance(value, dict):
        return {name: _with_frames(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_frames, value))
    if isinstance(value, str) and value.endswith(frames.ENDING):
        return pyarrow.parquet.read_table(files.open_file(value)).to_pandas()
    return value


@contextlib.contextmanager
def _beating_while_busy() -> Iterator[None]:
    is_over = threading.Event()

    def watch() -> None:
        activity = None
        while not is_over.wait(_LOOK_SECONDS):
            if (activity := activity or Activity()).was_busy(_LOOK_SECONDS):
                heartbeat.beat()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
