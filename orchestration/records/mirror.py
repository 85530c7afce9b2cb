"""Copies a folder's history into MLflow. Any of it may be sent twice, and still appears once."""

import itertools
import json
import os
import re
import select
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from orchestration.config import keys, yaml_text
from orchestration.config.space import as_settings
from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.data.fingerprints import cache_folder, digest
from orchestration.messages import Row, mean_metrics
from orchestration.records import standings
from orchestration.records.folder import REPORT, Folder
from orchestration.records.journal import JournalReader
from orchestration.records.provenance import CLASS_WEIGHTS, PACKAGES
from orchestration.records.summary import MLFLOW_LINK
from orchestration.records.tables import shown_state
from orchestration.records.tracking import sqlite_file
from orchestration.records.trials import Trial

_SYNC_SECONDS = 2.0
_YOUNG_SECONDS = 20.0
_STATUS = {"finished": "FINISHED", "pruned": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_RESULT_SECTIONS = (
    "seed",
    "trainable",
    "data",
    "model",
    "optimizer",
    "optimizers",
    "lr_scheduler",
    "trainer",
    "objective",
    "tasks",
    "sources",
    "curriculum",
    "replicates",
)
_MAX_KEY, _MAX_VALUE, _MAX_METRICS, _MAX_PARAMS = 250, 5000, 800, 100
_TRIAL, _STATE, _FOLDER_ID, _UPLOADED, _ARTIFACTS, _REPORT = (
    f"orchestration.{tag}" for tag in ("trial", "state", "folder_id", "checkpoint", "artifacts", "report")
)


@dataclass
class Sent:
    """What one MLflow run is known to have."""

    run_id: str
    status: str
    tags: dict[str, str]
    params: set[str]
    steps: dict[str, int] = field(default_factory=dict)  # the last step of each metric

    @classmethod
    def of(cls, run: Run) -> "Sent":
        steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        return cls(run.info.run_id, run.info.status, dict(run.data.tags), set(run.data.params), steps)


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
        self.connected = False

    @property
    def has_live_runs(self) -> bool:
        return self.connected and any(sent.status == "RUNNING" for sent in self.children.values())

    def sync(self, writer_is_gone: bool) -> None:
        for event in self.journal:
            self.ledger.apply(event)
            self.changed |= {event["trial"]} if "trial" in event else set()
        if writer_is_gone and self.ledger.state == "running":
            self.ledger.state = "stopped"
        is_over = self.ledger.state != "running"
        try:
            if not self.connected:
                self._connect()
            if is_over:
                self.changed |= {number for number, trial in self.ledger.trials.items() if not trial.has_ended}
            for trial in (self.ledger.trials[number] for number in sorted(self.changed)):
                # A sweep's short trials go in one batch when they end, which costs a fraction of several.
                is_young = self.is_sweep and time.time() - (trial.started or 0) < _YOUNG_SECONDS
                if is_over or trial.has_ended or not is_young:
                    self._sync_trial(trial)
                    self.changed.remove(trial.number)
            if (written := files.info(self.folder / REPORT).mtime_ns) and self.parent.tags.get(_REPORT) != str(written):
                self._send_file(self.parent, REPORT, REPORT)
                self._log(self.parent, tags={_REPORT: written})
            if is_over and writer_is_gone:
                self._conclude()
            self._set_status(self.parent, self.ledger.state, self.ledger.error if self.is_sweep else None)
            if writer_is_gone:
                self._link(is_live=False)
        except Exception:
            self.connected = False  # a request may have got through unanswered, so look again
            raise

    def _connect(self) -> None:
        database = sqlite_file(self.uri)
        if database:
            database.parent.mkdir(parents=True, exist_ok=True)
        # Two commands that make one store at once would trip over each other's migrations.
        with FileLock(f"{database}.lock") if database else nullcontext():
            self.client = MlflowClient(self.uri)
            self.experiment = self._experiment_id(database)
        found = self._search(f"tags.`{_FOLDER_ID}` = '{self.folder.manifest['id']}'")
        runs: dict[str, Sent] = {run.data.tags.get(_TRIAL, ""): Sent.of(run) for run in found}
        self.parent = runs.get("") or self._create(
            files.name_of(self.folder.location), {}, self.folder.manifest["created"]
        )
        self.children = {int(number): sent for number, sent in runs.items() if number}
        self._link(is_live=True)
        self._log(self.parent, self._params(self.settings), tags=self._tags())
        for name in filter(self.folder.holds, ("experiment.yaml", PACKAGES)):
            self.client.log_text(self.parent.run_id, files.read(self.folder / name).decode(), files.name_of(name))
        self.connected = True

    def _link(self, is_live: bool) -> None:
        link = {"uri": files.without_credentials(self.uri), "run_id": self.parent.run_id, "is_live": is_live}
        self.folder.write_json(MLFLOW_LINK, link)

    def _experiment_id(self, database: Path | None) -> str:
        name = self.folder.manifest["name"]
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            # Left to itself, a database store would put artifacts in the current folder.
            home = database.parent if database else Path.home() / ".orchestration"
            is_database = re.match(r"sqlite|postgresql|mysql|mssql", self.uri)
            try:
                return self.client.create_experiment(
                    name, (home / "mlflow-artifacts" / name).as_uri() if is_database else None
                )
            except MlflowException:  # another command may have just made it
                if (experiment := self.client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _search(self, condition: str) -> Iterator[Run]:
        token = None
        while True:
            page = self.client.search_runs([self.experiment], condition, ViewType.ACTIVE_ONLY, 1000, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, tags: Mapping[str, Any], started: float) -> Sent:
        tags = _tag_texts({**tags, _FOLDER_ID: self.folder.manifest["id"]})
        return Sent.of(self.client.create_run(self.experiment, int(started * 1000), tags, name))

    def _sync_trial(self, trial: Trial) -> None:
        if trial.started is None and not trial.has_ended:
            return
        state = shown_state(trial, self.ledger)
        how = {f"orchestration.{name}": trial.lead.facts.get(name) for name in ("workers", "cohort_width", "stages")}
        if trial.clones:
            how["orchestration.donor"] = trial.clones[-1].donor
            how["orchestration.lineage"] = [clone._asdict() for clone in trial.clones]
        tags = self._tags() | how | {_STATE: state, "orchestration.error": trial.error}
        if self.is_sweep and trial.number not in self.children:
            family = {_TRIAL: trial.number, "mlflow.parentRunId": self.parent.run_id}
            started = trial.started or time.time()
            self.children[trial.number] = self._create(f"trial-{trial.number:04d}", tags | family, started)
        sent = self.children.get(trial.number, self.parent)
        params: dict[str, Any] = {
            name: trial.lead.facts[name] for name in ("parameter_count", "total_steps") if name in trial.lead.facts
        }
        if self.is_sweep and "trainable" not in sent.params:
            settings = keys.with_values(self.settings | {"search": None}, as_settings(self.space, trial.first_params))
            self.client.log_text(sent.run_id, yaml_text.dump(settings), "experiment.yaml")
            params |= self._params(settings)
        self._log(sent, params, list(_rows(trial)), tags)
        self._send_artifacts(sent, trial)
        if self.is_sweep:
            self._set_status(sent, state, trial.error, trial.updated)

    def _conclude(self) -> None:
        """Uploads the best checkpoints only now, since until now they could still lose their place."""
        self._send_file(self.parent, CLASS_WEIGHTS, CLASS_WEIGHTS)
        ranked = self.ledger.ranked(self.settings["checkpoint"]["keep"]) if self.ledger.state != "stopped" else []
        for trial in ranked if self.is_sweep else ():
            self._upload(self.children[trial.number], trial)
        for best in ranked[:1]:
            self._upload(self.parent, best)
            if self.is_sweep:
                tags = {"best.trial": best.number} | {f"best.{key}": value for key, value in best.best_params.items()}
                metrics = standings.winning_metrics(self.ledger, best)[0]
                row = Row(len(self.ledger.trials), 0, best.updated or 0, metrics)
                self._log(self.parent, rows=[row], tags=tags)

    def _upload(self, sent: Sent, trial: Trial) -> None:
        assert trial.lead.best
        if sent.tags.get(_UPLOADED) != (checkpoint := trial.lead.best.checkpoint):
            self._send_file(sent, checkpoint, "checkpoints/best.pt")
            for name in self.ledger.files_of(checkpoint)[1:]:
                self._send_file(sent, name, f"checkpoints/{os.path.basename(name)}")
            self._log(sent, tags={_UPLOADED: checkpoint})

    def _send_artifacts(self, sent: Sent, trial: Trial) -> None:
        """The tag counts what has been sent of each replicate's list, which only grows."""
        counts = json.loads(sent.tags.get(_ARTIFACTS, "[]"))
        for replicate, count in itertools.zip_longest(trial.trainings, counts, fillvalue=0):
            assert not isinstance(replicate, int)
            for name in dict.fromkeys(replicate.artifacts[count:]):
                self._send_file(sent, name, name.split("/", 2)[2])
        if any(counts := [len(replicate.artifacts) for replicate in trial.trainings]):
            self._log(sent, tags={_ARTIFACTS: counts})

    def _send_file(self, sent: Sent, name: str, artifact: str) -> None:
        if not self.folder.holds(name):
            return
        location = self.folder / name
        with tempfile.TemporaryDirectory() as scratch:
            named = Path(scratch, os.path.basename(artifact))
            if is_uri(location):
                named.write_bytes(files.read(location))
            else:
                named.symlink_to(location)
            self.client.log_artifact(sent.run_id, str(named), os.path.dirname(artifact) or None)

    def _params(self, settings: dict[str, Any]) -> dict[str, Any]:
        flat = keys.flatten({name: settings[name] for name in (*_RESULT_SECTIONS, "search")})
        # These can change on a resume, and a parameter can't.
        return {
            key: value
            for key, value in flat.items()
            if value not in (None, [])
            and key not in ("search.trials", "search.time", "search.confirm", "search.confirm_top")
        }

    def _tags(self) -> dict[str, Any]:
        manifest = self.folder.manifest
        return self.settings["tags"] | {
            "orchestration.folder": str(self.folder),
            "data_fingerprint": manifest["data_fingerprint"],
            "mlflow.source.git.commit": manifest["git_commit"],
            "versions": " ".join(f"{name}=={version}" for name, version in manifest["versions"].items()),
        }

    def _log(
        self, sent: Sent, params: Mapping[str, Any] = {}, rows: Sequence[Row] = (), tags: Mapping[str, Any] = {}
    ) -> None:
        """Sends only what the run doesn't have yet."""
        new_params = [Param(_key(key), _text(value)) for key, value in params.items() if _key(key) not in sent.params]
        wanted = _tag_texts(tags)
        new_tags = [RunTag(key, value) for key, value in wanted.items() if sent.tags.get(key) != value]
        metrics = [
            Metric(key, value, int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.metrics.items()
            if row.step > sent.steps.get(key := _key(name), -1)
        ]
        while metrics or new_params or new_tags:
            self.client.log_batch(sent.run_id, metrics[:_MAX_METRICS], new_params[:_MAX_PARAMS], new_tags[:_MAX_PARAMS])
            sent.steps |= {metric.key: metric.step for metric in metrics[:_MAX_METRICS]}
            metrics, new_params, new_tags = (metrics[_MAX_METRICS:], new_params[_MAX_PARAMS:], new_tags[_MAX_PARAMS:])
        sent.params |= set(map(_key, params))
        sent.tags |= wanted

    def _set_status(self, sent: Sent, state: str, error: str | None, ended: float | None = None) -> None:
        status = _STATUS.get(state, "RUNNING")
        if status == sent.status:
            return
        self._log(sent, tags={_STATE: state, "orchestration.error": error})
        if status == "RUNNING":
            self.client.update_run(sent.run_id, status)
        else:
            self.client.set_terminated(sent.run_id, status, int((ended or time.time()) * 1000))
        sent.status = status


def _rows(trial: Trial) -> Iterator[Row]:
    """A trial's run has the means under the plain names, and each replicate's own points under a prefix."""

    def prefixed(prefix: str, row: Row) -> Row:
        return row._replace(metrics={prefix + name: value for name, value in row.metrics.items()})

    yield from trial.curve
    if all(tests := [replicate.test for replicate in trial.replicates]) and tests[0]:
        yield tests[0]._replace(metrics=mean_metrics([test.metrics for test in tests if test]))
    for replicate in trial.trainings if len(trial.replicates) > 1 else trial.confirmations:
        yield from (prefixed(f"replicate-{replicate.id.replicate}/", row) for row in replicate.all_rows)
    for step, _, params in [(0, None, trial.first_params), *trial.clones] if trial.clones else ():
        numbers = {key: float(value) for key, value in params.items() if isinstance(value, int | float)}
        yield prefixed("params/", Row(step, 0, trial.started or 0, numbers))
    if trial.has_ended and trial.lead.best:
        yield prefixed("best/", Row(trial.lead.best.step, 0, trial.updated or 0, trial.best_metrics))


def _key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a suffix, so that no two become one."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    safe = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    return safe if safe == name and len(name) <= _MAX_KEY else f"{safe[: _MAX_KEY - 7]}-{digest(name)[:6]}"


def _tag_texts(tags: Mapping[str, Any]) -> dict[str, str]:
    return {_key(key): _text(value) for key, value in tags.items() if value is not None}


def _text(value: Any) -> str:
    text = files.without_credentials(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= _MAX_VALUE else "..." + text[3 - _MAX_VALUE :]


def follow(folder: Folder, uri: str) -> int:
    """Mirrors until standard input ends, which it does when the command is killed too."""
    # The mirror of a killed command may still be finishing.
    with FileLock(cache_folder() / folder.manifest["id"] if is_uri(folder.location) else folder / ".mirror.lock"):
        mirror = Mirror(folder, uri)
        is_over = False
        while True:
            began = time.process_time()
            try:
                mirror.sync(writer_is_gone=is_over)
            except Exception as error:
                if is_over:
                    print(f"{type(error).__name__}: {error}"[:500])
                    return 1
            if is_over:
                return 0
            # Following many running trials shouldn't take a core from them.
            rest = max(_SYNC_SECONDS, 3 * (time.process_time() - began) * bool(mirror.has_live_runs))
            is_over = bool(select.select([sys.stdin], [], [], rest)[0])


def main() -> None:
    status = follow(Folder(os.environ["ORCHESTRATION_MIRRORED_FOLDER"]), os.environ["MLFLOW_TRACKING_URI"])
    sys.stdout.flush()
    os._exit(status)  # unloading MLflow's modules would keep the command waiting
