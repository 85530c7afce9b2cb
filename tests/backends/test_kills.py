"""Hung workers, and kills of each part of Ray."""

import runpy
import signal

import psutil
import pytest
from support import (
    REPOSITORY,
    as_arguments,
    history,
    is_alive,
    journal,
    processes_named,
    result_of,
    search,
    start,
    starts,
    sweep,
    wait_until,
)

pytestmark = pytest.mark.slow

OVERRIDES = search({"seed": [0, 1]}) | {"model.dropout": 0.2, "data.augment": True}


def test_a_hung_worker_is_replaced(toy, strike):
    """With one slot, so the sweep can end only if the hung worker's resources come back."""
    overrides = OVERRIDES | {"resources": {"timeout": "8s", "cpus": psutil.cpu_count(), "gpus": 0}}
    expected = sweep(toy, overrides | {"storage": "local"})
    strike(30, "SIGSTOP")
    with start("sweep", toy, *as_arguments(overrides)) as sweeping:
        hung = psutil.Process(wait_until(starts)[0]["started"]["process"])
        output = sweeping.communicate()[0]

    assert sweeping.returncode == 0, output
    assert "was taken for hung" in output
    assert history(result_of("status", "toy")) == history(expected)
    assert not is_alive(hung)


def test_a_sweep_outlives_trains_controllers(toy):
    overrides = OVERRIDES | {"model.pause": 0.1}
    with start("sweep", toy, *as_arguments(overrides)) as sweeping:
        wait_until(lambda: any("validation" in event for event in journal()))
        for victim in wait_until(lambda: processes_named(sweeping, "ray::TrainController"), 20):
            victim.send_signal(signal.SIGKILL)
        output = sweeping.communicate(timeout=100)[0]

    assert sweeping.returncode == 0, output
    assert history(result_of("status", "toy")) == history(sweep(toy, OVERRIDES | {"storage": "local"}))


def test_the_command_ends_cleanly_when_its_broker_is_killed_and_carries_on_afterwards(toy):
    overrides = OVERRIDES | {"model.pause": 0.05}
    with start("sweep", toy, *as_arguments(overrides)) as sweeping:
        wait_until(lambda: any("validation" in event for event in journal()))
        family = psutil.Process(sweeping.pid).children(recursive=True)
        processes_named(sweeping, "ray::Broker")[0].kill()
        output = sweeping.communicate(timeout=100)[0]
    assert (sweeping.returncode, "The same command carries on" in output) == (1, True), output
    wait_until(lambda: not any(map(is_alive, family)))
    assert history(sweep(toy, overrides)) == history(sweep(toy, OVERRIDES | {"storage": "local"}))


@pytest.mark.parametrize(("case", "seed", "on_ray"), [("fused", 1, True), ("TPE and ASHA", 0, False)])
def test_chaos(case, seed, on_ray):
    chaos = runpy.run_path(REPOSITORY / "benchmarks/chaos.py")
    assert chaos["run_case"](case, 2, seed, on_ray).total() >= 1
