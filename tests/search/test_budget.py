"""`search.budget`."""

import json
import re
import signal
import statistics
import tempfile
from pathlib import Path

import pytest
import torch
from own_loops import column, experiment
from support import REPOSITORY, as_arguments, command, history, journal, result_of, run, search, series, sweep, trials
from tracking import assert_mirrored, runs_of

import orchestration
from orchestration.planning.outline import read_outline
from orchestration.search.coordinator import Coordinator

pytestmark = pytest.mark.usefixtures("existing")

UNIT = {"uniform": [0, 1]}
RATES = {"optimizer.lr": {"loguniform": [1e-5, 1e-1]}, "model.dropout": {"uniform": [0, 0.5]}}


def on_a_function(budget, space=None, **params):
    settings = experiment("functions.py:has_a_best_x", space or {"x": UNIT, "y": UNIT}, **{"epochs": 10} | params)
    return settings | {"search": {"space": settings["search"]["space"], "budget": budget}}


def on_our_loop(budget, **settings):
    return search(RATES, budget=budget, **settings) | {"data.rows": 16, "trainer.epochs": 10, "lr_scheduler": "cosine"}


def epochs_trained(result):
    """As the function itself has noted them, for each run."""
    return [file.read_text().split() for file in sorted(Path(result.folder).glob("trials/**/epochs"))]


def assert_within_budget(result, epochs=10, replicates=1, least_unused=1):
    trained = epochs_trained(result)
    assert all(each == list(map(str, range(1, len(each) + 1))) for each in trained)
    assert result.budget - least_unused <= sum(map(len, trained)) / epochs / replicates <= result.budget
    assert (trials(result)[result.best.trial]["state"], result.best.step) == ("finished", epochs)


@pytest.mark.parametrize(("budget", "epochs"), [(1, 10), (2.5, 10), (6, 1), (6, 2), (6, 3), (8, 10), (4, 40)])
def test_it_keeps_to_the_budget_trains_no_step_twice_and_finishes_the_winner(budget, epochs):
    assert_within_budget(sweep(on_a_function(budget, epochs=epochs)), epochs)


def test_it_finds_the_best_settings_with_many_more_trials_than_runs():
    result = sweep(on_a_function(12))
    assert len(trials(result)) > 36
    assert result.best.params == pytest.approx({"params.x": 0.3, "params.y": 0.6}, abs=0.05)
    assert result.trials.failed < 8


@pytest.mark.parametrize("replicates", [1, 2])
def test_code_without_checkpoints_is_never_paused(replicates):
    result = sweep(on_a_function(6, checkpoints="none"), {"replicates.seeds": replicates})
    assert_within_budget(result, replicates=replicates, least_unused=2)
    assert "paused" not in [event.get("verdict") for event in journal()]
    assert (result.trials.pruned > 0) == (replicates == 1)


def test_code_that_ignores_its_checkpoints_is_soon_no_longer_paused():
    trained = epochs_trained(sweep(on_a_function(8, checkpoints="ignored")))
    assert 1 <= sum(len(each) - len(set(each)) for each in trained) <= 5


def test_leaders_that_crash_late_cost_at_most_one_run_more():
    result = sweep(on_a_function(5, {"x": {"uniform": [0.1, 0.7]}}, crash_at=19, epochs=20, x=0.7))
    assert result.trials.failed > 1
    assert sum(map(len, epochs_trained(result))) <= 6 * 20


def test_trials_that_give_up_early_do_not_shrink_the_budget():
    result = sweep(on_a_function(5, epochs=40, gives_up_above=0.6))
    assert 2 in column(result, "steps")
    assert_within_budget(result, epochs=40, least_unused=2)


def test_a_function_that_only_returns_gets_that_many_trials():
    settings = on_a_function(7, {"x": {"uniform": [0, 5]}}) | {"trainable": "functions.py:returns"}
    assert column(sweep(settings), "state") == ["finished"] * 7


def test_replicates_count_as_one_run_and_are_judged_together():
    result = sweep(on_a_function(4), {"replicates.seeds": 2})
    assert_within_budget(result, replicates=2)
    assert result.best.replicates == 2


def test_the_files_own_values_come_first_and_a_missing_one_is_in_mid_range():
    result = sweep(on_a_function(2, {"x": UNIT, "y": {"loguniform": [0.01, 1]}, "z": {"int": [1, 4]}}, x=0.9, z=7))
    assert [column(result, f"params.{name}")[0] for name in "xyz"] == pytest.approx([0.9, 0.1, 4])


