"""Hung workers, and kills of each part of Ray."""

import signal

import psutil
import pytest
from support import (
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

OVERRIDES = search({"seed": [0, 1]}) | {"model.dropout": 0.2, "data.augment": True}


@pytest.mark.parametrize("action", ["hang", "SIGSTOP"])
def test_a_hung_worker_is_replaced(toy, strike, action):
    """With one slot, so the sweep can end only if the hung worker's resources come back."""
    overrides = OVERRIDES | {"resources": {"timeout": "8s", "cpus": psutil.cpu_count(), "gpus": 0}}
    expected = sweep(toy, overrides | {"storage": "local"})
    strike(30, action)
    with start("sweep", toy, *as_arguments(overrides)) as sweeping:
        hung = psutil.Process(wait_until(starts)[0]["started"]["process"])
        output = sweeping.communicate()[0]

    assert sweeping.returncode == 0, output
    assert "was taken for hung" in output
    assert history(result_of("status", "toy")) == history(expected)
    assert not is_alive(hung)


def test_a_sweep_outlives_its_tune_actors_and_trains_controllers(toy):
    overrides = OVERRIDES | {"model.pause": 0.1}
    with start("sweep", toy, *as_arguments(overrides)) as sweeping:
        for title in ("ray::ResourceTrainable", "ray::TrainController"):
            known = len(journal())
            wait_until(lambda: any("validation" in event for event in journal()[known:]))  # noqa: B023
            for victim in wait_until(lambda: processes_named(sweeping, title), 20):  # noqa: B023
                victim.send_signal(signal.SIGKILL)
        output = sweeping.communicate()[0]

    assert sweeping.returncode == 0, output
    assert history(result_of("status", "toy")) == history(sweep(toy, OVERRIDES | {"storage": "local"}))


@pytest.mark.parametrize("title", ["ray::Exchange", "raylet/raylet", "gcs_server"])
def test_the_command_ends_when_ray_is_killed_under_it_and_carries_on_afterwards(toy, title):
    overrides = OVERRIDES | {"model.pause": 0.05}
    with start("sweep", toy, *as_arguments(overrides)) as sweeping:
        wait_until(lambda: any("validation" in event for event in journal()))
        family = psutil.Process(sweeping.pid).children(recursive=True)
        for victim in processes_named(sweeping, title):
            victim.kill()
        output = sweeping.communicate(timeout=200)[0]
    print(output, file=__import__("sys").stderr)
    assert sweeping.returncode == 1, output
    assert "The same command carries on" in output
    wait_until(lambda: not any(map(is_alive, family)))
    assert history(sweep(toy, overrides)) == history(sweep(toy, OVERRIDES | {"storage": "local"}))
