"""`orchestrate check --all`: tries every feature on a few steps of one experiment, and compares the results."""

import contextlib
import io
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from rich.filesize import decimal

from orchestration import api
from orchestration.config.document import Overrides
from orchestration.config.validation import locations
from orchestration.data.samples import content_digest
from orchestration.errors import InputError, describe
from orchestration.planning.dry_run import depends_on_workers
from orchestration.planning.outline import read_outline
from orchestration.planning.plan import Plan, make_plan
from orchestration.records.folder import Folder
from orchestration.records.summary import Result
from orchestration.records.trials import RunRecord
from orchestration.reporting.page import report
from orchestration.serving.evaluating import evaluate
from orchestration.serving.exporting import export
from orchestration.serving.predicting import predict
from orchestration.training.checkpointing import checkpoints

STEPS, VALIDATE_EVERY = 6, 2
_TOLERANCE = 1e-3  # for sums that are taken in another order
_BRIEF = {
    "trainer.epochs": None,
    "trainer.steps": STEPS,
    "trainer.validate_every": f"{VALIDATE_EVERY} steps",
    "trainer.val_batches": 2,
    "trainer.patience": None,
    "trainer.resume_from": None,
    "replicates": None,
    "search": None,
    "refit": False,
    "callbacks": None,
    "resources.workers": 1,
    "mlflow.enabled": False,
}


class Cell(NamedTuple):
    feature: str
    outcome: Literal["works", "refused", "not tried", "failed"]
    detail: str


class Broken(Exception):
    pass


class NotTried(Exception):
    pass


def check_all(
    experiment: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    data: str | os.PathLike[str] | None = None,
    address: str | None = None,
) -> Iterator[Cell]:
    """One cell after another. `data` is for `predict`; by default, the first path in the `data` section."""
    with tempfile.TemporaryDirectory(prefix="orchestration-check-") as scratch:
        for feature, attempt in _Attempts(experiment, overrides, scratch, data, address).attempts().items():
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    cell = Cell(feature, "works", attempt())
            except InputError as error:
                cell = Cell(feature, "refused", str(error))
            except NotTried as why:
                cell = Cell(feature, "not tried", str(why))
            except Exception as error:
                cell = Cell(feature, "failed", str(error) if isinstance(error, Broken) else describe(error))
            yield cell
            if feature == "--local" and cell.outcome != "works":  # the rest is compared with it
                return


