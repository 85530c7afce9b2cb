"""Functions with a loop of their own. The loss at an epoch is x / epoch."""

import ctypes
import random
import sys
import tempfile
import time
from pathlib import Path

import orchestration


def returns(params):
    return (params["x"] - 2) ** 2


def takes_keywords(x, offset=0):
    return {"loss": (x - 2) ** 2 + offset, "note": "text is left out"}


def yields(params):
    for epoch in range(1, params["epochs"] + 1):
        yield {"loss": params["x"] / epoch}


def reports(params):
    trial = orchestration.current_trial()
    try:
        for epoch in range(1, params["epochs"] + 1):
            trial.report({"loss": params["x"] / epoch})
    finally:
        (trial.folder / "last_epoch").write_text(str(epoch))
    return "a model, say"


def saves(params):
    trial = orchestration.current_trial()
    done = int((trial.checkpoint / "epoch").read_text()) if trial.checkpoint else 0
    for epoch in range(done + 1, params["epochs"] + 1):
        with (trial.folder / "epochs").open("a") as log:
            print(epoch, file=log)
        time.sleep(params.get("pause", 0))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            trial.report({"loss": params["x"] / epoch}, checkpoint=folder)


def is_noisy(params):
    return params["x"] + random.random()


def misbehaves(params):
    match params["x"]:
        case "raise":
            raise ValueError("no such layer")
        case "exit":
            sys.exit(3)
        case "crash":
            ctypes.string_at(0)
        case "hang":
            time.sleep(1000)
        case "misname":
            return {"los": 1, "accuracy": 2}
        case "diverge":
            return float("nan")
    return 1


def reads_a_file(params):
    return float(Path("number.txt").read_text())


def has_a_best_x(params):
    """Best at x = 0.3, and diverges above 0.95. With `late`, the better that it ends the more slowly it starts."""
    trial = orchestration.current_trial()
    can_resume = params.get("checkpoints", "used") == "used"
    done = int((trial.checkpoint / "epoch").read_text()) if can_resume and trial.checkpoint else 0
    for epoch in range(done + 1, 1 + (2 if params["x"] > params.get("gives_up_above", 1) else params["epochs"])):
        with (trial.folder / "epochs").open("a") as log:
            print(epoch, file=log)
        distance = abs(params["x"] - params.get("best", 0.3)) + abs(params.get("y", 0.6) - 0.6)
        loss = distance + 1 / epoch if params["x"] <= 0.95 else float("nan")
        if epoch == params.get("crash_at") and distance < 0.3:
            raise ValueError("the best settings crash late")
        if params.get("late") and epoch < params["epochs"]:
            loss = 4 - distance + 1 / epoch
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            trial.report({"loss": loss}, checkpoint=None if params.get("checkpoints") == "none" else folder)
