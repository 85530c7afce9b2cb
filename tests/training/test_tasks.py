"""One shared module, and a head for each task."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
from runners.test_limits import proof
from support import (
    as_arguments,
    assert_same_training,
    history,
    in_a_fresh_process,
    journal,
    last_state,
    result_of,
    run,
    search,
    series,
    sweep,
    trials,
)

import orchestration
from orchestration import InputError
from orchestration.training.multitask.heads import Heads

HEADED = {"trainable": "project/tasks.py:Headed", "model.dropout": 0.2, "trainer.epochs": None, "trainer.steps": 40}
SCHEDULED = HEADED | {"lr_scheduler": "cosine", "tasks.turn": "3 steps", "trainer.validate_every": "10 steps"}


def heads(checkpoint):
    files = torch.load(checkpoint)["heads"]["files"]
    return {task: torch.load(Path(checkpoint).with_name(name)) for task, name in files.items()}


def last_heads(result):
    return heads(f"{result.folder}/{trials(result)[0]['last_checkpoint']}")


def assert_same_tasks(first, second, tolerance=0.0):
    assert_same_training(first, second, tolerance)
    states = [
        {task: [head["model"], head["optimizer"]["state"]] for task, head in last_heads(one).items()}
        for one in (first, second)
    ]
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("tasks", "shares"),
    [
        ({"order": "uniform"}, [1, 1, 1]),
        ({"order": "size"}, [16, 64, 24]),
        ({"order": "temperature", "temperature": 2}, [4, 8, math.sqrt(24)]),
    ],
)
@pytest.mark.slow
def test_tasks_are_drawn_in_their_shares_and_each_goes_through_its_own_epochs(toy, batches, tasks, shares):
    run(toy, HEADED | {"tasks": tasks, "trainer.steps": 1500, "trainer.validate_every": "1500 steps"})
    seen = batches()[-1500:]
    counts = Counter(task for task, *_ in seen)
    assert [counts[task] / 1500 for task in range(3)] == pytest.approx(np.array(shares) / sum(shares), abs=0.035)
    assert all(row // 1000 == task for task, *rows in seen for row in rows)
    assert sorted([row for task, *rows in seen if task == 1 for row in rows][64:128]) == list(range(1000, 1064))


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ({"order": "rotation", "turn": "3 steps"}, [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 1]),
        ({"order": "rotation", "turn": "1 epoch"}, [0] * 2 + [1] * 8 + [2] * 3),
        ({"order": "sequence", "turn": "2 steps"}, [0, 0, 1, 1, 2, 2]),
    ],
)
def test_turns_in_rotation_and_in_sequence(toy, batches, tasks, expected):
    run(toy, HEADED | {"tasks": tasks, "trainer.steps": 13})
    assert [task for task, *_ in batches()] == expected


def test_an_idle_head_does_not_move_and_is_not_written_again(toy):
    overrides = SCHEDULED | {"tasks": {"order": "sequence", "turn": "4 steps"}, "checkpoint.numbered": "4 steps"}
    result = run(
        toy,
        overrides | {"optimizer.weight_decay": 0.5, "trainer.log_every": "1 step", "trainer.validate_every": "4 steps"},
    )
    saved = sorted(Path(result.folder).rglob("step-*.pt"))
    first, second, third = (torch.load(path)["heads"]["files"] for path in saved)

    assert [task for task in "abc" if first[task] != second[task]] == ["b"]
    assert [task for task in "abc" if second[task] != third[task]] == ["c"]
    assert len(list(saved[0].parent.glob("head-*.pt"))) == 5
    assert [head["optimizer"]["state"][0]["step"] for head in heads(saved[2]).values()] == [4, 4, 4]
    assert heads(saved[0])["c"]["optimizer"]["state"] == {}
    own_schedule = [0.01 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert list(series(result, "train/head_lr").values()) == pytest.approx(own_schedule * 3)


@pytest.mark.parametrize("scheduler", ["cosine", {"name": "plateau", "patience": 0, "threshold": 0.5}])
@pytest.mark.parametrize(("step", "action"), [(4, "SIGINT"), (25, "interrupt")])
@pytest.mark.slow
def test_every_head_resumes_bit_for_bit_also_from_disk(toy, strike, scheduler, step, action):
    overrides = SCHEDULED | {"lr_scheduler": scheduler}
    unbroken = run(toy, overrides | {"storage": "unbroken"})
    strike(step, action)
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides | {"tasks.memory": 0})
    resumed = run(toy, overrides | {"tasks.memory": "1KB"})

    assert_same_tasks(resumed, unbroken)
    assert len(set(series(resumed, "train/head_lr").values())) > 2
    needed = {
        name for path in Path(resumed.folder).rglob("step-*.pt") for name in torch.load(path)["heads"]["files"].values()
    }
    assert {path.name for path in Path(resumed.folder).rglob("head-*.pt")} == needed


def test_a_damaged_head_sends_the_run_back_to_the_checkpoint_before(toy, strike, capsys):
    unbroken = run(toy, SCHEDULED | {"storage": "unbroken"})
    strike(25, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(toy, SCHEDULED)
    earlier, later = (event["heads"] for event in journal() if "heads" in event)
    next(Path("runs").rglob(next(name for name in reversed(later) if name not in earlier))).write_bytes(b"torn")
    assert_same_tasks(run(toy, SCHEDULED), unbroken)
    assert "goes back to the checkpoint before it" in capsys.readouterr().out


@pytest.mark.slow
def test_memory_holds_only_the_budgets_worth_of_a_hundred_heads(toy, monkeypatch):
    held, select = [], Heads.select
    monkeypatch.setattr(Heads, "select", lambda self, name: (select(self, name), held.append(len(self.in_memory))))
    sizes = {f"a{number}": 8 for number in range(100)}
    overrides = HEADED | {"data.sizes": sizes, "trainer.steps": 200, "trainer.validate_every": "200 steps"}
    frugal = run(toy, overrides | {"tasks.memory": 5 * 34 * 4 * 3})
    assert max(held) == 5 + 1
    assert_same_tasks(frugal, run(toy, overrides, fresh=True))
    assert max(held) == 100


@pytest.mark.slow
def test_two_workers_take_the_same_task_and_match_one(toy):
    """Task c's last batch has one row, so one rank has none."""
    overrides = SCHEDULED | {
        "model.dropout": 0,
        "data.sizes.c": 9,
        "data.sizes.a": 16,
        "trainer.clip_norm": 0.5,
        "trainer.val_batch_size": 8,
    }
    two = result_of("run", toy, *as_arguments(overrides), "resources={workers: 2, cpus: 0.5}")
    assert_same_tasks(two, run(toy, overrides, fresh=True), 1e-5)


