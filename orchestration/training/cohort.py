"""Runs that step together."""

from collections.abc import Collection

from orchestration.training.run import Run
from orchestration.training.step import SingleStepper


class Cohort:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.timeline = runs[0].timeline
        self.stepper = SingleStepper(runs[0])

    def take_step(self) -> int:
        self.stepper.take_step()
        for run in self.runs:
            run.progress.step += 1
        return self.runs[0].progress.step

    def settle(self) -> None:
        self.stepper.settle()

    def drop(self, trials: Collection[int]) -> None:
        self.runs = [run for run in self.runs if run.news.trial not in trials]
