"""The driver's loop on Ray: assignments go out to the pool, and reports come back to the coordinator."""

import math
import signal
import time

import ray

from orchestration.backends.ray.pool import Pool
from orchestration.data import files
from orchestration.search.coordinator import Coordinator

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 60.0  # for workers to checkpoint once they are told to stop


def dispatch(coordinator: Coordinator, pool: Pool) -> None:
    broker, recorder = pool.broker, coordinator.recorder
    told_to_stop: set[int] = set()
    deadline = math.inf
    while True:
        coordinator.tick()
        pool.maintain(max(1, len(coordinator.active) + coordinator.work_left))
        if pool.is_driver_draining:
            coordinator.signal.number = coordinator.signal.number or signal.SIGTERM

        slots = max(1, pool.slots)  # one assignment may wait for the first group
        while len(coordinator.active) < slots and (assignment := coordinator.assign(slots)):
            broker.offer.remote(assignment)
        for number, assignment in coordinator.active.items():
            if coordinator.should_stop(assignment) and number not in told_to_stop:
                told_to_stop.add(number)
                broker.order.remote(number, "stop")
        with files.storage_errors():
            recorder.commit_when_due()
        if coordinator.is_ending:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if coordinator.is_done or time.monotonic() > deadline:
            return

        coordinator.queue.suggest_ahead(slots)  # while the workers train
        reports, printed = ray.get(broker.receive.remote(_POLL_SECONDS))
        coordinator.progress.relay(printed)
        for number, report in reports:
            with files.storage_errors():
                leaving = coordinator.receive(number, report)
            if report.awaits_decision:
                broker.order.remote(number, leaving)
