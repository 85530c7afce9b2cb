"""Kills parts of runs and sweeps at random moments, and checks that nothing is lost or doubled.

Each case is repeated with the same command until it finishes, and compared with an unbroken run of it.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import torch

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from support import ORCHESTRATE, as_arguments, history, is_alive, journal, result_of, trials, wait_until  # noqa: E402
from tracking import assert_mirrored  # noqa: E402

NOISY = {"data.augment": True, "model.dropout": 0.3, "trainer.log_every": "3 steps", "checkpoint.every": "2 steps"}
RATES = {"optimizer.lr": {"loguniform": [1e-3, 1e-1]}}
SINGLY = {"space": RATES, "fuse": False, "algorithm": "random"}
CASES = {
    "run": ("run", NOISY | {"model.batch_norm": True, "lr_scheduler": "cosine", "trainer.epochs": 12}),
    "two workers": ("run", NOISY | {"resources": {"workers": 2, "cpus": 0.5}, "trainer.epochs": 12}),
    "sweep": ("sweep", NOISY | {"search": SINGLY | {"trials": 8}, "data.test_rows": 9}),
    "TPE and ASHA": ("sweep", NOISY | {"search": SINGLY | {"trials": 14, "algorithm": "tpe", "scheduler": "asha"}}),
    "budget": ("sweep", NOISY | {"search": {"space": RATES, "fuse": False, "budget": 8}, "trainer.epochs": 6}),
    "PBT": ("sweep", NOISY | {"search": SINGLY | {"trials": 4, "scheduler": "pbt"}, "trainer.epochs": 5}),
    "fused": ("sweep", NOISY | {"search": SINGLY | {"trials": 16, "fuse": 4}, "trainable": "project/toy.py:Toy"}),
}
IN_PROCESS = (
    "TPE and ASHA",
    "budget",
)  # their decisions depend on the order in which results come, so they have one slot
# What a victim's command line holds. "Everything" includes the process that writes to MLflow.
ON_RAY = {
    "worker": "ray::RayTrainWorker",
    "Train controller": "ray::TrainController",
}
ANYWHERE = {"driver": None, "everything": ""}
ALL_OF_RAY = {"all of Ray": "ray"}


# Without its GCS, a Ray driver waits a minute before it exits.
IMPATIENT = {"RAY_gcs_rpc_server_reconnect_timeout_s": "5", "RAY_py_gcs_connect_timeout_s": "5"}


def family(process):
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def victims(process, mark):
    found = []
    for member in family(process)[: 1 if mark is None else None]:
        with contextlib.suppress(psutil.Error):
            if not mark or (
                member.pid != process.pid and mark in " ".join(member.cmdline()).replace(sys.executable, "")
            ):
                found.append(member)
    return found


def wait_for_a_moment(process, chance, storage):
    """In start-up, as a checkpoint is being written, or at some time in training. Returns which."""
    moment, known = chance.choice(["start-up", "saving", "training", "training"]), len(journal(storage))

    def is_training():
        return process.poll() is not None or any("checkpoint" in event for event in journal(storage)[known:])

    if moment == "start-up":
        deadline = time.monotonic() + chance.uniform(0.5, 8)
        wait_until(lambda: time.monotonic() > deadline or is_training())
        return "training" if is_training() else moment
    wait_until(is_training, 300)
    time.sleep(chance.uniform(0, 0.4))
    deadline = time.monotonic() + 1
    while moment == "saving" and not any(Path(storage).glob("*/*/checkpoints/*/.*.draft")):
        if time.monotonic() > deadline:
            return "training"
    return moment


def torment(arguments, storage, kills, chance, targets):
    """Returns the kills that landed, by target and moment."""
    landed, process, is_fatal = Counter(), None, False
    with open(f"{storage}.log", "w") as log:
        while True:
            if process is None or (status := process.poll()) not in (None, 0):
                assert process is None or is_fatal, f"exit status {status}: {Path(log.name).read_text()[-3000:]}"
                process = subprocess.Popen(
                    [*ORCHESTRATE, *arguments], stdout=log, stderr=log, env=os.environ | IMPATIENT
                )
                is_fatal = False
            if process.poll() == 0:
                return landed
            if landed.total() >= kills:
                process.wait(600)
                continue
            moment, target = wait_for_a_moment(process, chance, storage), chance.choice(list(targets))
            found, everyone = victims(process, targets[target]), family(process)
            if process.poll() is not None or not found:
                continue
            for victim in [chance.choice(found)] if target in ON_RAY else found:
                with contextlib.suppress(psutil.Error):
                    victim.kill()
            landed[target, moment] += 1
            is_fatal = target not in ON_RAY
            if is_fatal:
                process.wait(300)
                wait_until(lambda: not any(map(is_alive, everyone)))  # noqa: B023


def verify(result, unbroken, storage, tolerance):
    close = {"rtol": tolerance, "atol": tolerance}
    assert result.state == "finished"
    assert pq.read_table(f"{result.folder}/metrics.parquet").num_rows == len(history(unbroken))
    torch.testing.assert_close(history(result), history(unbroken), **close)
    torch.testing.assert_close(*(torch.load(one.best.checkpoint)["model"] for one in (result, unbroken)), **close)
    assert [trial["state"] for trial in trials(result)] == [trial["state"] for trial in trials(unbroken)]
    ended = set()
    for event in journal(storage):
        assert not ("started" in event and event["trial"] in ended), "a finished trial ran again"
        ended |= {event["trial"]} if "ended" in event else set()
    assert_mirrored(result, tolerance)


def run_case(name, kills, seed, on_ray):
    """In the current folder. Raises if anything was lost or doubled."""
    if not Path("project").exists():
        shutil.copytree(TESTS / "projects/toy", "project")
    verb, overrides = CASES[name]
    on_ray = name == "two workers" or (on_ray and name not in IN_PROCESS)
    arguments = [verb, "project/toy.yaml", *as_arguments(overrides), "resources.retries=100"]
    unbroken = result_of(*arguments, "storage=unbroken", *["--local"] * (name != "two workers"))

    storage = f"chaos-{seed}"
    arguments += [f"storage={storage}", "mlflow.enabled=true", *["--local"] * (not on_ray)]
    targets = ANYWHERE | (ON_RAY | ALL_OF_RAY if on_ray else {})
    landed = torment(arguments, storage, kills, random.Random(f"{name} {seed}"), targets)
    verify(result_of("status", "toy", "--storage", storage), unbroken, storage, 1e-4 * (name == "fused"))
    return landed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    landed, seed, began = Counter(), options.seed, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch, contextlib.chdir(scratch):
        while landed.total() < options.kills:
            name = list(CASES)[seed % len(CASES)]
            own = run_case(name, min(6, options.kills - landed.total()), seed, on_ray=seed // len(CASES) % 3 != 1)
            print(
                f"seed {seed}, {name}: whole after {own.total()} kills ({time.monotonic() - began:.0f} s)", flush=True
            )
            landed, seed = landed + own, seed + 1
    for index, heading in enumerate(["targets", "moments"]):
        print(heading, json.dumps(Counter(kill[index] for kill in landed.elements())))


if __name__ == "__main__":
    main()
