"""The table that `--profile` prints."""

import time
from collections import Counter

from rich.table import Table

from orchestration.console import text

_ACTIVITIES = ("set-up", "data", "step", "validation", "checkpoints", "waiting", "tracing")


class Profile:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.worked_from: float | None = None
        self.worked_until = self.began
        self.workers: Counter[str] = Counter()

    def add(self, seconds: dict[str, float]) -> None:
        if seconds:
            self.worked_until = time.monotonic()
            self.worked_from = self.worked_from or self.worked_until - sum(seconds.values())
            self.workers.update(seconds)

    def table(self) -> Table:
        """The time while workers worked is divided as theirs was, so that the rows add up to the command's."""
        start, now = self.worked_from or self.worked_until, time.monotonic()
        scale = (self.worked_until - start) / (sum(self.workers.values()) or 1)
        middle = {activity: self.workers[activity] * scale for activity in _ACTIVITIES}
        parts = {"start-up": start - self.began, **middle, "MLflow and exit": now - self.worked_until}
        rows = [[name, f"{seconds:.2f}", f"{seconds / (now - self.began):.0%}"] for name, seconds in parts.items()]
        return text.table(["where the time went", "seconds", "share"], rows)
