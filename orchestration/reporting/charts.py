"""Plotly figures, as plain data. Plotly reads tags in text, so users' text goes through `plain`."""

import html
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from orchestration.config.experiment import Objective
from orchestration.config.space import Range, Space
from orchestration.console.text import value
from orchestration.figures import Heatmap
from orchestration.records import standings
from orchestration.records.ledger import Gain, Ledger
from orchestration.records.trials import Trial, WorkerSpan
from orchestration.trial.messages import Row

BLUE, ORANGE, GREY, RED = "#2563eb", "#ea580c", "#b6bfcc", "#dc2626"
_LEADERS = (ORANGE, BLUE, "#059669", "#9333ea", "#0891b2")
_BANDS = (("best tenth", 0.1, BLUE, 0.75), ("next 40%", 0.5, "#7fb0f5", 0.4), ("worse half", 1.0, GREY, 0.3))
# A browser draws this many at once, and more would only hide each other.
_MOST_SOURCES = 30
_MOST_LINES, _MOST_DOTS, _MOST_STEPS, _MOST_LANES = 200, 1000, 300, 64


class Chart(NamedTuple):
    title: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    note: str = ""
    size: str = "half"  # or full, or third


def plain(item: Any) -> str:
    return html.escape(value(item), quote=False)


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    return list(items) if len(items) <= most else [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]


def rows_of(trial: Trial) -> list[Row]:
    """The rows to plot: the mean over replicates or, once one has failed, the longest replicate's."""
    if trial.state == "failed" or not trial.curve:
        return max((replicate.rows for replicate in trial.replicates), key=len)
    return trial.curve


