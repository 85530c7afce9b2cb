"""Runs the commands of docs/walkthrough.md as they are written."""

import json
import os
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from clusters import BIN
from support import REPOSITORY, answers, end, free_port, result_of, wait_until

pytestmark = pytest.mark.slow


def test_from_init_to_a_served_model():
    port = free_port()
    page = (REPOSITORY / "docs/walkthrough.md").read_text().replace("5001", str(port))
    *training, serving, asking = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    shell = {"env": os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}, "text": True}
    for block in training:
        subprocess.run(["bash", "-ec", block], check=True, **shell)

    result = result_of("status", "own_model")
    assert result.best.confirmed.mean > 0.9
    assert Path(result.folder, "report.html").exists()
    for source in [*Path().glob("own_model.*"), Path(result.folder, "code/own_model.py")]:
        source.unlink()
    with subprocess.Popen(["bash", "-ec", serving], stdout=subprocess.DEVNULL, **shell) as server:
        try:
            wait_until(lambda: answers(f"http://127.0.0.1:{port}/ping") is not None)
            served = json.loads(subprocess.check_output(["bash", "-ec", asking], **shell))["predictions"]
        finally:
            end(server)
    expected = pd.read_csv("predictions.csv").drop(columns="row")
    pd.testing.assert_frame_equal(pd.DataFrame(served), expected, atol=1e-6)
