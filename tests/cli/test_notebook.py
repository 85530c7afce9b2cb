"""Python callers, and notebooks in a real kernel."""

import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from own_loops import column, experiment
from support import assert_same_training, command, history, journal, run, starts, sweep, wait_until

import orchestration


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def execute(client, code):
    reply = client.execute(code, reply=True, timeout=120)["content"]
    assert reply["status"] == "ok", reply


@pytest.mark.slow
def test_the_example_notebook_runs(kernel):
    command("init", "notebook")
    notebook = NotebookClient(nbformat.read("notebook.ipynb", 4), km=kernel[0], timeout=200).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    warnings = "".join(output.text for output in outputs if output.get("name") == "stderr").splitlines()
    assert not [line for line in warnings if "ipywidgets" not in line and "tqdm" not in line]  # Ray's and tqdm's own
    assert any("<progress" in page and "val_loss" in page for page in pages)
    assert any("<table" in page and "<pre>" in page for page in pages)
    assert orchestration.result("wine").best.metrics["val_loss"] < 0.3


@pytest.mark.slow
def test_an_interrupted_cell_carries_on_and_an_edited_one_starts_again(kernel):
    manager, client = kernel
    definition = "def train(x):\n  for epoch in (1, 2):\n    time.sleep(0.3)\n    yield SCALE * x / epoch"
    settings = "{'trainable': train, 'objective': {'metric': 'loss'}, 'search': {'space': {'params.x': range(6)}}}"
    cell = f"orchestration.sweep({settings}, {{'search.scheduler': 'none'}})"
    execute(client, f"import time, orchestration\nSCALE = 1\n{definition}")
    client.execute(cell)
    wait_until(lambda: any(event.get("ended") == "finished" for event in journal()))
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=120)["content"]["ename"] == "KeyboardInterrupt"
    stopped = orchestration.result("train")
    finished = list(stopped.leaderboard().query("state == 'finished'").trial)
    assert (stopped.state, 0 < len(finished) < 6) == ("stopped", True)

    execute(client, definition)
    execute(client, cell)
    assert column(orchestration.result("train"), "loss") == [x / 2 for x in range(6)]
    assert sum(event["trial"] in finished for event in starts()) == len(finished)
    execute(client, f"SCALE = 2\n{cell}")
    assert column(orchestration.result("train"), "loss") == list(range(6))


def test_a_dataframe_equals_its_file_and_the_model_loads():
    frame = pd.DataFrame({"a": [row / 7 for row in range(80)], "label": ["low"] * 40 + ["high"] * 40})[::2]
    frame.to_parquet("rows.parquet", index=False)
    settings = {"trainable": "tabular", "data": {"target": "label"}, "mlflow": {"enabled": False}}
    result = run(settings, {"data.path": frame, "trainer.epochs": 50})
    assert_same_training(result, run(settings, {"data.path": "rows.parquet", "trainer.epochs": 50, "storage": "file"}))
    model = orchestration.load(result.folder)
    assert list(model.predict(frame[["a"]].iloc[[0, -1]])["prediction"]) == ["low", "high"]
    assert not model.module.training


def test_a_result_as_dataframes_and_as_html(existing):
    settings = experiment("functions.py:yields", {"x": [2, 1, 3], "note": ["<b>"]}, epochs=2)
    result = sweep(settings)
    assert orchestration.result("own").best == result.best
    assert list(result.leaderboard().trial) == [1, 0, 2]
    assert {(row.trial, row.step, "loss"): row.loss for row in result.curves().itertuples()} == history(result)
    assert ("&lt;b&gt;" in result._repr_html_(), "<b>" in result._repr_html_()) == (True, False)
