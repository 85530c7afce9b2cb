"""`stop`, `add`, `clean` and `status`, on a sweep that is running and on one that has ended."""

import os
from pathlib import Path

import pytest
import torch
from support import command, history, journal, run, scripted, search, start, sweep, trials, wait_until

import orchestration
from orchestration import InputError
from orchestration.search import steering

RATES = {"optimizer.lr": {"loguniform": [1e-3, 1e-2]}}
# A trial goes on until there is a file named after its `x`, or one named "all".
SLOW = """
import os, time
def train(params):
    yield {"loss": params["x"] + 1}
    while not {str(params["x"]), "all"} & set(os.listdir(os.path.dirname(params["gate"]))):
        time.sleep(0.1)
        yield {"loss": params["x"] + 1}
    yield {"loss": params["x"]}
"""


@pytest.fixture
def slow(tmp_path):
    Path("slow.py").write_text(SLOW)
    Path("gates").mkdir()
    Path("slow.yaml").write_text(
        f"trainable: slow.py:train\nparams: {{gate: '{tmp_path}/gates/x'}}\nobjective: loss\n"
        "mlflow: {enabled: false}\nsearch: {space: {params.x: {int: [1, 3]}}}\n"
    )
    return "slow.yaml"


@pytest.fixture
def request_at(monkeypatch):
    """Calls a function once a trial has been validated, and has the sweep look for requests at every report."""
    monkeypatch.setattr(steering, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("orchestration.control._MOST_SECONDS_TO_WAIT", 0)
    usual, due = steering.Steering.take_requests, {}

    def take_requests(self, **options):
        for number in [number for number in due if number in self.ledger.trials]:
            if self.ledger.trials[number].validated:
                due.pop(number)(str(self.recorder.folder))
        usual(self, **options)

    monkeypatch.setattr(steering.Steering, "take_requests", take_requests)
    return due.__setitem__


def has_reported(trial):
    return any(event.get("trial") == trial and event.get("validation") for event in journal())


@pytest.mark.parametrize("where", [["--local"], pytest.param(["resources.cpus=2"], marks=pytest.mark.slow)])
def test_a_running_sweep_is_steered_from_another_process_and_remembers_it(slow, where):
    with start("sweep", slow, *where) as process:
        wait_until(lambda: has_reported(0))
        with pytest.raises(InputError, match="is running"):
            orchestration.clean("slow", yes=True)
        with pytest.raises(InputError, match="Trial 0 has these settings already"):
            orchestration.add("slow", {"params.x": 1})
        assert command("add", "slow", "params.x=0").stdout == "Added trial 1: params.x=0\n"
        status = command("status", "slow").stdout
        assert "Trial 0:    trains" in status and "Trial 1:    waits for a free worker" in status
        assert orchestration.stop("slow", 0).text.startswith("Trial 0 is stopped")
        wait_until(lambda: has_reported(1))
        with start("status", "slow", "--watch") as watcher, start("report", "slow", "--watch") as reporter:
            page = Path(reporter.stdout.readline().split()[1].removesuffix("."))
            assert 'http-equiv="refresh"' in page.read_text()
            assert "Stopping" in command("stop", "slow").stdout
            assert process.wait() == 143
            assert "slow: stopped" in watcher.stdout.read()
        assert 'http-equiv="refresh"' not in page.read_text()

    Path("gates/all").touch()
    result = sweep(slow)
    assert [(row["params.x"], row["state"], row["by_hand"]) for row in trials(result)] == [
        (1, "pruned", "stopped"),
        (0, "finished", "added"),
        (2, "finished", None),
        (3, "finished", None),
    ]
    assert (result.best.trial, result.state) == (1, "finished")
    assert "added" in Path(orchestration.report("slow")).read_text()


def test_the_others_of_a_cohort_train_as_if_nothing_had_happened(toy, request_at):
    space = search({"optimizer.lr": [0.01, 0.02, 0.03]}, fuse=3)
    unbroken = sweep(toy, space | {"storage": "unbroken"})
    request_at(1, lambda folder: orchestration.stop(folder, 1))
    result = sweep(toy, space)
    assert [row["state"] for row in trials(result)] == ["finished", "pruned", "finished"]
    assert trials(result)[1]["steps"] < trials(result)[0]["steps"]
    for number in (0, 2):
        assert history(result, number) == pytest.approx(history(unbroken, number), abs=1e-5)


def test_a_stop_from_python_returns_a_result_and_is_not_kept_for_the_next_command(toy, request_at):
    request_at(0, orchestration.stop)
    assert run(toy).state == "stopped"
    with pytest.raises(InputError, match="isn't running"):
        orchestration.stop("toy")
    assert history(run(toy)) == history(run(toy, fresh=True))


@pytest.mark.parametrize(
    "how", [{"trials": 4}, {"trials": 4, "scheduler": "asha"}, {"trials": 4, "algorithm": "random"}, {"budget": 3}]
)
def test_every_search_takes_an_added_trial_to_its_end_beside_its_own(toy, request_at, how):
    settings = scripted([5, 4, 3, 2, 1, 0], {"uniform": [0, 1]}, **how)
    request_at(0, lambda folder: (orchestration.add(folder, {"model.free.offset": 7.0}), orchestration.stop(folder, 0)))
    result = sweep(toy, settings)
    by_hand = {row["by_hand"]: row for row in trials(result)}
    assert (by_hand["added"]["state"], by_hand["added"]["val/loss"]) == ("finished", 7)
    assert (result.state, by_hand["stopped"]["trial"]) == ("finished", 0)
    assert len(trials(result)) == 5 or 2 < result.spent <= how["budget"]
    assert trials(sweep(toy, settings)) == trials(result)


def test_the_searcher_learns_from_an_added_trial(toy, monkeypatch):
    from orchestration.search.tpe import Tpe

    settings = scripted([0], {"uniform": [0, 1]}, trials=1)
    folder, heard = sweep(toy, settings).folder, []
    assert "waits until" in orchestration.add(folder, ["model.free.offset=0.25"]).text
    assert "Request:    add model.free.offset=0.25" in command("status", folder).stdout
    monkeypatch.setattr(Tpe, "learn", lambda self, *result: heard.append(result))
    sweep(toy, settings)
    assert (1, [0.25]) in heard and not os.listdir(f"{folder}/requests")


def test_a_trial_from_anothers_weights_equals_a_run_that_is_pretrained_on_them(toy):
    settings = search(RATES, trials=2, algorithm="random")
    first = sweep(toy, settings)
    donor = trials(first)[1]
    orchestration.add(first.folder, {"optimizer.lr": 0.02}, from_trial=1)
    result = sweep(toy, settings)
    alone = run(toy, {"optimizer.lr": 0.02, "trainer.pretrained": f"{first.folder}/{donor['best_checkpoint']}"})
    assert history(result, 2) == history(alone, 0)
    assert trials(result)[2]["by_hand"] == "added from 1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": ["optimizer.rl=1"]}, "isn't searched.*optimizer.lr"),
        ({"settings": ["optimizer.lr=0"]}, "above 0"),
        ({"settings": ["optimizer.lr=fast"]}, "should be a number"),
        ({"settings": ["seed=5"]}, "one of those"),
        ({"from_trial": 9}, "has no trial 9"),
        ({}, "Give the new trial a value"),
    ],
)
def test_a_bad_request_is_refused_at_once(toy, arguments, message):
    result = sweep(toy, search(RATES | {"seed": [0, 1]}, trials=1, algorithm="random") | {"trainer.epochs": 1})
    with pytest.raises(InputError, match=message):
        orchestration.add(result.folder, **arguments)
    assert not Path(result.folder, "requests").exists()


