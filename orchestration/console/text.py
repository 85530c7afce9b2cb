"""Results as text."""

import html
import json
import math
import shlex
import sys
import time
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestration.config.space import VARIANT, Space, as_settings
from orchestration.console.terminal import printable
from orchestration.records import standings
from orchestration.records.ledger import Ledger
from orchestration.records.summary import Result
from orchestration.records.tables import shown_state

_MOST_NAMED = 10


def value(item: Any) -> str:
    return f"{item:.4g}" if isinstance(item, float) else item if isinstance(item, str) else json.dumps(item)


def pairs(items: dict[str, Any]) -> str:
    return "  ".join(f"{name}={value(item)}" for name, item in items.items())


def overall(metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics without those of single tasks or classes, if there are too many for a line."""
    return metrics if len(metrics) <= 24 else {name: item for name, item in metrics.items() if name.count("/") < 2}


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def table(headings: list[str], rows: list[list[Any]]) -> Table:
    """Cells are shown as they are: brackets in a user's value aren't markup."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text("" if cell is None else printable(value(cell))) for cell in row))
    return grid


def as_html(headings: list[str], rows: list[list[Any]]) -> str:
    def line(tag: str, cells: list[Any]) -> str:
        return "".join(f"<{tag}>{'' if cell is None else html.escape(value(cell))}</{tag}>" for cell in cells)

    return f"<table><tr>{line('th', headings)}</tr>{''.join(f'<tr>{line("td", row)}</tr>' for row in rows)}</table>"


def show(grid: Table) -> None:
    """Prints a table. In a log it takes whatever width it needs."""
    Console(width=None if sys.stdout.isatty() else 10_000, force_jupyter=False).print(grid)


def with_interval(mean: Any, interval: tuple[float, float] | None) -> str:
    if interval and not math.isclose(mean - interval[0], interval[1] - mean, rel_tol=1e-3, abs_tol=1e-9):
        return f"{value(mean)} ({interval[0]:.4g} to {interval[1]:.4g})"  # cut at one of the metric's bounds
    return value(mean) + (f" ± {(interval[1] - interval[0]) / 2:.2g}" if interval else "")


def leaderboard(ledger: Ledger, most: int) -> Table:
    return table(*board(ledger, most))


def board(ledger: Ledger, most: int) -> tuple[list[str], list[list[Any]]]:
    """The best trials, and any others that are on the Pareto front."""
    against, front = standings.against_winner(ledger), {trial.number: trial for trial in standings.pareto_front(ledger)}
    rows: list[dict[str, Any]] = []
    for trial in ({trial.number: trial for trial in ledger.ranked(most)} | front).values():
        score, scores = standings.estimate(ledger, trial.replicates), trial.lead.facts | trial.best_metrics
        row = {"trial": trial.number, "state": shown_state(trial, ledger)}
        row |= {goal.metric: scores.get(goal.metric) for goal in ledger.objective.goals}
        row |= {"by hand": trial.by_hand} if trial.by_hand else {}
        if score.interval:
            row["95% interval"] = "{:.4g} to {:.4g}".format(*score.interval)
            row["n"] = score.replicates
            row["against the best"] = against.get(trial.number, "")
        if confirmed := standings.confirmed(ledger, trial):
            row["on fresh seeds"] = with_interval(confirmed.mean, confirmed.interval)
        row |= {"Pareto": ("yes" if trial.number in front else "")} if front else {}
        rows.append(row | {"steps": trial.step} | trial.best_params)
    headings = list(dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row))
    return headings, [list(map(row.get, headings)) for row in rows]


def tally(ledger: Ledger) -> str:
    counts = ledger.counts()
    unfinished = counts["running"] + counts["waiting"] * (ledger.state != "running")
    parts = [f"{counts[state]} {state}" for state in ("finished", "pruned", "failed") if counts[state]]
    parts += [f"{counts['paused']} paused"] if counts["paused"] else []
    parts += [f"{unfinished} {'running' if ledger.state == 'running' else 'unfinished'}"] if unfinished else []
    return ", ".join(parts) or "no trials yet"


