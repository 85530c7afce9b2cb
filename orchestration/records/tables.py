"""`trials.parquet` and `metrics.parquet`."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orchestration.records import standings
from orchestration.records.ledger import Ledger
from orchestration.records.trials import Trial, mean_metrics

_OUR_COLUMNS = {"trial", "state", "steps", "best_step", "seconds", "error", "host", "low", "high", "replicates"}
_METRICS = pa.schema(
    {
        "trial": pa.int64(),
        "replicate": pa.int64(),
        "step": pa.int64(),
        "epoch": pa.int64(),
        "time": pa.float64(),
        "metric": pa.string(),
        "value": pa.float64(),
    }
)


def shown_state(trial: Trial, ledger: Ledger) -> str:
    return trial.state if trial.state not in ("running", "paused") or ledger.state == "running" else "stopped"


def trials_table(ledger: Ledger, kept: set[str] | None) -> pa.Table:
    """`kept` has the checkpoints that still exist. Without it, their columns are left out."""

    def if_kept(checkpoint: str | None) -> str | None:
        return checkpoint if checkpoint in (kept or ()) else None

    trials = [ledger.trials[number] for number in sorted(ledger.trials)]
    sections: list[list[dict[str, Any]]] = [
        [{"trial": trial.number, "state": shown_state(trial, ledger)} for trial in trials],
        [trial.best_params for trial in trials],
        [_apart_from_ours(trial.best_metrics | _test_metrics(trial), trial.best_params) for trial in trials],
        _conclusions(ledger, trials),
        [
            {
                "best_step": trial.lead.best and trial.lead.best.step,
                "steps": trial.step,
                "seconds": trial.started and trial.updated and trial.updated - trial.started,
                **{name: fact for name, fact in trial.lead.facts.items() if name not in ("process", "stages", "turns")},
                "best_checkpoint": if_kept(trial.lead.best.checkpoint if trial.lead.best else None),
                "last_checkpoint": if_kept(trial.lead.last_checkpoint),
                "error": trial.error,
            }
            for trial in trials
        ],
    ]
    columns = {"trial": pa.array([], pa.int64()), "state": pa.array([], pa.string())}
    for rows in sections:
        for name in dict.fromkeys(name for row in rows for name in row):
            columns[name] = _column([row.get(name) for row in rows])
    return pa.table(
        {name: column for name, column in columns.items() if kept is not None or not name.endswith("_checkpoint")}
    )


def _apart_from_ours(metrics: dict[str, float], params: dict[str, Any]) -> dict[str, float]:
    """A script may report a metric under the name of one of the table's own columns."""
    return {f"reported_{name}" if name in _OUR_COLUMNS or name in params else name: metrics[name] for name in metrics}


def _test_metrics(trial: Trial) -> dict[str, float]:
    return mean_metrics([one.test.metrics if one.test and one.is_tested else {} for one in trial.replicates])


def _conclusions(ledger: Ledger, trials: list[Trial]) -> list[dict[str, Any]]:
    """Columns that only some kinds of sweep have."""
    ties, best = standings.ties(ledger), ledger.best
    tied = {*(ties or ()), best and best.number}
    front = {trial.number for trial in standings.pareto_front(ledger)}
    rows: list[dict[str, Any]] = [{} for _ in trials]
    for trial, row in zip(trials, rows, strict=True):
        if ledger.design.count > 1 and trial.cost is not None:
            low, high = standings.estimate(ledger, trial.replicates).interval or (None, None)
            row |= {"replicates": len(trial.replicates), "low": low, "high": high}
        if ties is not None and trial.cost is not None:
            row["ties_best"] = trial.number in tied
        if confirmed := standings.confirmed(ledger, trial):
            low, high = confirmed.interval or (None, None)
            row |= {"confirmed": confirmed.mean, "confirmed_low": low, "confirmed_high": high}
        row |= {"pareto": trial.number in front} if front else {}
        row |= {"lineage": json.dumps([clone._asdict() for clone in trial.clones])} if trial.clones else {}
        row |= {"shared_steps": trial.lead.shared_steps} if trial.lead.shared_steps else {}
        row |= {"by_hand": trial.by_hand} if trial.by_hand else {}
        row |= {"imported_from": trial.origin} if trial.origin else {}
    return rows


def metrics_table(ledger: Ledger) -> pa.Table:
    points = [
        (*replicate.id, row.step, row.epoch, row.time, name, value)
        for number in sorted(ledger.trials)
        for replicate in ledger.trials[number].runs
        for row in replicate.all_rows
        for name, value in row.metrics.items()
    ]
    return pa.table(list(zip(*points, strict=True)), schema=_METRICS) if points else _METRICS.empty_table()


def _column(values: list[Any]) -> pa.Array:
    """Values of mixed kinds, and whole sections, are stored as JSON text."""
    try:
        if not _has_sections(values) and not {bool, float} <= set(map(type, values)):  # Arrow would make True 1.0
            return pa.array(values)
    except pa.ArrowException, OverflowError:
        pass
    return pa.array([json.dumps(value) for value in values])


def _has_sections(value: Any) -> bool:
    return any(map(_has_sections, value)) if isinstance(value, list) else isinstance(value, dict)
