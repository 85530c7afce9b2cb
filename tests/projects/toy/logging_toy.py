"""Hands in files, by our call and by MLflow's."""

import mlflow
from toy import Toy

from orchestration import log_artifact


class Logging(Toy):
    def step(self, model, update):
        update(self.loss)
        if update.step == 25:
            log_artifact(f"ours {self.settings.width}".encode(), "notes/ours.txt")
            mlflow.log_text(f"theirs {self.settings.width}", "theirs.txt")
            mlflow.log_metric("aside", 7)
