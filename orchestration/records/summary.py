"""The outcome of an experiment: `summary.json`, and what the Python calls return."""

import math
from typing import Any, Literal

from pydantic import BaseModel

from orchestration.config.experiment import Objective
from orchestration.records.folder import FORMAT, Folder
from orchestration.records.ledger import Ledger
from orchestration.records.lock import is_held

MLFLOW_LINK = "mlflow.json"


class TrialCounts(BaseModel):
    finished: int
    pruned: int
    failed: int


class Best(BaseModel):
    trial: int
    params: dict[str, Any]
    metrics: dict[str, float | None]  # those of `checkpoint`; None where one isn't finite
    step: int
    checkpoint: str


class MlflowRun(BaseModel):
    uri: str | None = None
    run_id: str | None = None


class Result(BaseModel):
    format: int = FORMAT
    name: str
    folder: str
    state: Literal["running", "finished", "stopped", "failed"]
    error: str | None
    objective: Objective
    trials: TrialCounts
    best: Best | None
    mlflow: MlflowRun
    seconds: float


def summarise(folder: Folder, ledger: Ledger) -> Result:
    best = None
    if (trial := ledger.best) and trial.best:
        best = Best(
            trial=trial.number,
            params=trial.params,
            metrics={name: value if math.isfinite(value) else None for name, value in trial.best_metrics.items()},
            step=trial.best.step,
            checkpoint=f"{folder}/{trial.best.checkpoint}",
        )
    counts = ledger.counts()
    return Result(
        name=folder.manifest["name"],
        folder=str(folder),
        state=ledger.state,
        error=ledger.error,
        objective=ledger.objective,
        trials=TrialCounts(**{state: counts[state] for state in TrialCounts.model_fields}),
        best=best,
        mlflow=MlflowRun(**folder.read_json(MLFLOW_LINK)),
        seconds=round(ledger.seconds, 3),
    )


def inspect(folder: Folder) -> Ledger:
    """The folder's state now, as an onlooker sees it: a command that died has stopped."""
    is_live = is_held(folder)
    ledger = folder.read_ledger()
    if ledger.state == "running" and not is_live:
        ledger.state = "stopped"
    return ledger
