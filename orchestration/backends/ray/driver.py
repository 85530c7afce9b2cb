"""Runs an experiment's assignments on Ray."""

import math
import os
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import torch

from orchestration import devices
from orchestration.backends.ray.capacity import Needs, NodeKind, Nodes, node_for
from orchestration.backends.ray.cluster import Cluster
from orchestration.backends.ray.head import usable_cpus
from orchestration.config.experiment import Resources
from orchestration.errors import ExperimentError
from orchestration.patching import environment
from orchestration.search.coordinator import Coordinator

_EXIT_SECONDS = 20.0


def drive_on_ray(coordinator: Coordinator, cluster: Cluster, cleanup: ExitStack) -> None:
    """Leaves Ray's teardown to `cleanup`, so that the results can be written first."""
    experiment, runner, progress = coordinator.plan.experiment, coordinator.plan.runner, coordinator.progress
    blame = coordinator.plan.blame
    if cluster.fork_server:
        cluster.fork_server.serve(workers_read_data=runner.shared_bytes == math.inf or experiment.replicates.splits > 1)
    cleanup.enter_context(environment(cluster.environment))
    if cluster.address is None:
        if not torch.cuda.device_count() and experiment.resources.gpus not in ("auto", 0):
            devices.require_gpu()
        with blame():
            here = NodeKind(usable_cpus(), torch.cuda.device_count())
            Needs.on(experiment.resources, Counter([here]), roles=runner.roles)

    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from orchestration.backends.ray.broker import Broker
    from orchestration.backends.ray.connection import connected
    from orchestration.backends.ray.dispatch import dispatch
    from orchestration.backends.ray.nodes import UNLIMITED, nodes_possible, nodes_up
    from orchestration.backends.ray.pool import Pool
    from orchestration.backends.ray.trainers import Trainers, share
    from orchestration.backends.ray.worker import WorkerSetup

    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="orchestration-", ignore_cleanup_errors=True))
    try:
        cleanup.enter_context(
            connected(cluster, coordinator.recorder.folder / f"logs/ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
        )
    except SystemExit:  # from the SIGTERM handler that Ray installs
        coordinator.signal.number = signal.SIGTERM
    coordinator.signal.listen()
    if coordinator.signal.number:
        return

    # A private Ray also counts GPUs that this build of torch can't use.
    up, possible = (Counter([here]), Counter[NodeKind]()) if cluster.address is None else (nodes_up(), nodes_possible())
    is_open_ended = possible is None
    if possible is None:  # nothing can be ruled out, so ask for nodes like those that a worker needs
        possible = Counter({node_for(experiment.resources, any(kind.gpus for kind in up)): UNLIMITED})
    with blame():
        needs = Needs.on(experiment.resources, up, possible, roles=runner.roles)
    progress.say(_describe_room(needs, up, None if is_open_ended else possible, cluster, experiment.resources))

    beside_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    broker: Any = (
        ray.remote(Broker).options(num_cpus=0, max_concurrency=100_000, scheduling_strategy=beside_driver).remote()
    )
    variables = {variable: os.environ[variable] for variable in experiment.environment.env}
    setup = WorkerSetup(
        broker,
        coordinator.recorder.folder.location,
        runner.runner_factory(),
        share(runner),
        needs,
        requires_gpu=experiment.resources.gpus not in ("auto", 0),
        variables=variables,
        is_private=cluster.address is None,
    )
    trainers = Trainers(setup, list(coordinator.plan.pip), scratch)
    pool = Pool(trainers, needs.slots(possible), experiment.resources.timeout.amount, progress.say_once)

    def release() -> None:
        with suppress(ray.exceptions.RayError):
            pool.dismiss_all(_EXIT_SECONDS)
            progress.relay(str(ray.get(broker.take_printed.remote())))
        if cluster.fork_server:
            cluster.fork_server.stop()  # quicker than waiting for each process to leave
        else:
            pool.join(0.5)
            ray.kill(broker)  # ends any group that is still at work
        pool.join(_EXIT_SECONDS)

    cleanup.callback(release)
    try:
        dispatch(coordinator, pool)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ExperimentError(f"A part of Ray failed: {cause:.300}\nThe same command carries on from here.") from None


def _describe_room(needs: Needs, up: Nodes, possible: Nodes | None, cluster: Cluster, resources: Resources) -> str:
    line = f"{'A private Ray' if cluster.address is None else 'The Ray cluster'} has room for {needs.slots(up)} at once"
    if possible is None:
        line += ", and may have more if it scales up (its limits can't be seen from here)"
    elif needs.slots(possible) > needs.slots(up):
        line += f", and {needs.slots(possible)} once it has scaled up"
    line += f"; a trial takes {needs}."
    if resources.gpus == "auto":
        line += f" gpus: auto chose {'a GPU each' if needs.gpus else 'the CPU, as no node is known to have a GPU'}."
        if cluster.address is None and not needs.gpus:
            line += devices.note_on_unused_gpu()
    return line
