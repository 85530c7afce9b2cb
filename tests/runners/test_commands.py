"""A script as a trial."""

import math
import os
from pathlib import Path

import psutil
import pytest
from own_loops import PAUSING, column, experiment, start_steps
from support import is_alive, run, series, start, sweep, wait_until
from tracking import assert_mirrored, runs_of

import orchestration
from orchestration.config import yaml_text
from orchestration.runners.existing_code.printed_metrics import metrics_in

pytestmark = pytest.mark.usefixtures("existing")

SCRIPT = "python with_argparse.py --x ${params.x} --label ${params.label}"


def script(space=None, scheduler="none", more="", **params):
    return experiment(SCRIPT + more, space, scheduler, "val_loss", **{"x": 1, "label": ""} | params)


def output(result, trial=0):
    return Path(result.folder, f"trials/trial-{trial:04d}/output.log").read_text()


def has_ended(pid):
    return not (psutil.pid_exists(pid) and is_alive(psutil.Process(pid)))


def test_an_argparse_script_runs_unchanged_and_no_state_passes_between_trials():
    result = sweep(script({"x": [4, 2]}))
    assert series(result, "val_loss", 1) == {1: 2, 2: 1, 3: 2 / 3, 4: 1 / 2}
    assert all("earlier trial: None" in output(result, trial) for trial in (0, 1))


def test_a_hydra_script_runs_unchanged_and_its_config_is_part_of_the_experiment():
    settings = experiment("python with_hydra.py optimizer.lr=${params.lr}", {"lr": [1, 0.25]}, metric="val_loss")
    assert column(result := sweep(settings), "val_loss") == [4, 1]
    assert len(list(Path(result.folder).glob("trials/*/.hydra/config.yaml"))) == 2
    Path("conf/config.yaml").write_text(Path("conf/config.yaml").read_text().replace("x: 8", "x: 16"))
    assert column(sweep(settings), "val_loss") == [8, 2]


def test_a_path_among_the_params_is_relative_to_the_file_that_has_it():
    Path("variant").mkdir()
    for folder, loss in [(".", 1), ("variant", 7)]:
        Path(folder, "line.txt").write_text(f"loss={loss}")
    Path("base.yaml").write_text(yaml_text.dump(experiment("cat ${params.file}", file="line.txt")))
    Path("variant/own.yaml").write_text("extends: ../base.yaml\nparams: {file: line.txt}")
    assert [run(file).best.metrics["loss"] for file in ("base.yaml", "variant/own.yaml")] == [1, 7]


def test_a_searched_null_leaves_its_word_out():
    settings = experiment("python with_argparse.py ${params.flag}", {"flag": ["--x=8", None]}, metric="val_loss")
    assert column(sweep(settings), "val_loss") == [2, 0.25]


@pytest.mark.parametrize(("params", "message"), [({"lable": "a"}, "mean 'params.label'"), ({"x": None}, "no value")])
def test_a_param_that_cannot_reach_the_script_is_refused(params, message):
    with pytest.raises(orchestration.InputError, match=message):
        run(script(**params))


def test_any_program_runs():
    Path("train.sh").write_text('#!/bin/sh\necho "loss=$1"\n')
    Path("train.sh").chmod(0o755)
    assert column(sweep(experiment("./train.sh ${params.x}", {"x": [3, 0.5]})), "loss") == [3, 0.5]


@pytest.mark.parametrize("label", ["two words; touch made", "$(touch made) `touch made` *", 'it\'s "quoted"\n', ""])
def test_a_value_stays_one_word(label):
    assert f"label: {label!r}" in output(run(script(label=label)))
    assert not Path("made").exists()


def test_pruning_and_finishing_end_the_whole_process_group():
    result = sweep(script({"x": [1, 8]}, "asha", " --helper ${trial.folder}/helper"))
    assert column(result, "state") == ["finished", "pruned"]
    for file in (files := list(Path(result.folder).glob("trials/*/helper"))):
        wait_until(lambda file=file: has_ended(int(file.read_text())), 10)
    assert len(files) == 2


def test_a_script_that_prints_is_stopped_although_its_source_could_report():
    script_file = Path("with_argparse.py")
    script_file.write_text(f"{script_file.read_text()}# current_trial().report(metrics)\n")
    result = sweep(script({"x": [1, 8]}, "asha", " --helper ${trial.folder}/helper"), {"resources.timeout": "20s"})
    assert column(result, "state") == ["finished", "pruned"]


