"""Schedulers that pause trials and copy them, and Tune's own classes by dotted path."""

import json
from pathlib import Path

import pytest
import torch
from support import as_arguments, history, journal, result_of, scripted, search, series, starts, sweep, trials
from tracking import runs_of

from orchestration import InputError

RATES = {"optimizer.lr": {"loguniform": [1e-5, 1e-1]}}
POPULATION = search(RATES, trials=4, algorithm="random", scheduler="pbt") | {"data.rows": 16, "trainer.epochs": 5}
PLUG_INS = """
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

class Impatient(FIFOScheduler):
    def __init__(self, above):
        super().__init__()
        self.above = above

    def on_trial_result(self, controller, trial, result):
        return self.STOP if result[self.metric] > self.above else self.PAUSE

class Halving(Searcher):
    def __init__(self, points_to_evaluate=()):
        super().__init__()
        self.points, self.costs, self.asked = list(points_to_evaluate), [16.0], set()

    def suggest(self, trial_id):
        self.asked.add(trial_id)
        return self.points.pop(0) if self.points else {"model.free.offset": min(self.costs) / 2}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.asked.remove(trial_id)
        self.costs.append(result["cost"])
"""


def clones(storage="runs"):
    return [event for event in journal(storage) if event["event"] == "clone"]


def steps(result):
    return [trial["steps"] for trial in trials(result)]


def test_pbt_copies_the_weights_and_the_mutation_takes_effect(toy):
    """With plain SGD and one batch to an epoch, the next weights follow from the donor's and the new rate."""
    one_step = {"data.rows": 8, "optimizer": {"name": "SGD"}, "checkpoint.numbered": "1 step"}
    result = sweep(toy, POPULATION | one_step)

    def weights(trial, step):
        return torch.load(f"{result.folder}/checkpoints/trial-{trial:04d}/step-{step:07d}.pt")["model"]["0.weight"]

    assert len(clones()) == 4
    for step, clone in enumerate(clones(), start=1):
        rates = {name: series(result, "train/lr", clone[name])[step + 1] for name in ("trial", "donor")}
        moves = {name: weights(clone[name], step + 1) - weights(clone["donor"], step) for name in rates}
        assert rates["trial"] == clone["params"]["optimizer.lr"]
        assert 1e-5 <= rates["trial"] <= 1e-1
        assert not weights(clone["trial"], step).equal(weights(clone["donor"], step))
        torch.testing.assert_close(moves["trial"], moves["donor"] * rates["trial"] / rates["donor"], rtol=0, atol=1e-6)
    assert any(series(result, "train/lr", c["trial"])[5] != series(result, "train/lr", c["donor"])[5] for c in clones())


