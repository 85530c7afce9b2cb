"""`orchestrate report`: one HTML file that needs no network."""

import base64
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2
import pydantic_core

from orchestration.config import yaml_text
from orchestration.config.document import absolute
from orchestration.config.search_checks import ways_to_add_seeds
from orchestration.config.space import Space, as_settings
from orchestration.console import terminal, text
from orchestration.console.status import time_left
from orchestration.data import files
from orchestration.errors import InputError, cause_of
from orchestration.figures import FIGURES, FIGURES_FILE, Figure, Heatmap, Picture
from orchestration.records import standings
from orchestration.records.damage import describe_loss
from orchestration.records.folder import REPORT, Folder, find_folder, storage_root
from orchestration.records.ledger import Ledger
from orchestration.records.lock import is_held
from orchestration.records.summary import Result, inspect, summarise
from orchestration.records.tracking import catch_up
from orchestration.records.trials import Trial
from orchestration.reporting import charts, findings

_BOARD_ROWS, _MOST_ERRORS, _MOST_CURVES = 15, 30, 6
_RELOAD_SECONDS = 10
_MOST_TIME_ON_WRITING = 0.2


def report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    storage: str | None = None,
    warn: Callable[[str], None] = terminal.warn,
) -> str:
    """Writes `report.html` into the folder, and from there to MLflow; or writes only to `out`. Returns where."""
    found = find_folder(os.fspath(folder), storage_root(storage))
    written = _write(found, out)
    if not out:
        catch_up(found, warn)
    return written


def watch_report(folder: str, out: str | None, storage: str | None) -> Iterator[str]:
    """Writes the report again and again, until the experiment's command has ended. The page reloads itself."""
    found = find_folder(folder, storage_root(storage))
    while is_held(found):
        began = time.monotonic()
        yield _write(found, out, reloads=True)
        time.sleep(max(_RELOAD_SECONDS / 2, (time.monotonic() - began) / _MOST_TIME_ON_WRITING))


def _write(folder: Folder, out: str | os.PathLike[str] | None, reloads: bool = False) -> str:
    target = absolute(os.fspath(out)) if out else folder / REPORT
    if out and files.exists(target) and not _is_a_report(target):
        raise InputError(f"{files.without_credentials(target)} exists, and isn't a report. Choose another --out.")
    page = render(folder, reloads)
    with files.storage_errors():
        files.write(target, page.encode(), durable=False)
    return files.without_credentials(target)


def _is_a_report(location: str) -> bool:
    if not files.info(location).is_file:
        return False
    with files.open_file(location) as file:
        return b'<meta name="generator" content="orchestration">' in file.read(1000)


def render(folder: Folder, reloads: bool = False) -> str:
    ledger, settings = inspect(folder), folder.read_settings()
    result, ranked = summarise(folder, ledger), ledger.ranked()
    loss = None if ledger.state == "running" else describe_loss(folder, ledger)
    space = folder.read_space()
    figures = _figures(folder, ledger)
    sections: dict[str, Sequence[charts.Chart | None]] = {
        "Leaders": _comparisons(ledger, ranked) if space and ranked else [],
        "Learning curves": [
            charts.by_source(ranked[0], ledger.objective.metric) if ranked else None,
            *_curves(ledger, ranked, bool(space)),
        ],
        "Continual learning": charts.continual(ranked[0], ledger.objective) if ranked else [],
        "Settings": _about_settings(ledger, space, ranked) if space and len(ranked) > 1 else [],
        "The winning model": [charts.heatmap(figure) for figure in figures if isinstance(figure, Heatmap)],
        "Use of the cluster": [charts.workers(ledger)],
    }
    drawn = {heading: [chart for chart in section_charts if chart] for heading, section_charts in sections.items()}
    plots = [
        {"data": chart.data, "layout": chart.layout} for section_charts in drawn.values() for chart in section_charts
    ]
    headings, rows = text.board(ledger, _BOARD_ROWS)

    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        .from_string(template)
        .render(
            result=result,
            text=text,
            reload_seconds=_RELOAD_SECONDS if reloads else None,
            time_left=time_left(folder, ledger) if ledger.state == "running" else None,
            tally=text.tally(ledger),
            spent=ledger.budget and text.spent(ledger),
            written=time.strftime("%Y-%m-%d %H:%M %Z"),
            is_sweep=bool(space),
            warnings=[
                *filter(None, [loss]),
                *folder.manifest.get("warnings", ()),
                *_warnings(result, ledger, space, settings),
            ],
            command=_command(folder, result, ledger),
            headings=headings,
            rows=rows,
            ranked=len(ranked),
            stages=ranked[0].lead.facts.get("stages", []) if ranked else [],
            sections=drawn,
            pictures=[(one.title, base64.b64encode(one.png).decode()) for one in figures if isinstance(one, Picture)],
            failures=_failures(ledger),
            settings=yaml_text.dump(settings),
            manifest=folder.manifest,
            plots=pydantic_core.to_json(plots, inf_nan_mode="null").decode().replace("<", "\\u003c"),
            plotly=(resources.files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8"),
        )
    )


