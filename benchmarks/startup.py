"""Times a sweep of 4 tiny trials in this process, on a private Ray, and as a job on a running cluster.

python benchmarks/startup.py [--repeats 3] [--ways local private job]
"""

import argparse
import contextlib
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RAY = Path(sys.executable).with_name("ray")
SWEEP = [
    sys.executable,
    "-m",
    "orchestration",
    "sweep",
    "digits",
    "search.trials=4",
    "search.scheduler=asha",
    "trainer.epochs=2",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running_cluster():
    """Yields the start of a command that submits a job. The cluster is on loopback, and has run one job already."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # no look-up of cloud metadata
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        port = free_port()
        start = [RAY, "start", "--head", "--block", f"--port={free_port()}", f"--dashboard-port={port}"]
        head = psutil.Popen(start, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            submit = [RAY, "job", "submit", f"--address=http://127.0.0.1:{port}", "--working-dir=.", "--"]
            while subprocess.run([*submit, "true"], cwd=tempfile.mkdtemp(dir=home), capture_output=True).returncode:
                assert head.poll() is None, "the head has ended"
            yield submit
        finally:
            for process in [*head.children(recursive=True), head]:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def time_sweep(command):
    """Seconds to the first trial's start, from the last trial's end to the exit, and in all."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        done = subprocess.run([*command, f"storage={folder}/runs"], cwd=folder, capture_output=True, text=True)
        ended = time.time()
        assert done.returncode == 0, done.stdout + done.stderr
        segments = sorted(Path(folder).glob("runs/*/*/journal/*.jsonl"))
        events = [json.loads(line) for segment in segments for line in segment.read_text().splitlines()]
    news = [event for event in events if event["event"] == "news"]
    return news[0]["time"] - began, ended - news[-1]["time"], ended - began


def time_empty_job(submit):
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        subprocess.run([*submit, "true"], cwd=folder, capture_output=True, check=True)
        return time.time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=["local", "private", "job"], default=["local", "private", "job"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for way in arguments.ways:
        with running_cluster() if way == "job" else contextlib.nullcontext([]) as submit:
            command = [*submit, *SWEEP, *(["--local"] if way == "local" else [])]
            timings = [time_sweep(command) for _ in range(arguments.repeats)]
            if submit:
                empty = statistics.median(time_empty_job(submit) for _ in range(arguments.repeats))
                print(f"`ray job submit` takes {empty:.1f} s for a job that does nothing")
        before, after, whole = map(statistics.median, zip(*timings, strict=True))
        print(
            f"{way:8} {whole:5.1f} s: {before:.1f} s before the first trial, {after:.1f} s after the last", flush=True
        )


if __name__ == "__main__":
    main()
