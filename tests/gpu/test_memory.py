"""A share of the GPU gets that share of its memory, and running out costs no other trial."""

import gc
import weakref

import pytest
import torch
from support import journal, run, sweep, trials

from orchestration import devices
from orchestration.runners.trainable import cohort_builder

SHARE = 0.1


def test_a_share_holds_while_trials_train(toy, monkeypatch):
    build, seen = cohort_builder.CohortBuilder.build, []

    def noting(builder, member):
        seen.append(
            devices.free_memory(builder.ranks.device) / devices.gpu_module().mem_get_info(builder.ranks.device)[1]
        )
        return build(builder, member)

    monkeypatch.setattr(cohort_builder.CohortBuilder, "build", noting)
    sweep(toy, {"resources.gpus": SHARE, "trainer.steps": 2, "search.space.seed": [0]})
    assert 0.8 * SHARE < seen[0] <= SHARE
    assert devices.gpu_module().get_per_process_memory_fraction(devices.best_device()) == 1


@pytest.mark.parametrize("fuse", [False, 2])
def test_an_ended_trial_leaves_the_device_without_a_collection(toy, models_alive, fuse):
    sweep(toy, {"trainable": "project/toy.py:Toy", "search": {"space": {"seed": {"int": [0, 5]}}, "fuse": fuse}})
    assert max(models_alive[4:]) <= max(models_alive[:4]) <= 3


def test_a_trial_that_stops_early_leaves_no_graph_behind(toy, monkeypatch):
    graph, graphs = devices.gpu_module().CUDAGraph, weakref.WeakSet()
    replay, replays = graph.replay, []
    monkeypatch.setattr(graph, "replay", lambda self: (graphs.add(self), replays.append(1), replay(self)))
    gc.disable()
    try:
        stalling = {"epochs": 99, "batch_size": 8, "patience": 1, "min_delta": 9}
        run(toy, {"trainable": "project/toy.py:Toy", "trainer": stalling})
        assert (len(graphs), len(replays) > 30) == (0, True)
    finally:
        gc.enable()


@pytest.mark.real_gpu
def test_a_trial_that_passes_its_share_is_split_or_fails_alone_and_frees_the_card(toy):
    shares = [0.5 * SHARE, 16 * SHARE, 1.5 * SHARE, 0.8 * SHARE]
    overrides = {
        "trainable": "project/on_gpu.py:Greedy",
        "resources.gpus": SHARE,
        "trainer.steps": 3,
        "trainer.val_batch_size": 1,
    }
    result = sweep(toy, overrides | {"search": {"space": {"model.free.share": shares}, "fuse": False}})
    assert [trial["state"] for trial in trials(result)] == ["finished", "failed", "finished", "finished"]
    assert "Out of memory" in trials(result)[1]["error"]
    assert {event["trial"] for event in journal() if event.get("out_of_memory")} == {1, 2}
    assert torch.cuda.memory_reserved() < 0.1 * SHARE * torch.cuda.mem_get_info()[1]


@pytest.mark.real_gpu
def test_a_cohort_that_runs_out_of_memory_is_narrowed(toy, monkeypatch):
    monkeypatch.setenv("TOY_BYTES", str(torch.cuda.mem_get_info()[1] * SHARE / 12))
    overrides = {"trainable": "project/on_gpu.py:Wide", "resources.gpus": SHARE}
    overrides |= {"trainer": {"epochs": 1, "batch_size": 1, "shuffle": False}}
    result = sweep(
        toy, overrides | {"search": {"space": {"optimizer.lr": [n / 1e4 for n in range(1, 17)]}, "fuse": 16}}
    )
    assert result.trials.finished == 16
    assert 1 < max(trial["cohort_width"] for trial in trials(result)) < 16