def _comparisons(ledger: Ledger, ranked: list[Trial]) -> list[charts.Chart]:
    fronts = [charts.pareto(ledger, ranked, goal) for goal in range(1, len(ledger.objective.goals))]
    found = [*([charts.intervals(ledger, ranked)] if ledger.design.count > 1 else []), *fronts, charts.progress(ledger)]
    found += [charts.progress_by_training(ledger)] if ledger.budget else []
    return [*found[:-1], found[-1]._replace(size="full" if len(found) % 2 else "half")]


def _curves(ledger: Ledger, ranked: list[Trial], is_sweep: bool) -> list[charts.Chart | None]:
    """Without a winner, the trials that got furthest take the leaders' place."""
    logged = [trial for trial in ledger.trials.values() if charts.rows_of(trial)] if not ranked else []
    leaders = ranked or sorted(logged, key=lambda trial: -trial.step)
    failed = [trial for trial in ledger.trials.values() if trial.state == "failed"] if ranked else []
    return [charts.curves(leaders, failed, metric, is_sweep) for metric in _curve_metrics(ledger, leaders)]


def _curve_metrics(ledger: Ledger, ranked: list[Trial]) -> list[str]:
    if not ranked:
        return []
    logged = list(dict.fromkeys(name for row in reversed(charts.rows_of(ranked[0])) for name in row.metrics))
    logged.sort(key=lambda name: name.count("/"))
    names = [
        name
        for name in dict.fromkeys(
            [ledger.objective.metric, "val/loss", "train/loss", *sorted(logged, key="train/lr".__eq__)]
        )
        if name in logged
    ]
    return names[:_MOST_CURVES]


def _about_settings(ledger: Ledger, space: Space, ranked: list[Trial]) -> list[charts.Chart]:
    shares = findings.importances(space, ranked)
    found = [charts.parallel_coordinates(ledger, space, ranked)]
    found += [charts.importance(shares)._replace(size="third")] if shares else []
    found += [charts.one_setting(ledger, key, space[key], ranked) for key in {**shares, **space}]
    if any(trial.clones for trial in ranked):
        found += [
            charts.lineage(ledger, key, values, ranked[0]) for key, values in space.items() if values.is_fractional
        ]
    return found


def _figures(folder: Folder, ledger: Ledger) -> list[Figure]:
    best = ledger.best and ledger.best.lead.best
    is_current = best and ledger.figures_checkpoint == best.checkpoint and files.exists(folder / FIGURES_FILE)
    return FIGURES.validate_json(files.read(folder / FIGURES_FILE)) if is_current else []


def _warnings(result: Result, ledger: Ledger, space: Space, settings: dict[str, Any]) -> list[str]:
    found = [result.error] if result.error else []
    if not (best := result.best):
        if any(replicate.validations for trial in ledger.trials.values() for replicate in trial.replicates):
            return [
                *found,
                "There is no winner. The curves show how far training got.",
            ]
        return [*found, "No trial has been validated yet."]
    if result.state in ("running", "stopped"):
        found.append("The experiment isn't over, so these results may change.")
    found += findings.baseline_warnings(result)
    if best.ties:
        found.append(text.tie(ledger, best.ties))
    if ledger.design.count == 1 and len(ledger.ranked(2)) > 1 and not best.confirmed:
        ways = ways_to_add_seeds(settings)
        doubt = "another seed may rank them differently" if best.ties else "part of the winner's lead is luck"
        found.append(
            f"Each trial ran once, so {doubt}." + (f" To measure that, set {' or '.join(ways)}." if ways else "")
        )
    equals = standings.equals(ledger)
    agreed = {key: value for key, value in best.params.items() if all(t.best_params.get(key) == value for t in equals)}
    return found + findings.edge_warnings(space, agreed)


def _command(folder: Folder, result: Result, ledger: Ledger) -> str:
    # A command may read files beside its script, which the folder has no copy of.
    file = shlex.quote(folder.manifest["file"] if folder.runner == "command" else folder.shown("experiment.yaml"))
    if result.best and result.best.schedule:  # its settings came about along the way
        return f"orchestrate sweep {file} --fresh"
    params = as_settings(folder.read_space(), result.best.params) if result.best else {}
    if (best := ledger.best) and best.first_weights:
        params["trainer.pretrained"] = folder.shown(best.first_weights[best.lead.id.replicate])
    return " ".join(filter(None, ["orchestrate run", file, text.as_overrides(params), "--fresh"]))


def _failures(ledger: Ledger) -> list[dict[str, Any]]:
    """By cause, the commonest first."""
    causes: dict[str, list[tuple[Trial, str, str]]] = defaultdict(list)
    for trial in ledger.trials.values():
        for replicate in trial.runs:
            if replicate.error:
                cause = "A score wasn't finite" if replicate.diverged else cause_of(replicate.error)
                causes[cause].append((trial, str(replicate.id), replicate.error))
    return [
        {
            "cause": cause,
            "trials": [name for _, name, _ in failed],
            "params": text.pairs(failed[0][0].params),
            "error": failed[0][2],
        }
        for cause, failed in sorted(causes.items(), key=lambda entry: -len(entry[1]))[:_MOST_ERRORS]
    ]
