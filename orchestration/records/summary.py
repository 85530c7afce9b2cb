"""The outcome of an experiment: `summary.json`, and what the Python calls return."""

import importlib
import math
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from orchestration.config.experiment import Objective
from orchestration.records import standings
from orchestration.records.damage import describe_loss
from orchestration.records.folder import FORMAT, Folder
from orchestration.records.journal import DamagedJournal
from orchestration.records.ledger import Ledger
from orchestration.records.lock import is_held
from orchestration.records.standings import Estimate

if TYPE_CHECKING:
    import pandas as pd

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
    checkpoint: str | None  # of the best replicate
    replicates: int
    intervals: dict[str, tuple[float, float]]  # 95%, for the metrics that are means over replicates
    ties: list[int] | None  # the trials that can't be told apart from this one
    confirmed: Estimate | None  # on fresh seeds
    schedule: list[dict[str, Any]]  # the settings over time, if the scheduler changed them


class Refit(BaseModel):
    """The winner's settings, trained on training and validation data. It has no validation scores."""

    checkpoint: str
    step: int
    metrics: dict[str, float | None]  # on the test data, if there is any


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
    pareto: list[int]  # trials, with several objectives
    mlflow: MlflowRun
    seconds: float
    budget: float | None = None  # `search.budget`
    spent: float | None = None  # the training so far, in whole runs
    refit: Refit | None = None
    baseline: dict[str, float | None] = Field({})  # the scores of a model that ignores its input

    def leaderboard(self) -> pd.DataFrame:
        """A row for each trial, with its settings and its best metrics. The best trial comes first."""
        return _views().leaderboard(self.folder)

    def curves(self) -> pd.DataFrame:
        """A row for each trial, replicate and step, and a column for each metric."""
        return _views().curves(self.folder)

    def _repr_html_(self) -> str | None:
        return _views().as_html(self, folder) if (folder := Folder(self.folder)).exists() else None


def _views() -> Any:
    """They build on the console's tables, which build on this module."""
    return importlib.import_module("orchestration.reporting.results")


def summarise(folder: Folder, ledger: Ledger) -> Result:
    best = refit = None
    if (trial := ledger.best) and trial.lead.best and not ledger.damage:
        metrics, intervals = standings.winning_metrics(ledger, trial)
        best = Best(
            trial=trial.number,
            params=trial.best_params,
            metrics=finite(metrics),
            step=trial.lead.best.step,
            checkpoint=folder.shown(name) if (name := trial.lead.best.checkpoint) else None,
            replicates=len(trial.replicates),
            intervals=intervals,
            ties=standings.ties(ledger),
            confirmed=standings.confirmed(ledger, trial),
            schedule=standings.schedule(ledger, trial),
        )
        if (run := trial.finished_refit) and run.best:
            tested = finite(run.test.metrics) if run.test else {}
            refit = Refit(checkpoint=folder.shown(run.best.checkpoint), step=run.best.step, metrics=tested)
    counts = ledger.counts()
    return Result(
        name=folder.manifest["name"],
        folder=str(folder),
        state=ledger.state,
        error=ledger.error,
        objective=ledger.objective,
        trials=TrialCounts(**{state: counts[state] for state in TrialCounts.model_fields}),
        best=best,
        pareto=[trial.number for trial in standings.pareto_front(ledger)],
        mlflow=MlflowRun(**folder.read_json(MLFLOW_LINK)),
        seconds=round(ledger.seconds, 3),
        budget=ledger.budget,
        spent=round(ledger.spending.total, 3),
        refit=refit,
        baseline=finite(standings.baseline(ledger)) if best else {},
    )


def finite(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def inspect(folder: Folder) -> Ledger:
    """The folder's state now, for a command that doesn't hold it. A command that has died counts as stopped."""
    is_live = is_held(folder)
    ledger = folder.read_ledger()
    if ledger.state == "running" and not is_live:
        ledger.state = "stopped"
    return ledger


def inspect_for_damage(folder: Folder) -> Ledger:
    """Like `inspect`. A folder that has lost part of its journal, or its winner's checkpoint, has failed."""
    try:
        ledger = inspect(folder)
        ledger.damage = None if ledger.state == "running" else describe_loss(folder, ledger)
    except DamagedJournal as damage:
        (ledger := folder.new_ledger()).damage = str(damage)
    if ledger.damage:
        ledger.state, ledger.error = "failed", ledger.damage
    return ledger
