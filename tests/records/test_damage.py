"""What a folder has lost is named, with status 1, and the same command trains it again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from own_code import experiment
from support import REPOSITORY, command, history, starts, sweep

import orchestration
from orchestration.errors import ExperimentError
from orchestration.records import journal
from orchestration.records.folder import Folder
from orchestration.records.summary import inspect_for_damage, summarise

SEARCH = {"space": {"optimizer.lr": [0.001, 0.1, 0.003, 0.01]}, "fuse": False}


def status(folder):
    return summarise(Folder(str(folder)), inspect_for_damage(Folder(str(folder))))


def without_line(segment, index):
    lines = segment.read_bytes().splitlines(keepends=True)
    del lines[index]
    segment.write_bytes(b"".join(lines))


def with_another_score(segments):
    segment = next(one for one in segments if '"val/loss":0.' in one.read_text())
    segment.write_text(segment.read_text().replace('"val/loss":0.', '"val/loss":-0.', 1))


JOURNAL_DAMAGE = {
    "first file": lambda segments: segments[0].unlink(),
    "middle file": lambda segments: segments[len(segments) // 2].unlink(),
    "last files": lambda segments: [segment.unlink() for segment in segments[-3:]],
    "all of it": lambda segments: shutil.rmtree(segments[0].parent),
    "a line": lambda segments: without_line(segments[2], 0),
    "last line": lambda segments: without_line(segments[-1], -1),
    "torn": lambda segments: segments[-1].write_bytes(segments[-1].read_bytes()[:-9]),
    "a number": with_another_score,
}


@pytest.mark.parametrize("damage", JOURNAL_DAMAGE)
@pytest.mark.slow
def test_a_damaged_journal_is_named_and_made_up_for(damage, monkeypatch, capsys):
    monkeypatch.setattr(journal, "_SEGMENT_BYTES", 500)
    whole = sweep(experiment(search=SEARCH))
    points = history(whole)
    JOURNAL_DAMAGE[damage](sorted(Path(whole.folder).glob("journal/*.jsonl")))
    seen = status(whole.folder)
    assert (seen.state, seen.best, f"{whole.folder}/journal" in seen.error) == ("failed", None, True)
    with pytest.raises(ExperimentError, match="journal"):
        orchestration.evaluate(whole.folder)
    again = sweep("own.yaml")
    assert "trained again" in capsys.readouterr().err
    assert (again.state, again.best, history(again)) == ("finished", whole.best, points)
    assert status(whole.folder).best == whole.best


@pytest.mark.parametrize("search", [{}, {"scheduler": "asha"}, {"time": "1h"}])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-99])])
@pytest.mark.slow
def test_a_winner_without_its_checkpoint_is_named_and_trained_again(damage, search):
    whole = sweep(experiment(search=SEARCH | search))
    weights, before = torch.load(whole.best.checkpoint)["model"], len(starts())
    damage(Path(whole.best.checkpoint))
    seen = status(whole.folder)
    assert (seen.state, seen.best, whole.best.checkpoint in seen.error) == ("failed", None, True)
    assert "Restore it" in Path(orchestration.report(whole.folder)).read_text()
    assert sweep("own.yaml").best == whole.best
    assert len(starts()) == before + 1
    torch.testing.assert_close(torch.load(whole.best.checkpoint)["model"], weights, rtol=0, atol=0)


def test_lost_settings_are_named_and_the_same_command_writes_them_and_a_torn_summary_again():
    whole = sweep(experiment(search=SEARCH))
    Path(whole.folder, "experiment.yaml").unlink()
    Path(whole.folder, "summary.json").write_text('{"form')
    with pytest.raises(ExperimentError, match=r"experiment\.yaml is missing"):
        orchestration.report(whole.folder)
    assert (sweep("own.yaml").best, len(starts())) == (whole.best, 4)
    assert json.loads(Path(whole.folder, "summary.json").read_text())["state"] == "finished"


def test_status_exits_with_1_and_list_goes_on_past_a_journal_of_release_0_1_0_with_a_line_missing():
    folder = shutil.copytree(REPOSITORY / "tests/formats/1", Path("runs/line/sweep"))
    without_line(folder / "journal/000000.jsonl", 1)
    assert "000000.jsonl, line 2" in command("status", folder, status=1).stderr
    assert json.loads(command("list", "--json").stdout)[0]["state"] == "failed"


@pytest.mark.parametrize("gone", ["runs", "runs/*/*"])
def test_a_folder_that_is_deleted_during_a_sweep_ends_it(gone):
    code = f"""
        import shutil

        class Own(Classifier):
            def model(self, settings, data):
                if Path("delete").exists() and list(Path().glob("runs/*/*/checkpoints/trial-0001")):
                    Path("delete").unlink()
                    shutil.rmtree(next(Path().glob({gone!r})))
                return super().model(settings, data)
    """
    Path("delete").touch()
    with pytest.raises(ExperimentError, match="was deleted or moved during training"):
        sweep(experiment(code, search=SEARCH))
    again = sweep("own.yaml")
    assert (again.trials.finished, Path(again.best.checkpoint).is_file()) == (4, True)
