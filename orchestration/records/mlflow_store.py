"""MLflow's runs, within MLflow's limits. A run is sent only what it doesn't have yet."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Protocol

from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.trial.messages import Row

RUN_NAME = "mlflow.runName"
# Without it, MLflow's UI opens an experiment on its page for traces.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_MAX_KEY, _MAX_VALUE = 250, 5000

Point = tuple[str, float, int, int]  # a metric's name, its value, the time in milliseconds, and the step
WriteFile = Callable[[BinaryIO], object]


class Store(Protocol):
    """One experiment of an MLflow store."""

    experiment_id: str
    threads: int  # how many runs are best written at once

    def runs_tagged(self, tag: str, value: str) -> Iterable[StoredRun]: ...
    def create_run(self, name: str, tags: dict[str, str], started: int) -> StoredRun: ...
    def log(self, run_id: str, params: dict[str, str], points: list[Point], tags: dict[str, str]) -> None: ...
    def remove_tag(self, run_id: str, key: str) -> None: ...
    def set_status(self, run_id: str, status: str, ended: int | None) -> None: ...
    def upload(self, run: StoredRun, path: str, write: WriteFile) -> None: ...

    def remove_params(self, run_id: str, names: Iterable[str]) -> bool:
        """False if this store can't."""

    def flush(self) -> None:
        """Until this is called, writes may be held back."""

    def is_refusal(self, error: Exception) -> bool:
        """Whether the store is well, and has turned down this one request."""


@dataclass(eq=False)
class StoredRun:
    store: Store
    id: str
    artifact_uri: str
    status: str = "RUNNING"
    ended: int | None = None
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    last_steps: dict[str, int] = field(default_factory=dict)

    def log(self, params: Mapping[str, Any] = {}, rows: Sequence[Row] = (), tags: Mapping[str, Any] = {}) -> None:
        new_params = {key: text for key, text in as_texts(params).items() if key not in self.params}
        new_tags = {key: text for key, text in as_texts(tags).items() if self.tags.get(key) != text}
        points = [
            (key, value, int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.metrics.items()
            if row.step > self.last_steps.get(key := _key(name), -1)
        ]
        if points or new_params or new_tags:
            self.store.log(self.id, new_params, points, new_tags)
        self.last_steps |= {key: step for key, _, _, step in points}
        self.params |= new_params
        self.tags |= new_tags

    def remove_tag(self, key: str) -> None:
        if key in self.tags:
            self.store.remove_tag(self.id, key)
            del self.tags[key]

    def remove_params(self, names: Sequence[str]) -> bool:
        if names and not self.store.remove_params(self.id, names):
            return False
        self.params = {key: text for key, text in self.params.items() if key not in names}
        return True

    def set_status(self, status: str, ended: float) -> None:
        milliseconds = self.ended if status == "RUNNING" else int(ended * 1000)
        if (status, milliseconds) != (self.status, self.ended):
            self.store.set_status(self.id, status, milliseconds)
            self.status, self.ended = status, milliseconds


def as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Parameters or tags as MLflow holds them."""
    return {_key(key): _text(value) for key, value in values.items() if value is not None}


@functools.cache
def _key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a suffix, so that no two become one."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    safe = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    return safe if safe == name and len(name) <= _MAX_KEY else f"{safe[: _MAX_KEY - 7]}-{digest(name)[:6]}"


def _text(value: Any) -> str:
    text = files.without_credentials(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= _MAX_VALUE else "..." + text[3 - _MAX_VALUE :]
