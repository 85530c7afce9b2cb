"""Results as text."""

import json
import shlex
import sys
import time
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestration.records.ledger import Ledger
from orchestration.records.summary import Result
from orchestration.records.tables import shown_state


def value(item: Any) -> str:
    return f"{item:.4g}" if isinstance(item, float) else item if isinstance(item, str) else json.dumps(item)


def pairs(items: dict[str, Any]) -> str:
    return "  ".join(f"{name}={value(item)}" for name, item in items.items())


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def table(headings: list[str], rows: list[list[Any]]) -> Table:
    """Cells are shown as they are: brackets in a user's value aren't markup."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(heading), overflow="fold")
    for row in rows:
        grid.add_row(*(Text("" if cell is None else value(cell)) for cell in row))
    return grid


def show(grid: Table) -> None:
    """A log has no width to fit."""
    Console(width=None if sys.stdout.isatty() else 10_000).print(grid)


def leaderboard(ledger: Ledger, most: int) -> Table:
    trials, metric = ledger.ranked(most), ledger.objective.metric
    searched = list(dict.fromkeys(key for trial in trials for key in trial.params))
    rows = [
        [
            trial.number,
            shown_state(trial, ledger),
            trial.best_metrics[metric],
            trial.step,
            *map(trial.params.get, searched),
        ]
        for trial in trials
    ]
    return table(["trial", "state", metric, "steps", *searched], rows)


def tally(ledger: Ledger) -> str:
    counts = ledger.counts()
    unfinished = counts["running"] + counts["waiting"] * (ledger.state != "running")
    parts = [f"{counts[state]} {state}" for state in ("finished", "pruned", "failed") if counts[state]]
    parts += [f"{unfinished} {'running' if ledger.state == 'running' else 'unfinished'}"] * bool(unfinished)
    return ", ".join(parts) or "no trials yet"


def conclusion(result: Result, ledger: Ledger) -> str:
    lines = [f"{result.name}: {result.state}, {clock(result.seconds)} of training. Trials: {tally(ledger)}."]
    if result.error:
        lines.append(result.error)
    if result.state == "stopped":
        lines.append("The same command carries on from here.")
    if best := result.best:
        lines.append(f"Best:       trial {best.trial} at step {best.step}: {pairs(best.metrics)}")
        settings = " ".join(f"{key}={_typed(item)}" for key, item in best.params.items())
        lines += [f"Settings:   {settings}"] * bool(settings)
        lines.append(f"Checkpoint: {best.checkpoint}")
    lines.append(f"Folder:     {result.folder}")
    if result.mlflow.run_id:
        lines.append(f"MLflow:     {result.mlflow.uri}, run {result.mlflow.run_id}")
    return "\n".join(lines)


def listing(experiments: list[tuple[Result, Ledger, int]]) -> Table:
    rows = []
    for result, ledger, last_used in experiments:
        metric = result.objective.metric
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used / 1e9))
        score = result.best and pairs({metric: result.best.metrics[metric]})
        rows.append(["/".join(result.folder.split("/")[-2:]), result.state, tally(ledger), score, when])
    return table(["folder", "state", "trials", "best", "last used"], rows)


def _typed(item: Any) -> str:
    """In full, and ready to paste as an override."""
    return shlex.quote(item if isinstance(item, str) else json.dumps(item))
