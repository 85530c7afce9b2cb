from collections import Counter
from pathlib import Path

import pytest
import torch
from clusters import Head
from support import (
    as_arguments,
    assert_same_training,
    command,
    history,
    journal,
    last_state,
    result_of,
    run,
    scripted,
    series,
    starts,
    sweep,
    trials,
    wait_until,
)

import orchestration
from orchestration import InputError
from orchestration.backends.ray.capacity import Needs, NodeKind
from orchestration.config.experiment import Resources

ACTING = {"trainable": "project/acting.py:Remembering", "actors": {"count": 3, "sync_every": 3}, "model.dropout": 0.1}
PSI = {"trainable": "project/acting.py:Mislabelled", "actors.psi": True, "trainer.batch_size": 32}


def on_ray(verb, experiment, overrides, *flags, **options):
    return result_of(verb, experiment, *as_arguments(overrides), *flags, **options)


def trained(result):
    """All but validations, of which an evaluator may skip some."""
    state = last_state(result)
    points = {key: value for key, value in history(result).items() if key[2].startswith("train/")}
    untimed = {key: value for key, value in points.items() if key[2] not in ("train/queue_depth", "train/server_batch")}
    return untimed, state["model"], state["actors"]["buffers"], state["actors"]["cache"]


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_with_its_buffers_cache_and_waiting_tickets(toy, strike):
    overrides = ACTING | {"trainer.micro_batches": 2}
    unbroken = run(toy, overrides | {"storage": "unbroken"})
    strike(17, "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides)
    resumed = run(toy, overrides)

    assert [event.get("step", 0) for event in starts()] == [0, 18]
    assert_same_training(resumed, unbroken)
    torch.testing.assert_close(trained(resumed), trained(unbroken), rtol=0, atol=0)
    assert "bit-identical" in command("check", toy, *as_arguments(overrides), "--resume").stdout


def test_each_actor_keeps_to_its_shard_and_hears_from_the_others_and_lag_is_bounded(toy):
    result = run(toy, ACTING | {"actors.queue": 5, "trainer.log_every": "1 step"})

    buffers = last_state(result)["actors"]["buffers"]
    assert [{row % 3 for row in buffer} for buffer in buffers] == [{0}, {1}, {2}]
    assert {row for buffer in buffers for row in buffer} == set(range(160))
    assert list(series(result, "train/others").values())[-1] == 2
    assert max(series(result, "train/lag").values()) == (5 - 1) + (3 - 1)
    for most in (0, 1):
        limited = {"actors.max_lag": most, "trainer.micro_batches": 2, "trainer.log_every": "1 step"}
        result = run(toy, ACTING | limited)
        assert max(series(result, "train/lag").values()) == most
        state = last_state(result)["actors"]
        written = {*state["cache"], *state["writes"], *(key for one in state["tickets"] for key in one["writes"])}
        assert len(written) == 3 + 2 * 60


def test_a_category_with_corrupted_labels_loses_weight_for_every_actor(toy, strike):
    overrides = PSI | {"trainer": {"steps": 300, "batch_size": 32, "validate_every": "50 steps"}}
    result = run(toy, overrides | {"storage": "unbroken"})
    strike(104, "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides)

    last = {name: value for (step, name), value in history(result, 0).items() if step == 300}
    assert last["train/psi/corrupted"] < 0.15 < 0.3 < min(last["train/psi/first"], last["train/psi/second"])
    assert max(last["train/seen_by_0"], last["train/seen_by_1"]) < 0.2
    drawn = sum(map(Counter, last_state(result)["actors"]["shards"]["drawn"]), Counter())
    assert drawn["corrupted"] < 0.6 * drawn["first"]
    assert_same_training(run(toy, overrides), result)
    assert series(result, "val/version") == {step: step for step in range(50, 301, 50)}
    assert orchestration.evaluate(result.folder).metrics == result.best.metrics


def test_a_section_that_is_turned_on_with_its_defaults_gets_a_folder_of_its_own(toy):
    plain = PSI | {"trainer.steps": 1, "actors.psi": False, "model.free.without_psi": 1}
    assert run(toy, plain).folder != run(toy, plain | {"actors.psi": True}).folder


def test_held_out_data_reaches_neither_the_weights_nor_batch_norm(toy):
    overrides = PSI | {"actors.psi": {"lr": 1e-30, "every": 2}, "model.free.samples_dropout": 1}
    first, second = run(toy, overrides), run(toy, overrides | {"trainable": "project/acting.py:OtherHeldOut"})

    assert last_state(first)["actors"]["psi"]["agreement"] != last_state(second)["actors"]["psi"]["agreement"]
    torch.testing.assert_close(last_state(first)["model"], last_state(second)["model"], rtol=0, atol=0)


def test_a_run_ends_with_the_reason_when_no_experience_comes(toy):
    result = run(toy, ACTING | {"model.free.barren_from": 6, "actors.patience": 30})

    assert result.state == "failed"
    assert "None for 30 batches in a row" in trials(result)[0]["error"]


def test_a_buffer_that_could_not_be_loaded_again_fails_the_run(toy):
    assert "PosixPath" in trials(run(toy, ACTING | {"model.free.unsafe_from": 30}))[0]["error"]


def test_batch_norm_never_gets_a_shards_last_row_alone(toy):
    assert run(toy, ACTING | {"data.rows": 51, "model.batch_norm": True}).state == "finished"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"actors.count": 3}, "actors: is for a trainable that has an act"),
        (ACTING | {"resources.workers": 2}, "resources.workers: has to be 1"),
        (ACTING | {"actors.psi": True}, "needs categories"),
        (ACTING | {"actors.server": "encoder"}, "actors.server: is not a module"),
        (ACTING | {"lr_scheduler": "plateau"}, "Set trainer.evaluator to false"),
        ({"resources.auxiliary.module": "9"}, "resources.auxiliary.module: is not a module"),
    ],
)
def test_what_cannot_work_is_refused_before_training(toy, overrides, expected):
    with pytest.raises(InputError, match=expected):
        run(toy, overrides)
    assert not Path("runs").exists()


