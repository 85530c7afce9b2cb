"""What a plan has for every kind of runner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestration.config import keys
from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.config.validation import locations
from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.errors import InputError, SettingError
from orchestration.planning import frames
from orchestration.planning.inputs import Inputs
from orchestration.planning.project import Project
from orchestration.records.folder import Folder, find_folder, folders_in
from orchestration.records.identity import Identity, identity_of

# None of these changes a result.
_UNHASHED: dict[str, Any] = {
    **dict.fromkeys(["name", "tags", "storage", "mlflow", "resources", "checkpoint", "callbacks", "refit"], True),
    "trainer": {"log_every", "loader_workers", "cuda_graphs", "strategy", "activation_checkpointing"},
    "search": {"budget", "trials", "time", "fuse", "share", "confirm", "confirm_top", "start_from"},
    "replicates": {"fuse"},
    "tasks": {"memory"},
    "environment": {"env", "code"},
}


@dataclass(frozen=True)
class BasePlan(ABC):
    project: Project
    experiment: Experiment
    identity: Identity
    inputs: Inputs
    storage: str
    mlflow_uri: str
    earlier_sweep: Folder | None

    @property
    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """For the manifest of a new folder."""

    @property
    def notes(self) -> Iterator[str]:
        """For the user, before training begins."""
        return iter(())

    def describe_data(self, folder: Folder) -> None:  # noqa: B027
        """Saves what the folder keeps about the data."""


def deciding_settings(experiment: Experiment, document: Document) -> dict[str, Any]:
    """Settings at their default are left out, so that a new key in a later release changes no hash."""
    settings = experiment.dump(exclude_defaults=True, exclude=_UNHASHED)
    places = {
        key: "(a file)"
        for key, _ in locations(experiment)
        if key.startswith(("data.", "model.", "sources.", "trainer."))
    }
    # An empty section counts where it turns something on, with its defaults.
    always_on = {name for name, field in Experiment.model_fields.items() if field.default is not None}
    settings = {name: value for name, value in settings.items() if value != {} or name not in always_on}
    flat = keys.flatten(keys.with_values(settings, places), keep_empty=True)
    # A saved DataFrame is named after its contents, and the storage may move.
    flat |= {key: files.name_of(path) for key, path in flat.items() if str(path).endswith(frames.ENDING)}
    return flat | {f"references.{key}": template for key, template in document.references.items()}


def find_earlier_sweep(document: Document, outline: Experiment, storage: str) -> Folder | None:
    written = outline.search and outline.search.start_from
    return named_folder(document, "search.start_from", written, storage) if written else None


def named_folder(document: Document, key: str, written: str, storage: str) -> Folder:
    location = document.absolute(key, written)
    is_a_name = not (files.exists(location) or is_uri(written) or "/" in written)
    if is_a_name and written == document.values["name"]:
        # The latest may be this very experiment's, and the same command has to mean the same again.
        candidates = [one for one in folders_in(files.join(storage, written)) if key not in identity_of(one).data]
        if candidates:
            return candidates[-1]
    try:
        return find_folder(written if is_a_name else location, storage)
    except InputError as error:
        raise SettingError(key, str(error)) from None
