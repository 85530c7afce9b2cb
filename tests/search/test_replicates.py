"""Seeds and folds: each is its own run, and they are pruned and ranked as one."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.stats
import torch
from support import as_arguments, command, history, result_of, run, scripted, search, series, starts, sweep, trials
from tracking import runs_of

import orchestration
from orchestration import DataSettings, InputError, split_rows
from orchestration.config.search import Replicates
from orchestration.console.text import with_interval
from orchestration.records.intervals import Sample
from orchestration.records.trials import RunRecord, Trial, Validation
from orchestration.trial.messages import Row, RunId


@pytest.fixture
def patients():
    generator = np.random.default_rng(0)
    subject = np.repeat(np.arange(40), 3)
    ill = subject % 4 == 0
    columns = {"subject": subject, "a": ill + generator.normal(size=120), "b": generator.normal(size=120), "ill": ill}
    pq.write_table(pa.table(columns), "patients.parquet")
    Path("patients.yaml").write_text(
        "trainable: tabular\ndata: {path: patients.parquet, target: ill, group: subject}\nmodel: {hidden: [4]}\n"
        "trainer: {epochs: 3, batch_size: 16}\nmlflow: {enabled: false}\n"
    )
    return "patients.yaml"


def best_losses(result, trial, replicates):
    return [min(series(result, "val/loss", trial, replicate).values()) for replicate in replicates]


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.slow
def test_each_seed_is_the_run_with_that_seed_and_the_result_is_their_mean(toy, fuse):
    plain = {"trainable": "project/toy.py:Toy", "model.dropout": 0.2, "data.test_rows": 9}
    result = run(toy, plain | {"seed": 5, "replicates": {"seeds": 8, "fuse": fuse}})
    alone = [run(toy, plain | {"seed": seed}) for seed in range(5, 13)]

    for replicate, single in enumerate(alone):
        torch.testing.assert_close(history(result, 0, replicate), history(single, 0), rtol=0, atol=1e-5 * fuse)
    assert (trials(result)[0]["cohort_width"] > 1) == fuse
    for metric in ("val/loss", "test/loss"):
        scores = [single.best.metrics[metric] for single in alone]
        assert result.best.metrics[metric] == pytest.approx(np.mean(scores), abs=1e-5)
        expected = scipy.stats.t.interval(0.95, 7, np.mean(scores), scipy.stats.sem(scores))
        assert result.best.intervals[metric] == pytest.approx(expected, abs=1e-5)


def test_pruning_and_ranking_go_by_the_mean_and_resume_in_mid_group(toy, strike, capsys):
    """Offset 6 is ahead on its first seed, and offset 4 is behind on it."""
    by_seed = {"by_seed": {"6 0": -3.0, "6 1": 3.0, "4 0": 2.5, "4 1": -2.5}, "luck": 0.01}
    overrides = scripted([2, 1, 0], [5, 6, 4, 50], scheduler="asha") | {"replicates.seeds": 3}
    overrides["model.free"] |= by_seed
    unbroken = sweep(toy, overrides | {"storage": "unbroken"})
    board = capsys.readouterr().out
    sweep(toy, overrides | {"search.trials": 2, "search.algorithm": "grid"})
    strike(1, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    result = sweep(toy, overrides)

    assert [(t["state"], t["steps"], t["replicates"]) for t in trials(result)] == [
        ("finished", 3, 3),
        ("pruned", 1, 3),
        ("finished", 3, 3),
        ("pruned", 1, 3),
    ]
    assert all(history(result, replicate=index) == history(unbroken, replicate=index) for index in range(3))
    assert (result.best.trial, result.best.ties) == (2, [0, 1])
    assert result.best.metrics["val/loss"] == pytest.approx(4, abs=0.03)
    assert all(words in board for words in ("95% interval", "can't tell", "worse"))


def test_one_failed_replicate_fails_its_trial(toy):
    overrides = scripted([0, 0], [1, 2, 3]) | {"replicates.seeds": 3}
    overrides["model.free"] |= {"by_seed": {"1 1": float("nan")}}
    result = sweep(toy, overrides)
    assert (result.trials.failed, result.best.trial) == (1, 1)
    assert [event["replicate"] for event in starts() if event["trial"] == 0] == [0, 1]


def test_confirmation_on_fresh_seeds_is_free_of_selection_luck(toy):
    """All trials are truly 0 or a little worse, so the winner's lower score is luck."""
    overrides = scripted([0], {"uniform": [0, 1e-3]}, trials=40, algorithm="random")
    overrides["model.free"] |= {"luck": 1.0}
    first = sweep(toy, overrides)
    result = sweep(toy, overrides | {"search.confirm": 30, "search.confirm_top": 2})

    assert (result.folder, result.best.trial) == (first.folder, first.best.trial)
    assert result.best.metrics["val/loss"] < result.best.confirmed.interval[0]
    assert result.best.confirmed.interval[0] < 0 < result.best.confirmed.interval[1]
    assert result.best.confirmed.mean == pytest.approx(np.mean(best_losses(result, result.best.trial, range(1, 31))))
    assert len(starts()) == 40 + 2 * 30


