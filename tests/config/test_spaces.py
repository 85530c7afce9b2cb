"""Conditions, starting points, several objectives, and building on earlier results."""

from pathlib import Path

import pytest
from support import history, scripted, search, starts, sweep, trials

from orchestration import InputError

QUICK = {"trainer.steps": 1}
MOMENTUM = {
    "optimizer.name": ["SGD", "Adam", "RMSprop"],
    "optimizer.momentum": {"choice": [0.5, 0.9], "when": {"optimizer.name": ["SGD", "RMSprop"]}},
}


def points(result, *keys):
    return [tuple(trial.get(key) for key in keys) for trial in trials(result)]


@pytest.mark.parametrize("algorithm", ["grid", "random", "tpe"])
@pytest.mark.slow
def test_a_conditional_space_is_covered_and_nothing_is_trained_twice(toy, algorithm, capsys):
    overrides = QUICK | search(MOMENTUM | {"model.width": [2, 3, 4, 4.0]}, algorithm=algorithm)
    sweep(toy, overrides | {"search.trials": 12})
    result = sweep(toy, overrides | {"search.trials": 99})

    optimizers = [("Adam", None), *((name, momentum) for name in ("SGD", "RMSprop") for momentum in (0.5, 0.9))]
    found = points(result, "optimizer.name", "optimizer.momentum", "model.width")
    assert set(found) == {(*optimizer, width) for optimizer in optimizers for width in (2, 3, 4)}
    assert len(found) == len(starts()) == result.trials.finished == 15
    assert "only 15 points" in capsys.readouterr().out


def test_an_override_settles_a_condition(toy):
    toy.write_text(toy.read_text() + f"search: {{space: {MOMENTUM | {'seed': [0]}}}}")
    assert points(sweep(toy, QUICK | {"optimizer.name": "Adam"}), "optimizer.momentum") == [(None,)]
    assert points(sweep(toy, QUICK | {"optimizer.name": "SGD"}), "optimizer.momentum") == [(0.5,), (0.9,)]


@pytest.mark.parametrize("algorithm", ["random", "tpe"])
def test_starting_points_come_first_and_count_as_trials(toy, algorithm):
    space = {"optimizer.lr": {"loguniform": [1e-4, 1]}, "model.width": {"int": [2, 9]}}
    start = [{"optimizer.lr": 0.01, "model.width": 3}, {"optimizer.lr": 1}]
    overrides = QUICK | search(space, algorithm=algorithm, start=start)
    sweep(toy, overrides | {"search.trials": 1})
    found = points(sweep(toy, overrides | {"search.trials": 4}), "optimizer.lr", "model.width")
    assert (found[0], found[1][0], len(set(found))) == ((0.01, 3), 1, 4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"space": {"seed": {"int": [0, 1], "when": {"optimizer.nam": "SGD"}}}}, "not a searched choice"),
        ({"space": MOMENTUM | {"seed": {"int": [0, 1], "when": {"optimizer.name": "sgd"}}}}, "never applies"),
        ({"space": {"seed": {"choice": [0], "when": {"seed": 0}}}}, "in a circle"),
        ({"space": MOMENTUM, "start": [{"optimizer.name": "Lion"}]}, "outside its range"),
        ({"space": MOMENTUM, "start": [{"optimizer.name": "Adam", "optimizer.momentum": 0.5}]}, "applies only when"),
        ({"space": MOMENTUM, "start": [{"optimizer.lr": 1}]}, "isn't searched"),
        ({"space": MOMENTUM, "start_from": "nowhere"}, "not an experiment folder"),
    ],
)
def test_unsound_searches_are_refused(toy, settings, expected):
    with pytest.raises(InputError, match=expected):
        sweep(toy, {"search": settings})


@pytest.mark.parametrize("algorithm", ["random", "tpe"])
@pytest.mark.slow
def test_several_objectives_give_a_front_whose_checkpoints_are_kept(toy, algorithm):
    overrides = scripted([0], {"uniform": [0, 1]}, trials=24, algorithm=algorithm)
    overrides |= {"search.space.model.width": {"int": [1, 30]}, "objective": ["val/loss", "parameter_count"]}
    result = sweep(toy, overrides | {"checkpoint.keep": 1})

    found = points(result, "val/loss", "parameter_count")
    front = {n for n, own in enumerate(found) if not any(o != own and o[0] <= own[0] and o[1] <= own[1] for o in found)}
    assert set(result.pareto) == front == {trial["trial"] for trial in trials(result) if trial["best_checkpoint"]}
    assert 1 < len(front) < 24


def test_a_sweep_of_the_same_question_takes_over_the_trials_that_fit(toy):
    first = sweep(toy, search({"optimizer.lr": [0.03, 0.001, 5.0]}))
    overrides = search({"optimizer.lr": [0.0001, 0.001, 0.03]}, start_from="toy")
    second = sweep(toy, overrides)

    assert points(second, "optimizer.lr") == [(0.03,), (0.001,), (0.0001,)]
    assert history(second, 1) == history(first, 1)
    assert Path(second.best.checkpoint).read_bytes() == Path(first.best.checkpoint).read_bytes()
    assert sweep(toy, overrides).folder == second.folder
    assert sum("imported" not in event for event in starts()) == 4


def test_a_sweep_of_another_question_is_guided_by_the_earlier_results(toy):
    first = sweep(toy, scripted([0], {"uniform": [0, 1]}, trials=30, algorithm="random"))
    overrides = scripted([1], {"uniform": [0, 1]}, trials=8)
    guided, cold = sweep(toy, overrides | {"search.start_from": first.folder}), sweep(toy, overrides)

    offsets = [[offset for (offset,) in points(result, "model.free.offset")] for result in (guided, cold)]
    assert offsets[0][0] == first.best.params["model.free.offset"]
    assert sum(offsets[0]) / 8 < 0.2 < sum(offsets[1]) / 8
