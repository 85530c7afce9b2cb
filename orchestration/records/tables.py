"""`trials.parquet` and `metrics.parquet`."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orchestration.records.ledger import Ledger, Trial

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
    return trial.state if trial.state != "running" or ledger.state == "running" else "stopped"


def trials_table(ledger: Ledger, kept: set[str]) -> pa.Table:
    def if_kept(checkpoint: str | None) -> str | None:
        return checkpoint if checkpoint in kept else None

    trials = [ledger.trials[number] for number in sorted(ledger.trials)]
    sections: list[list[dict[str, Any]]] = [
        [{"trial": trial.number, "state": shown_state(trial, ledger)} for trial in trials],
        [trial.params for trial in trials],
        [trial.best_metrics for trial in trials],
        [
            {
                "best_step": trial.best and trial.best.step,
                "steps": trial.step,
                "seconds": trial.started and trial.updated and trial.updated - trial.started,
                **trial.facts,
                "best_checkpoint": if_kept(trial.best.checkpoint if trial.best else None),
                "last_checkpoint": if_kept(trial.last_checkpoint),
                "error": trial.error,
            }
            for trial in trials
        ],
    ]
    columns = {"trial": pa.array([], pa.int64()), "state": pa.array([], pa.string())}
    for rows in sections:
        for name in dict.fromkeys(name for row in rows for name in row):
            columns[name] = _column([row.get(name) for row in rows])
    return pa.table(columns)


def metrics_table(ledger: Ledger) -> pa.Table:
    points = [
        (number, 0, row.step, row.epoch, row.time, name, value)
        for number, trial in sorted(ledger.trials.items())
        for row in (*trial.rows, *([trial.test] if trial.test else []))
        for name, value in row.metrics.items()
    ]
    return pa.table(list(zip(*points, strict=True)), schema=_METRICS) if points else _METRICS.empty_table()


def as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pa.parquet.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def _column(values: list[Any]) -> pa.Array:
    """Values of mixed kinds, and whole sections, are stored as JSON text."""
    try:
        if not any(isinstance(value, dict) for value in values):
            return pa.array(values)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([json.dumps(value) for value in values])
