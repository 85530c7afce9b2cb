"""A step from a CUDA graph equals an eager one, and a step that a graph can't hold stays eager."""

import pytest
from support import assert_same_training, run, sweep

EXACT = {
    "trainable": "project/on_gpu.py:Quirky",
    "model": {"dropout": 0.3, "batch_norm": True, "free": {"quirk": ""}},
    "data.rows": 244,  # 31 steps, of which the last is short
    "lr_scheduler": "cosine",
    "trainer": {"epochs": 3, "batch_size": 8, "clip_norm": 1, "deterministic": True},
}
REAL = pytest.mark.real_gpu


def assert_graph_equals_eager(toy, overrides, train=run, **options):
    graphed = train(toy, overrides, **options)
    assert_same_training(graphed, train(toy, overrides | {"trainer.cuda_graphs": False, "storage": "eager"}))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data.augment": True, "optimizer": {"name": "SGD", "momentum": 0.9}},
        {"model.free.quirk": "noise"},
        {"model.free.quirk": "in place"},
        {"model.free.quirk": "annealed"},
        pytest.param({"trainer.precision": "bf16"}, marks=REAL),
        pytest.param({"trainer.precision": "fp16"}, marks=REAL),
        pytest.param({"trainable": "project/on_gpu.py:Recurrent", "model.dropout": 0}, marks=REAL),
    ],
    ids=str,
)
def test_graph_equals_eager(toy, replays, changes):
    assert_graph_equals_eager(toy, EXACT | changes)
    assert len(replays) > 70


@pytest.mark.parametrize("dropout", [[0.3], [0.1, 0.2, 0.4], [0.1, 0.2, 0.3, 0.4, 0.5]], ids=str)
def test_a_fused_graph_equals_a_fused_eager_step(toy, replays, dropout):
    space = {"model.dropout": dropout, "seed": [0, 1]}
    assert_graph_equals_eager(toy, EXACT | {"search": {"space": space, "fuse": 10}}, sweep)
    assert 70 < len(replays) < 93


@pytest.mark.parametrize(
    ("quirk", "why"),
    [
        ("item", "waits for the GPU"),
        ("mask", "waits for the GPU"),
        ("constant", "waits for the GPU"),
        ("synchronize", "waits for the GPU"),
        ("coin", "draws random numbers on the CPU"),
        ("cpu coin", "draws random numbers on the CPU"),
        ("counter", "'counter' keeps changing"),
        ("global", "'SCHEDULE' keeps changing"),
        ("other file", "'steps' keeps changing"),
        ("iterator", "'weights' keeps changing"),
        ("slots", "'clock' keeps changing"),
        ("array", "'counts' keeps changing"),
        ("helper", "'calls' keeps changing"),
        pytest.param("copy", "", marks=REAL),
    ],
)
def test_what_a_graph_cannot_hold_stays_eager_and_profile_says_why(toy, replays, capsys, quirk, why):
    assert_graph_equals_eager(toy, EXACT | {"model.free.quirk": quirk, "trainer.epochs": 2}, profile=True)
    assert not replays
    [line] = [line for line in capsys.readouterr().out.splitlines() if "CUDA graph" in line]
    assert why in line