def test_a_killed_driver_leaves_no_script_running():
    Path("own.yaml").write_text(yaml_text.dump(script(x=2, more=" --helper helper")))
    with start("run", "own.yaml", "--local") as running:
        helper = int(wait_until(lambda: Path("helper").exists() and Path("helper").read_text()))
        family = psutil.Process(running.pid).children(recursive=True)
        running.kill()
    assert helper in [process.pid for process in family]
    wait_until(lambda: not any(map(is_alive, family)), 10)


def test_a_crash_or_a_hang_costs_one_trial():
    result = sweep(script({"label": ["fine", "raise", "hang", "ok"]}), {"resources.timeout": "2s"})
    assert column(result, "state") == ["finished", "failed", "failed", "finished"]
    assert column(result, "error")[1].endswith("exited with status 1: ValueError: no such layer")
    assert "taken for hung" in column(result, "error")[2]


def test_a_script_that_never_prints_the_objective_fails_with_what_it_did_print():
    result = run(script(), {"objective.metric": "valid_loss"})
    assert "It reported: val_loss. Did you mean 'val_loss'?" in column(result, "error")[0]


def test_a_script_with_checkpoints_pauses_and_goes_on():
    result = sweep(experiment("python with_reports.py", {"x": [3, 2, 1]}, PAUSING, epochs=4))
    assert (column(result, "steps"), start_steps(2)[-1] > 0) == ([1, 1, 4], True)
    assert Path(result.folder, "trials/trial-0002/epochs").read_text().split() == list("1234")


def test_its_own_mlflow_calls_land_in_its_trials_run():
    settings = experiment("python with_mlflow.py ${params.x}", {"x": [0.25, 2]}, metric="val_loss")
    result = sweep(settings, {"mlflow.enabled": True})
    assert (series(result, "val_loss"), series(result, "train_loss")) == ({1: 0.25, 2: 0.125}, {1: 1, 2: 2})
    assert_mirrored(result)
    client, _, runs = runs_of(result)
    assert (runs[1].data.params["layers"], runs[1].data.tags["team"]) == ("3", "vision")
    assert Path(client.download_artifacts(runs[1].info.run_id, "notes/first.txt")).read_text() == "hello"
    assert "val_loss=2.0" in Path(client.download_artifacts(runs[1].info.run_id, "output.log")).read_text()
    assert not {"mlflow.db", "mlruns"} & set(os.listdir())


def test_an_edited_script_gives_a_new_folder():
    first = run(script())
    assert run(script()).folder == first.folder
    Path("with_argparse.py").write_text(Path("with_argparse.py").read_text().replace("x / epoch", "x * epoch"))
    assert series(run(script()), "val_loss") == {1: 1, 2: 2, 3: 3, 4: 4}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python with_argparse.py --x ${params.x} | tee log", "no shell runs it"),
        ("SEED=1 python with_argparse.py --x ${params.x}", "Write: env SEED=1"),
        ("with_argparse.py --x ${params.x}", "Write: python with_argparse.py"),
        ("python absent.py --x ${params.x}", "absent.py"),
        ("python with_argparse.py --x ${params.xx}", "Did you mean 'params.x'"),
        ("python with_argparse.py --x '${params.x}", "can't be split into words"),
        ("python with_argparse.py", "is searched, but the command doesn't use it"),
    ],
)
def test_mistakes_are_named(command, message):
    with pytest.raises(orchestration.InputError, match=message):
        sweep(experiment(command, {"x": [1, 2]}))


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("epoch=3 val/loss=1e-3, acc = .5", {"epoch": 3, "val/loss": 0.001, "acc": 0.5}),
        ("\x1b[32mloss=-inf\x1b[0m\r", {"loss": -math.inf}),
        ('{"loss": 0.5, "val": {"acc": 1}, "name": "a"}', {"loss": 0.5, "val/acc": 1}),
        ("time=12:30 torch=2.16.0 right=3/10 loss=0,31 size=4GB --lr=3", {}),
        (" 50%|#####     | 5/10 [00:01<00:01, 4.2it/s, loss=0.3]", {}),
        ("epoch=1 [Train] loss=2 | val loss=3 acc=1", {"epoch": 1, "train_loss": 2, "val_loss": 3, "val_acc": 1}),
        ("Test set: loss=2, val_loss=3", {"test_loss": 2, "val_loss": 3}),
        ("loss=" + "1" * 10**5 + "x", {}),
    ],
    ids=range(8),
)
def test_printed_metrics(line, metrics):
    assert metrics_in(line) == metrics
