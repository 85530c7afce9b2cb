"""Stages, planned ahead or decided at a resume; iterable data; and beginnings that trials share."""

import json
from pathlib import Path

import pytest
import torch
from support import (
    as_arguments,
    assert_same_training,
    history,
    last_state,
    result_of,
    run,
    search,
    series,
    starts,
    sweep,
    trials,
)
from tracking import runs_of

import orchestration
from orchestration import InputError

SOURCES = {"a": {"rows": 40}, "b": {"rows": 20, "first": 1000}}
BASE = {"trainable": "project/staged.py:Staged", "trainer.epochs": None, "sources": SOURCES, "model.dropout": 0.2}
STAGES = [
    {"duration": "7 steps", "data": "a"},
    {"duration": "2 epochs", "data": "b", "batch_size": 6, "lr": 0.1},
    {"duration": "80 samples", "data": {"a": 3, "b": 1}},
]
PLANNED = BASE | {"curriculum": STAGES, "lr_scheduler": {"name": "ExponentialLR", "gamma": 0.9, "interval": "step"}}
SAME_RATES = BASE | {"trainer.log_every": "1 step"}


def joined(batches):
    return [row for batch in batches for row in batch]


def training(result):
    return {key: value for key, value in history(result).items() if key[2] in ("train/loss", "train/row", "train/lr")}


def steps_trained(result):
    return sum(trial["steps"] - (trial.get("shared_steps") or 0) for trial in trials(result))


def assert_each_as_alone(toy, overrides, result):
    alone = sweep(toy, overrides | {"search.share": False, "storage": "alone", "checkpoint.keep": 99})
    assert history(result) == history(alone)
    for trial in filter(lambda trial: trial["last_checkpoint"], trials(result)):
        ours, theirs = (last_state(one, trial["trial"]) for one in (result, alone))
        torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert Path(result.best.checkpoint).exists()


def test_stages_follow_each_other_while_the_rest_carries_on(toy, batches):
    result = run(toy, PLANNED | {"trainer.log_every": "1 step", "mlflow.enabled": True})
    seen = batches()

    assert list(map(len, seen)) == [8] * 7 + [6, 6, 6, 2] * 2 + [8] * 10
    assert sorted(joined(seen[:5])) == list(range(40))
    assert sorted(joined(seen[7:11])) == sorted(joined(seen[11:15])) == list(range(1000, 1020))
    assert all(sum(row >= 1000 for row in batch) == 2 for batch in seen[15:])
    assert sorted(row for batch in seen[15:] for row in batch if row >= 1000) == list(range(1000, 1020))
    expected = {step: (0.1 if 7 < step <= 15 else 0.01) * 0.9 ** (step - 1) for step in range(1, 26)}
    assert series(result, "train/lr") == pytest.approx(expected)
    assert last_state(result)["optimizers"]["main"]["state"][0]["step"] == 25

    each = [series(result, f"val/{name}/loss") for name in "ab"]
    assert list(each[1]) == [5, 7, 11, 15, 23, 25]
    assert series(result, "val/loss") == pytest.approx({step: (each[0][step] + each[1][step]) / 2 for step in each[0]})
    stages = last_state(result)["stages"]
    assert [(stage["end"], len(stage["data"])) for stage in stages] == [(7, 1), (15, 1), (25, 2)]
    assert json.loads(runs_of(result)[1].data.tags["orchestration.stages"]) == stages
    assert stages[1]["data"][0]["fingerprint"] in Path(orchestration.report(result.folder, "page.html")).read_text()
    assert orchestration.evaluate(result.folder).metrics == result.best.metrics


def test_a_stages_rate_is_the_one_that_the_optimizer_uses(toy):
    one = BASE | {
        "optimizer": {"name": "SGD", "lr": 0.01},
        "curriculum": [{"duration": "5 steps", "data": "a", "lr": 0.5}],
    }
    plain = one | {"optimizer.lr": 0.5, "curriculum": [{"duration": "5 steps", "data": "a"}]}
    assert_same_training(run(toy, one), run(toy, plain), 1e-6)


