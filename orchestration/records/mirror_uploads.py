"""Sends files to MLflow in the background, so that a slow or refused one holds up no metric and no other file."""

import time
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from orchestration.records.mlflow_store import StoredRun, WriteFile

_THREADS = 8
_SLOW_SECONDS = 10


class Artifact(NamedTuple):
    run: StoredRun
    path: str
    write: WriteFile
    version: Hashable = None  # the same path is sent again when this changes

    @property
    def key(self) -> Hashable:
        return self.run.id, self.path, self.version


class Uploads:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_THREADS)
        self.groups: dict[tuple[str, str], tuple[StoredRun, str, list[Artifact]]] = {}
        self.sending: dict[Future[None], Artifact] = {}
        self.sent: set[Hashable] = set()
        self.failed: dict[Hashable, str] = {}
        self.slow_failures = 0  # in a row

    def add(self, run: StoredRun, tag: str, value: str, artifacts: list[Artifact]) -> None:
        """The run's tag gets the value once all have arrived, which tells later commands not to send them."""
        if run.tags.get(tag) == value:
            self.sent |= {artifact.key for artifact in artifacts}
            self.groups.pop((run.id, tag), None)
        else:
            self.groups[run.id, tag] = run, value, artifacts

    def advance(self) -> None:
        """Starts on the waiting files only once the earlier ones are done, so that no two versions of one race."""
        if not all(future.done() for future in self.sending):
            return
        for future, artifact in self.sending.items():
            if error := future.exception():
                self.failed[artifact.key] = f"{artifact.path}: {type(error).__name__}: {error}"
            else:
                self.sent.add(artifact.key)
        self.sending = {}
        for (run_id, tag), (run, value, artifacts) in list(self.groups.items()):
            if all(artifact.key in self.sent for artifact in artifacts):
                del self.groups[run_id, tag]
                run.log(tags={tag: value})
        self.sending = {self.pool.submit(self._send, one): one for one in self._unsent() if one.key not in self.failed}

    def finish(self) -> list[str]:
        """Gives those that failed earlier one more try. Returns why each of the missing files is missing."""
        self.failed.clear()
        self.slow_failures = 0
        self.advance()
        while self.sending:
            wait(self.sending)
            self.advance()
        return [self.failed[artifact.key] for artifact in self._unsent()]

    def _unsent(self) -> list[Artifact]:
        return [one for _, _, artifacts in self.groups.values() for one in artifacts if one.key not in self.sent]

    def _send(self, artifact: Artifact) -> None:
        if {"", ".", ".."} & set(artifact.path.split("/")):
            raise ValueError("it would leave the run's folder")
        if self.slow_failures >= _THREADS:
            raise TimeoutError("the store for artifacts doesn't answer")
        began = time.monotonic()
        try:
            artifact.run.store.upload(artifact.run, artifact.path, artifact.write)
        except Exception:
            self.slow_failures += time.monotonic() - began > _SLOW_SECONDS
            raise
        self.slow_failures = 0