def test_folds_are_stratified_keep_subjects_together_and_are_saved(patients):
    result = run(patients, {"replicates.folds": 5, "data.test": 0.25})
    held_out = pq.read_table(f"{result.folder}/splits.parquet").to_pandas()
    held_out["subject"] = held_out["row"] // 3
    val, test = (held_out[held_out["split"] == name] for name in ("val", "test"))

    assert sorted([*val["row"], *set(test["row"])]) == list(range(120))
    assert val.groupby("subject")["fold"].nunique().max() == 1
    assert not set(val["subject"]) & set(test["subject"])
    assert set(val[val["subject"] % 4 == 0].groupby("fold").size()) <= {3, 6}
    alone = run(patients, {"data.val": {"fold": 3, "of": 5}, "data.test": 0.25})
    torch.testing.assert_close(history(result, 0, 3), history(alone, 0), rtol=0, atol=1e-5)


def test_the_intervals_of_a_result_and_of_evaluate_are_bounded(patients):
    result = run(patients, {"replicates.folds": 2})
    intervals = result.best.intervals
    assert intervals["val/auroc"][1] == orchestration.evaluate(result.folder).intervals["val/auroc"][1] == 1
    assert all(0 <= low <= high <= 1 for name, (low, high) in intervals.items() if "loss" not in name)


def test_folds_of_one_size_are_fused(patients):
    overrides = {"replicates.folds": 4, "data.group": None} | search({"optimizer.lr": [0.01, 0.1]})
    fused, single = sweep(patients, overrides | {"search.fuse": 8}), sweep(patients, overrides, fresh=True)
    assert [trial["cohort_width"] for trial in trials(fused)] == [8, 8]
    for fold in range(4):
        torch.testing.assert_close(history(fused, replicate=fold), history(single, replicate=fold), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_each_outer_fold_picks_its_own_winner_before_its_test_rows_are_scored(patients):
    nested = {"replicates": {"folds": 2, "test_folds": 4}, "checkpoint.keep": 1, "optimizer.lr": 0.5}
    result = sweep(patients, nested | search({"seed": {"int": [0, 4]}}))
    points = pq.read_table(f"{result.folder}/metrics.parquet", filters=[("metric", "=", "test/loss")]).to_pylist()

    inner = [[sum(best_losses(result, trial, [2 * fold, 2 * fold + 1])) for trial in range(5)] for fold in range(4)]
    assert {point["replicate"]: point["trial"] for point in points} == {n: np.argmin(inner[n // 2]) for n in range(8)}
    assert len({point["trial"] for point in points}) > 1
    assert result.best.metrics["test/loss"] == pytest.approx(np.mean([point["value"] for point in points]))


@pytest.mark.parametrize("seed", range(20))
def test_any_folds_share_out_every_row_and_no_group(seed):
    generator = np.random.default_rng(seed)
    count, folds = generator.integers(30, 90), int(generator.integers(2, 6))
    classes = generator.integers(0, 3, count) if seed % 2 else None
    groups = generator.integers(0, 12, count) if seed % 3 else np.arange(count)
    parts = [
        split_rows(count, DataSettings(val={"fold": fold, "of": folds}, test=0.2), classes, groups)
        for fold in range(folds)
    ]
    assert sorted([*parts[0].test, *(row for part in parts for row in part.val)]) == list(range(count))
    for part in parts:
        assert sum(len(set(groups[rows])) for rows in part) == len(set(groups))
        assert len(part.val)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"replicates.folds": 3}, "val data is fixed"),
        ({"replicates.seeds": 2, "search.space.seed": [1, 2]}, "varied by replicates"),
        ({"replicates": {"seeds": 1000, "folds": 1000}}, "the limit is 10,000"),
    ],
)
def test_replicates_that_cannot_be_made_are_refused(toy, overrides, expected):
    with pytest.raises(InputError, match=expected):
        sweep(toy, {"search.space.optimizer.lr": [0.1]} | overrides)