def test_a_continual_run_has_its_matrix_and_its_forgetting(toy):
    overrides = {
        "trainable": "project/tasks.py:Shared",
        "trainer.steps": None,
        "tasks": {"order": "sequence", "turn": "40 steps"},
    }
    result = run(toy, HEADED | overrides | {"trainer.validate_every": "40 steps"})
    matrix = np.array([list(series(result, f"val/{task}/loss").values()) for task in "abc"]).T

    assert series(result, "val/loss") == pytest.approx(dict(zip([40, 80, 120], matrix.mean(1), strict=True)))
    falls = [matrix[2, 0] - matrix[:2, 0].min(), matrix[2, 1] - matrix[1, 1]]
    assert series(result, "val/forgetting") == pytest.approx(
        {40: 0, 80: matrix[1, 0] - matrix[0, 0], 120: np.mean(falls)}
    )
    assert np.mean(falls) > 0.1
    for objective in ("val/a/loss", {"metric": "val/forgetting", "mode": "min"}):
        other = run(toy, HEADED | overrides | {"trainer.validate_every": "40 steps", "objective": objective})
        assert series(other, "val/forgetting") == series(result, "val/forgetting")
        assert other.best.step == 120
    page = Path(orchestration.report(result.folder)).read_text()
    plots = json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])
    assert next(plot["data"][0]["z"] for plot in plots if plot["data"][0].get("type") == "heatmap") == matrix.tolist()


@pytest.mark.parametrize("frozen", ["shared", "heads"])
def test_adaptation_freezes_one_part_and_scores_before_and_after(toy, frozen):
    base = HEADED | {"model.batch_norm": True}
    source = run(toy, base)
    new = {
        "data.sizes": {"a_again": 16},
        "tasks": {"freeze": frozen, "head_from": "a"},
        "trainer.pretrained": source.folder,
    }
    result = run(toy, base | new | {"trainer.steps": 4, "trainer.validate_first": True})

    assert series(result, "val/a_again/loss")[0] == source.best.metrics["val/a/loss"]
    assert list(series(result, "val/loss")) == [0, 2, 4]
    before = torch.load(source.best.checkpoint)["model"], heads(source.best.checkpoint)["a"]["model"]
    after = last_state(result)["model"], last_heads(result)["a_again"]["model"]
    unchanged = [all(old[name].equal(now[name]) for name in old) for old, now in zip(before, after, strict=True)]
    assert unchanged == [frozen == "shared", frozen == "heads"]


