"""Clusters of several nodes, which come and go."""

import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from clusters import Head, autoscaling_head, with_empty
from support import as_arguments, command, history, journal, result_of, run, start, starts, sweep, wait_until

import orchestration
from orchestration import InputError
from orchestration.backends.ray.capacity import Needs, NodeKind
from orchestration.config.experiment import Resources

pytestmark = pytest.mark.slow


def running_at_once():
    most, running = 0, set()
    for event in journal():
        running |= {event["trial"]} if "started" in event else set()
        running -= {event["trial"]} if "ended" in event else set()
        most = max(most, len(running))
    return most


def node_of(start):
    """None for the driver's node, whose workers the fork server starts."""
    words = (word for parent in psutil.Process(start["started"]["process"]).parents() for word in parent.cmdline())
    return next((word.partition("=")[2] for word in words if word.startswith("--node_ip_address=")), None)


@pytest.mark.parametrize(
    ("resources", "slots"),
    [({}, 4), ({"gpus": 0}, 20), ({"gpus": 0.3}, 12), ({"gpus": 0.25, "cpus": 2}, 8), ({"workers": 3}, 1)],
)
def test_concurrency_follows_from_the_nodes(resources, slots):
    nodes = Counter({NodeKind(cpus=8, gpus=2): 2, NodeKind(cpus=4, gpus=0): 1})
    assert Needs.on(Resources(**resources), nodes).slots(nodes) == slots


def test_what_is_possible_is_judged_by_what_can_be_started():
    up, possible = Counter([NodeKind(4, 0)]), Counter({NodeKind(4, 1): 8})
    assert (Needs.on(Resources(), up).gpus, Needs.on(Resources(workers=8), up, possible).gpus) == (0, 1)
    with pytest.raises(InputError, match=r"9 GPU in all.* 8 x \(4 CPU, 1 GPU\) holds 8"):
        Needs.on(Resources(workers=9), up, possible)


@pytest.fixture(scope="module")
def head(offline_environment):
    """With no dashboard, and room for one worker."""
    with Head("--num-cpus=1", dashboard=False) as node:
        yield node


def test_a_sweep_grows_onto_a_new_node_leaves_it_on_notice_and_survives_a_nodes_death(toy, head):
    overrides = {"model.dropout": 0.2, "search": {"space": {"seed": {"int": [0, 2]}}, "fuse": False}}
    overrides |= {"trainer.epochs": 1, "data.rows": 800, "resources.retries": 1}
    expected = sweep(toy, overrides | {"storage": "local"})
    gate = Path("gate")
    gate.touch()
    arguments = as_arguments(overrides | {"environment.env": ["TOY_GATE"]})
    with start(
        "sweep", toy, *arguments, "--address", head.address, env=os.environ | {"TOY_GATE": str(gate.absolute())}
    ) as sweeping:
        wait_until(starts)
        with head.add_node(2, "--num-cpus=1"), head.add_node(3, "--num-cpus=1") as doomed:
            wait_until(lambda: running_at_once() == 3)
            [noticed] = [event["trial"] for event in starts() if node_of(event) == "127.0.0.2"]
            head.drain("127.0.0.2")
            saved = wait_until(
                lambda: [e["step"] for e in journal() if e.get("trial") == noticed and "checkpoint" in e]
            )
            doomed.kill()
            gate.unlink()
            output = sweeping.communicate()[0]

    assert sweeping.returncode == 0, output
    assert [event.get("step", 0) for event in starts() if event["trial"] == noticed] == [0, *saved]
    assert output.count("lost its worker") == 1
    assert history(result_of("status", "toy")) == history(expected)
    wait_until(head.is_idle, 45)


def test_one_trial_spans_two_nodes_and_resumes_on_one_worker(toy, head):
    """`train/row` is the mean number of a batch's rows, so it shows the order of the samples."""
    overrides = {"data.augment": True, "trainer.log_every": "1 step", "trainer.val_batch_size": 8}
    expected = run(toy, overrides | {"storage": "local"})
    arguments = as_arguments(overrides | {"resources.workers": 2, "environment.env": ["TOY_GATE"]})
    environment = os.environ | {"TOY_GATE": str(toy)}
    joined = ["--address", head.address]
    with head.add_node(4, "--num-cpus=1"), start("run", toy, *arguments, *joined, env=environment) as running:
        wait_until(lambda: any("rows" in event for event in journal()))
        running.send_signal(signal.SIGTERM)
        output = running.communicate()[0]
    assert running.returncode == 143, output

    torch.testing.assert_close(history(run(toy, overrides)), history(expected), rtol=1e-5, atol=1e-5)
    assert [(event["started"]["workers"], "step" in event) for event in starts()] == [(2, False), (1, True)]


def test_a_killed_driver_gives_everything_back(toy, head):
    with start("run", toy, "model.pause=1", "--address", head.address) as running:
        wait_until(starts)
        running.kill()
    wait_until(head.is_idle, 45)


@pytest.mark.parametrize(("hidden", "expected"), [("runs", "can't see"), ("data", "data.path")])
def test_a_node_that_cannot_see_the_storage_or_the_data_is_named_before_the_first_step(toy, head, hidden, expected):
    for name in ("runs", "data"):
        Path(name).mkdir()
    Path("data/rows").write_text("40")
    overrides = ["trainable=project/toy.py:Filed", "data.path=data/rows", "resources.cpus=2"]
    with head.add_node(5, "--num-cpus=2", within=with_empty(hidden)):
        error = result_of("run", toy, *overrides, "--address", head.address, status=1).error
        head.drain("127.0.0.5")
    assert "(127.0.0.5)" in error
    assert expected in error
    assert not starts()


def test_a_cluster_with_no_workers_yet_is_judged_by_its_autoscaler_and_scales_up(toy):
    """The node only claims to have a GPU. The head has CPUs to spare, and isn't used."""
    with autoscaling_head({"CPU": 3, "GPU": 1}, most=1) as head:
        refusal = command("run", toy, "resources.workers=2", "--address", head.address, status=2).stderr
        assert "2 workers x (1 CPU, 1 GPU)" in refusal
        assert "1 x (3 CPU, 1 GPU) holds 1" in refusal

        done = command("sweep", toy, "search.space.seed=[0, 1]", "--address", head.address)
        assert "room for 0 at once, and 1 once it has scaled up" in done.stdout
        assert "has reserved a GPU" in done.stdout
        assert len({event["started"]["process"] for event in starts()}) == 1

        asked = command("run", toy, "resources.gpus=1", "--address", head.address, status=1)
        assert "The GPU can't be used on Node" in asked.stdout + asked.stderr


def test_predict_spreads_over_a_cluster_and_gives_the_same_rows(head):
    rows = np.random.default_rng(0).normal(size=(150_000, 2))
    table = pa.table({"id": np.arange(len(rows)), "a": rows[:, 0], "b": rows[:, 1], "class": rows.sum(1) > 0})
    pq.write_table(table[:500], "old.parquet")
    pq.write_table(table, "new.parquet")
    run("htru2", {"data.path": "old.parquet", "data.drop": "id", "trainer.epochs": 1, "mlflow.enabled": False})

    command("predict", "htru2", "--data", "new.parquet", "--out", "spread.parquet", "--address", head.address)
    orchestration.predict("htru2", "new.parquet", "here.parquet")
    assert pq.read_table("spread.parquet") == pq.read_table("here.parquet")
    assert "MapWorker" in head.ask("[actor['ActorClassName'] for actor in ray._private.state.actors().values()]")