def test_pbt_mutates_under_a_schedule_and_clones_take_their_donors_shape(toy):
    space = RATES | {
        "model.width": [4, 8],
        "optimizer.momentum": {"uniform": [0, 0.9], "when": {"optimizer.name": "SGD"}},
    }
    overrides = {"search.space": space | {"optimizer.name": ["SGD", "Adam"]}, "search.trials": 8, "data.test_rows": 4}
    result = sweep(toy, POPULATION | overrides | {"lr_scheduler": {"name": "ExponentialLR", "gamma": 0.5}})

    assert result.trials.finished == 8
    for trial in filter(lambda trial: trial["lineage"], trials(result)):
        for clone in json.loads(trial["lineage"]):
            expected = clone["params"]["optimizer.lr"] * 0.5 ** (clone["step"] // 2)
            assert series(result, "train/lr", trial["trial"])[clone["step"] + 2] == pytest.approx(expected)
            assert ("optimizer.momentum" in clone["params"]) == (clone["params"]["optimizer.name"] == "SGD")


@pytest.mark.slow
def test_pbt_that_keeps_one_trial_survives_twenty_exploits_and_a_kill(toy, strike):
    overrides = POPULATION | {"trainer.epochs": 21, "checkpoint.keep": 1, "replicates.seeds": 2}
    unbroken = sweep(toy, overrides | {"storage": "unbroken"})
    strike(21, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    result = sweep(toy, overrides)

    assert (len(clones()), result.trials.finished) == (20, 4)
    assert history(result, replicate=1) == history(unbroken, replicate=1)
    assert len({path.parent for path in Path(result.folder).rglob("*.pt")}) == 1
    rates = [stage["params"]["optimizer.lr"] for stage in result.best.schedule]
    assert rates == [series(result, "train/lr", s["trial"])[s["from_step"] + 2] for s in result.best.schedule]
    assert len(rates) > 1


@pytest.mark.slow
def test_pbt_goes_on_when_a_member_fails_and_can_be_extended(toy):
    overrides = POPULATION | {"search.space": RATES | {"model.fail_at": [99, 3]}, "search.algorithm": "grid"}
    overrides["search.space"] |= {"optimizer.lr": [0.1, 0.01, 0.001, 0.0001]}
    result = sweep(toy, overrides | {"search.trials": 5, "search.scheduler": {"name": "pbt", "burn_in_period": 2}})
    assert result.trials.model_dump() == {"finished": 4, "pruned": 0, "failed": 1}
    first = sweep(toy, POPULATION)
    assert (sweep(toy, POPULATION | {"search.trials": 8}).folder, steps(first)) == (first.folder, [10] * 8)


@pytest.mark.slow
def test_pbt_on_ray_equals_pbt_in_process_and_mlflow_has_the_lineage(toy):
    expected = sweep(toy, POPULATION | {"storage": "local"})
    result = result_of("sweep", toy, *as_arguments(POPULATION), "mlflow.enabled=true")

    assert history(result) == history(expected)
    client, _, children = runs_of(result)
    last = clones()[-1]
    child = children[last["trial"]]
    assert child.data.tags["orchestration.donor"] == str(last["donor"])
    assert (
        client.get_metric_history(child.info.run_id, "params/optimizer.lr")[-1].value == last["params"]["optimizer.lr"]
    )


def test_fused_pbt_equals_unfused(toy):
    overrides = POPULATION | {"trainable": "project/toy.py:Toy"}
    fused = sweep(toy, overrides | {"search.fuse": 4})
    assert {event["started"]["cohort_width"] for event in starts()} >= {4}
    torch.testing.assert_close(history(fused), history(sweep(toy, overrides, fresh=True)), rtol=0, atol=1e-5)


def test_hyperband_halves_each_bracket(toy):
    """For 9 epochs its brackets have 3 trials from 9 epochs, 5 from 3, and 9 from 1."""
    result = sweep(toy, scripted([0] * 9, list(range(17)), scheduler="hyperband"))
    assert steps(result) == [9, 9, 9, 9, 9, 3, 3, 3, 9, 3, 3, 1, 1, 1, 1, 1, 1]
    assert result.trials.model_dump() == {"finished": 6, "pruned": 11, "failed": 0}


def test_hyperband_is_not_stalled_by_a_trial_that_ends_early(toy):
    overrides = scripted([0] * 9, [*range(16), float("nan")], scheduler="hyperband")
    assert steps(sweep(toy, overrides))[8:] == [9, 3, 3, 1, 1, 1, 1, 1, 1]


def test_promotion_uses_the_textbook_budget_when_the_worst_come_first(toy, strike):
    overrides = scripted([0] * 9, list(range(9, 0, -1)), scheduler={"name": "asha", "promote": True})
    strike(2, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    result = sweep(toy, overrides)
    assert steps(result) == [1, 1, 3, 1, 1, 3, 1, 1, 9]
    assert result.trials.model_dump() == {"finished": 1, "pruned": 8, "failed": 0}


def test_promotion_lets_the_best_finish_however_late_it_comes(toy):
    overrides = scripted([0] * 9, [4, 3, 2, 1], scheduler={"name": "asha", "promote": True})
    assert steps(sweep(toy, overrides)) == [1, 1, 3, 9]


def test_a_scheduler_and_a_searcher_by_dotted_path(toy):
    (toy.parent / "plug_ins.py").write_text(PLUG_INS)
    scheduler = {"name": "project/plug_ins.py:Impatient", "above": 3}
    overrides = scripted([0, 0], {"uniform": [0, 16]}, algorithm="project/plug_ins.py:Halving", scheduler=scheduler)
    sweep(toy, overrides | {"search.trials": 2})
    result = sweep(toy, overrides | {"search.trials": 4})
    assert [(trial["model.free.offset"], trial["steps"]) for trial in trials(result)] == [
        (8, 1),
        (4, 1),
        (2, 2),
        (1, 2),
    ]


def test_tunes_own_classes_by_dotted_path(toy):
    scheduler = {"name": "ray.tune.schedulers.ASHAScheduler", "grace_period": 2, "reduction_factor": 2}
    assert steps(sweep(toy, scripted([0] * 6, [5, 9, 1, 4, 0], scheduler=scheduler))) == [6, 2, 6, 4, 6]

    algorithm = {"name": "ray.tune.search.optuna.OptunaSearch", "seed": 1}
    overrides = scripted([0], {"uniform": [0, 1]}, algorithm=algorithm, trials=20)
    sweep(toy, overrides)
    later = trials(sweep(toy, overrides | {"search.trials": 29}))[20:]
    assert sum(trial["val/loss"] for trial in later) / 9 < 0.25


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scheduler": "pbd"}, "Did you mean 'pbt'"),
        ({"scheduler": {"name": "pbt", "grace_period": 2}}, "which pbt doesn't take"),
        ({"scheduler": "pbt", "space": {"model.width": [2, 4]}}, "nothing that PBT can change"),
        ({"scheduler": "pbt", "space": RATES | {"trainer.batch_size": [2, 4]}}, "keep in step"),
        ({"scheduler": "torch.nn.Linear"}, "should be a subclass"),
        ({"scheduler": {"name": "ray.tune.schedulers.ASHAScheduler", "rungs": 2}}, "unexpected keyword"),
        ({"algorithm": {"name": "ray.tune.search.optuna.OptunaSearch", "mode": "max"}}, "follow from the objective"),
        ({"algorithm": "bayes"}, "should be grid, random, tpe or gp"),
    ],
)
def test_wrong_plug_ins_are_refused_before_there_is_a_folder(toy, settings, expected):
    with pytest.raises(InputError, match=expected):
        sweep(toy, {"search": {"space": RATES, "trials": 4} | settings})
    assert not Path("runs").exists()


def test_rays_pb2_clones_trials_within_its_bounds(toy):
    bounds = {"optimizer.lr": [1e-3, 1e-2]}
    scheduler = {"name": "ray.tune.schedulers.pb2.PB2", "perturbation_interval": 1, "hyperparam_bounds": bounds}
    result = sweep(
        toy, POPULATION | {"search.scheduler": scheduler, "search.space": {"optimizer.lr": {"uniform": [1e-3, 1e-2]}}}
    )
    assert (result.trials.finished, len(clones())) == (4, 4)
    for step, clone in enumerate(clones(), start=1):
        assert (
            1e-3 <= series(result, "train/lr", clone["trial"])[2 * step + 2] == clone["params"]["optimizer.lr"] <= 1e-2
        )


def test_rays_scheduler_for_bohb_halves_its_bracket(toy):
    result = sweep(toy, scripted([0] * 9, list(range(9)), scheduler="ray.tune.schedulers.HyperBandForBOHB"))
    assert steps(result) == [9, 3, 3, 1, 1, 1, 1, 1, 1]