@pytest.mark.parametrize("step", [3, 6, 12, 19])
@pytest.mark.slow
def test_a_stop_in_any_stage_resumes_bit_for_bit(toy, strike, step):
    unbroken = run(toy, PLANNED | {"storage": "unbroken"})
    strike(step, "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        run(toy, PLANNED)
    assert_same_training(run(toy, PLANNED), unbroken)


@pytest.mark.slow
def test_two_workers_see_the_stages_mixtures_and_iterables_that_one_does(toy):
    overrides = PLANNED | {"model.dropout": 0, "trainer.log_every": "1 step", "sources.a.iterable": "resumable"}
    overrides |= {"trainer.val_batch_size": 8}
    two = result_of("run", toy, *as_arguments(overrides), "resources={workers: 2, cpus: 0.5}")
    assert_same_training(two, run(toy, overrides, fresh=True), 1e-5)


@pytest.mark.parametrize("duration", ["7 steps", "1 step"])
@pytest.mark.slow
def test_a_stage_added_at_a_resume_trains_as_if_it_had_been_planned(toy, capsys, duration):
    """The first run had no curriculum, and stopped in mid-epoch. A shorter duration means: up to here."""
    first = run(toy, SAME_RATES | {"sources": {}, "data.rows": 40, "trainer.steps": 7})
    later = run(
        toy, SAME_RATES | {"curriculum": STAGES, "curriculum.0.duration": duration, "trainer.resume_from": first.folder}
    )
    planned = run(toy, SAME_RATES | {"curriculum": STAGES})

    assert training(first) | training(later) == training(planned)
    assert ("ends at step 7" in capsys.readouterr().out) == (duration == "1 step")
    more = [STAGES[0] | {"duration": duration}, *STAGES[1:], {"duration": "1 epoch", "data": "b"}]
    assert (
        min(series(run(toy, SAME_RATES | {"curriculum": more, "trainer.resume_from": later.folder}), "train/loss"))
        == 26
    )


def test_a_lengthened_stage_goes_on_at_the_exact_sample(toy):
    first = run(toy, SAME_RATES | {"curriculum": STAGES})
    longer = SAME_RATES | {"curriculum": STAGES, "curriculum.2.duration": "30 steps"}
    assert training(first) | training(run(toy, longer | {"trainer.resume_from": first.folder})) == training(
        run(toy, longer)
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"curriculum.0.duration": "8 steps"}, r"curriculum.0: was trained with its end at step 7 \(now 8\)"),
        ({"curriculum.1.lr": 0.2}, r"curriculum.1: was trained with lr 0.1 \(now 0.2\)"),
        ({"curriculum.2.data.b": 2}, r"curriculum.2: was trained with other data.*0.75 a .*now 0.6 a"),
        ({"sources.b.first": 2000}, "curriculum.1: was trained with other data"),
        ({"curriculum": STAGES[:2]}, "has got to stage 2"),
    ],
)
def test_a_change_to_the_past_is_refused_with_what_differs(toy, change, expected):
    first = run(toy, PLANNED)
    with pytest.raises(InputError, match=expected):
        run(toy, PLANNED | {"trainer.resume_from": first.folder} | change)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"curriculum.0.data": "aa"}, "not in sources. Did you mean 'a'"),
        ({"curriculum.0.duration": 5}, "with its unit"),
        ({"curriculum.0.duration": "5k tokens"}, "tokens_per_sample"),
        ({"curriculum.0.sequence_length": 5}, "data.sequence_length"),
        ({"curriculum.2.data": {"a": 0}}, "weight above 0"),
        ({"sources.b.row": 5}, r"sources.b.row: is not a known key. Did you mean 'rows'"),
        ({"trainer.epochs": 2}, "can't go with a curriculum"),
    ],
)
def test_unsound_curricula_are_refused(toy, change, expected):
    with pytest.raises(InputError, match=expected):
        run(toy, PLANNED | change)


