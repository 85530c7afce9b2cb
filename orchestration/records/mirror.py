"""Copies a folder's history into MLflow. Any of it may be sent twice, and still appears once."""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestration.config import keys, yaml_text
from orchestration.config.sections import on_top_of
from orchestration.config.space import as_settings
from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.messages import Row, mean_metrics
from orchestration.records import standings
from orchestration.records.folder import REPORT, Folder
from orchestration.records.journal import JournalReader
from orchestration.records.mlflow_store import StoredExperiment, StoredRun
from orchestration.records.provenance import CLASS_WEIGHTS, PACKAGES
from orchestration.records.summary import MLFLOW_LINK
from orchestration.records.tables import shown_state
from orchestration.records.trials import Trial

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
    "actors",
    "sources",
    "curriculum",
    "replicates",
)
_TRIAL, _STATE, _ERROR, _FOLDER_ID, _UPLOADED, _ARTIFACTS, _REPORT = (
    f"orchestration.{tag}" for tag in ("trial", "state", "error", "folder_id", "checkpoint", "artifacts", "report")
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
        self.connected = False

    @property
    def has_live_runs(self) -> bool:
        return self.connected and any(run.status == "RUNNING" for run in self.children.values())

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
                self.parent.log(tags={_REPORT: written})
            if is_over and writer_is_gone:
                self._conclude()
            self._set_status(self.parent, self.ledger.state, self._overall_error())
            if writer_is_gone:
                self._link(is_live=False)
        except Exception:
            self.connected = False  # a request may have got through unanswered, so look again
            raise

    def _overall_error(self) -> str | None:
        own = None if self.is_sweep else next((trial.error for trial in self.ledger.trials.values()), None)
        return own or self.ledger.error

    def _connect(self) -> None:
        self.experiment = StoredExperiment(self.uri, self.folder.manifest["name"])
        found = self.experiment.runs_tagged(_FOLDER_ID, self.folder.manifest["id"])
        runs = {run.tags.get(_TRIAL, ""): run for run in found}
        self.parent = runs.get("") or self._create(
            files.name_of(self.folder.location), {}, self.folder.manifest["created"]
        )
        self.children = {int(number): run for number, run in runs.items() if number}
        self.changed = set(self.ledger.trials)  # someone may have deleted a run
        self._link(is_live=True)
        self.parent.log(self._params(self.settings), tags=self._tags())
        for name in filter(self.folder.holds, ("experiment.yaml", PACKAGES)):
            self.parent.log_text(files.read(self.folder / name).decode(), files.name_of(name))
        self.connected = True

    def _link(self, is_live: bool) -> None:
        link = {"uri": files.without_credentials(self.uri), "run_id": self.parent.id, "is_live": is_live}
        self.folder.write_json(MLFLOW_LINK, link)

    def _create(self, name: str, tags: Mapping[str, Any], started: float) -> StoredRun:
        return self.experiment.create_run(name, {**tags, _FOLDER_ID: self.folder.manifest["id"]}, started)

    def _sync_trial(self, trial: Trial) -> None:
        if trial.started is None and not trial.has_ended:
            return
        state = shown_state(trial, self.ledger)
        how = {f"orchestration.{name}": trial.lead.facts.get(name) for name in ("workers", "cohort_width", "stages")}
        if trial.clones:
            how["orchestration.donor"] = trial.clones[-1].donor
            how["orchestration.lineage"] = [clone._asdict() for clone in trial.clones]
        tags = self._tags() | how | {_STATE: state, _ERROR: trial.error}
        if self.is_sweep:
            tags.pop("mlflow.runName", None)  # it names the parent, and MLflow refuses a child with two names
        if self.is_sweep and trial.number not in self.children:
            family = {_TRIAL: trial.number, "mlflow.parentRunId": self.parent.id}
            started = trial.started or time.time()
            self.children[trial.number] = self._create(f"trial-{trial.number:04d}", tags | family, started)
        run = self.children.get(trial.number, self.parent)
        params: dict[str, Any] = {
            name: trial.lead.facts[name] for name in ("parameter_count", "total_steps") if name in trial.lead.facts
        }
        if self.is_sweep and "trainable" not in run.params:
            chosen = on_top_of(self.settings, as_settings(self.space, trial.first_params))
            settings = keys.with_values(self.settings | {"search": None}, chosen)
            run.log_text(yaml_text.dump(settings), "experiment.yaml")
            params |= self._params(settings)
        run.log(params, list(_rows(trial)), tags)
        self._send_artifacts(run, trial)
        if self.is_sweep:
            self._set_status(run, state, trial.error, trial.updated)

    def _conclude(self) -> None:
        """Uploads the best checkpoints only now, since until now they could still lose their place."""
        self._send_file(self.parent, CLASS_WEIGHTS, CLASS_WEIGHTS)
        ranked = self.ledger.ranked(self.settings["checkpoint"]["keep"]) if self.ledger.state != "stopped" else []
        for trial in ranked if self.is_sweep else ():
            self._upload(self.children[trial.number], trial)
        for best in ranked[:1]:
            if self.is_sweep:
                self._announce(best)
            self._upload(self.parent, best)

    def _announce(self, best: Trial) -> None:
        """MLflow shows each metric at its highest step, so a new winner needs a higher one, even with no new trials."""
        assert best.lead.best
        is_new = self.parent.tags.get(_UPLOADED) != best.lead.best.checkpoint
        step = max(len(self.ledger.trials), max(self.parent.last_steps.values(), default=0) + is_new)
        tags = {"best.trial": best.number} | {f"best.{key}": value for key, value in best.best_params.items()}
        metrics = standings.winning_metrics(self.ledger, best)[0]
        self.parent.log(rows=[Row(step, 0, best.updated or 0, metrics)], tags=tags)

    def _upload(self, run: StoredRun, trial: Trial) -> None:
        assert trial.lead.best
        if run.tags.get(_UPLOADED) != (checkpoint := trial.lead.best.checkpoint):
            self._send_file(run, checkpoint, "checkpoints/best.pt")
            for name in self.ledger.files_of(checkpoint)[1:]:
                self._send_file(run, name, f"checkpoints/{os.path.basename(name)}")
            run.log(tags={_UPLOADED: checkpoint})

    def _send_artifacts(self, run: StoredRun, trial: Trial) -> None:
        """The tag counts what has been sent of each replicate's list, which only grows."""
        counts = json.loads(run.tags.get(_ARTIFACTS, "[]"))
        for replicate, count in itertools.zip_longest(trial.trainings, counts, fillvalue=0):
            assert not isinstance(replicate, int)
            for name in dict.fromkeys(replicate.artifacts[count:]):
                self._send_file(run, name, name.split("/", 2)[2])
        if any(counts := [len(replicate.artifacts) for replicate in trial.trainings]):
            run.log(tags={_ARTIFACTS: counts})

    def _send_file(self, run: StoredRun, name: str, artifact: str) -> None:
        if not self.folder.holds(name):
            return
        location = self.folder / name
        with tempfile.TemporaryDirectory() as scratch:
            named = Path(scratch, os.path.basename(artifact))
            if is_uri(location):
                named.write_bytes(files.read(location))
            else:
                named.symlink_to(location)
            run.log_file(named, os.path.dirname(artifact))

    def _params(self, settings: dict[str, Any]) -> dict[str, Any]:
        flat = keys.flatten({name: settings.get(name) for name in (*_RESULT_SECTIONS, "search")})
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

    def _set_status(self, run: StoredRun, state: str, error: str | None, ended: float | None = None) -> None:
        status = _STATUS.get(state, "RUNNING")
        if _ERROR in run.tags and not error:
            run.remove_tag(_ERROR)
        if status != run.status:
            run.log(tags={_STATE: state, _ERROR: error})
            run.set_status(status, ended)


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