def test_every_kind_of_range_gives_only_its_own_values():
    space = {"x": {"uniform": [0, 0.9], "step": 0.1}, "kind": ["a", "b", ["c"]], "n": {"logint": [1, 1000]}}
    space["y"] = {"loguniform": [0.01, 1], "when": {"params.kind": "b"}}
    sweep(on_a_function(8, space, y=0.2))
    points = [event["params"] for event in journal() if event["event"] == "trial"]
    assert len(set(map(json.dumps, points))) == len(points) > 24
    for point in points:
        assert point["params.x"] in [number / 10 for number in range(10)]
        assert point["params.n"] in range(1, 1001)
        assert (0.01 <= point.get("params.y", 0) <= 1) == (point["params.kind"] == "b")


def test_a_small_space_is_trained_to_the_end_and_the_rest_is_left():
    result = sweep(on_a_function(9, {"x": [0.1, 0.2, 0.4]}))
    assert (column(result, "state"), result.spent) == (["finished"] * 3, 3)


def test_late_bloomers_are_found():
    result = sweep(on_a_function(16, {"x": UNIT}, late=True, x=0.9))
    assert result.best.params["params.x"] == pytest.approx(0.3, abs=0.05)


def test_a_promoted_trial_equals_a_plain_run_with_the_whole_schedule(toy):
    result = sweep(toy, on_our_loop(4))
    assert 3 < sum(column(result, "steps")) / 20 == pytest.approx(result.spent)
    assert result.spent <= 4
    assert [column(result, key)[0] for key in RATES] == [1e-2, 0]
    resumed = [event["trial"] for event in journal() if "started" in event and event.get("step")]
    finished = next(number for number in resumed if column(result, "state")[number] == "finished")
    plain = run(toy, on_our_loop(4) | {key: column(result, key)[finished] for key in RATES})
    assert history(result, finished) == history(plain, 0)


