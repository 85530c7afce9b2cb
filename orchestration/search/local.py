"""Runs an experiment's assignments one after another in this process, with no Ray cluster."""

import torch

from orchestration import devices
from orchestration.data import files, randomness
from orchestration.errors import ExperimentError
from orchestration.messages import Assignment, Report, RunId
from orchestration.records.user_mlflow import inbox_for
from orchestration.search.coordinator import Coordinator
from orchestration.training.outbox import Files
from orchestration.training.parts import auxiliary_device
from orchestration.training.ranks import Ranks
from orchestration.training.worker import Worker, failure_report
from orchestration.training.workload import Job


class LocalLink:
    def __init__(self, coordinator: Coordinator, assignment: Assignment) -> None:
        self.coordinator = coordinator
        self.assignment = assignment
        self.pruned: list[RunId] = []

    @property
    def stop_requested(self) -> bool:
        return self.coordinator.should_stop(self.assignment)

    def send(self, report: Report, saved: Files) -> None:
        recorder = self.coordinator.recorder
        with files.storage_errors():
            for name, content in saved.items():
                files.write(recorder.folder / name, bytes(content))
            self.pruned = self.coordinator.receive(self.assignment.number, report)
            recorder.commit_when_due()
        self.coordinator.progress.tick()

    def verdict(self) -> list[RunId]:
        return self.pruned


def drive_locally(coordinator: Coordinator, job: Job) -> None:
    resources = coordinator.plan.experiment.resources
    if resources.gpus not in ("auto", 0):
        devices.require_gpu()
    device = devices.CPU if resources.gpus == 0 else devices.best_device()
    one_worker = f", as one worker in place of {resources.workers}" * (resources.workers > 1)
    kind = "CPU" if device == devices.CPU else "GPU"
    note = devices.note_on_unused_gpu() if resources.gpus == "auto" and device == devices.CPU else ""
    coordinator.progress.say(f"Training in this process, on the {kind}{one_worker}.{note}")
    ranks = Ranks(device, auxiliary=auxiliary_device(resources.auxiliary, device))
    worker = Worker(job, ranks, lambda: coordinator.plan.workload, inbox_for(job.source))
    with randomness.preserved(device), devices.memory_share(device, 1 if resources.gpus == "auto" else resources.gpus):
        while assignment := coordinator.assign(slots=1):
            link = LocalLink(coordinator, assignment)
            try:
                worker.work(assignment, link)
            except (Exception, SystemExit) as error:
                link.send(failure_report(assignment, error), {})
                if isinstance(error, torch.AcceleratorError):
                    fix = "The same command carries on; on Ray, such a worker is replaced."
                    raise ExperimentError(f"After a CUDA error, this process can't use the GPU again. {fix}") from None
            worker.release_memory()
