"""What a TorchTrainer worker runs: it takes one assignment after another, and stays warm between them."""

import atexit
import contextlib
import functools
import gc
import os
import queue
import re
import socket
import threading
from dataclasses import replace
from typing import Any

import ray
import ray.train.torch
import torch

from orchestration import devices
from orchestration.cluster.company import Company
from orchestration.cluster.prints import PrintCapture
from orchestration.cluster.spot import watch_for_notice
from orchestration.data import files
from orchestration.errors import ExperimentError
from orchestration.messages import Assignment, Report, RunId
from orchestration.records.folder import MANIFEST, Folder
from orchestration.records.user_mlflow import inbox_for
from orchestration.shutdown import run_finalizers
from orchestration.training.outbox import Files
from orchestration.training.parts import auxiliary_device
from orchestration.training.profiling import pulse
from orchestration.training.ranks import Ranks
from orchestration.training.worker import Worker, failure_report
from orchestration.training.workload import Job
from orchestration.training.workloads import DataOutOfSight

_PRINT_SECONDS = 0.5
_PEER_LOST = re.compile(r"gloo.*(Connection (closed|reset)|Timed out|Broken pipe)|NCCL", re.IGNORECASE | re.DOTALL)


class RayLink:
    """Saves and reports from a thread of its own, so that training doesn't wait for the storage."""

    def __init__(self, exchange: Any, number: int, folder: str, prints: PrintCapture, is_first_rank: bool) -> None:
        self.exchange = exchange
        self.number = number
        self.folder = folder
        self.prints = prints
        self.stop_requested = False
        self.beats = pulse.beats
        self.outbox: queue.Queue[tuple[Report, Files] | None] = queue.Queue(maxsize=1)
        self.verdicts: queue.Queue[list[RunId]] = queue.Queue()
        self.sender = threading.Thread(target=self._send_all, daemon=True)
        self.sender.start()
        if is_first_rank:
            threading.Thread(target=self._listen, daemon=True).start()

    def send(self, report: Report, saved: Files) -> None:
        self.outbox.put((report, saved))

    def verdict(self) -> list[RunId]:
        return self.verdicts.get()

    def close(self) -> None:
        self.outbox.put(None)
        self.sender.join()

    def _send_all(self) -> None:
        while True:
            try:
                item = self.outbox.get(timeout=_PRINT_SECONDS)
            except queue.Empty:
                self._post(None)
                continue
            if item is None:
                self._post(None)
                return
            report, saved = item
            try:
                with files.storage_errors():
                    for name, content in saved.items():
                        files.write(files.join(self.folder, name), bytes(content))
            except Exception as error:
                report = Report(last=True, fatal=str(error))
            self._post(report)

    def _post(self, report: Report | None) -> None:
        printed, beats, self.beats = self.prints.take(), self.beats, pulse.beats
        if (has_worked := beats != self.beats) or report or printed:
            with contextlib.suppress(ray.exceptions.RayActorError):  # the driver is gone, and Ray will end us
                ray.get(self.exchange.post.remote(self.number, report, printed, has_worked))

    def _listen(self) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            while (order := ray.get(self.exchange.next_order.remote(self.number))) is not None:
                if order == "stop":
                    self.stop_requested = True
                else:
                    self.verdicts.put(order)
        self.stop_requested = True
        self.verdicts.put([])


def serve(config: dict[str, Any]) -> None:
    exchange, group = config["exchange"], config["group"]
    job: Job = config["job"]
    os.environ.update(config["variables"])  # Ray's runtime_env expands any $ in a value
    context = ray.get_runtime_context()
    ray.get(exchange.enrol.remote(group, context.get_node_id(), context.current_actor))
    if not config["is_private"]:  # a private Ray contacts nothing, and has no other node to go to
        watch_for_notice()
    prints = PrintCapture()
    gc.freeze()  # what exists by now is the libraries', and is neither collected nor finalized
    unusable = ray.get_gpu_ids() and devices.why_no_gpu()
    if unusable:  # if the GPU was asked for, and not chosen by `gpus: auto`, `_work` makes this an error
        print(f"{_this_node()} has reserved a GPU, but has to train on the CPU: {unusable}.")
    ranks = Ranks.of_process_group(ray.train.torch.get_device() if ray.get_gpu_ids() and not unusable else devices.CPU)
    needs, workload = config["needs"], config["workload"]
    ranks = replace(ranks, auxiliary=auxiliary_device(needs.auxiliary, ranks.device))
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.memory_share(ranks.device, needs.gpus))
        company = None
        if needs.helpers and not ranks.rank:
            company = Company(needs, config["mark"], job, config["variables"], [workload])
            stack.callback(company.close)
        worker = Worker(job, ranks, lambda: workload and ray.get(workload), inbox_for(job.source), company)
        while (task := ranks.from_first(None if ranks.rank else ray.get(exchange.take.remote(group)))) != "quit":
            if isinstance(task, Assignment):
                with contextlib.closing(RayLink(exchange, task.number, job.folder, prints, not ranks.rank)) as link:
                    _work(worker, task, link)
                    worker.release_memory()
    # Ray kills a worker, so what the user's code has left for Python's exit is done here.
    atexit.unregister(ray.shutdown)
    atexit._run_exitfuncs()
    printed = prints.take()
    run_finalizers()
    ray.get(exchange.depart.remote(group, printed))


def _this_node() -> str:
    return f"Node {socket.gethostname()} ({ray.util.get_node_ip_address()})"


@functools.cache
def _require_storage(location: str) -> None:
    """Otherwise checkpoints would go to this node's own disk, and be lost with it."""
    if not files.is_reachable((folder := Folder(location)) / MANIFEST):
        raise ExperimentError(
            f"{_this_node()} can't see {folder}. "
            "Set storage or ORCHESTRATION_STORAGE to a place that every node shares, "
            "and name any variables that it needs in environment.env."
        )


def _work(worker: Worker, assignment: Assignment, link: RayLink) -> None:
    try:
        asked_for = worker.former.workloads.typed(assignment.members[0].settings).resources.gpus
        if asked_for not in ("auto", 0) and worker.ranks.device == devices.CPU:
            devices.require_gpu(f"on {_this_node()}")
        _require_storage(worker.job.folder)
        worker.work(assignment, link)
    except ExperimentError as error:
        place = f"{_this_node()}: " * isinstance(error, DataOutOfSight)
        link.send(Report(last=True, fatal=f"{place}{error}"), {})
        if worker.ranks.size > 1:
            raise
    except (Exception, SystemExit) as error:
        alone = worker.ranks.size == 1
        if alone or not (isinstance(error, torch.distributed.DistError) or _PEER_LOST.search(str(error))):
            link.send(failure_report(assignment, error), {})
        # Other ranks would wait for this one for ever, and a CUDA error spoils the process.
        if not alone or isinstance(error, torch.AcceleratorError):
            raise RuntimeError("This worker group has to be replaced.") from error
