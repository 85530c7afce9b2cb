"""Runs an experiment's assignments on Ray."""

import math
import os
import signal
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import torch

from orchestration import devices
from orchestration.cluster.capacity import Needs, NodeKind, node_for
from orchestration.cluster.head import usable_cpus
from orchestration.cluster.site import Site
from orchestration.errors import ExperimentError
from orchestration.search.coordinator import Coordinator
from orchestration.training.workload import Job

_EXIT_SECONDS = 20.0


def drive_on_ray(coordinator: Coordinator, job: Job, site: Site, cleanup: ExitStack) -> None:
    """Leaves Ray's teardown to `cleanup`, so that the results can be written first."""
    plan, progress = coordinator.plan, coordinator.progress
    experiment = plan.experiment
    blame = plan.project.document.blame
    if site.fork_server:
        site.fork_server.serve(workers_read_data=plan.workload.nbytes == math.inf or experiment.replicates.splits > 1)
    cleanup.enter_context(mock.patch.dict(os.environ, site.environment))
    if site.address is None:
        if not torch.cuda.device_count() and experiment.resources.gpus not in ("auto", 0):
            devices.require_gpu()
        with blame():
            here = NodeKind(usable_cpus(), torch.cuda.device_count())
            Needs.on(experiment.resources, Counter([here]), roles=plan.roles)

    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from orchestration.cluster.exchange import Exchange
    from orchestration.cluster.nodes import UNLIMITED, nodes_possible, nodes_up
    from orchestration.cluster.pool import Pool
    from orchestration.cluster.session import ray_session
    from orchestration.cluster.trainers import Trainers, share
    from orchestration.cluster.tuning import Tuning

    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="orchestration-", ignore_cleanup_errors=True))
    try:
        cleanup.enter_context(
            ray_session(site, coordinator.recorder.folder / f"logs/ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
        )
    except SystemExit:  # from the SIGTERM handler that Ray installs
        coordinator.signal.number = signal.SIGTERM
    coordinator.signal.listen()
    if coordinator.signal.number:
        return

    # A private Ray also counts GPUs that this build of torch can't use.
    up, possible = (Counter([here]), Counter[NodeKind]()) if site.address is None else (nodes_up(), nodes_possible())
    is_open_ended = possible is None
    if possible is None:  # nothing can be ruled out, so ask for nodes like those that a worker needs
        possible = Counter({node_for(experiment.resources, any(kind.gpus for kind in up)): UNLIMITED})
    with blame():
        needs = Needs.on(experiment.resources, up, possible, roles=plan.roles)
    chosen = f" gpus: auto chose {'a GPU each' if needs.gpus else 'the CPU, as no node is known to have a GPU'}."
    chosen += devices.note_on_unused_gpu() if site.address is None and not needs.gpus else ""
    growth = f", and {needs.slots(possible)} once it has scaled up" * (needs.slots(possible) > needs.slots(up))
    growth = ", and may have more if it scales up (its limits can't be seen from here)" if is_open_ended else growth
    cluster = "A private Ray" if site.address is None else "The Ray cluster"
    progress.say(
        f"{cluster} has room for {needs.slots(up)} at once{growth}; "
        f"a trial takes {needs}.{chosen * (experiment.resources.gpus == 'auto')}"
    )

    name = f"orchestration-{uuid.uuid4().hex}"
    beside_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    exchange: Any = (
        ray.remote(Exchange)
        .options(name=name, num_cpus=0, max_concurrency=100_000, scheduling_strategy=beside_driver)
        .remote()
    )
    variables = {variable: os.environ[variable] for variable in experiment.environment.env}
    trainers = Trainers(
        exchange, job, share(plan.workload), needs, variables, plan.project.pip, scratch, site.address is None
    )
    pool = Pool(trainers, needs.slots(possible), experiment.resources.timeout.amount, progress.say_once)

    def release() -> None:
        with suppress(ray.exceptions.RayError):
            pool.dismiss_all(_EXIT_SECONDS)
            progress.relay(str(ray.get(exchange.take_printed.remote())))
        if site.fork_server:
            site.fork_server.stop()  # quicker than waiting for each process to leave
        else:
            pool.join(0.5)
            ray.kill(exchange)  # ends any group that is still at work
        pool.join(_EXIT_SECONDS)

    cleanup.callback(release)
    try:
        Tuning(coordinator, pool, name).run(scratch)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ExperimentError(f"A part of Ray failed: {cause:.300}\nThe same command carries on from here.") from None
