"""Runs that step together. A cohort of one is the ordinary case, and a larger one is fused."""

from collections.abc import Collection
from contextlib import nullcontext

from orchestration.training.fusion.kernels import FastLinear
from orchestration.training.fusion.probe import Probe
from orchestration.training.fusion.stepper import FusedStepper
from orchestration.training.run import Run
from orchestration.training.step import SingleStepper
from orchestration.trial.messages import RunId


class Cohort:
    def __init__(self, runs: list[Run], probe: Probe | None = None) -> None:
        self.runs = runs
        self.timeline = runs[0].timeline
        self.dropouts = {run: traced.dropouts for run, traced in zip(runs, probe.traces, strict=True)} if probe else {}
        self.trained = probe.trained if probe else set()
        self.stepper: SingleStepper | FusedStepper | None = None
        self.is_synced = True
        # A trial on its own uses torch's defaults, so that it rounds the same way every time it runs.
        self.kernels = FastLinear if len(runs) > 1 else nullcontext

    def take_step(self) -> int:
        if self.stepper is None:
            dropouts = [self.dropouts.get(run, []) for run in self.runs]
            is_fused = len(self.runs) > 1
            self.stepper = FusedStepper(self.runs, dropouts, self.trained) if is_fused else SingleStepper(self.runs[0])
        self.stepper.take_step()
        self.is_synced = False
        for run in self.runs:
            run.progress.step += 1
        return self.runs[0].progress.step

    def sync_state(self, means_only: bool = False) -> None:
        """Brings each run's own state up to date, to be logged, validated or saved."""
        if self.stepper is None or self.is_synced:
            return
        if means_only:
            self.stepper.sync_means()
        else:
            self.stepper.sync_state()
            self.is_synced = True

    def drop(self, leaving: Collection[RunId]) -> None:
        """The rest go on as a narrower cohort, so a dropped run costs no more time or memory."""
        if leaving:
            self.sync_state()
            self.runs = [run for run in self.runs if run.id not in leaving]
            self.dropouts = {run: dropouts for run, dropouts in self.dropouts.items() if run in self.runs}
            self.stepper = None
