"""The user's Tune callbacks, and the folder that they write to."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from pyarrow import fs

from orchestration.config.values import is_uri
from orchestration.console.progress import Progress
from orchestration.data import files
from orchestration.errors import ExperimentError, describe
from orchestration.records.folder import Folder

LOG_FOLDER = "tune"


class Callbacks:
    """Has every `on_...` method of `ray.tune.Callback`, and passes each call on to all of the callbacks."""

    def __init__(self, callbacks: Sequence[Any], folder: Folder, progress: Progress, trial_limit: int) -> None:
        self.callbacks, self.progress, self.trial_limit = callbacks, progress, trial_limit
        self.trials: list[Any] = []
        self.is_muted = False
        self.iteration = 0
        # A callback may use Ray, so calls wait here until the backend is ready.
        self._early_calls: list[tuple[str, dict[str, Any]]] | None = []
        self._failed: set[tuple[int, str]] = set()
        self._location = folder / LOG_FOLDER
        # Loggers write local files only.
        self._scratch = tempfile.TemporaryDirectory(prefix="orchestration-") if is_uri(self._location) else None
        self.local_folder = self._scratch.name if self._scratch else self._location

    @property
    def are_listening(self) -> bool:
        return bool(self.callbacks) and not self.is_muted

    def __getattr__(self, method: str) -> Callable[..., None]:
        if not method.startswith("on_"):
            raise AttributeError(method)
        return lambda **arguments: self._call(method, arguments)

    @property
    def is_set_up(self) -> bool:
        return self._early_calls is None

    def set_up(self) -> None:
        if self.callbacks and self._scratch and files.listing(self._location):
            filesystem, path = files.locate(self._location)
            with files.storage_errors():
                fs.copy_files(path, self.local_folder, source_filesystem=filesystem)
        for callback in self.callbacks:
            try:
                with contextlib.redirect_stdout(self.progress.out):
                    callback.setup(stop=None, num_samples=self.trial_limit, total_num_samples=self.trial_limit)
            except Exception as error:
                raise ExperimentError(f"{type(callback).__name__}.setup failed: {describe(error)}") from None
        early_calls, self._early_calls = self._early_calls, None
        for method, arguments in early_calls or ():
            self._call(method, arguments)

    def close(self) -> None:
        if not (self.callbacks and self.is_set_up):
            return
        # Loggers finish their files, and their uploads, only for a trial that has ended.
        for trial in self.trials:
            if trial.has_started and not trial.is_finished():
                self.on_trial_complete(trial=trial, interrupted=True)
        self.on_experiment_end()
        if self._scratch:
            filesystem, path = files.locate(self._location)
            with files.storage_errors():
                fs.copy_files(self.local_folder, path, destination_filesystem=filesystem)

    def _call(self, method: str, arguments: dict[str, Any]) -> None:
        """A callback that raises costs no training. Its first error in each method is shown."""
        if not self.are_listening:
            return
        if self._early_calls is not None:
            self._early_calls.append((method, arguments))
            return
        arguments = arguments | {"iteration": self.iteration, "trials": self.trials}
        if method == "on_experiment_end":
            del arguments["iteration"]
        for index, callback in enumerate(self.callbacks):
            try:
                with contextlib.redirect_stdout(self.progress.out):  # on Ray, the driver's own output goes to a log
                    getattr(callback, method)(**arguments)
            except (Exception, SystemExit) as error:
                if (index, method) not in self._failed:
                    self._failed.add((index, method))
                    self.progress.warn(
                        f"{type(callback).__name__}.{method} failed; training goes on.\n{describe(error)}"
                    )
