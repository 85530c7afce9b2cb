"""These tests run on a GPU, or on a stand-in for one. benchmarks/gpu_check.py starts them."""

import os
import warnings

import pytest
import torch

from orchestration import devices
from orchestration.runners.trainable import runner

IS_REAL = os.environ["ORCHESTRATION_TEST_DEVICE"] == "gpu"
if not IS_REAL:
    import stand_in

    stand_in.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not IS_REAL:
        pytest.skip("needs a real GPU")


@pytest.fixture
def is_real():
    return IS_REAL


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each replay of a CUDA graph."""
    graph, made = devices.gpu_module().CUDAGraph, []
    replay = graph.replay
    monkeypatch.setattr(graph, "replay", lambda self: (made.append(1), replay(self)))
    return made


@pytest.fixture
def interrupt_at(monkeypatch):
    """Ends the next run that gets to a step, with no time to save."""
    train, steps = runner.train, []

    def interrupted(*arguments, **keywords):
        for step in train(*arguments, **keywords):
            if step in steps:
                steps.clear()
                raise KeyboardInterrupt
            yield step

    monkeypatch.setattr(runner, "train", interrupted)
    return steps.append


@pytest.fixture
def waits(monkeypatch):
    """By step, the lines that waited for the device between the end of the step before and its own."""
    train, by_step = runner.train, {}

    def watched(*arguments, **keywords):
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "called a synchronizing")
            if IS_REAL:
                torch.cuda.set_sync_debug_mode("warn")
            for step in train(*arguments, **keywords):
                lines = [f"{one.filename}:{one.lineno}" for one in caught if "a synchronizing" in str(one.message)]
                by_step[step] = lines if IS_REAL else stand_in.waits[:]
                (caught if IS_REAL else stand_in.waits).clear()
                yield step

    monkeypatch.setattr(runner, "train", watched)
    yield by_step
    if IS_REAL:
        torch.cuda.set_sync_debug_mode("default")