@pytest.mark.slow
def test_fused_members_equal_their_single_runs(toy):
    plain_toy = {"trainable": "project/toy.py:Toy"}
    result = sweep(toy, on_our_loop(8, fuse=3) | plain_toy)
    assert 7 < result.spent <= 8
    assert max(event["started"]["cohort_width"] for event in journal() if "started" in event) == 3
    plain = run(toy, on_our_loop(8) | plain_toy | result.best.params)
    torch.testing.assert_close(
        series(result, "val/loss", result.best.trial), series(plain, "val/loss"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("every", [7, pytest.param(2, marks=pytest.mark.slow)])
def test_resumed_equals_unbroken(monkeypatch, every):
    expected, receive, validations = sweep(on_a_function(6), {"storage": "unbroken"}), Coordinator.receive, []

    def interrupted(coordinator, number, report):
        validations.extend(run_report for run_report in report.runs if run_report.validation)
        if len(validations) == every:
            validations.clear()
            signal.raise_signal(signal.SIGINT)
        return receive(coordinator, number, report)

    monkeypatch.setattr(Coordinator, "receive", interrupted)
    for _ in range(60 // every + 1):
        try:
            result = sweep(on_a_function(6))
            break
        except KeyboardInterrupt:
            continue
    assert sum(event["event"] == "opened" for event in journal()) >= 50 // every
    assert (history(result), column(result, "state")) == (history(expected), column(expected, "state"))


def test_a_larger_budget_extends_a_finished_sweep_and_the_same_one_trains_nothing():
    first = sweep(on_a_function(4), {"mlflow.enabled": True})
    before = epochs_trained(first)
    assert epochs_trained(sweep(on_a_function(4), {"mlflow.enabled": True})) == before
    result = sweep(on_a_function(4), {"search.budget": 8, "mlflow.enabled": True})
    assert (result.folder, epochs_trained(result)[: len(before)]) == (first.folder, before)
    assert_within_budget(result)
    assert len(runs_of(result)[2]) == len(trials(result))


@pytest.mark.slow
def test_an_earlier_sweep_helps_if_it_is_alike_and_does_little_harm_if_not():
    def mean_loss(**search):
        results = (sweep(on_a_function(3), {"seed": seed} | search) for seed in range(4))
        return statistics.mean(result.best.metrics["loss"] for result in results)

    alike, unrelated = (sweep(on_a_function(8, best=best), {"storage": "earlier"}).folder for best in (0.32, 0.9))
    alone = mean_loss()
    assert mean_loss(**{"search.start_from": alike}) < alone - 0.05
    assert mean_loss(**{"search.start_from": unrelated}) < alone + 0.1


def test_progress_status_and_the_report_show_the_spending(capsys):
    result = sweep(on_a_function(4))
    assert "1.0 of 4 whole runs spent, best 0.4" in capsys.readouterr().out
    [line] = [line for line in command("status", result.folder).stdout.splitlines() if line.startswith("Budget:")]
    spent, runs = re.search(r"(([\d.]+) of 4 whole runs spent); best loss ", line).groups()
    assert float(runs) == pytest.approx(result.spent, abs=0.051)
    assert line.endswith(f", {result.best.metrics['loss']:.4g} after {runs}")
    page = Path(orchestration.report(result.folder)).read_text()
    assert (spent in page, "Best score against training spent" in page) == (True, True)


@pytest.mark.slow
def test_on_ray(toy):
    result = result_of("sweep", toy, *as_arguments(on_our_loop(6) | {"mlflow.enabled": True, "model.pause": 0.01}))
    assert 5 < sum(column(result, "steps")) / 20 <= 6
    assert trials(result)[result.best.trial]["state"] == "finished"
    assert_mirrored(result)


@pytest.fixture
def simulate(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    from simulated_sweep import Simulation

    class Task:
        space, length = {"x": UNIT, "y": UNIT}, 40

        def curves(self, values, noise):
            return [[abs(values[0] - 0.3) + abs(values[1] - 0.6) + 1 / epoch for epoch in range(1, 41)]] * 2

    return lambda budget, **options: Simulation(tempfile.mkdtemp(dir="."), Task(), 0, {"budget": budget}, **options)


@pytest.mark.parametrize("options", [{}, {"knows_length": True}, {"saves": False}], ids=str)
@pytest.mark.parametrize(("workers", "budget"), [(4, 12), pytest.param(64, 140, marks=pytest.mark.slow)])
def test_many_workers_are_busy_until_the_budget_runs_low(simulate, workers, budget, options):
    done = simulate(budget, **options).run(workers)
    assert budget - 2 <= len(done.history) / 40 <= budget
    assert done.recorder.ledger.best.state == "finished"
    # At first, runs of an unknown length could be so short that these trials would use up the budget.
    assert set(done.busy[0 if options.get("knows_length") else 8 : (budget - 3) * 40 // workers * 3 // 4]) == {workers}


@pytest.mark.parametrize(
    ("written", "overrides", "expected"),
    [
        ({"budget": 8}, {}, (8, None, "gp", "budget")),
        ({"budget": 8}, {"search.trials": 3}, (None, 3, "tpe", "none")),
        ({"budget": 8}, {"search.scheduler": "asha"}, (None, 8, "tpe", "asha")),
        ({"budget": 8, "algorithm": "random"}, {"search.budget": 9}, (9, None, "random", "budget")),
        ({"trials": 8, "algorithm": "random", "scheduler": "asha"}, {"search.budget": 4}, (4, None, "gp", "budget")),
        ({"trials": 8}, {}, (None, 8, "tpe", "none")),
        ({"budget": 8}, {"replicates.test_folds": 2}, (8, None, "random", "budget")),
    ],
)
def test_a_budget_and_trials_take_each_others_place(written, overrides, expected):
    Path("base.yaml").write_text(json.dumps({"trainable": "digits", "search": written | {"space": RATES}}))
    nested = {section: {name: value} for key, value in overrides.items() for section, name in [key.split(".")]}
    for arguments in [("base.yaml", overrides), ({"extends": "base.yaml"} | nested, ())]:
        found = read_outline(*arguments, True)[1].search
        assert (found.budget, found.trials, found.algorithm, found.scheduler.name) == expected


@pytest.mark.parametrize(
    ("written", "message"),
    [({"budget": 4, "scheduler": "asha"}, "Keep one"), ({"budget": 0.5}, "budget"), ({"budget": 10**9}, "budget")],
)
def test_mistakes_are_named(written, message):
    with pytest.raises(orchestration.InputError, match=message):
        sweep({"trainable": "digits", "search": written | {"space": RATES}})


@pytest.mark.parametrize("written", [{"budget": 4, "algorithm": "tpe"}, {"trials": 8, "algorithm": "gp"}], ids=str)
def test_the_searcher_and_the_scheduler_each_work_with_others(written):
    settings = on_a_function(4)
    result = sweep(settings | {"search": written | {"space": settings["search"]["space"]}})
    assert (result.state, result.best.step, result.trials.pruned > 0) == ("finished", 10, "budget" in written)