class _Attempts:
    def __init__(self, experiment: Any, overrides: Overrides, scratch: str, data: Any, address: str | None) -> None:
        self.experiment, self.scratch, self.address = os.fspath(experiment), scratch, address
        self.given = _as_arguments(overrides) if isinstance(overrides, dict) else list(overrides)
        plan = make_plan(*read_outline(experiment, self._overrides("plan"), searching=False))
        if not isinstance(plan, Plan):
            raise InputError("check --all tries the features of our loop, and so needs a Trainable.")
        self.plan, self.settings = plan, plan.experiment
        self.data = data or next((path for _, path in locations(plan.experiment.data)), None)

    def attempts(self) -> dict[str, Callable[[], str]]:
        return {
            "--local": self.local,
            "two workers": self.two_workers,
            "sweep with ASHA": self.sweep,
            "replicates": self.replicates,
            "kill and resume": self.kill_and_resume,
            "report": self.report,
            "evaluate": self.evaluate,
            "predict": self.predict,
            **{f"export {name}": partial(self.export, name) for name in ("safetensors", "mlflow", "onnx")},
            "refit": self.refit,
        }

    def local(self) -> str:
        self.result = _finished(api.run(self.experiment, self._overrides("local"), local=True))
        self.reference = _training(self.result)
        return f"{self.reference.step} steps"

    def two_workers(self) -> str:
        gpus = 0.5 if torch.cuda.is_available() else "auto"
        changes = {"resources.workers": 2, "resources.cpus": 0.5, "resources.gpus": gpus}
        result = _finished(api.run(self.experiment, self._overrides("workers", changes), address=self.address))
        if why := depends_on_workers(self.settings, self.plan.workload):
            return f"not compared with one worker, since {why}"
        self._require_close(_training(result), "one worker")
        return "equals one worker"

    def sweep(self) -> str:
        rate = self.settings.optimizer.arguments.get("lr", 1e-3)
        scheduler = {"name": "asha", "grace_period": 1, "reduction_factor": 2}
        search = {"space": {"optimizer.lr": [rate / 10**power for power in range(4)]}, "scheduler": scheduler}
        result = _finished(api.sweep(self.experiment, self._overrides("sweep", {"search": search}), local=True))
        self._require_close(_training(result), "its own run")
        return f"{result.trials.pruned} of 4 pruned; the first trial equals its own run"

    def replicates(self) -> str:
        result = _finished(api.run(self.experiment, self._overrides("seeds", {"replicates.seeds": 2}), local=True))
        first, second = Folder(result.folder).read_ledger().trials[0].replicates
        self._require_close(first, "a run of one seed")
        if _scores(first) == _scores(second):
            raise Broken("Two seeds give the same numbers. Does the trainable seed the global generators itself?")
        return "the first of two seeds equals a run of one"

    def kill_and_resume(self) -> str:
        overrides = self._overrides("killed")
        program = [sys.executable, "-m", "orchestration.cli.kill_midway", "run", self.experiment, *overrides, "--local"]
        killed = subprocess.run(program, capture_output=True, text=True, errors="replace")
        if killed.returncode != -signal.SIGKILL:
            raise Broken(f"The run ended before it could be killed: {killed.stdout}{killed.stderr}")
        result = _finished(api.run(self.experiment, overrides, local=True))
        if torch.cuda.is_available() and not self.settings.trainer.deterministic:
            self._require_close(_training(result), "an unbroken run")
            return "equals an unbroken run, within rounding"
        if _weights(result) != _weights(self.result) or _scores(_training(result)) != _scores(self.reference):
            raise Broken("It differs from an unbroken run. `orchestrate check --resume` looks for the cause.")
        return "bit-identical to an unbroken run"

    def report(self) -> str:
        return decimal(os.path.getsize(report(self.result.folder, f"{self.scratch}/report.html")))

    def evaluate(self) -> str:
        found = evaluate(self.result.folder)
        _require_same(found.metrics, found.recorded, "what was recorded")
        return "equals what was recorded"

    def predict(self) -> str:
        if not self.data:
            raise NotTried("give it something to predict, with --data")
        return f"{predict(self.result.folder, self.data, f'{self.scratch}/predicted.parquet', address='local'):,} rows"

    def export(self, format: str) -> str:
        path = Path(export(self.result.folder, format=format).path)
        return decimal(sum(file.stat().st_size for file in [path, *path.rglob("*")]))

    def refit(self) -> str:
        result = _finished(api.run(self.experiment, self._overrides("local", {"refit": True}), local=True))
        assert result.refit
        return f"{result.refit.step} steps"

    def _overrides(self, storage: str, changes: dict[str, Any] | None = None) -> list[str]:
        return self.given + _as_arguments(_BRIEF | (changes or {}) | {"storage": f"{self.scratch}/{storage}"})

    def _require_close(self, training: RunRecord, other: str) -> None:
        """By losses, since rounding can tip a count."""
        losses = {key: value for key, value in _scores(training).items() if key.split()[0].endswith("/loss")}
        _require_same(losses, _scores(self.reference), other)


def _as_arguments(overrides: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, default=os.fspath)}" for key, value in overrides.items()]


def _finished(result: Result) -> Result:
    errors = [trial.error for trial in Folder(result.folder).read_ledger().trials.values()]
    if result.state != "finished" or any(errors):
        raise Broken(next(filter(None, [*errors, result.error]), f"It has {result.state}."))
    return result


def _training(result: Result) -> RunRecord:
    return Folder(result.folder).read_ledger().trials[0].replicates[0]


def _scores(training: RunRecord) -> dict[str, float]:
    named = ((name, row.step, value) for row in training.rows for name, value in row.metrics.items())
    return {
        f"{name} at step {step}": value for name, step, value in named if not name.endswith(("_per_second", "/latency"))
    }


def _weights(result: Result) -> str:
    state = checkpoints.load_ours(Folder(result.folder) / str(_training(result).last_checkpoint))
    return content_digest([state["model"], state["optimizers"], state["extra"]])


def _require_same(found: dict[str, Any], expected: dict[str, Any], other: str) -> None:
    for name, value in found.items():
        wanted = expected.get(name, math.nan)
        if value != wanted and not math.isclose(value or 0, wanted or 0, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10):
            raise Broken(f"{name} is {value}, against {wanted} for {other}.")
