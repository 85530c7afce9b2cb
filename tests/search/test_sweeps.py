"""Searching, pruning and ranking, in one process."""

import itertools
import json
import math
from pathlib import Path

import pytest
from support import command, history, journal, run, scripted, search, series, sweep, trials

from orchestration.data import files

RATES = {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}}


def outcomes(result):
    return [{key: value for key, value in trial.items() if key != "seconds"} for trial in trials(result)]


def test_a_grid_covers_every_point_once(toy):
    space = {"model.width": {"int": [2, 4]}, "optimizer.name": {"choice": ["SGD", "Adam"]}}
    points = [(trial["model.width"], trial["optimizer.name"]) for trial in trials(sweep(toy, search(space)))]
    assert points == list(itertools.product([2, 3, 4], ["SGD", "Adam"]))


@pytest.mark.parametrize("algorithm", ["random", "tpe"])
def test_ranges_give_values_of_their_kind_over_their_whole_span(toy, algorithm):
    space = RATES | {
        "model.dropout": {"uniform": [0.1, 0.3]},
        "model.width": {"int": [2, 4]},
        "seed": {"logint": [1, 99]},
    }
    found = trials(sweep(toy, search(space, algorithm=algorithm, trials=30) | {"trainer.steps": 1}))
    assert {trial["model.width"] for trial in found} == {2, 3, 4}
    assert all(0.1 <= trial["model.dropout"] <= 0.3 and trial["seed"] in range(1, 100) for trial in found)
    assert {math.floor(math.log10(trial["optimizer.lr"])) for trial in found} == {-4, -3, -2}


def test_random_search_draws_the_same_settings_however_many_trials_run_at_once(toy):
    def drawn(**more):
        overrides = search(RATES, algorithm="random", trials=6) | {
            "trainable": "project/toy.py:Toy",
            "trainer.steps": 1,
        }
        found = trials(sweep(toy, overrides | more, fresh=True))
        return [trial["optimizer.lr"] for trial in found], max(trial["cohort_width"] for trial in found)

    rates, _ = drawn()
    assert drawn(**{"search.fuse": 3}) == (rates, 3)
    assert not set(drawn(seed=1)[0]) & set(rates)


def test_the_table_of_trials_holds_any_searched_value_as_it_was(toy):
    space = {"model.free.layers": {"choice": [[{}], [{"a": 1}, {"b": 2}]]}, "model.free.gate": [0.5, True]}
    found = trials(sweep(toy, search(space) | {"trainer.steps": 1}))
    assert [json.loads(trial["model.free.layers"]) for trial in found[:2]] == space["model.free.layers"]["choice"]
    assert [trial["model.free.gate"] for trial in found[::2]] == ["0.5", "true"]


def test_each_trial_equals_its_own_run(toy):
    noisy = {"data.augment": True, "model.dropout": 0.2}
    result = sweep(toy, noisy | search(RATES | {"data.rows": [40, 48]}, trials=4, algorithm="random"))
    for trial in trials(result):
        alone = run(toy, noisy | {key: trial[key] for key in ("optimizer.lr", "data.rows")})
        assert history(alone, 0) == history(result, trial["trial"])


def test_tpe_closes_in_on_the_optimum(toy):
    def late_mean(algorithm):
        result = sweep(toy, scripted([0], {"uniform": [0, 1]}, algorithm=algorithm, trials=40))
        return sum(trial["val/loss"] for trial in trials(result)[20:]) / 20

    assert late_mean("tpe") < 0.25 < late_mean("random")


def test_asha_prunes_at_its_rungs(toy):
    scheduler = {"name": "asha", "grace_period": 2, "reduction_factor": 2}
    result = sweep(toy, scripted([0] * 6, [5, 9, 1, 4, 0], scheduler=scheduler))
    assert [trial["steps"] for trial in trials(result)] == [6, 2, 6, 4, 6]
    assert result.trials.pruned == 2
    assert result.best.trial == 4


@pytest.mark.parametrize("promote", [False, True])
def test_no_trial_goes_beyond_ashas_max_t(toy, promote):
    result = sweep(toy, scripted([0] * 6, [3, 2, 1], scheduler={"name": "asha", "max_t": 4, "promote": promote}))
    assert max(trial["steps"] for trial in trials(result)) == 4


def test_the_median_rule_prunes_what_is_below_the_median(toy):
    result = sweep(toy, scripted([0] * 3, [1, 2, 3, 2.5, 1.5], scheduler="median"))
    assert [trial["steps"] for trial in trials(result)] == [3, 3, 3, 1, 3]


