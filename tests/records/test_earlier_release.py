"""Folders and checkpoints of release 0.1.0 open, extend and resume, and give no answer that they can't vouch for."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from earlier_projects import write_projects
from support import REPOSITORY, history, run, starts, sweep

import orchestration
from orchestration import InputError


@pytest.fixture(autouse=True)
def stored():
    write_projects()
    shutil.copytree(REPOSITORY / "tests/formats/1-projects", "stored")
    return {path.parent.name: str(path.absolute()) for path in Path("stored").glob("*/*")}


def test_an_interrupted_run_carries_on_with_the_same_command_and_loses_its_secret(stored, capsys):
    resumed = run("items.yaml")
    assert (resumed.folder, [event.get("step", 0) for event in starts("stored")]) == (stored["items"], [0, 3, 0])
    assert "kept no record of" in capsys.readouterr().out
    torch.testing.assert_close(history(resumed), history(run("items.yaml", {"storage": "unbroken"})))
    texts = [*Path(resumed.folder).rglob("*.json"), *Path(resumed.folder).rglob("*.yaml")]
    assert not any("made-up-1" in path.read_text() for path in texts)
    assert run("items.yaml").folder == resumed.folder
    Path("rows/5.txt").write_text("9")
    assert run("items.yaml").folder != resumed.folder


def test_its_checkpoint_is_continued_for_more_epochs(stored):
    longer = run("items.yaml", {"trainer.resume_from": stored["items"], "trainer.epochs": 3})
    unbroken = history(run("items.yaml", {"storage": "unbroken", "trainer.epochs": 3}))
    assert history(longer)[0, 9, "val/loss"] == pytest.approx(unbroken[0, 9, "val/loss"])


def test_a_finished_folder_that_cannot_show_the_same_data_says_what_to_do(stored):
    summary = Path(stored["items"], "summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"state": "finished"}))
    os.utime("rows/5.txt", (4e9, 4e9))
    with pytest.raises(InputError, match=r"the file rows/\*\*/\*\.txt; data\.url\. .* add --resume .* add --fresh"):
        run("items.yaml")
    assert run("items.yaml", resume=stored["items"]).folder == run("items.yaml").folder == stored["items"]


def test_a_sweep_keeps_the_way_that_its_table_was_read_and_split(stored, capsys):
    folder = stored["sales"]
    score = json.loads(Path(folder, "summary.json").read_text())["best"]["metrics"]["val/loss"]
    evaluated = orchestration.evaluate(folder, overrides={"data.path": "sales.csv"})
    assert evaluated.metrics["val/loss"] == pytest.approx(score)
    longer = run("sales.yaml", {"trainer.resume_from": folder, "trainer.epochs": 2})
    assert "month" in torch.load(longer.best.checkpoint)["info"]["categorical"]

    extended = sweep("sales.yaml", {"search.trials": 2})
    assert (extended.folder, extended.trials.finished) == (folder, 2)
    assert "as release 0.1.0 did it" in capsys.readouterr().out
    fresh = sweep("sales.yaml", fresh=True)
    assert "month" in torch.load(fresh.best.checkpoint)["info"]["numeric"]
    assert sweep("sales.yaml").folder == fresh.folder