def test_an_interval_stays_within_its_metrics_bounds():
    shares = Sample([0.92, 0.99, 1.0], False)
    low, high = shares.interval
    assert high > 1
    assert shares.interval_of("val/accuracy") == shares.interval_of("test/dice/2") == (low, 1)
    assert shares.interval_of("val/dice_loss") == shares.interval_of("val/score") == (low, high)
    assert Sample([92, 99, 100], False).interval_of("val/accuracy") == pytest.approx((100 * low, 100 * high))
    assert Sample([0.1, 0.9], False).interval_of("val/rmse")[0] == 0
    assert with_interval(shares.mean, (low, 1)) == "0.97 (0.8617 to 1)"
    assert with_interval(shares.mean, (low, high)) == "0.97 ± 0.11"


@pytest.mark.parametrize(("design", "count"), [({"seeds": 3}, 3), ({"seeds": 10}, 10), ({"folds": 5}, 5)])
def test_intervals_have_their_stated_coverage(design, count):
    """Scores of K folds are simulated with the correlation 1/K that the correction assumes."""
    generator, design = np.random.default_rng(0), Replicates(**design)
    shared = 1 / count if design.folds > 1 else 0
    scores = shared**0.5 * generator.normal(size=(10_000, 1)) + (1 - shared) ** 0.5 * generator.normal(
        size=(10_000, count)
    )
    intervals = np.array([Sample.of(row, design).interval for row in scores.tolist()])
    assert np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) == pytest.approx(0.95, abs=0.007)


@pytest.mark.parametrize("design", [{"seeds": 5}, {"folds": 5}])
def test_an_equal_is_seldom_called_worse_than_a_lucky_winner_and_a_clear_loser_is(design):
    generator, design = np.random.default_rng(0), Replicates(**design)
    wrong = right = 0
    for sweep_scores in generator.normal(size=(2000, 16, 5)):
        samples = [Sample.of(scores, design) for scores in sweep_scores.tolist()]
        winner = min(samples, key=lambda sample: sample.mean)
        wrong += samples[0].is_above(winner, 15)
        right += Sample.of(sweep_scores[0] + 8, design).is_above(winner, 15)
    assert wrong / 2000 <= 0.05
    assert right / 2000 > 0.95


@pytest.mark.slow
def test_replicates_on_ray_equal_those_in_process_and_are_one_mlflow_run(toy):
    """Two slots, so replicates of one trial wait for each other across workers."""
    overrides = search({"optimizer.lr": [0.03, 1e-5, 1e-6]}, scheduler="hyperband", confirm=2, confirm_top=1)
    overrides |= {"replicates.seeds": 3, "model.dropout": 0.2}
    expected = sweep(toy, overrides | {"storage": "local"})
    result = result_of("sweep", toy, *as_arguments(overrides), "mlflow.enabled=true")

    assert all(history(result, replicate=index) == history(expected, replicate=index) for index in range(5))
    client, _, children = runs_of(result)
    points = {
        name: {point.step: point.value for point in client.get_metric_history(children[0].info.run_id, name)}
        for name in ("val/loss", "replicate-2/val/loss")
    }
    assert len(children) == 3
    assert points["replicate-2/val/loss"] == series(result, "val/loss", 0, 2)
    assert points["val/loss"][60] == pytest.approx(np.mean([series(result, "val/loss", 0, n)[60] for n in range(3)]))
    assert "fresh trainings" in command("status", "toy").stdout


def test_a_mean_curve_has_only_the_validations_that_no_replicates_evaluator_skipped():
    def replicate(numbers):
        rows = [Row(10 * number, number, 0.0, {"val/loss": number}) for number in numbers]
        validations = [Validation(row.epoch, row.step, row.metrics, "") for row in rows]
        return RunRecord(RunId(0), rows=rows, validations=validations)

    trial = Trial(0, {}, [replicate([1, 3, 4, 6]), replicate([1, 2, 4, 5, 6])])
    assert {row.step: row.metrics["val/loss"] for row in trial.curve} == {10: 1, 40: 4, 60: 6}
