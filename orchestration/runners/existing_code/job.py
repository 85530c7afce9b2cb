"""What the runners of a function and of a command have in common."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from pyarrow import fs

from orchestration import devices
from orchestration.config.source import Source
from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.trial.messages import RunId
from orchestration.trial.runner import WorkerContext

# A library that finds these takes its process for one rank of several.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SHARE_OF_A_CORE_WHEN_BUSY = 0.05


@dataclass(frozen=True)
class CodeJob:
    name: str
    source: Source
    working_folder: str
    timeout: float | None  # seconds without a report after which a run is hung
    shows_output: bool = False


def environment_for(context: WorkerContext, keeps_ranks: bool) -> dict[str, str | None]:
    """Changes to the worker's variables. None removes one."""
    changes: dict[str, str | None] = {} if keeps_ranks else dict.fromkeys(_RANK_VARIABLES)
    return changes | ({"CUDA_VISIBLE_DEVICES": ""} if context.ranks.device == devices.CPU else {})


@contextlib.contextmanager
def run_folder(experiment_folder: str, run: RunId) -> Iterator[Path]:
    """A local folder for a run's own files, which may not exist yet. On object storage it is a copy."""
    location = files.join(experiment_folder, run.folder)
    if not is_uri(location):
        yield Path(location)
        return
    filesystem, path = files.locate(location)
    with tempfile.TemporaryDirectory(prefix="orchestration-") as scratch:
        with files.storage_errors():
            if files.listing(location):
                fs.copy_files(path, scratch, source_filesystem=filesystem)
        try:
            yield Path(scratch)
        finally:
            with files.storage_errors():
                fs.copy_files(scratch, path, destination_filesystem=filesystem)


class Activity:
    """Whether a process, or any below it, has been computing since the last look."""

    def __init__(self, pid: int | None = None) -> None:
        self.process, self.cpu_seconds = psutil.Process(pid or os.getpid()), 0.0

    def was_busy(self, seconds: float) -> bool:
        before, self.cpu_seconds = self.cpu_seconds, 0.0
        with contextlib.suppress(psutil.Error):
            for process in [self.process, *self.process.children(recursive=True)]:
                self.cpu_seconds += sum(process.cpu_times()[:4])
        return abs(self.cpu_seconds - before) > _SHARE_OF_A_CORE_WHEN_BUSY * seconds
