"""What a TorchTrainer worker runs: it takes one assignment after another, and stays warm between them."""

import atexit
import contextlib
import functools
import gc
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
import ray.train.torch
import torch

from orchestration import devices
from orchestration.backends.ray.capacity import Needs
from orchestration.backends.ray.helpers import HelperReservation
from orchestration.backends.ray.prints import PrintCapture
from orchestration.backends.ray.session import RaySession
from orchestration.backends.ray.spot import watch_for_notice
from orchestration.data import files
from orchestration.errors import ExperimentError, NotOnThisNode
from orchestration.ranks import Ranks
from orchestration.records.folder import MANIFEST, Folder
from orchestration.shutdown import run_finalizers
from orchestration.trial.messages import Assignment, Report
from orchestration.trial.runner import Runner, WorkerContext

_PEER_LOST = re.compile(r"gloo.*(Connection (closed|reset)|Timed out|Broken pipe)|NCCL", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class WorkerSetup:
    """The same for every group."""

    broker: Any
    folder: str
    make_runner: Callable[[WorkerContext], Runner]
    shared_data: Any  # a reference into Ray's object store, or None
    needs: Needs
    requires_gpu: bool  # the file asks for one, so the CPU won't do
    variables: dict[str, str]
    is_private: bool


def serve(config: dict[str, Any]) -> None:
    setup: WorkerSetup = config["setup"]
    broker, group, needs = setup.broker, config["group"], setup.needs
    os.environ.update(setup.variables)  # Ray's runtime_env expands any $ in a value
    context = ray.get_runtime_context()
    ray.get(broker.register.remote(group, context.get_node_id(), context.current_actor))
    if not setup.is_private:  # a private Ray contacts nothing, and has no other node to go to
        watch_for_notice()
    prints = PrintCapture()
    gc.freeze()  # what exists by now is the libraries', and is neither collected nor finalized
    unusable = ray.get_gpu_ids() and devices.why_no_gpu()
    if unusable and not setup.requires_gpu:
        print(f"{_this_node()} has reserved a GPU, but has to train on the CPU: {unusable}.")
    ranks = Ranks.of_process_group(ray.train.torch.get_device() if ray.get_gpu_ids() and not unusable else devices.CPU)
    ranks = replace(ranks, auxiliary=devices.auxiliary_device(needs.auxiliary, ranks.device))
    shared_data = functools.partial(_fetch, setup.shared_data)
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.memory_share(ranks.device, needs.gpus))
        helpers = None
        if needs.helpers and not ranks.rank:
            helpers = HelperReservation(needs.helpers, config["tag"], setup.variables, shared_data)
            stack.callback(helpers.close)
        runner = setup.make_runner(WorkerContext(setup.folder, ranks, shared_data, helpers))
        stack.callback(runner.close)
        while (task := ranks.from_first(None if ranks.rank else ray.get(broker.take.remote(group)))) != "quit":
            if isinstance(task, Assignment):
                with contextlib.closing(RaySession(task, setup.folder, broker, prints, not ranks.rank)) as session:
                    _run(runner, session, ranks, setup)
                    runner.release_memory()
    # Ray kills a worker, so what the user's code has left for Python's exit is done here.
    atexit.unregister(ray.shutdown)
    atexit._run_exitfuncs()
    printed = prints.take()
    run_finalizers()
    ray.get(broker.deregister.remote(group, printed))


def _fetch(reference: Any) -> Any:
    return reference and ray.get(reference)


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


def _run(runner: Runner, session: RaySession, ranks: Ranks, setup: WorkerSetup) -> None:
    try:
        if setup.requires_gpu and ranks.device == devices.CPU:
            devices.require_gpu(f"on {_this_node()}")
        _require_storage(setup.folder)
        runner.run(session.assignment, session)
        if not ranks.rank:
            session.finish()
    except ExperimentError as error:
        message = f"{_this_node()}: {error}" if isinstance(error, NotOnThisNode) else str(error)
        session.send(Report(last=True, fatal=message))
        if ranks.size > 1:
            raise
    except (Exception, SystemExit) as error:
        is_alone = ranks.size == 1
        if is_alone or not (isinstance(error, torch.distributed.DistError) or _PEER_LOST.search(str(error))):
            session.finish(error)
        # Other ranks would wait for this one for ever, and a CUDA error spoils the process.
        if not is_alone or isinstance(error, torch.AcceleratorError):
            raise RuntimeError("This worker group has to be replaced.") from error
