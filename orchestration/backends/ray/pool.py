"""Long-lived TorchTrainer worker groups, as many as there are work and room for."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from orchestration.backends.ray.nodes import nodes_up
from orchestration.backends.ray.trainers import Trainers
from orchestration.errors import ExperimentError, shortened
from orchestration.ray_internals.core import nodes_draining

_LOOK_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_MOST_RESERVATIONS = 64
# In place of Ray's page of guesses, which it gives for any process that ends without a word.
_CRASHED = (
    "its process ended without a Python error. Either compiled code crashed (a segfault, SIGSEGV), or the process "
    "was killed, usually for lack of memory. With --local, a crash shows where it happened."
)
_FAILED_STARTS = 3
_LEAST_START_SECONDS = 1800.0  # installing environment.pip can take long


class Group(threading.Thread):
    def __init__(self, trainer: TorchTrainer) -> None:
        super().__init__(daemon=True)
        self.trainer = trainer
        self.is_ready = False
        self.is_dismissed = False
        self.began = time.monotonic()
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self.trainer.fit()
        except Exception as error:
            self.error = error


class Pool:
    def __init__(self, trainers: Trainers, slots_possible: int, timeout: float, say: Callable[[str], None]) -> None:
        self.trainers = trainers
        self.broker = trainers.setup.broker
        self.needs = trainers.setup.needs
        self.slots_possible = slots_possible
        self.timeout = timeout
        self.say = say
        self.groups: dict[int, Group] = {}
        self.numbers = itertools.count()
        # Each asks for the room for one more group. While it waits, it tells an autoscaler what we need. A waiting
        # TorchTrainer would do the same, at the price of several processes.
        self.reservations: dict[Any, PlacementGroup] = {}
        self.failed_starts = 0
        self.is_driver_draining = False
        self.look_at = 0.0
        self.needed_at = time.monotonic()

    @property
    def slots(self) -> int:
        return sum(not group.is_dismissed for group in self.groups.values())

    def maintain(self, wanted: int) -> None:
        """Call this often."""
        self._remove_ended_groups()
        now = time.monotonic()
        if now < self.look_at:
            return
        self.look_at = now + _LOOK_SECONDS
        if starting := [number for number, group in self.groups.items() if not group.is_ready]:
            for number in ray.get(self.broker.ready_groups.remote()).intersection(starting):
                self.groups[number].is_ready, self.failed_starts = True, 0
        self._watch_health()
        if wanted >= self.slots:
            self.needed_at = now
        elif now - self.needed_at > _IDLE_SECONDS:
            self._dismiss(self.slots - wanted)
        # A reservation would take the room that a starting group is about to claim.
        if all(group.is_ready or group.is_dismissed for group in self.groups.values()):
            self._grow(wanted - self.slots)

    def dismiss_all(self, seconds: float) -> None:
        """Also waits for groups that are still starting, since nothing can interrupt their `fit()`."""
        self._cancel_reservations()
        self._dismiss(len(self.groups))
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            ready, leaving = ray.get([self.broker.ready_groups.remote(), self.broker.groups_leaving.remote()])
            if all(number in ready - leaving or not group.is_alive() for number, group in self.groups.items()):
                return
            time.sleep(0.01)

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for group in self.groups.values():
            group.join(max(0, deadline - time.monotonic()))

    def _watch_health(self) -> None:
        why = f"it did no batch for {self.timeout:g} seconds (resources.timeout), and was taken for hung"
        # The first groups shouldn't wait for the broker to start.
        hung = ray.get(self.broker.end_silent.remote(self.timeout, why)) if self.groups else []
        since = time.monotonic() - max(self.timeout, _LEAST_START_SECONDS)
        hung += [
            n for n, group in self.groups.items() if not (group.is_ready or group.is_dismissed) and group.began < since
        ]
        if hung:
            self.say(f"Replacing a worker: {why}.")
            self.timeout *= 2  # in case it was only slow
        draining = nodes_draining()
        evacuated = ray.get(self.broker.evacuate.remote(draining)) if draining else []
        if evacuated:
            self.say("A node is about to be taken away. Its trials checkpoint, and go on elsewhere.")
        for number in {*hung, *evacuated} & set(self.groups):
            self.groups[number].is_dismissed = True
        self.is_driver_draining = ray.get_runtime_context().get_node_id() in draining

    def _grow(self, missing: int) -> None:
        if missing > 0:
            room = max(self.needs.slots(nodes_up()), self.slots_possible, 1) - self.slots
            missing = min(missing, room, _MOST_RESERVATIONS)
        self._cancel_reservations(keep=max(0, missing))
        fresh = [placement_group(self.needs.bundles) for _ in range(missing - len(self.reservations))]
        self.reservations |= {reservation.id: reservation for reservation in fresh}
        deadline = time.monotonic() + 0.2 * bool(fresh)
        while (granted := sum(map(_is_granted, self.reservations.values()))) < len(
            self.reservations
        ) and time.monotonic() < deadline:
            time.sleep(0.01)
        if granted:
            self._cancel_reservations()
            for number in itertools.islice(self.numbers, granted):
                self.groups[number] = Group(self.trainers.make(number))
        elif self.reservations and not self.groups:
            self.say(f"Waiting for the cluster to have room for {self.needs}.")

    def _remove_ended_groups(self) -> None:
        for number, group in [(number, group) for number, group in self.groups.items() if not group.is_alive()]:
            del self.groups[number]
            if group.error:
                self.trainers.release(number)
            if group.is_dismissed:  # if it was still at work, its node was taken away, which is no trial's fault
                self.broker.lose.remote(number, None)
                continue
            why = " ".join(str(group.error).split())
            ray.get(self.broker.lose.remote(number, _CRASHED if "SIGSEGV" in why else shortened(why, 500)))
            self.look_at = 0.0
            if number not in ray.get(self.broker.ready_groups.remote()):
                self.failed_starts += "timed out" not in why
                if "timed out" in why:
                    self.say(f"The room for {self.needs} was taken, or is spread over the wrong nodes. Trying again.")
                if self.failed_starts >= _FAILED_STARTS:
                    raise ExperimentError(f"Workers failed to start {self.failed_starts} times:\n{group.error}")

    def _dismiss(self, most: int) -> None:
        candidates = [number for number, group in self.groups.items() if not group.is_dismissed]
        for number in ray.get(self.broker.dismiss.remote(candidates, most)):
            self.groups[number].is_dismissed = True

    def _cancel_reservations(self, keep: int = 0) -> None:
        while len(self.reservations) > keep:
            remove_placement_group(self.reservations.popitem()[1])


def _is_granted(reservation: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(reservation).get("state") == "CREATED")
