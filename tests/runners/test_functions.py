"""A function as a trial, in this process. test_existing_code_on_ray.py has the rest."""

from pathlib import Path

import pytest
from own_loops import PAUSING, column, experiment, start_steps
from support import command, history, run, series, sweep
from tracking import assert_mirrored, runs_of

import orchestration
from orchestration.config import yaml_text

pytestmark = pytest.mark.usefixtures("existing")


@pytest.mark.parametrize("name", ["returns", "takes_keywords"])
def test_the_returned_value_is_the_score(name):
    result = sweep(experiment(f"functions.py:{name}", {"x": [0, 3, 5]}))
    assert column(result, "loss") == [4, 1, 9]
    assert (result.state, result.best.params) == ("finished", {"params.x": 3})


@pytest.mark.parametrize("name", ["yields", "reports", "saves"])
def test_a_scheduler_stops_it_at_a_report(name):
    result = sweep(experiment(f"functions.py:{name}", {"x": [2, 8, 1]}, "asha", epochs=4))
    assert column(result, "state") == ["finished", "pruned", "finished"]
    assert (series(result, "loss", 1), series(result, "loss", 2)) == ({1: 8}, {1: 1, 2: 1 / 2, 3: 1 / 3, 4: 1 / 4})


def test_a_stopped_function_runs_its_finally_block():
    result = sweep(experiment("functions.py:reports", {"x": [2, 8]}, "asha", epochs=4))
    assert [Path(result.folder, f"trials/trial-000{n}/last_epoch").read_text() for n in (0, 1)] == ["4", "1"]


def test_a_paused_function_goes_on_from_its_checkpoint():
    result = sweep(experiment("functions.py:saves", {"x": [3, 2, 1]}, PAUSING, epochs=4))
    assert column(result, "steps") == [1, 1, 4]
    assert len(start_steps(2)) > 1
    assert Path(result.folder, "trials/trial-0002/epochs").read_text().split() == list("1234")


def test_without_a_checkpoint_a_paused_function_starts_again_and_has_each_point_once():
    result = sweep(experiment("functions.py:yields", {"x": [3, 2, 1]}, PAUSING, epochs=4))
    assert series(result, "loss", 2) == {1: 1, 2: 1 / 2, 3: 1 / 3, 4: 1 / 4}
    assert set(start_steps(2)) == {0}


@pytest.mark.parametrize("algorithm", ["random", "tpe"])
@pytest.mark.parametrize("scheduler", ["median", {"name": "hyperband", "max_t": 4}, "pbt"])
def test_searchers_and_schedulers(algorithm, scheduler):
    settings = experiment("functions.py:saves", {"x": {"uniform": [1, 9]}}, scheduler, epochs=4)
    result = sweep(settings, {"search.trials": 6, "search.algorithm": algorithm})
    assert set(column(result, "state")) <= {"finished", "pruned"}
    assert result.best.metrics["loss"] == min(column(result, "loss"))
    assert series(result, "loss", result.best.trial)[4] == result.best.params["params.x"] / 4


def test_seeds_give_intervals_and_repeat():
    settings = experiment("functions.py:is_noisy", {"x": [5, 0]}) | {"replicates": {"seeds": 3}}
    result, again = sweep(settings), sweep(settings, {"storage": "again"})
    scores = [history(result, 1, replicate)[1, "loss"] for replicate in range(3)]
    low, high = result.best.intervals["loss"]
    assert len(set(scores)) == 3
    assert low < result.best.metrics["loss"] == pytest.approx(sum(scores) / 3)
    assert (high, history(result)) == (again.best.intervals["loss"][1], history(again))
    assert "params.x" in Path(orchestration.report(result.folder)).read_text()


def test_each_trial_has_an_mlflow_run():
    result = sweep(experiment("functions.py:yields", {"x": [2, 8]}, "asha", epochs=3), {"mlflow.enabled": True})
    assert_mirrored(result)
    assert runs_of(result)[2][1].data.params["params.x"] == "8"


def test_each_fault_costs_one_trial():
    result = sweep(experiment("functions.py:misbehaves", {"x": ["fine", "raise", "exit", "misname", "diverge", "ok"]}))
    assert column(result, "state") == ["finished", *["failed"] * 4, "finished"]
    causes = ["ValueError: no such layer", "exit", "It reported: los, accuracy.", "loss is nan"]
    assert [cause in error for cause, error in zip(causes, column(result, "error")[1:5], strict=True)] == [True] * 4


def test_only_a_change_to_the_code_or_to_a_file_that_it_reads_gives_a_new_folder():
    Path("number.txt").write_text("1")
    settings = experiment("functions.py:reads_a_file")
    first = run(settings)
    assert (run(settings).folder, len(start_steps(0))) == (first.folder, 1)
    Path("number.txt").write_text("22")
    assert run(settings).best.metrics["loss"] == 22
    Path("functions.py").write_text(Path("functions.py").read_text().replace('float(Path("n', '1 + float(Path("n'))
    assert run(settings).best.metrics["loss"] == 23
    assert len(list(Path("runs/own").glob("run-*"))) == 3


def test_outside_a_trial_reports_do_nothing():
    trial = orchestration.current_trial()
    assert (trial.report({"loss": 1}), trial.checkpoint, trial.params) == (None, None, {})


def test_a_function_for_tune_or_train_runs_unchanged():
    result = sweep(experiment("for_ray.py:for_tune", {"x": [3, 2, 1]}, PAUSING, epochs=4))
    assert (column(result, "steps"), column(result, "number")) == ([1, 1, 4], [0, 1, 2])
    assert start_steps(2)[-1] > 0

    paused = sweep(experiment("for_ray.py:for_train", {"lr": [0.001, 0.01, 0.1]}, PAUSING, epochs=4), {"storage": "b"})
    assert start_steps(2, "b")[-1] > 0
    assert history(paused, 2) == history(run(experiment("for_ray.py:for_train", lr=0.1, epochs=4)), 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer.lr": 0.1}, "optimizer.*is for a Trainable"),
        ({"search.space": {"model.x": [1, 2]}}, "search params.NAME. Did you mean 'params.x'"),
        ({"trainable": "functions.py:takes_keywords", "params.y": 1}, "unexpected keyword argument 'y'"),
        ({"trainable": "functions.py:retruns"}, "Did you mean 'returns'"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(orchestration.InputError, match=message):
        sweep(experiment("functions.py:returns", {"x": [1, 2]}, x=1), overrides)


def test_what_needs_our_loop_says_so_in_a_line():
    with pytest.raises(orchestration.InputError, match=r"\A.*Trainable.*\Z"):
        orchestration.export(run(experiment("functions.py:returns", x=1)).folder)


@pytest.mark.parametrize(("name", "verdict"), [("functions.py:saves", "can be paused"), ("once.py:f", "only once")])
def test_check_says_what_the_code_gets(name, verdict):
    Path("once.py").write_text("def f(params):\n    raise SystemExit(9)\n")
    Path("own.yaml").write_text(yaml_text.dump(experiment(name, {"x": [1, 2]})))
    printed = command("check", "own.yaml").stdout
    assert verdict in printed
    assert "won't get fusion" in printed