def test_later_tables_get_the_first_ones_preprocessing():
    Path("tables").mkdir()
    for name, shift in (("old", 0), ("new", 100)):
        Path(f"tables/{name}.csv").write_text(
            "a,y\n" + "".join(f"{row + shift},{row % 2 or shift > 0:d}\n" for row in range(20))
        )
    Path("tables/both.yaml").write_text(
        "trainable: tabular\ndata: {path: old.csv, target: y}\nsources: {new: {path: new.csv}}\n"
        "mlflow: {enabled: false}\ncurriculum: [{duration: 1 epoch}, {duration: 1 epoch, data: new}]"
    )
    result = run("tables/both.yaml")
    scored = orchestration.evaluate(result.folder, split="train").metrics["train/new/loss"]
    assert last_state(result)["info"]["numeric"]["a"]["mean"] < 20
    assert scored == pytest.approx(
        orchestration.evaluate(result.folder, data="tables/new.csv").metrics["data/loss"], rel=0.1, abs=1e-3
    )


@pytest.mark.parametrize("kind", ["resumable", "plain"])
def test_iterable_data_resumes_exactly_and_seeks_if_it_can(toy, strike, capsys, monkeypatch, batches, kind):
    overrides = BASE | {"sources": {}, "data.iterable": kind, "trainer.steps": 60, "trainer.validate_every": "25 steps"}
    unbroken = run(toy, overrides | {"storage": "unbroken"})
    assert joined(batches()) == [row % 50 for row in range(480)]
    assert ("can't resume" in capsys.readouterr().out) == (kind == "plain")
    strike(57, "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides)
    monkeypatch.setenv("TOY_READS", "reads")

    assert_same_training(run(toy, overrides), unbroken)
    assert (len(Path("reads").read_text()) < 200) == (kind == "resumable")


@pytest.mark.parametrize(
    ("changes", "space", "trained"),
    [
        (PLANNED, {"curriculum.2.data.b": [0, 1, 5], "curriculum.2.lr": [0.1, 0.01]}, 15 + 6 * 10),
        (PLANNED, {"curriculum.1.duration": {"choice": [3, 1, 2], "unit": "epochs"}}, 7 + 12 + 3 * 10),
        (
            PLANNED,
            {"curriculum.1.lr": [0.1, 0.2], "curriculum.2.lr": [0.1, 0.2], "seed": [0, 1]},
            2 * (7 + 2 * 8 + 4 * 10),
        ),
        (
            {"lr_scheduler": {"name": "MultiStepLR", "milestones": [1]}},
            {"lr_scheduler.milestones": [[2], [1], [3]]},
            60 + 40 + 20,
        ),
        ({"lr_scheduler": "cosine"}, {"trainer.epochs": [1, 2]}, 20 + 40),
        ({}, {"trainer.epochs": [2, 1, 3]}, 60),
    ],
)
@pytest.mark.slow
def test_a_shared_beginning_is_trained_once_with_the_same_bits_as_alone(toy, changes, space, trained):
    overrides = changes | search(space) | {"model.dropout": 0.2, "checkpoint.keep": 2}
    result = sweep(toy, overrides)
    assert steps_trained(result) == trained
    assert_each_as_alone(toy, overrides, result)
    assert len({path.parent for path in Path(result.folder).rglob("*.pt")}) == 2


@pytest.mark.slow
def test_sharing_works_under_tpe_with_replicates_and_across_a_kill(toy, strike):
    overrides = PLANNED | search({"curriculum.2.data.b": {"uniform": [0, 5]}}, trials=12, scheduler="asha")
    overrides |= {"replicates.seeds": 2, "checkpoint.keep": 1, "search.scheduler": {"name": "asha", "grace_period": 5}}
    sweep(toy, overrides | {"search.trials": 1})
    strike(20, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    result = sweep(toy, overrides)
    assert sum(trial["shared_steps"] == 15 for trial in trials(result)) >= 10
    assert_each_as_alone(toy, overrides, result)


@pytest.mark.slow
def test_sharing_on_ray(toy):
    overrides = PLANNED | search({"curriculum.2.lr": [0.1, 0.2, 0.3, 0.4]})
    result = result_of("sweep", toy, *as_arguments(overrides))
    assert sorted(event.get("step", 0) for event in starts()) == [0, 15, 15, 15]
    assert_each_as_alone(toy, overrides, result)