def curves(ranked: list[Trial], failed: list[Trial], metric: str, is_sweep: bool) -> Chart | None:
    """Learning curves, with a sweep's leaders or a run's mean emphasised."""

    def line(rows: Iterable[Any]) -> tuple[list[Any], list[Any]]:
        points = spread([(row.step, row.metrics[metric]) for row in rows if metric in row.metrics], _MOST_STEPS)
        return [step for step, _ in points], [score for _, score in points]

    behind = [rows_of(trial) for trial in spread(ranked[len(_LEADERS) :], _MOST_LINES // 2)]
    behind += [
        replicate.rows for trial in ranked if not is_sweep for replicate in trial.replicates[1:] and trial.replicates
    ]
    data: list[dict[str, Any]] = [
        _bundle((points for points in map(line, behind) if len(points[0]) > 1), GREY, 0.6) | {"showlegend": False}
    ]
    for trial, colour in reversed(list(zip(ranked, _LEADERS, strict=False))):
        steps, scores = line(rows_of(trial))
        mode = "lines+markers" if len(steps) < 25 else "lines"
        style: dict[str, Any] = {"line": {"color": colour, "width": 2}, "marker": {"size": 5}, "showlegend": is_sweep}
        name = f"#{trial.number}" + (" (failed)" if trial.state == "failed" else "")
        data.append({"x": steps, "y": scores, "name": name, "mode": mode, **style})
    if not data[-1].get("x"):
        return None
    scores = [score for trace in data for score in trace["y"] if score is not None and math.isfinite(score)]
    axis = _scale(True, scores) if "loss" in metric and scores and 0 < 20 * min(scores) < max(scores) else {}
    if lines := [points for trial in spread(failed, _MOST_LINES // 2) if (points := line(rows_of(trial)))[0]]:
        # Hidden until its name is clicked, since a diverging curve would flatten the others.
        shown = {"name": "failed", "mode": "lines+markers", "marker": {"size": 3}, "visible": "legendonly"}
        data.insert(0, _bundle(lines, RED, 0.6) | shown)
    return Chart(
        metric,
        data,
        {"xaxis": _axis("step"), "yaxis": axis, "legend": {"traceorder": "reversed", "entrywidth": 24}},
        size="third",
    )


def by_source(trial: Trial, metric: str) -> Chart | None:
    """Shows what each stage has gained on its own data, and forgotten of the rest."""
    split, _, name = metric.partition("/")
    data = []
    matches = (re.fullmatch(f"{re.escape(split)}/(.+)/{re.escape(name)}", key) for key in trial.best_metrics)
    for source in [found[1] for found in matches if found][:_MOST_SOURCES]:
        rows = spread([row for row in trial.curve if f"{split}/{source}/{name}" in row.metrics], _MOST_STEPS)
        scores = [row.metrics[f"{split}/{source}/{name}"] for row in rows]
        data += (
            [{"x": [row.step for row in rows], "y": scores, "name": plain(source), "mode": "lines+markers"}]
            if rows
            else []
        )
    starts = [stage["start"] for stage in trial.lead.facts.get("stages", [])[1:]]
    starts += list(trial.lead.facts.get("turns", {}).values())[:-1]
    edge = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": GREY, "dash": "dot"}}
    layout = {
        "xaxis": _axis("step"),
        "shapes": [edge | {"x0": step, "x1": step} for step in starts],
        "showlegend": True,
    }
    return (
        Chart(
            f"{metric} on each source or task",
            data,
            layout,
            "The winner's." + (" Dotted lines divide the stages." if starts else ""),
            "full",
        )
        if data
        else None
    )


def continual(trial: Trial, objective: Objective) -> list[Chart]:
    """Each task's score after each task's turn, and the forgetting."""
    turns = trial.lead.facts.get("turns", {})
    split, _, name = (metric := objective.of_each(turns).metric).partition("/")
    after = {task: row.metrics for row in trial.curve for task, end in turns.items() if row.step == end}
    if not after:
        return []
    values = [[scores.get(f"{split}/{task}/{name}") for task in turns] for scores in after.values()]
    titles = {"title": f"{metric} after each turn", "row_title": "after training on", "column_title": "scored on"}
    matrix = heatmap(Heatmap.model_validate(titles | {"values": values, "rows": list(after), "columns": list(turns)}))
    line = {"x": list(map(plain, after)), "y": [scores.get(f"{split}/forgetting") for scores in after.values()]}
    layout = {"xaxis": _axis("after training on") | {"type": "category"}, "showlegend": False}
    note = "How far the earlier tasks have fallen from their best, on average."
    return [matrix, Chart("Forgetting", [line | {"mode": "lines+markers", "line": {"color": ORANGE}}], layout, note)]


def progress(ledger: Ledger) -> Chart:
    unit, scale = (
        ("hours", 3600) if ledger.seconds > 7200 else ("minutes", 60) if ledger.seconds > 180 else ("seconds", 1)
    )
    axis, end = f"{unit} of training", ledger.seconds / scale
    return _best_so_far(ledger, "Best score against time", axis, lambda gain: gain.seconds / scale, end)


def progress_by_training(ledger: Ledger) -> Chart:
    spending, title = ledger.spending, "Best score against training spent"
    return _best_so_far(ledger, title, "whole runs", lambda gain: spending.in_runs(gain.spent), spending.total)


def _best_so_far(ledger: Ledger, title: str, axis: str, across: Callable[[Gain], float], end: float) -> Chart:
    score, steps = ledger.objective.cost, ledger.improvements  # a cost's own cost is the score again
    latest = {gain.trial: gain for gain in ledger.gains if ledger.trials[gain.trial].state != "failed"}
    last = spread(list(latest.values()), _MOST_DOTS)
    dots = _dots(list(map(across, last)), [score(g.cost) for g in last], [ledger.trials[g.trial] for g in last])
    line = {"x": [*map(across, steps), end], "y": [score(gain.cost) for gain in [*steps, steps[-1]]], "mode": "lines"}
    data = [dots | {"name": "a trial's best"}, line | {"name": "best so far", "line": {"shape": "hv", "color": ORANGE}}]
    return Chart(title, data, {"xaxis": _axis(axis), "yaxis": _score_axis(ledger, dots["y"])})


def intervals(ledger: Ledger, ranked: list[Trial]) -> Chart:
    shown, tied = ranked[:15], {ranked[0].number, *(standings.ties(ledger) or ())}
    estimates = [standings.estimate(ledger, trial.replicates) for trial in shown]
    data = [
        {
            "x": [estimate.mean for estimate in estimates],
            "y": [f"trial {trial.number}" for trial in shown],
            "mode": "markers",
            "marker": {"size": 9, "color": [ORANGE, *(BLUE if trial.number in tied else GREY for trial in shown[1:])]},
            "error_x": {
                "array": [estimate.interval and estimate.interval[1] - estimate.mean for estimate in estimates],
                "arrayminus": [estimate.interval and estimate.mean - estimate.interval[0] for estimate in estimates],
                "color": GREY,
            },
        }
    ]
    layout = {"xaxis": _axis(ledger.objective.metric), "yaxis": {"autorange": "reversed"}, "showlegend": False}
    return Chart(
        "Means with 95% intervals",
        data,
        layout,
        "Blue can't be told apart from the winner. Grey is worse, or probably is.",
    )


def pareto(ledger: Ledger, ranked: list[Trial], goal: int) -> Chart:
    first, other = ledger.objective.metric, ledger.objective.goals[goal].metric

    def dots(trials: list[Trial]) -> dict[str, Any]:
        scores = [trial.lead.facts | trial.best_metrics for trial in trials]
        return _dots([of_trial.get(other) for of_trial in scores], [of_trial[first] for of_trial in scores], trials)

    front = dots(standings.pareto_front(ledger)) | {"name": "on the front", "marker": {"color": ORANGE, "size": 9}}
    data = [dots(spread(ranked, _MOST_DOTS)) | {"name": "beaten"}, front]
    return Chart("Pareto front", data, {"xaxis": _axis(other), "yaxis": _axis(first)})


def parallel_coordinates(ledger: Ledger, space: Space, ranked: list[Trial]) -> Chart:
    """Drawn as SVG lines, since Plotly's own chart needs WebGL, which remote desktops often lack."""
    places = {trial.number: 1 - rank / max(1, len(ranked) - 1) for rank, trial in enumerate(ranked)}

    def line(trial: Trial) -> tuple[list[Any], list[Any]]:
        best_params = trial.best_params
        return list(range(len(space) + 1)), [
            *(space[key].place(best_params[key]) if key in best_params else None for key in space),
            places[trial.number],
        ]

    data: list[dict[str, Any]] = []
    begin = 0
    for name, share, colour, opacity in _BANDS:
        band, begin = ranked[begin : (end := math.ceil(share * len(ranked)))], end
        data.insert(0, _bundle(map(line, spread(band, _MOST_LINES // 3)), colour, opacity) | {"name": name})
    data.append(_bundle([line(ranked[0])], ORANGE, 1) | {"name": "winner", "line": {"color": ORANGE, "width": 3}})
    ticks = [[(values.place(tick), tick) for tick in _ticks(values)] for values in space.values()]
    ticks.append([(places[trial.number], trial.best_metrics[ledger.objective.metric]) for trial in spread(ranked, 5)])
    label = {
        "showarrow": False,
        "xanchor": "left",
        "xshift": 3,
        "bgcolor": "rgba(255,255,255,0.8)",
        "font": {"size": 11},
    }
    names = [*map(plain, space), f"{plain(ledger.objective.metric)}, by rank"]
    layout = {
        "xaxis": {"tickvals": list(range(len(names))), "ticktext": names, "side": "top", "gridcolor": "#475569"}
        | {"range": [-0.15, len(space) + 0.3], "zeroline": False},
        "yaxis": {"visible": False, "range": [-0.05, 1.05]},
        "annotations": [
            {"x": x, "y": y, "text": plain(tick)[:40], **label}
            for x, axis_ticks in enumerate(ticks)
            for y, tick in axis_ticks
        ],
        "legend": {"y": -0.02, "yanchor": "top", "traceorder": "reversed"},
    }
    return Chart("Parallel coordinates", data, layout, size="full")


def importance(shares: dict[str, float]) -> Chart:
    bars = {"type": "bar", "orientation": "h", "x": list(shares.values()), "y": list(map(plain, shares)), "width": 0.5}
    layout = {"xaxis": {"tickformat": ".0%"}, "yaxis": {"autorange": "reversed"}, "showlegend": False}
    note = "How sharply each setting tells the best trials from the rest (Optuna's PED-ANOVA)."
    return Chart("Parameter importance", [bars | {"marker": {"color": BLUE}}], layout, note)


def one_setting(ledger: Ledger, key: str, values: Range, ranked: list[Trial]) -> Chart:
    trials = [trial for trial in reversed(spread(ranked, _MOST_DOTS)) if key in trial.best_params]
    chosen = [plain(trial.best_params[key]) if values.choice else trial.best_params[key] for trial in trials]
    dots = _dots(chosen, [trial.best_metrics[ledger.objective.metric] for trial in trials], trials)
    dots["marker"] |= {"color": [ORANGE if trial is ranked[0] else BLUE for trial in trials]}
    axis: dict[str, Any] = _scale(values.is_log, chosen)
    if values.choice:
        axis = {"type": "category", "categoryarray": list(map(plain, values.choice))}
    return Chart(
        key, [dots], {"xaxis": axis, "yaxis": _score_axis(ledger, dots["y"]), "showlegend": False}, size="third"
    )


def lineage(ledger: Ledger, key: str, values: Range, best: Trial) -> Chart:
    def line(stages: list[tuple[int, dict[str, Any]]], end: int) -> tuple[list[Any], list[Any]]:
        return [step for step, _ in stages] + [end], [params.get(key) for _, params in [*stages, stages[-1]]]

    histories = (
        [(0, t.first_params), *((c.step, c.params) for c in t.clones)]
        for t in list(ledger.trials.values())[:_MOST_LINES]
    )
    winner = [(stage["from_step"], stage["params"]) for stage in standings.schedule(ledger, best)] or [
        (0, best.first_params)
    ]
    data: list[dict[str, Any]] = [
        _bundle((line(stages, best.step) for stages in histories), GREY, 0.7) | {"name": "each trial"},
        _bundle([line(winner, best.lead.best.step if best.lead.best else 0)], ORANGE, 1)
        | {"name": "the winner's ancestors"},
    ]
    for trace, width in zip(data, (1, 3), strict=True):
        trace["line"] |= {"shape": "hv", "width": width}
    layout = {"xaxis": _axis("step"), "yaxis": _scale(values.is_log, data[0]["y"])}
    return Chart(f"{key} over time", data, layout, size="third")


def workers(ledger: Ledger) -> Chart | None:
    lanes: dict[str, list[tuple[WorkerSpan, int]]] = defaultdict(list)
    trained = [trial for trial in ledger.trials.values() if not trial.origin]
    for span, number in sorted(
        ((s, t.number) for t in trained for r in t.runs for s in r.worker_spans), key=lambda pair: pair[0].start
    ):
        lanes[span.worker].append((span, number))
    if not lanes:
        return None
    zero = min(lane[0][0].start for lane in lanes.values())
    bars: list[Any] = []
    for index, lane in enumerate(itertools.islice(lanes.values(), _MOST_LANES)):
        cohorts: list[list[Any]] = []  # trainings that overlap on one worker were fused
        for span, number in lane:
            if not cohorts or (span.start >= cohorts[-1][1] and span.start - cohorts[-1][0] > 0.05):
                cohorts.append([span.start, span.end, set()])
            cohorts[-1][1] = max(cohorts[-1][1], span.end)
            cohorts[-1][2].add(number)
        bars += [
            (f"{index + 1}: {plain(lane[0][0].worker)}", *cohort, order % 2) for order, cohort in enumerate(cohorts)
        ]
    trace = {
        "type": "bar",
        "orientation": "h",
        "width": 0.6,
        "y": [bar[0] for bar in bars],
        "base": [bar[1] - zero for bar in bars],
        "x": [bar[2] - bar[1] for bar in bars],
        "hovertext": [
            f"trial {min(bar[3])}" + (f" and {len(bar[3]) - 1} more" if len(bar[3]) > 1 else "") for bar in bars
        ],
        "hoverinfo": "text",
        "marker": {"color": [(BLUE, "#7fb0f5")[bar[4]] for bar in bars]},
    }
    layout = {"xaxis": _axis("seconds since the first step"), "yaxis": {"autorange": "reversed"}, "showlegend": False}
    note = "A bar is one cohort on one worker. Gaps are set-up, waiting, and time between commands."
    return Chart("Workers", [trace], layout | {"height": 110 + 26 * min(len(lanes), _MOST_LANES)}, note, "full")


def heatmap(figure: Heatmap) -> Chart:
    trace = {
        "type": "heatmap",
        "z": figure.values,
        "x": list(map(plain, figure.columns)),
        "y": list(map(plain, figure.rows)),
    }
    trace |= {"colorscale": [[0, "#f1f5fd"], [1, BLUE]], "xgap": 1, "ygap": 1}  # type: ignore[dict-item]
    is_whole = all(cell is None or cell == int(cell) for row in figure.values for cell in row)
    labels = (
        {"texttemplate": "%{z:,}" if is_whole else "%{z:.2f}", "showscale": False} if len(figure.rows) <= 16 else {}
    )
    axes = {"type": "category", "showgrid": False}
    layout = {
        "xaxis": _axis(figure.column_title) | axes,
        "yaxis": _axis(figure.row_title) | axes | {"autorange": "reversed"},
    }
    return Chart(figure.title, [trace | labels], layout)


def _axis(title: str) -> dict[str, Any]:
    return {"title": {"text": plain(title)}}


def _scale(is_log: bool, drawn: Iterable[Any]) -> dict[str, Any]:
    numbers = [number for number in drawn if number is not None] if is_log else []
    if not numbers or (high := max(numbers)) < 3 * (low := min(numbers)):
        return {"type": "linear"}
    # Plotly's own labels are long, such as 0.00001, or are bare digits between the powers.
    decades = math.log10(high / low)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    digits = (1,) if decades > 2.5 else (1, 3) if decades > 1.5 else (1, 2, 5)
    ticks = [(digit, power) for power in powers if power % math.ceil(decades / 6) == 0 for digit in digits]
    labels = [f"{digit * 10**power:g}" if -3 < power < 4 else f"{digit}e{power}" for digit, power in ticks]
    return {"type": "log", "tickvals": list(map(float, labels)), "ticktext": labels}


def _score_axis(ledger: Ledger, scores: list[float]) -> dict[str, Any]:
    """Opens on the better nine tenths, since a few very bad trials would flatten the rest."""
    ordered = sorted(scores, key=ledger.objective.cost)
    axis = _axis(ledger.objective.metric)
    if (
        len(ordered) < 20
        or abs(ordered[-1] - ordered[0]) <= 4 * (span := abs(ordered[len(ordered) * 9 // 10] - ordered[0]))
        or not span
    ):
        return axis
    low, high = sorted([ordered[0], ordered[len(ordered) * 9 // 10]])
    return _axis(f"{ledger.objective.metric} (the worst are out of view)") | {
        "range": [low - span / 10, high + span / 10]
    }


def _ticks(values: Range) -> list[Any]:
    return spread(values.choice, 8) if values.choice else list(values.bounds)


def _dots(x: list[Any], y: list[Any], trials: list[Trial]) -> dict[str, Any]:
    marker = {"color": BLUE, "size": 6, "opacity": 0.55}
    return {
        "x": x,
        "y": y,
        "mode": "markers",
        "marker": marker,
        "hovertext": [f"trial {trial.number}" for trial in trials],
    }


def _bundle(lines: Iterable[tuple[list[Any], list[Any]]], colour: str, opacity: float) -> dict[str, Any]:
    """Many lines as one trace, which draws far faster."""
    across, up = [], []
    for x, y in lines:
        across += [*x, None]
        up += [*y, None]
    return {
        "x": across,
        "y": up,
        "mode": "lines",
        "line": {"color": colour, "width": 1},
        "opacity": opacity,
        "hoverinfo": "skip",
    }
