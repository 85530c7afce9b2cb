"""What the leaderboard, the report and `compare` claim."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import run, scripted, search, series, sweep, trials

import orchestration
from orchestration.config.search import Replicates
from orchestration.records.intervals import Sample, against_best


def report_of(result):
    """Its warnings as one text, and its charts' traces by title."""
    page = Path(orchestration.report(result.folder)).read_text()
    plots = json.JSONDecoder().raw_decode(page, page.index('[{"data":'))[0] if '[{"data":' in page else []
    titles = re.findall(r'<h3>(.*)</h3>\s*<div class="plot">', page)
    warnings = " ".join(re.findall(r'<p class="warning">(.*?)</p>', page, re.DOTALL)).replace("&#39;", "'")
    return warnings, {title: plot["data"] for title, plot in zip(titles, plots, strict=True)}


def standings(winner, *rivals):
    samples = [Sample([-score for score in scores], False) for scores in (winner, *rivals)]
    return against_best(samples[0], samples[1:], 23)


def test_a_wide_interval_is_no_tie():
    winner, near, steady = [0.961, 0.967, 0.973], [0.96, 0.963, 0.971], [0.929, 0.93, 0.931]
    erratic, poor = [0.97, 0.96, 0.1], [0.36, 0.445, 0.53]
    assert standings(winner, near, erratic, poor) == ["can't tell", "probably worse", "worse"]
    assert standings(winner, steady, [0.85, 0.93, 0.99])[1] == "probably worse"
    assert standings([0.85, 0.95], [0.84, 0.9], [0.3, 0.31]) == ["can't tell", "probably worse"]
    assert standings([0.9, 0.9], [0.9, 0.9]) == ["can't tell"]


@pytest.mark.parametrize(("seeds", "count", "unevenness"), [(2, 24, 0), (3, 4, 0), (3, 24, 1), (5, 16, 1)])
def test_an_equal_is_seldom_called_worse_and_is_mostly_a_tie(seeds, count, unevenness):
    generator, found = np.random.default_rng(0), []
    for _ in range(4000 // count):
        scores = generator.normal(size=(count, seeds)) * np.exp(unevenness * generator.normal(size=(count, 1)))
        best, *rest = sorted((Sample.of(own, Replicates(seeds=seeds)) for own in scores.tolist()), key=lambda s: s.mean)
        found += against_best(best, rest, count - 1)
    assert found.count("worse") / len(found) <= 0.05
    assert found.count("can't tell") / len(found) > 0.85


def test_trials_with_exactly_the_best_score_are_named_as_a_tie(toy, capsys):
    overrides = scripted([0], [2, 1])
    overrides["search"]["space"]["model.width"] = [2, 3, 4]
    result = sweep(toy, overrides)
    warnings, _ = report_of(result)
    tied = [trial["trial"] for trial in trials(result) if trial["val/loss"] == 1]
    assert [result.best.trial, *result.best.ties] == tied == [t["trial"] for t in trials(result) if t["ties_best"]]
    said = "Trials {}, {} and {} tie, with exactly the best score.".format(*tied)
    assert said in warnings
    assert said in capsys.readouterr().out
    assert "lead" not in warnings
    assert "edge" not in warnings


@pytest.mark.parametrize(
    ("more", "advised"),
    [
        ({}, ["search.confirm", "replicates.seeds"]),
        ({"search.scheduler": "pbt"}, ["replicates.seeds"]),
        ({"search.space.seed": [0, 1]}, []),
    ],
)
@pytest.mark.slow
def test_the_report_gives_only_advice_that_works(toy, more, advised):
    overrides = search({"optimizer.lr": {"uniform": [0.01, 0.1]}}, trials=2, algorithm="random") | more
    warnings, _ = report_of(sweep(toy, overrides | {"trainer.steps": 2}))
    assert "lead is luck" in warnings
    assert re.findall(r"search\.confirm|replicates\.seeds", warnings) == advised
    for key in advised:
        assert sweep(toy, overrides | {"trainer.steps": 2, key: 2}).state == "finished"


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_run_that_diverges_has_its_curves_up_to_then(toy, seeds):
    overrides = {key: value for key, value in scripted([3, 2, 1, float("nan")], []).items() if key != "search"}
    overrides["model.free"] |= {"offset": 0}
    result = run(toy, overrides | {"replicates.seeds": seeds})
    warnings, charts = report_of(result)
    assert result.state == "failed"
    assert "validated yet" not in warnings
    assert charts["val/loss"][-1]["y"][:3] == [3, 2, 1]


def test_a_sweeps_failed_trials_have_their_curves_too(toy):
    result = sweep(toy, search({"model.fail_at": [999, 998, 45]}))
    [failed] = [trace for trace in report_of(result)[1]["val/loss"] if trace.get("name") == "failed"]
    assert failed["y"][:-1] == list(series(result, "val/loss", 2).values())


TWO_TRAINABLES = """
import pandas, torch, torchmetrics, orchestration as o
from pathlib import Path

class Linear(o.Trainable):
    class Data(o.DataSettings):
        path: Path
    def table(self, settings):
        return pandas.read_csv(settings.path)
    def data(self, settings):
        rows = torch.tensor(self.table(settings).values).float()
        return o.Splits(torch.utils.data.TensorDataset(rows[:, :2], rows[:, 2].long()))
    def model(self, settings, data):
        return torch.nn.Linear(2, 2)
    def loss(self, model, batch):
        return o.Output(torch.nn.functional.cross_entropy(logits := model(batch[0]), batch[1]), logits, batch[1])
    def metrics(self, data):
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}

class Blind(Linear):
    class Data(o.DataSettings):
        file: Path
        target: str = "y"
    def table(self, settings):
        return pandas.read_csv(settings.file).assign(a=0, b=0)

class Inline(Blind):
    Data = o.DataSettings
    def table(self, settings):
        return pandas.read_csv("rows.csv").assign(a=0, b=0)
"""


@pytest.mark.slow
def test_compare_gives_a_verdict_between_two_trainables_and_says_what_it_rests_on():
    points = np.random.default_rng(0).normal(size=(300, 2))
    for name, sign in (("rows.csv", 1), ("other.csv", -1)):
        Path(name).write_text("a,b,y\n" + "".join(f"{a},{b},{int(sign * a > 0)}\n" for a, b in points))
    Path("two.py").write_text(TWO_TRAINABLES)
    Path("two.yaml").write_text(
        "{optimizer: {lr: 0.2}, trainer: {epochs: 3}, objective: val/accuracy, replicates: {seeds: 3, fuse: false},\n"
        "mlflow: {enabled: false}}"
    )

    def against(trainable, **data):
        return orchestration.compare(first, run("two.yaml", {"trainable": trainable, "data": data}).folder)

    first = run("two.yaml", {"trainable": "two.py:Linear", "data.path": "rows.csv"}).folder
    same = against("two.py:Blind", file="rows.csv")
    assert same.same_splits
    assert same.verdict.startswith("The splits are the same. On val/accuracy, A is better")
    assert re.search("makes its own data.*A is better", against("two.py:Inline").verdict)
    assert re.search("split the same data differently.*On val", against("tabular", path="rows.csv", target="y").verdict)
    assert against("two.py:Blind", file="other.csv").verdict.endswith("can't be compared.")
    unnamed = run("two.yaml", {"trainable": "two.py:Inline"}).folder
    Path("rows.csv").write_text(Path("other.csv").read_text())
    relabelled = run("two.yaml", {"trainable": "two.py:Inline"}).folder
    assert not orchestration.compare(unnamed, relabelled).same_splits