def test_clean_frees_what_it_has_shown_and_keeps_the_winner_and_what_others_start_from(toy):
    settings = search({"optimizer.lr": [0.01, 1e-3, 1e-4]})
    result = sweep(toy, settings)
    rows = trials(result)
    run(toy, {"name": "later", "trainer.pretrained": f"{result.folder}/{rows[1]['best_checkpoint']}"})
    before = set(Path(result.folder).rglob("*.*"))

    assert "This would free" in command("clean", result.folder).stdout
    assert set(Path(result.folder).rglob("*.*")) == before
    shown = orchestration.clean(result.folder).files
    assert orchestration.clean(result.folder, yes=True).files == shown
    assert before - set(Path(result.folder).rglob("*.*")) == {Path(result.folder, name) for name in shown}
    assert [row["best_checkpoint"] for row in trials(result)] == [*(row["best_checkpoint"] for row in rows[:2]), None]
    assert torch.load(result.best.checkpoint) and sweep(toy, settings).best == result.best


def test_compare_gives_a_verdict_for_each_pair(toy):
    folders = [run(toy, changes).folder for changes in ({}, {"optimizer.lr": 1e-5}, {"data.split_seed": 1})]
    found = orchestration.compare(*folders)
    assert found.settings["optimizer.lr"] == (0.01, 1e-5, 0.01)
    first, *others = found.verdict.splitlines()
    assert first == f"A and B: {orchestration.compare(*folders[:2]).verdict}" and "A is ahead" in first
    assert [(line[:7], "can't be compared" in line) for line in others] == [("A and C", True), ("B and C", True)]
    assert found.verdict in command("compare", *folders).stdout
