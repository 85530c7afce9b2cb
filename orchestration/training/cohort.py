"""Runs that step together. A cohort of one is the ordinary case; a larger one is fused, or in lockstep."""

from collections.abc import Collection
from contextlib import nullcontext

from orchestration.training.evaluation.scoring import evaluate, evaluate_by_batch
from orchestration.training.fusion.kernels import FastLinear
from orchestration.training.fusion.probe import Probe
from orchestration.training.fusion.stepper import FusedStepper
from orchestration.training.model.frozen import note_on_idle_weights
from orchestration.training.reuse.cache import ResultCache
from orchestration.training.reuse.lockstep import LockstepStepper, in_turn
from orchestration.training.run import Run
from orchestration.training.step import SingleStepper
from orchestration.trial.messages import RunId


class Cohort:
    def __init__(self, runs: list[Run], probe: Probe | None = None, cache: ResultCache | None = None) -> None:
        """With a probe the runs are fused. With a cache they share batches and the outputs of frozen modules."""
        self.runs, self.cache = runs, cache
        self.is_fused = bool(probe) and len(runs) > 1
        self.timeline = runs[0].timeline
        self.dropouts = {run: traced.dropouts for run, traced in zip(runs, probe.traces, strict=True)} if probe else {}
        self.trained = probe.trained if probe else set()
        self.stepper: SingleStepper | FusedStepper | LockstepStepper | None = None
        self.is_synced = True
        # A trial on its own uses torch's defaults, so that it rounds the same way every time it runs.
        self.kernels = FastLinear if self.is_fused else nullcontext

    def take_step(self) -> int:
        self.stepper = self.stepper or self._new_stepper()
        self.stepper.take_step()
        if not (self.is_fused or (first := self.runs[0]).progress.step) and first.frozen.pool:
            first.notes += note_on_idle_weights(first.core)
        self.is_synced = False
        for run in self.runs:
            run.progress.step += 1
        return self.runs[0].progress.step

    def validate(self) -> dict[Run, dict[str, float]]:
        most = self.runs[0].experiment.trainer.val_batches
        if self.cache is None or len(self.runs) == 1:
            return {run: evaluate(run, "val", most, self.kernels) for run in self.runs}
        return in_turn({run: evaluate_by_batch(run, "val", most, self.kernels) for run in self.runs}, self.cache)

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

    def _new_stepper(self) -> SingleStepper | FusedStepper | LockstepStepper:
        if len(self.runs) == 1:
            return SingleStepper(self.runs[0])
        if self.is_fused:
            return FusedStepper(self.runs, [self.dropouts[run] for run in self.runs], self.trained)
        assert self.cache
        return LockstepStepper(self.runs, self.cache)
