"""Running experiments, and reading what they leave."""

import contextlib
import hashlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pandas as pd
import psutil
import pyarrow.parquet as pq
import torch

import orchestration

PROJECTS = Path(__file__).parent / "projects"
REPOSITORY = Path(__file__).parents[1]
ORCHESTRATE = [sys.executable, "-m", "orchestration"]


def run(experiment, overrides=(), **options):
    return orchestration.run(experiment, overrides, **{"local": True} | options)


def sweep(experiment, overrides=(), **options):
    return orchestration.sweep(experiment, overrides, **{"local": True} | options)


def as_arguments(overrides):
    return [f"{key}={json.dumps(value)}" for key, value in overrides.items()]


def command(*arguments, status=0, **options):
    done = subprocess.run([*ORCHESTRATE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def result_of(*arguments, **options):
    return orchestration.Result.model_validate_json(command(*arguments, "--json", **options).stdout)


class Process(subprocess.Popen):
    def __exit__(self, kind, *details):
        if kind:  # or a failed test would wait for it
            self.kill()
        super().__exit__(kind, *details)


def processes_named(process, title):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (title in " ".join(child.cmdline()))
    return found


def start(*arguments, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return Process([*ORCHESTRATE, *map(str, arguments)], **streams | options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def journal(storage="runs", name="*"):
    segments = sorted(Path(storage).glob(f"{name}/*/journal/*.jsonl"))
    return [json.loads(line) for segment in segments for line in segment.read_text().splitlines()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def answers(url):
    try:
        return urllib.request.urlopen(url, timeout=5).read()
    except OSError:
        return None


def end(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.kill()
    process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def trials(result):
    return pq.read_table(f"{result.folder}/trials.parquet").to_pylist()


def history(result, trial=None, replicate=0):
    """A replicate's every point, by trial, step and metric. Fails if one is there twice."""
    points = pq.read_table(f"{result.folder}/metrics.parquet", filters=[("replicate", "=", replicate)]).to_pylist()
    points = [point for point in points if not point["metric"].endswith("per_second")]
    found = {(p["trial"], p["step"], p["metric"]): p["value"] for p in points}
    assert len(found) == len(points) > 0
    return found if trial is None else {key[1:]: value for key, value in found.items() if key[0] == trial}


def series(result, metric, trial=0, replicate=0):
    return {step: value for (step, name), value in history(result, trial, replicate).items() if name == metric}


def last_state(result, trial=0):
    return torch.load(f"{result.folder}/{trials(result)[trial]['last_checkpoint']}", weights_only=True)


def assert_same_training(first, second, tolerance=0.0):
    """With no tolerance: bit for bit."""
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(history(first), history(second), **close)
    for part in ("model", "extra"):
        torch.testing.assert_close(last_state(first)[part], last_state(second)[part], **close)


def search(space, **settings):
    return {"search": {"space": space, "fuse": False, **settings}}


def scripted(scores, offsets, **settings):
    """A trial's validation losses are the scores plus its offset."""
    return search({"model.free.offset": offsets}, **settings) | {
        "trainable": "project/toy.py:Scripted",
        "model.free": {"scores": scores, "per_epoch": 1},
        "data": {"rows": 8, "val_rows": 1},
        "trainer.epochs": len(scores),
    }


def starts(storage="runs"):
    return [event for event in journal(storage) if "started" in event]


def in_a_fresh_process(model, expression):
    """Only the export's own copy of the package can be imported there."""
    program = (
        "import sys; sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
        "import mlflow, numpy as np, pandas as pd\n"
        f"mlflow.pyfunc.load_model({str(model)!r}).predict({expression}).to_parquet('served.parquet')\n"
        "assert '/code/' in sys.modules['orchestration'].__file__"
    )
    subprocess.run([sys.executable, "-I", "-c", program], check=True)
    return pd.read_parquet("served.parquet")


def snapshot(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).rglob("*") if path.is_file()}