def test_a_module_set_apart_on_the_same_device_trains_as_before(toy):
    apart = run(toy, ACTING | {"resources.auxiliary": {"module": "4", "gpus": 0}, "storage": "apart"})
    assert_same_training(apart, run(toy, ACTING))


@pytest.mark.parametrize(
    ("nodes", "resources", "cpus", "slots"),
    [
        ({(1, 0): 1}, {}, 0, 1),
        ({(2, 0): 1}, {}, 0.33, 1),
        ({(1, 0): 2}, {}, 0.33, 1),
        ({(8, 0): 1}, {}, 1, 2),
        ({(8, 1): 1, (8, 0): 1}, {"actors": {"cpus": 3}}, 3, 1),
        ({(8, 4): 1}, {"auxiliary": {"module": "m"}, "actors": {"gpus": 0.5}}, 1, 1),
    ],
)
def test_a_whole_group_is_fitted_to_the_cluster(nodes, resources, cpus, slots):
    nodes = Counter({NodeKind(*kind): count for kind, count in nodes.items()})
    needs = Needs.on(Resources(**resources), nodes, roles=("actors", "actors", "evaluator"))

    assert (needs.helpers[0].cpus, needs.slots(nodes)) == (cpus, slots)
    with pytest.raises(InputError, match="doesn't fit on"):
        Needs.on(Resources(actors={"cpus": 9}), nodes, roles=("actors",))
    with pytest.raises(InputError, match="doesn't fit on"):
        Needs.on(Resources(gpus=0, actors={"gpus": 0.6}), nodes, roles=("actors",) * 5)


@pytest.mark.slow
def test_policy_gradient_learns_to_balance_and_its_model_is_scored_again():
    result = run("balance", {"trainer.steps": 80})

    assert result.best.metrics["val/reward"] > 150
    assert orchestration.evaluate("balance").metrics == pytest.approx(result.best.metrics)


@pytest.mark.slow
def test_a_pruned_sweep_with_ray_actors_equals_one_in_a_single_process(toy):
    search = {"space": {"optimizer.lr": [1e-2, 1e-7, 3e-2]}, "scheduler": "asha"}
    overrides = ACTING | {"actors.count": 2, "search": search, "trainer.epochs": 9}
    local = sweep(toy, overrides | {"storage": "local"})
    with Head("--num-cpus=2", dashboard=False) as head:
        result = on_ray("sweep", toy, overrides, "--address", head.address)
        wait_until(head.is_idle)

    assert [trial["state"] for trial in trials(result)] == [trial["state"] for trial in trials(local)]
    assert result.trials.pruned
    torch.testing.assert_close(trained(result), trained(local), rtol=0, atol=0)
    scored = {key: value for key, value in history(result).items() if key[2] == "val/loss"}
    assert scored.items() <= history(local).items()
    assert len({event["started"]["process"] for event in starts()}) == 1


@pytest.mark.slow
def test_a_dead_actor_is_replaced_with_its_buffer_while_the_learner_goes_on(toy, tmp_path):
    free = {"dies_at": 21, "marker": f"{tmp_path}/died"}
    result = on_ray("run", toy, ACTING | {"model.free": free, "model.pause": 0.04, "trainer.epochs": 20})

    assert Path(free["marker"]).exists()
    assert len(starts()) == 1
    for buffer in last_state(result)["actors"]["buffers"]:
        assert any(versions[0] < 21 and versions[-1] > 300 for versions in buffer.values())


