"""One experiment's folder, and how folders are found."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestration.config import yaml_text
from orchestration.config.experiment import Objective
from orchestration.config.search import Replicates
from orchestration.config.space import Range
from orchestration.config.values import is_uri
from orchestration.credentials import scrubbed
from orchestration.data import files
from orchestration.errors import ExperimentError, InputError, suggest
from orchestration.records.journal import JournalReader
from orchestration.records.ledger import Ledger

FORMAT = 1
MANIFEST = "manifest.json"
REPORT = "report.html"


@dataclass(frozen=True)
class Folder:
    location: str

    def __str__(self) -> str:
        return files.without_credentials(self.location)

    def __truediv__(self, name: str) -> str:
        return files.join(self.location, name)

    def shown(self, name: str) -> str:
        return files.without_credentials(self / name)

    def holds(self, name: str) -> bool:
        """Whether a file exists inside this folder. A folder from someone else may name, or link to, one outside."""
        if is_uri(self.location):
            return ".." not in name.split("/") and files.exists(self / name)
        return (path := Path(self / name).resolve()).is_relative_to(Path(self.location).resolve()) and path.exists()

    def exists(self) -> bool:
        return files.exists(self / MANIFEST)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            return json.loads(files.read(self / name))
        except FileNotFoundError:
            return {}
        except ValueError:
            raise InputError(f"{self.shown(name)}: is damaged. Restore it, or use --fresh.") from None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        files.write(self / name, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """What the experiment is. Written once, and last, when the folder is made."""
        manifest = self.read_json(MANIFEST)
        if manifest["format"] > FORMAT:
            raise InputError(f"{self} has format {manifest['format']}, from a newer release. Upgrade orchestration.")
        return manifest

    @property
    def objective(self) -> Objective:
        return Objective(**self.manifest["objective"])

    @property
    def data_rules(self) -> int:
        return int(self.manifest.get("data_rules", 1))

    @property
    def runner(self) -> str:
        """What its trials are: a trainable, a function or a command."""
        return str(self.manifest.get("runner", "trainable"))

    @property
    def references(self) -> dict[str, str]:
        """By key, the `${...}` that differ between trials."""
        settings = self.manifest["identity"]["settings"]
        return {key.removeprefix("references."): settings[key] for key in settings if key.startswith("references.")}

    def read_ledger(self) -> Ledger:
        return self.new_ledger(JournalReader(self.location))

    def new_ledger(self, history: JournalReader | None = None) -> Ledger:
        ledger = Ledger(self.objective, Replicates(**self.manifest["replicates"]))
        for event in history or ():
            try:
                ledger.apply(event)
            except LookupError, TypeError, ValueError:  # a journal without checksums shows its damage only so
                assert history
                raise history.damaged("doesn't follow from the lines before it; one may be missing") from None
        return ledger

    def read_space(self) -> dict[str, Range]:
        search = self.read_settings()["search"] or {}
        return {key: Range.model_validate(values) for key, values in search.get("space", {}).items()}

    def read_settings(self) -> dict[str, Any]:
        return dict(scrubbed(self.read_settings_as_stored()))

    def read_settings_as_stored(self) -> dict[str, Any]:
        """Release 0.1.0 left secrets in them."""
        try:
            text = files.read(self / "experiment.yaml").decode()
        except FileNotFoundError:
            fix = "Restore it, or repeat the experiment's command."
            raise ExperimentError(f"{self.shown('experiment.yaml')} is missing. {fix}") from None
        return dict(yaml_text.parse(text, self.shown("experiment.yaml"))[0])

    @property
    def last_used(self) -> int:
        """When a command last wrote its history, in nanoseconds."""
        return max((entry.mtime_ns or 0 for entry in files.listing(self / "journal")), default=0)


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def storage_root(written: str | None = None, base: Path | None = None) -> str:
    """Where experiments go, given the `storage` setting and the folder that it is relative to."""
    location = written or os.environ.get("ORCHESTRATION_STORAGE") or "runs"
    if is_uri(location):
        return location.removeprefix("file://")
    path = Path(location).expanduser()
    if in_ray_job() and not path.is_absolute():
        # A job's own folder is deleted when the job ends.
        return str(Path.home().joinpath(*(part for part in path.parts if part != "..")))
    return os.path.abspath((base if written and base else Path.cwd()) / path)


def make_storage(location: str) -> None:
    if not is_uri(location) and not files.exists(location):
        files.write(f"{location}/.gitignore", b"*\n")  # also keeps results out of a job's upload


def folders_in(location: str) -> list[Folder]:
    """The experiment folders directly below a name's folder, the latest last."""
    found = (Folder(files.join(location, entry.base_name)) for entry in files.listing(location) if not entry.is_file)
    return sorted(filter(Folder.exists, found), key=lambda folder: folder.last_used)


def all_folders(storage: str) -> list[Folder]:
    names = (entry.base_name for entry in files.listing(storage) if entry.base_name != "mlflow-artifacts")
    return [folder for name in names for folder in folders_in(files.join(storage, name))]


def find_folder(given: str, storage: str) -> Folder:
    """A folder by its location, or an experiment's latest folder by its name."""
    location = given if is_uri(given) else os.path.abspath(os.path.expanduser(given))
    for candidate in (location, files.join(storage, given)):
        if Folder(candidate).exists():
            return Folder(candidate)
        if below := folders_in(candidate):
            return below[-1]
    hint = suggest(given, {folder.manifest["name"] for folder in all_folders(storage)})
    place = files.without_credentials(f"{given} is not an experiment folder, nor an experiment in {storage}.")
    raise InputError(f"{place} {hint or 'Pass the folder that the run printed.'}")