@pytest.mark.parametrize("scheduler", ["asha", "median"])
@pytest.mark.slow
def test_an_interrupted_tpe_sweep_decides_as_an_unbroken_one(toy, strike, scheduler):
    space = RATES | {"trainer.batch_size": [16, 8], "model.width": [4, 8]}
    overrides = search(space, trials=16, scheduler=scheduler) | {"trainer.epochs": 4}
    unbroken = sweep(toy, overrides | {"storage": "unbroken"})
    sweep(toy, overrides | {"search.trials": 12})
    strike(5, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    resumed = sweep(toy, overrides)
    assert history(resumed) == history(unbroken)
    assert [trial["state"] for trial in trials(resumed)] == [trial["state"] for trial in trials(unbroken)]
    assert resumed.trials.pruned > 0
    assert sum("started" in event for event in journal()) == 17


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_and_infinity_never_win(toy, mode):
    overrides = scripted([0, 0], [math.nan, 1, math.inf, 2, -math.inf, 3, 2.5]) | {"objective.mode": mode}
    result = sweep(toy, overrides)
    assert (result.state, result.trials.failed) == ("finished", 3)
    assert result.best.metrics["val/loss"] == {"min": 1, "max": 3}[mode]
    assert trials(result)[0]["steps"] == 1


def test_a_diverged_model_does_not_win_on_accuracy(toy):
    measured = {"trainable": "project/toy.py:Measured", "objective": "val/accuracy", "optimizer.lr": 0}
    result = sweep(toy, measured | search({"model.nan_at": [0, 999]}))
    assert result.best.trial == 1
    assert "val/loss is nan" in trials(result)[0]["error"]


@pytest.mark.slow
def test_one_bad_trial_does_not_end_the_sweep_and_can_be_retried(toy):
    overrides = search({"model.fail_at": [25, *range(100, 107)]})
    assert sweep(toy, overrides).trials.model_dump() == {"finished": 7, "pruned": 0, "failed": 1}
    assert sweep(toy, overrides).state == sweep(toy, overrides, retry_failed=True).state == "finished"
    assert [event.get("step", 0) for event in journal() if "started" in event and event["trial"] == 0] == [0, 20]


@pytest.mark.slow
def test_one_bad_value_at_the_start_of_a_grid_does_not_end_it(toy):
    result = sweep(toy, search({"model.fail_at": [0, 98, 99], "seed": {"int": [0, 5]}}) | {"trainer.steps": 1})
    assert result.trials.model_dump() == {"finished": 12, "pruned": 0, "failed": 6}


@pytest.mark.slow
def test_when_all_fail_the_sweep_stops_early_with_one_traceback(toy):
    arguments = ["model.fail_at=0", "search={trials: 50, algorithm: random, space: {seed: {int: [0, 999]}}}"]
    done = command("sweep", toy, "--local", *arguments, status=1)
    assert (done.stdout + done.stderr).count("Traceback") == 1
    assert "Gave up, since the first 5 trials all failed" in done.stdout


def test_only_the_best_trials_and_earlier_winners_keep_checkpoints(toy, monkeypatch):
    def write(location, *arguments, original=files.write, **options):
        original(location, *arguments, **options)
        counts.append(len(list(Path("runs").rglob("*.pt"))))

    counts = []
    monkeypatch.setattr(files, "write", write)
    overrides = scripted([2, 1, 3], list(range(50, 0, -1))) | {"checkpoint.keep": 3}
    early = sweep(toy, overrides | {"search.trials": 10, "search.algorithm": "grid"})
    result = sweep(toy, overrides)
    kept = {str(path.relative_to(result.folder)) for path in Path(result.folder).rglob("*.pt")}
    expected = {f"checkpoints/trial-00{trial}/step-000000{step}.pt" for trial in (47, 48, 49) for step in (2, 3)}
    assert kept == expected | {str(Path(early.best.checkpoint).relative_to(result.folder))}
    assert max(counts) == len(kept) + 3  # and the running trial's last two, with the one that is being written


def test_test_data_is_scored_for_the_winner_only_at_its_best_checkpoint(toy):
    result = sweep(toy, scripted([3, 1, 2], [1, 0, 2]) | {"data.test_rows": 4})
    assert [series(result, "test/loss", trial) for trial in range(3)] == [{}, {2: 1.0}, {}]
    assert result.best.metrics == {"val/loss": 1.0, "test/loss": 1.0}


@pytest.mark.slow
def test_a_time_budget_ends_the_sweep_and_is_not_spent_twice(toy):
    overrides = search(RATES, time="1s", algorithm="random") | {"model.pause": 0.001, "trainer.epochs": 1}
    result = sweep(toy, overrides)
    assert result.state == "finished"
    assert outcomes(sweep(toy, overrides)) == outcomes(result)
    assert sweep(toy, overrides | {"search.time": "2s"}).trials.finished > result.trials.finished
