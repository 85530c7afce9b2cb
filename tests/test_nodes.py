"""Clusters of several nodes, which come and go."""

from collections import Counter
from pathlib import Path

import pytest
from clusters import Head, autoscaling_head
from support import as_arguments, command, history, journal, result_of, start, sweep, wait_until

from orchestration import InputError
from orchestration.cluster.capacity import Needs, NodeKind
from orchestration.config.experiment import Resources


def running_at_once():
    most, running = 0, set()
    for event in journal():
        running |= {event["trial"]} if "started" in event else set()
        running -= {event["trial"]} if "ended" in event else set()
        most = max(most, len(running))
    return most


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


def test_a_sweep_grows_onto_a_new_node_and_survives_its_loss(toy):
    overrides = {"model.dropout": 0.2, "search": {"space": {"seed": {"int": [0, 11]}}, "fuse": False}}
    expected = sweep(toy, overrides | {"storage": "local"})
    with Head("--num-cpus=1", dashboard=False) as head:
        arguments = as_arguments(overrides | {"model.pause": 0.05})
        with start("sweep", toy, *arguments, "--address", head.address) as sweeping:
            wait_until(running_at_once)
            with head.add_node(2, "--num-cpus=1"):
                wait_until(lambda: running_at_once() == 2)
            output = sweeping.communicate()[0]
        assert sweeping.returncode == 0, output
        assert (
            "holds 1"
            in command("run", toy, "name=big", "resources.workers=9", "--address", head.address, status=2).stderr
        )
        wait_until(lambda: head.ask("ray.available_resources().get('CPU')") == "1.0")
    assert history(result_of("status", "toy")) == history(expected)


def test_a_cluster_with_no_workers_yet_is_judged_by_its_autoscaler_and_scales_up(toy):
    """The node only claims to have a GPU, so the run that trains asks for what the head lacks in CPUs."""
    with autoscaling_head({"CPU": 3, "GPU": 1}, most=1) as head:
        refusal = command("run", toy, "resources.workers=2", "--address", head.address, status=2).stderr
        assert "2 workers x (1 CPU, 1 GPU)" in refusal
        assert "1 x (3 CPU, 1 GPU) holds 1" in refusal
        done = command("run", toy, "resources={cpus: 3, gpus: 0}", "--address", head.address)
        assert "room for 0 at once, and 1 once it has scaled up" in done.stdout
        assert head.ask("ray.cluster_resources()['GPU']") == "1.0"


def test_a_node_that_cannot_see_the_storage_is_named_before_the_first_step(toy):
    """To the workers, which start later, the folder looks as it would on a node without the mount."""
    with start("run", toy) as running:
        wait_until(journal)
        next(Path("runs").glob("*/*/manifest.json")).unlink()
        output = running.communicate()[0]
    assert running.returncode == 1
    assert "can't see" in output
    assert not any("started" in event for event in journal())
