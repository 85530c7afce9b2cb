"""Callbacks, and searchers and schedulers that are named by their path, see real Tune trials."""

import csv
import json
import os
from pathlib import Path

import psutil
import pytest
from support import as_arguments, command, history, is_alive, run, scripted, search, series, starts, sweep, trials

from orchestration import InputError, Result

LISTENER = {"callbacks": ["project/listeners.py:Listener"]}
RATES = search({"optimizer.lr": [0.1, 0.01, 0.001]})


def heard(what=None):
    events = map(json.loads, Path("heard.jsonl").read_text().splitlines())
    return [event for event in events if what in (None, event["what"])]


def losses_heard():
    losses = {}
    for event in heard("result"):
        losses.setdefault(int(event["name"].removeprefix("trial-")), []).append(event["loss"])
    return losses


def losses_recorded(result):
    return {trial["trial"]: list(series(result, "val/loss", trial["trial"]).values()) for trial in trials(result)}


@pytest.mark.slow
def test_on_ray_tunes_controller_calls_the_searcher_the_scheduler_and_the_callbacks(toy):
    plug_ins = {
        "algorithm": "project/listeners.py:Counting",
        "scheduler": {"name": "project/listeners.py:StopsAbove", "above": 2.5},
    }
    callbacks = [{"name": "project/listeners.py:Listener", "greeting": "hello from a callback"}]
    overrides = scripted([0, 0, 0], {"uniform": [0, 9]}, trials=3, **plug_ins) | {"callbacks": callbacks}
    done = command("sweep", toy, *as_arguments(overrides), "--json")
    result = Result.model_validate_json(done.stdout)

    assert losses_heard() == losses_recorded(result) == {0: [1, 1, 1], 1: [2, 2, 2], 2: [3]}
    assert "hello from a callback" in done.stderr
    first, _, pruned = (event["id"] for event in heard("suggest"))
    validation = ["judge", "observe", "result", "checkpoint"]
    of_trial = {name: [event for event in heard() if event.get("id") == name] for name in (first, pruned)}
    assert [event["what"] for event in of_trial[first]] == ["suggest", "start", *validation * 3, "learn", "complete"]
    assert [event["what"] for event in of_trial[pruned]][2:] == ["judge", "result", "checkpoint", "learn", "complete"]
    assert {event["by_tune"] for event in heard() if event["what"] in ("suggest", "judge", "result", "learn")} == {True}
    assert [event["step"] for event in of_trial[first] if "step" in event] == [1, 1, 2, 2, 3, 3]
    assert all(event["config"] == {"model.free.offset": 1} for event in of_trial[first] if "config" in event)
    assert all(event["has_checkpoint"] and event["seconds"] >= 0 for event in heard("judge"))
    assert [event["statuses"] for event in heard("end")] == [["TERMINATED"] * 3]


def test_fused_members_are_trials_of_their_own(toy):
    result = sweep(toy, RATES | LISTENER | {"trainable": "project/toy.py:Toy", "search.fuse": 3})
    assert {event["started"]["cohort_width"] for event in starts()} == {3}
    assert losses_heard() == losses_recorded(result)
    assert [event["config"]["optimizer.lr"] for event in heard("complete")] == [0.1, 0.01, 0.001]


def test_a_result_is_the_mean_over_replicates(toy):
    result = run(toy, LISTENER | {"replicates.seeds": 2})
    each = [series(result, "val/loss", replicate=replicate).values() for replicate in (0, 1)]
    assert losses_heard() == {0: pytest.approx([sum(pair) / 2 for pair in zip(*each, strict=True)])}


@pytest.mark.parametrize("scheduler", ["none", "pbt"])
@pytest.mark.slow
def test_after_a_kill_each_result_has_been_logged_once(toy, strike, scheduler):
    loggers = {"callbacks": [*LISTENER["callbacks"], "ray.tune.logger.CSVLoggerCallback"]}
    overrides = RATES | loggers | {"search.scheduler": scheduler}
    strike(30, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, overrides)
    result = sweep(toy, overrides)

    assert losses_heard() == losses_recorded(result)
    with open(f"{result.folder}/tune/trial-0000/progress.csv") as file:
        assert [float(row["val/loss"]) for row in csv.DictReader(file)] == losses_recorded(result)[0]
    assert len({event["id"] for event in heard("start")}) == 3
    assert [event.get("interrupted") for event in heard("complete")][::-1].index(True) == 3