@pytest.mark.slow
def test_heads_go_along_with_resume_from_and_pbt_and_take_the_new_rate(toy):
    first = run(toy, HEADED | {"trainer.steps": 13})
    longer = run(toy, HEADED | {"trainer.resume_from": first.folder})
    assert history(first) | history(longer) == history(run(toy, HEADED))
    worse = run(toy, HEADED | {"trainer.resume_from": first.folder, "optimizer.lr": 30.0})
    assert set(series(worse, "train/head_lr").values()) == {30.0}
    assert orchestration.evaluate(worse.folder).metrics == first.best.metrics

    space = {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}}
    result = sweep(toy, HEADED | search(space, trials=4, scheduler="pbt") | {"checkpoint.keep": 1})
    assert result.trials.finished == 4
    assert all(series(result, "train/head_lr", n) == series(result, "train/lr", n) for n in range(4))
    assert orchestration.evaluate(result.folder).metrics == result.best.metrics
    assert "bit-identical" in proof(toy, SCHEDULED)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"tasks.order": "size"}, "is for a trainable whose data"),
        (HEADED | {"curriculum": [{"duration": "1 step"}]}, "can't go with several tasks"),
        (HEADED | {"tasks.head_from": "a"}, "should name a task of trainer.pretrained"),
        (HEADED | {"optimizer.groups": [{"match": "haed.*", "lr": 1}]}, "matches no parameter"),
        (HEADED | {"trainable": "project/tasks.py:Shared", "tasks.freeze": "shared"}, "nothing to train"),
    ],
)
def test_unsound_tasks_are_refused(toy, overrides, expected):
    with pytest.raises(InputError, match=expected):
        run(toy, overrides)


@pytest.mark.slow
def test_a_table_with_several_targets_and_most_labels_missing():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(1000, 3)), columns=["x", "y", "z"])
    truth = table.assign(
        side=np.where(table["x"] > 0, "right", "left"), height=100 + 10 * table["y"], sign=(table["z"] > 0) * 1
    )
    targets = ["side", "height", "sign"]
    holed = truth.assign(**{name: truth[name].where(generator.random(1000) > 0.7) for name in targets})
    holed.to_csv("holed.csv", index=False)
    Path("holed.yaml").write_text(
        f"trainable: tabular\ndata: {{path: holed.csv, target: {targets}}}\n"
        "optimizer: {lr: 0.01}\nmlflow: {enabled: false}"
    )
    result = run("holed.yaml")
    metrics = result.best.metrics

    assert metrics["val/accuracy"] == pytest.approx((metrics["val/side/accuracy"] + metrics["val/sign/accuracy"]) / 2)
    assert min(metrics["val/accuracy"], metrics["val/height/r2"]) > 0.9
    held_out = pd.read_parquet(f"{result.folder}/splits.parquet")["row"]
    for name in targets:
        assert orchestration.evaluate("holed", task=name).rows == holed[name][held_out].count()
    assert orchestration.evaluate("holed").metrics == metrics
    assert orchestration.evaluate("holed", data="holed.csv").rows == holed[targets].count().sum()

    table.to_parquet("new.parquet")
    orchestration.predict("holed", "new.parquet", "out.parquet")
    found = pd.read_parquet("out.parquet").drop(columns="row")
    assert (found["side_prediction"] == truth["side"]).mean() > 0.9
    assert (found["height_prediction"] - truth["height"]).abs().mean() < 3
    orchestration.export("holed", "model")
    pd.testing.assert_frame_equal(in_a_fresh_process("model", "pd.read_parquet('new.parquet')"), found)
    assert "heads.height.weight" in safetensors.torch.load_file(orchestration.export("holed", "model.safetensors").path)
    with pytest.raises(InputError, match="--task"):
        orchestration.export("holed", "model.onnx")
    graph = onnxruntime.InferenceSession(orchestration.export("holed", "model.onnx", task="height").path)
    np.testing.assert_allclose(graph.run(None, {"numeric": table.to_numpy()})[0], found["height_prediction"], atol=1e-3)