def spent(ledger: Ledger) -> str:
    return f"{ledger.spending.total:.1f} of {ledger.budget:g} whole runs spent"


def best_by_spending(ledger: Ledger) -> str:
    """The best score after an eighth, a quarter, half and all of what has been spent."""
    improvements, in_runs, marks = ledger.improvements, ledger.spending.in_runs, []
    for runs in (ledger.spending.total / parts for parts in (8, 4, 2, 1)):
        if costs := [gain.cost for gain in improvements if in_runs(gain.spent) <= runs + 1e-6]:
            marks.append(f"{value(ledger.objective.cost(costs[-1]))} after {runs:.1f}")
    return ", ".join(marks)


def tie(ledger: Ledger, ties: list[int]) -> str:
    def named(numbers: list[int]) -> str:
        names = list(map(str, numbers[:_MOST_NAMED]))
        if len(numbers) > _MOST_NAMED:
            names.append(f"{len(numbers) - _MOST_NAMED} more")
        *others, last = names
        return f"Trials {', '.join(others)} and {last}" if others else f"Trial {last}"

    assert ledger.best
    sentences = []
    if equals := [trial.number for trial in standings.equals(ledger)]:
        sentences.append(f"{named([ledger.best.number, *equals])} tie, with exactly the best score.")
    if near := ties[len(equals) :]:
        sentences.append(f"{named(near)} can't be told apart from the winner. More replicates would help.")
    return " ".join(sentences)


def conclusion(result: Result, ledger: Ledger, space: Space) -> str:
    lines = [f"{result.name}: {result.state}, {clock(result.seconds)} of training. Trials: {tally(ledger)}."]
    if result.error:
        lines.append(result.error)
    if result.state == "stopped":
        lines.append("The same command carries on from here.")
    if ledger.budget:
        course = best_by_spending(ledger)
        lines.append(f"Budget:     {spent(ledger)}" + (f"; best {result.objective.metric} {course}" if course else ""))
    if best := result.best:
        how = (
            f"at step {best.step}" if best.replicates == 1 else f"over {best.replicates} replicates, with 95% intervals"
        )
        shown = {name: with_interval(mean, best.intervals.get(name)) for name, mean in overall(best.metrics).items()}
        lines.append(f"Best:       trial {best.trial} {how}: {pairs(shown)}")
        if result.baseline:
            lines.append(f"Baseline:   a constant guess: {pairs(overall(result.baseline))}")
        if best.ties:
            lines.append(f"Tied:       {tie(ledger, best.ties)}")
        if fresh := best.confirmed:
            score = with_interval(fresh.mean, fresh.interval)
            lines.append(f"Confirmed:  {result.objective.metric}={score} over {fresh.replicates} fresh trainings")
        for stage in best.schedule:
            lines.append(f"From step {stage['from_step']}, as trial {stage['trial']}: {pairs(stage['params'])}")
        if VARIANT in best.params:
            lines.append(f"Variant:    {best.params[VARIANT]}")
        if not best.schedule and (settings := as_settings(space, best.params)):
            lines.append(f"Settings:   {as_overrides(settings)}")
        if (added := ledger.trials[best.trial].added) and added.donor is not None:
            lines.append(f"Start:      the best weights of trial {added.donor}")
        if best.checkpoint:
            lines.append(f"Checkpoint: {best.checkpoint}")
    if refit := result.refit:
        scores = f": {pairs(overall(refit.metrics))}" if refit.metrics else ""
        lines.append(f"Refit:      {refit.step} steps on the training and validation data{scores}")
        lines.append(f"            {refit.checkpoint}")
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


def as_overrides(params: dict[str, Any]) -> str:
    """In full, and ready to paste into a shell."""
    return " ".join(shlex.quote(f"{key}={_as_yaml(item)}") for key, item in params.items())


def _as_yaml(item: Any) -> str:
    is_a_word = isinstance(item, str) and item.isalpha() and item.lower() not in ("true", "false", "null")
    return item if is_a_word else json.dumps(item)