@pytest.mark.parametrize("scheduler", ["none", "asha"])
def test_after_a_resume_callbacks_get_the_earlier_trials_with_their_last_results(toy, scheduler):
    overrides = scripted([3, 2, 1, 0], [2, 1, 0], scheduler=scheduler) | LISTENER
    sweep(toy, overrides | {"search.trials": 2, "search.algorithm": "grid"})
    sweep(toy, overrides | {"search.trials": 3, "search.algorithm": "grid"})
    assert (heard("end")[-1]["statuses"], heard("end")[-1]["last"]) == (["TERMINATED"] * 3, [2, 1, 0])


@pytest.mark.slow
def test_a_failed_trial_is_an_error_and_its_retry_is_heard(toy):
    overrides = search({"model.fail_at": [25, 98, 99]}, scheduler="asha") | LISTENER
    sweep(toy, overrides)
    [failure] = heard("error")
    assert (failure["name"], "the user's own mistake" in failure["error"]) == ("trial-0000", True)
    sweep(toy, overrides, retry_failed=True)
    assert (len(heard("error")), len(losses_heard()[0])) == (2, 1)


def test_callbacks_change_neither_the_folder_nor_the_result_and_keep_their_secrets(toy, capsys):
    secret = {"name": "project/listeners.py:Listener", "api_key": "made-up-key-123456"}
    result = sweep(toy, RATES | {"callbacks": ["project/listeners.py:Broken", secret]})
    assert capsys.readouterr().err.count("the dashboard is down\n") == 1
    assert (heard("setup")[0]["key_length"], len(heard("result"))) == (18, 9)
    assert not [path for path in Path("runs").rglob("*") if path.is_file() and b"made-up-key" in path.read_bytes()]
    assert sweep(toy, RATES).folder == result.folder
    assert history(result) == history(sweep(toy, RATES, fresh=True))


def test_rays_tensorboard_logger(toy):
    from tensorboardX.proto.event_pb2 import Event

    fused = {"trainable": "project/toy.py:Toy", "search.fuse": 3}
    result = sweep(toy, RATES | fused | {"callbacks": ["ray.tune.logger.TBXLoggerCallback"]})
    for trial, expected in losses_recorded(result).items():
        [content] = [path.read_bytes() for path in Path(result.folder, f"tune/trial-{trial:04d}").glob("events.*")]
        values = []
        while content:  # each record has its length and two checksums around it
            length = int.from_bytes(content[:8], "little")
            values += Event.FromString(content[12 : 12 + length]).summary.value
            content = content[16 + length :]
        assert [value.simple_value for value in values if value.tag == "ray/tune/val/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("flags", [[], ["--local"]])
@pytest.mark.slow
def test_rays_weights_and_biases_logger_offline(toy, flags):
    pytest.importorskip("wandb")
    logger = {"name": "ray.air.integrations.wandb.WandbLoggerCallback", "project": "toy", "mode": "offline"}
    overrides = scripted([0, 0], [0.25, 0.5]) | {"callbacks": [logger]}
    offline = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    done = command("sweep", toy, *as_arguments(overrides), *flags, "--json", env=offline)

    assert "failed" not in done.stderr
    for trial, loss in enumerate([b"0.25", b"0.5"]):
        [log] = Path(json.loads(done.stdout)["folder"]).glob(f"tune/trial-{trial:04d}/wandb/offline-run-*/*.wandb")
        assert all(part in log.read_bytes() for part in (b"model.free.offset", b"val/loss", loss))
    assert not [
        child for child in psutil.Process().children(recursive=True) if is_alive(child) and "ray" in child.name()
    ]


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        ("tensorboard", "should name a class"),
        ("torch.nn.Linear", "should be a subclass of ray.tune.Callback"),
        ("project/absent.py:Mine", "there is no file"),
        ({"name": "project/listeners.py:Listener", "colour": 1}, "unexpected keyword argument 'colour'"),
    ],
)
def test_wrong_callbacks_are_refused_before_there_is_a_folder(toy, callback, expected):
    with pytest.raises(InputError, match=expected):
        run(toy, {"callbacks": [callback]})
    assert not Path("runs").exists()


def test_an_error_in_a_scheduler_ends_the_sweep_and_fails_no_trial(toy):
    scheduler = {"name": "project/listeners.py:StopsAbove", "above": "text"}
    result = sweep(toy, RATES | {"search.scheduler": scheduler})
    assert (result.state, result.trials.failed) == ("failed", 0)
    assert "The searcher or the scheduler failed" in result.error
