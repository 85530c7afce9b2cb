"""Copies a folder's history into MLflow. Any of it may be sent twice, and still appears once."""

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from orchestration.config import keys, references, yaml_text
from orchestration.config.sections import on_top_of
from orchestration.config.space import VARIANT, as_settings, searched_keys
from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.errors import ExperimentError
from orchestration.records import mlflow_sqlite, standings
from orchestration.records.folder import REPORT, Folder
from orchestration.records.journal import JournalReader
from orchestration.records.mirror_uploads import Artifact, Uploads
from orchestration.records.mlflow_store import RUN_NAME, Store, StoredRun, as_texts
from orchestration.records.provenance import CLASS_WEIGHTS, PACKAGES
from orchestration.records.summary import MLFLOW_LINK
from orchestration.records.tables import shown_state
from orchestration.records.tracking import sqlite_file
from orchestration.records.trials import RunRecord, Trial, mean_metrics
from orchestration.records.weights_file import write_weights
from orchestration.trial.messages import Row

_YOUNG_SECONDS = 20.0
_TRIALS_IN_A_FLUSH = 256
_STATUS = {"finished": "FINISHED", "pruned": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_RESULT_SECTIONS = (
    "seed",
    "trainable",
    "command",
    "params",
    "data",
    "model",
    "optimizer",
    "optimizers",
    "lr_scheduler",
    "trainer",
    "objective",
    "tasks",
    "actors",
    "sources",
    "curriculum",
    "replicates",
)
_TRIAL, _STATE, _ERROR, _FOLDER_ID = (f"orchestration.{tag}" for tag in ("trial", "state", "error", "folder_id"))
# These say which files have arrived.
_UPLOADED, _UPLOADED_REFIT, _ARTIFACTS, _REPORT, _DESCRIPTION, _TRIAL_FILES = (
    f"orchestration.{tag}" for tag in ("checkpoint", "refit", "artifacts", "report", "description", "trial_files")
)


class Mirror:
    def __init__(self, folder: Folder, uri: str) -> None:
        self.folder = folder
        self.uri = uri
        self.journal = JournalReader(folder.location)
        self.ledger = folder.new_ledger()
        self.is_sweep = folder.manifest["identity"]["kind"] == "sweep"
        self.settings = folder.read_settings()
        self.space = folder.read_space()
        self.changed: set[int] = set()
        self.last_event_times: dict[int, float] = {}  # by trial
        self.trial_files: dict[int, bytes] = {}
        self.uploads = Uploads()
        self.connected = False

    @property
    def has_live_runs(self) -> bool:
        return self.connected and any(run.status == "RUNNING" for run in self.children.values())

    def sync(self, writer_is_gone: bool) -> None:
        for event in self.journal:
            self.ledger.apply(event)
            if "trial" in event:
                self.changed.add(event["trial"])
                self.last_event_times[event["trial"]] = event["time"]
        if writer_is_gone and self.ledger.state == "running":
            self.ledger.state = "stopped"
        try:
            problems = self._send(writer_is_gone)
        except Exception:
            self.connected = False  # a request may have got through unanswered, so look again
            raise
        if problems:
            self.connected = False  # a run may have been deleted
            raise ExperimentError(
                (f"{len(problems)} parts weren't sent, such as " if len(problems) > 1 else "") + problems[0]
            )

    def _send(self, writer_is_gone: bool) -> list[str]:
        """Returns what the store has refused. States come before files, so that no upload leaves a run RUNNING."""
        if not self.connected:
            self._connect()
        best = self.ledger.best if writer_is_gone and self.ledger.state != "stopped" else None
        if best and self.is_sweep:
            self._announce(best)
        problems = self._sync_trials()
        ended = max(self.last_event_times.values(), default=self.folder.manifest["created"])
        own_error = None if self.is_sweep else next((trial.error for trial in self.ledger.trials.values()), None)
        self._set_status(self.parent, self.ledger.state, own_error or self.ledger.error, ended)
        self.store.flush()
        if written := files.info(self.folder / REPORT).mtime_ns:
            self.uploads.add(
                self.parent, _REPORT, str(written), self._from_folder(self.parent, REPORT, REPORT, written)
            )
        if best:
            self._add_weights(best.lead, "best.pt", _UPLOADED)
        if best and best.finished_refit:
            self._add_weights(best.finished_refit, "refit.pt", _UPLOADED_REFIT)
        if writer_is_gone:
            self._link(is_live=False)
            problems += self.uploads.finish()
        else:
            self.uploads.advance()
        self.store.flush()
        return problems

    def _connect(self) -> None:
        manifest = self.folder.manifest
        self.store = _open_store(self.uri, manifest["name"], self.settings["mlflow"].get("experiment"))
        runs = {run.tags.get(_TRIAL, ""): run for run in self.store.runs_tagged(_FOLDER_ID, manifest["id"])}
        self.parent = runs.get("") or self._create(files.name_of(self.folder.location), {}, manifest["created"])
        self.children = {int(number): run for number, run in runs.items() if number}
        self.changed = set(self.ledger.trials)  # someone may have deleted a run
        # The file's own value of a searched key is one that no trial has used.
        fixed = {key: value for key, value in self._params(self.settings).items() if not self._is_searched(key)}
        self.parent.log(fixed, tags=self._tags())
        self.store.flush()
        self._link(is_live=True)
        self.uploads.groups.clear()
        names = list(filter(self.folder.holds, ("experiment.yaml", PACKAGES, CLASS_WEIGHTS)))
        version = digest([digest(files.read(self.folder / name)) for name in names])[:16]
        described = [one for name in names for one in self._from_folder(self.parent, name, files.name_of(name))]
        self.uploads.add(self.parent, _DESCRIPTION, version, described)
        self._add_trial_files()
        self.connected = True

    def _link(self, is_live: bool) -> None:
        place = {"uri": files.without_credentials(self.uri), "experiment_id": self.store.experiment_id}
        if self.folder.exists():  # a deleted one shouldn't come back as one file
            self.folder.write_json(MLFLOW_LINK, place | {"run_id": self.parent.id, "is_live": is_live})

    def _create(self, name: str, tags: Mapping[str, Any], started: float) -> StoredRun:
        tags = {**tags, _FOLDER_ID: self.folder.manifest["id"]}
        return self.store.create_run(name, as_texts(tags), int(started * 1000))

    def _sync_trials(self) -> list[str]:
        """Returns what the store has refused. Those trials stay due, and hold up no others."""
        trials, is_over = self.ledger.trials, self.ledger.state != "running"
        if is_over:
            self.changed |= {number for number, trial in trials.items() if not trial.has_ended}

        def is_due(trial: Trial) -> bool:
            # A sweep's short trials go in one batch when they end, which costs a fraction of several.
            is_young = self.is_sweep and time.time() - (trial.started or 0) < _YOUNG_SECONDS
            return trial.has_ended or (trial.started is not None and (is_over or not is_young))

        def refusal_of(trial: Trial) -> str | None:
            try:
                self._sync_trial(trial)
            except Exception as error:
                if not self.store.is_refusal(error):
                    raise
                return f"trial {trial.number}: {error}"
            self.changed.remove(trial.number)
            return None

        refusals: list[str] = []
        known = len(self.children)
        with ThreadPoolExecutor(self.store.threads) as pool:
            due = filter(is_due, [trials[number] for number in sorted(self.changed)])
            for batch in itertools.batched(due, _TRIALS_IN_A_FLUSH, strict=False):
                refusals += filter(None, pool.map(refusal_of, batch))
                self.store.flush()
        if len(self.children) > known:
            self._add_trial_files()
        for number in self.changed if self.is_sweep else ():
            self._trial_file(number)  # YAML is slow to write, and later the command would wait for it
        return refusals

    def _sync_trial(self, trial: Trial) -> None:
        state, last_event = shown_state(trial, self.ledger), self.last_event_times[trial.number]
        how = {f"orchestration.{name}": trial.lead.facts.get(name) for name in ("workers", "cohort_width", "stages")}
        how |= {"orchestration.by_hand": trial.by_hand} if trial.by_hand else {}
        if trial.clones:
            how["orchestration.donor"] = trial.clones[-1].donor
            how["orchestration.lineage"] = [clone._asdict() for clone in trial.clones]
        tags = trial.lead.logged.get("tags", {}) | self._tags() | how | {_STATE: state, _ERROR: trial.error}
        params = {name: trial.lead.facts.get(name) for name in ("parameter_count", "total_steps")}
        params = trial.lead.logged.get("params", {}) | {name: value for name, value in params.items() if value}
        if not self.is_sweep:
            self.parent.log(params, list(_rows(trial)), tags)
            self._add_artifacts(self.parent, trial)
            return
        tags.pop(RUN_NAME, None)  # it names the parent, and MLflow refuses a child with two names
        tags |= {_TRIAL: trial.number, "mlflow.parentRunId": self.parent.id}
        if trial.number not in self.children:
            self.children[trial.number] = self._create(f"trial-{trial.number:04d}", tags, trial.started or last_event)
        run = self.children[trial.number]
        if "seed" not in run.params:
            params |= self._params(self._settings_with(trial.first_params) | {"search": None})
        run.log(
            params | {VARIANT: trial.params[VARIANT]} if VARIANT in trial.params else params, list(_rows(trial)), tags
        )
        self._set_status(run, state, trial.error, trial.updated or last_event)
        self._add_artifacts(run, trial)

    def _announce(self, best: Trial) -> None:
        """Gives the parent the winner's settings and metrics."""
        assert best.lead.best
        settings = self._params(self._settings_with(best.best_params))
        params = as_texts({key: value for key, value in settings.items() if self._is_searched(key)})
        stale = [key for key, text in self.parent.params.items() if self._is_searched(key) and params.get(key) != text]
        if not self.parent.remove_params(stale):
            self._replace_parent()
        tags = as_texts({"best.trial": best.number} | {f"best.{key}": item for key, item in best.best_params.items()})
        for key in as_texts(dict.fromkeys((f"best.{key}" for key in self.space), "")).keys() - tags.keys():
            self.parent.remove_tag(key)
        # MLflow shows each metric at its highest step, so a new winner needs a higher one, even with no new trials.
        is_new = self.parent.tags.get("best.checkpoint") != best.lead.best.checkpoint
        step = max(len(self.ledger.trials), max(self.parent.last_steps.values(), default=0) + is_new)
        row = Row(step, 0, best.updated or 0, standings.winning_metrics(self.ledger, best)[0])
        self.parent.log(params, [row], tags | {"best.checkpoint": best.lead.best.checkpoint})

    def _replace_parent(self) -> None:
        """A server never changes a parameter. The old run stays, since links and registered models may lead to it."""
        self.parent.log(tags={RUN_NAME: f"{files.name_of(self.folder.location)} (earlier winner)"})
        self._set_status(self.parent, "finished", None, self.parent.ended / 1000 if self.parent.ended else time.time())
        self.parent.remove_tag(_FOLDER_ID)
        self._connect()

    def _add_trial_files(self) -> None:
        def write(number: int, file: BinaryIO) -> None:
            file.write(self._trial_file(number))

        known = self.children.keys() & self.ledger.trials.keys()  # a damaged journal may have lost some
        found = [Artifact(self.children[number], "experiment.yaml", partial(write, number)) for number in known]
        if found:
            self.uploads.add(self.parent, _TRIAL_FILES, digest(sorted(one.run.id for one in found))[:16], found)

    def _trial_file(self, number: int) -> bytes:
        if number not in self.trial_files:
            settings = self._settings_with(self.ledger.trials[number].first_params) | {"search": None}
            self.trial_files[number] = yaml_text.dump(settings).encode()
        return self.trial_files[number]

    def _add_weights(self, run: RunRecord, file_name: str, tag: str) -> None:
        """Uploads the winner's weights. Call this only at the end, when the winner can no longer change."""
        assert run.best
        if not run.best.checkpoint.endswith(".pt"):  # only our own loop's checkpoints have known weights
            return
        if self.ledger.frozen_file_of(run.best.checkpoint):  # the command was killed before it made it whole
            return
        checkpoint, *heads = self.ledger.files_of(run.best.checkpoint)
        paths = {checkpoint: file_name} | {head: os.path.basename(head) for head in heads}
        found = [
            artifact
            for name, path in paths.items()
            for artifact in self._from_folder(self.parent, name, f"checkpoints/{path}", name, write_weights)
        ]
        self.uploads.add(self.parent, tag, checkpoint, found)

    def _add_artifacts(self, run: StoredRun, trial: Trial) -> None:
        """Uploads new artifacts. A tag counts how many of each run's have been sent, as its list only grows."""
        sent = itertools.chain(json.loads(run.tags.get(_ARTIFACTS, "[]")), itertools.repeat(0))
        found = []
        for replicate, count in zip(trial.runs, sent, strict=False):
            latest = {name: place for place, name in enumerate(replicate.artifacts[count:], count)}
            for name, place in latest.items():
                found += self._from_folder(run, name, name.split("/", 2)[2], place)
        if found:
            self.uploads.add(run, _ARTIFACTS, json.dumps([len(one.artifacts) for one in trial.runs]), found)

    def _from_folder(
        self, run: StoredRun, name: str, path: str, version: Any = None, copy: Callable[..., None] = shutil.copyfileobj
    ) -> list[Artifact]:
        """Empty if the folder has no such file."""

        def write(target: BinaryIO) -> None:
            with files.open_file(self.folder / name) as source:
                copy(source, target)

        return [Artifact(run, path, write, version)] if self.folder.holds(name) else []

    def _settings_with(self, params: dict[str, Any]) -> dict[str, Any]:
        chosen = as_settings(self.space, params)
        settings = keys.with_values(self.settings, on_top_of(self.settings, chosen))
        return references.for_trial(settings, self.folder.references, chosen)

    def _is_searched(self, key: str) -> bool:
        return any(keys.overlap(key, searched) for searched in [*searched_keys(self.space), *self.folder.references])

    def _params(self, settings: dict[str, Any]) -> dict[str, Any]:
        flat = keys.flatten({name: settings.get(name) for name in (*_RESULT_SECTIONS, "search")})
        # These can change on a resume, and a parameter can't.
        return {
            key: value
            for key, value in flat.items()
            if value not in (None, [])
            and key not in ("search.budget", "search.trials", "search.time", "search.confirm", "search.confirm_top")
        }

    def _tags(self) -> dict[str, Any]:
        manifest = self.folder.manifest
        return self.settings["tags"] | {
            "orchestration.folder": str(self.folder),
            "data_fingerprint": manifest["data_fingerprint"],
            "mlflow.source.git.commit": manifest["git_commit"],
            "versions": " ".join(f"{name}=={version}" for name, version in manifest["versions"].items()),
        }

    def _set_status(self, run: StoredRun, state: str, error: str | None, ended: float) -> None:
        if not error:
            run.remove_tag(_ERROR)
        run.log(tags={_STATE: state, _ERROR: error})
        run.set_status(_STATUS.get(state, "RUNNING"), ended)


def _open_store(uri: str, name: str, experiment: str | None) -> Store:
    if not experiment and uri.startswith("databricks"):
        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    database = sqlite_file(uri)
    # Left to itself, a database store would put artifacts in the current folder.
    artifacts = ((database.parent if database else Path.home() / ".orchestration") / "mlflow-artifacts" / name).as_uri()

    def through_client() -> Store:
        from orchestration.records.mlflow_client import ClientStore  # imports MLflow, which takes a second

        return ClientStore(uri, experiment or name, artifacts if re.match("sqlite|postgres|mysql|mssql", uri) else None)

    if not database:
        return through_client()
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"):  # two commands that make one store would trip over each other's migrations
        if not database.exists():
            mlflow_sqlite.create_database(database)
        has_options = "?" in uri
        direct = None if has_options else mlflow_sqlite.open_directly(database, experiment or name, artifacts)
        return direct or through_client()


def _rows(trial: Trial) -> Iterator[Row]:
    """A trial's run has the means under the plain names, and each replicate's own points under a prefix."""

    def prefixed(prefix: str, row: Row) -> Row:
        return row._replace(metrics={prefix + name: value for name, value in row.metrics.items()})

    yield from trial.curve
    if all(tests := [replicate.test for replicate in trial.replicates]) and tests[0]:
        yield tests[0]._replace(metrics=mean_metrics([test.metrics for test in tests if test]))
    for replicate in trial.runs if len(trial.replicates) > 1 else trial.runs_after_search:
        yield from (prefixed(f"{replicate.id.label}/", row) for row in replicate.all_rows)
    for step, _, params in [(0, None, trial.first_params), *trial.clones] if trial.clones else ():
        numbers = {key: float(value) for key, value in params.items() if isinstance(value, int | float)}
        yield prefixed("params/", Row(step, 0, trial.started or 0, numbers))
    if trial.has_ended and trial.lead.best:
        yield prefixed("best/", Row(trial.lead.best.step, 0, trial.updated or 0, trial.best_metrics))
