"""Runs an experiment's assignments one after another, in this process."""

import bdb
import sys
from contextlib import ExitStack

import torch

from orchestration import devices
from orchestration.data import files, randomness
from orchestration.errors import ExperimentError
from orchestration.ranks import Ranks
from orchestration.search.coordinator import Coordinator
from orchestration.trial.messages import Assignment, Report, RunId
from orchestration.trial.runner import WorkerContext
from orchestration.trial.session import Files, Session


class LocalSession(Session):
    """It uses no thread, so that nothing moves while a debugger waits."""

    def __init__(self, assignment: Assignment, coordinator: Coordinator) -> None:
        super().__init__(assignment, coordinator.recorder.folder.location)
        self.coordinator = coordinator

    def _is_told_to_stop(self) -> bool:
        return self.coordinator.should_stop(self.assignment)

    def _deliver(self, report: Report, saved: Files) -> list[RunId]:
        self._store(saved)
        with files.storage_errors():
            leaving = self.coordinator.receive(self.assignment.number, report)
            self.coordinator.recorder.commit_when_due()
        self.coordinator.tick()
        return leaving if report.awaits_decision else []


def drive_locally(coordinator: Coordinator, cleanup: ExitStack) -> None:
    plan = coordinator.plan
    resources = plan.experiment.resources
    if resources.gpus not in ("auto", 0):
        devices.require_gpu()
    device = devices.CPU if resources.gpus == 0 else devices.best_device()
    one_worker = f", as one worker in place of {resources.workers}" if resources.workers > 1 else ""
    kind = "CPU" if device == devices.CPU else "GPU"
    note = devices.note_on_unused_gpu() if resources.gpus == "auto" and device == devices.CPU else ""
    coordinator.progress.say(f"Training in this process, on the {kind}{one_worker}.{note}")
    if plan.callbacks or (plan.runner.may_use_ray and "ray" in sys.modules):
        from orchestration.backends.ray.connection import private_ray_on_demand

        cleanup.enter_context(private_ray_on_demand(plan.experiment))

    ranks = Ranks(device, auxiliary=devices.auxiliary_device(resources.auxiliary, device))
    context = WorkerContext(coordinator.recorder.folder.location, ranks, lambda: plan.runner.shared_data)
    runner = plan.runner.runner_factory()(context)
    cleanup.callback(runner.close)
    with randomness.preserved(device), devices.memory_share(device, 1 if resources.gpus == "auto" else resources.gpus):
        coordinator.tick()
        while assignment := coordinator.assign(slots=1):
            session = LocalSession(assignment, coordinator)
            try:
                runner.run(assignment, session)
            except ExperimentError, bdb.BdbQuit:
                raise
            except (Exception, SystemExit) as error:
                session.finish(error)
                if isinstance(error, torch.AcceleratorError):
                    fix = "The same command carries on; on Ray, such a worker is replaced."
                    raise ExperimentError(f"After a CUDA error, this process can't use the GPU again. {fix}") from None
            session.finish()
            runner.release_memory()
