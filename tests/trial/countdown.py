"""A runner that has nothing to do with `Trainable`, or with torch. docs/architecture.md shows it."""

import tempfile
from pathlib import Path

from orchestration.trial.runner import Runner, RunnerPlan


class Countdown(Runner):
    def __init__(self, context):
        self.context = context

    def run(self, assignment, session):
        settings = assignment.members[0].settings
        done = int((session.checkpoint / "epoch").read_text()) if session.checkpoint else 0
        for epoch in range(done + 1, settings["epochs"] + 1):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                session.report({"val/loss": settings["start"] / epoch}, folder if settings["saves"] else None)
            if session.should_stop():
                return


class CountdownPlan(RunnerPlan):
    def __init__(self, epochs, saves):
        self.fixed = {"epochs": epochs, "saves": saves}

    def settings_of(self, params, replicate, halvings):
        return self.fixed | {"start": params["model.start"]}

    def runner_factory(self):
        return Countdown