@pytest.mark.slow
def test_a_mistake_in_act_and_an_actor_that_keeps_dying_each_fail_their_trial_with_the_reason(toy):
    space = {"model.free": {"choice": [{"mistake": 1}, {"always_dies": 1}, {"slow": 0.02}]}}
    overrides = ACTING | {"actors.count": 1, "trainer.evaluator": False, "resources.retries": 1, "actors.max_lag": 0}
    result = on_ray("sweep", toy, overrides | {"search.space": space}, status=1)
    mistaken, dying, slow = trials(result)

    assert "a mistake in act" in mistaken["error"]
    assert "Actor 0 has died 2 times in a row" in dying["error"]
    assert slow["state"] == "finished"
    assert set(series(result, "train/lag", trial=2).values()) == {0}


@pytest.mark.slow
def test_a_server_batches_the_actors_requests_and_is_replaced_when_it_dies(toy, tmp_path):
    overrides = ACTING | {"trainable": "project/acting.py:Served", "actors.server": "0", "trainer.evaluator": False}
    space = {"model.free": {"choice": [{}, {"server_marker": f"{tmp_path}/died"}]}}
    result = on_ray("sweep", toy, overrides | {"search.space": space})

    local = run(toy, overrides | {"storage": "local"})
    torch.testing.assert_close(last_state(result)["model"], last_state(local)["model"], rtol=1e-4, atol=1e-4)
    assert max(series(result, "train/server_batch").values()) > 1
    assert Path(tmp_path, "died").exists()
    assert result.trials.finished == 2


@pytest.mark.slow
def test_any_experience_reaches_the_learner_as_it_was_and_patience_ends_the_run_where_it_would_locally(toy):
    overrides = {"trainable": "project/acting.py:Unusual", "actors": {"count": 1, "server": "0"}, "optimizer.lr": 0.3}
    overrides |= {"trainer": {"patience": 2, "validate_every": "2 steps", "batch_size": 8}}
    result = on_ray("sweep", toy, overrides | {"search.space": {"model.free": {"choice": [{}, {"peeks": 1}]}}})
    local = run(toy, overrides | {"storage": "local"})

    assert series(result, "val/loss") == pytest.approx(series(local, "val/loss"), rel=1e-4)
    assert set(series(result, "train/reward").values()) == set(series(result, "val/reward").values()) == {0.5}
    assert "names a module that act() may only call" in trials(result)[1]["error"]


@pytest.mark.slow
def test_an_evaluator_scores_ordinary_training_late_and_outlives_its_own_death(toy, tmp_path):
    overrides = {"trainable": "project/acting.py:SlowlyScored", "trainer.epochs": 12, "model.pause": 0.02}
    blocking = run(toy, overrides | {"storage": "blocking", "model.pause": 0})
    free = {"slow": 0.05, "marker": f"{tmp_path}/died"}
    result = on_ray("run", toy, overrides | {"trainer.evaluator": True, "model.free": free})

    scored, every = series(result, "val/loss"), series(blocking, "val/loss")
    assert scored.items() < every.items()
    assert max(every) in scored
    assert series(result, "train/loss") == series(blocking, "train/loss")
    assert result.best.metrics["val/loss"] == min(scored.values())
    assert orchestration.evaluate(result.folder).metrics == pytest.approx(result.best.metrics)
    scorer = int(next(Path(result.folder).rglob("scored-by.txt")).read_text())
    assert scorer != starts()[0]["started"]["process"]


@pytest.mark.slow
def test_a_long_validation_by_the_evaluator_is_not_taken_for_a_hang(toy):
    overrides = {"trainable": "project/acting.py:SlowlyScored", "trainer.epochs": 1, "model.free.slow": 0.8}
    result = on_ray("run", toy, overrides | {"trainer.evaluator": True, "resources.timeout": "8s"})

    assert (result.state, len(starts())) == ("finished", 1)


@pytest.mark.slow
def test_with_an_evaluator_two_workers_keep_the_best_across_a_kill(toy, strike):
    overrides = scripted([0.5, *[0.9] * 59], [0]) | {"search": None, "trainer.evaluator": True, "model.pause": 0.03}
    overrides |= {"resources": {"workers": 2, "cpus": 0.5}, "checkpoint.numbered": "20 steps"}
    strike(50, "SIGKILL", rank=0)
    result = on_ray("run", toy, overrides | {"environment.env": ["TOY_STRIKE"]})

    assert len(starts()) == 2
    assert starts()[1]["step"] > 0
    assert result.best.checkpoint.endswith("step-0000001.pt")
    assert last_state(result)["progress"]["best_cost"] == pytest.approx(0.5)
    assert [event["validation"] for event in journal() if "validation" in event][-1] == 60
