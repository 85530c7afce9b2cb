"""The actor between the driver and the worker groups. It passes assignments and orders one way, and reports back."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import ray

from orchestration.trial.messages import Assignment, Report, RunId

Order = list[RunId] | Literal["stop"]  # a list is the scheduler's decision: the members to drop

_IDLE_SECONDS = 30  # the other ranks wait for the first in a collective, which has a time limit


@dataclass
class _Channel:
    assignment: Assignment
    group: int | None = None
    orders: list[Order] = field(default_factory=list)
    closed: bool = False
    heard_at: float = 0.0


class Broker:
    def __init__(self) -> None:
        self.channels: dict[int, _Channel] = {}
        self.ready: set[int] = set()
        self.dismissed: set[int] = set()
        self.workers: dict[int, list[tuple[str, Any]]] = {}  # each group's nodes and actors
        self.departures: Counter[int] = Counter()
        self.reports: list[tuple[int, Report]] = []  # each with its assignment's number
        self.printed: list[str] = []
        self.changed = asyncio.Event()

    # For the driver.

    async def offer(self, assignment: Assignment) -> None:
        self.channels[assignment.number] = _Channel(assignment)
        self._notify()

    async def order(self, number: int, order: Order) -> None:
        if channel := self.channels.get(number):
            channel.orders.append(order)
            if channel.group is None:
                await self.post(number, Report(last=True))
            self._notify()

    async def receive(self, seconds: float) -> tuple[list[tuple[int, Report]], str]:
        """The new reports, and what the workers have printed. It waits that long for either."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: bool(self.reports or self.printed)), seconds)
        reports, self.reports = self.reports, []
        self.channels = {number: channel for number, channel in self.channels.items() if not channel.closed}
        return reports, await self.take_printed()

    async def ready_groups(self) -> set[int]:
        return self.ready

    async def groups_leaving(self) -> set[int]:
        """Those that are dismissed, with a worker that hasn't yet closed its files."""
        return {group for group in self.dismissed if len(self.workers.get(group, ())) > self.departures[group]}

    async def dismiss(self, groups: list[int], most: int) -> list[int]:
        """Ends up to `most` of the groups, from among the idle ones."""
        busy = {channel.group for channel in self.channels.values() if not channel.closed}
        chosen = [group for group in groups if group not in busy][:most]
        self.dismissed.update(chosen)
        self._notify()
        return chosen

    async def evacuate(self, nodes: set[str]) -> list[int]:
        """Has the groups on these nodes checkpoint and leave."""
        leaving = [group for group, workers in self.workers.items() if any(node in nodes for node, _ in workers)]
        leaving = [group for group in leaving if group not in self.dismissed]
        self.dismissed.update(leaving)
        for channel in self.channels.values():
            if channel.group in leaving:
                channel.orders.append("stop")
        self._notify()
        return leaving

    async def end_silent(self, seconds: float, why: str) -> list[int]:
        """Kills the groups that have done no batch for so long."""
        since = time.monotonic() - seconds
        silent = [
            c.group for c in self.channels.values() if c.group is not None and not c.closed and c.heard_at < since
        ]
        for group in silent:
            for _, actor in self.workers.get(group, ()):
                ray.kill(actor)
            await self.lose(group, why)
        return silent

    async def lose(self, group: int, why: str | None) -> None:
        self.dismissed.add(group)  # its call to `take` may still be waiting
        self.workers.pop(group, None)
        for number, channel in self.channels.items():
            if channel.group == group:
                await self.post(number, Report(last=True, lost=why))

    async def take_printed(self) -> str:
        printed, self.printed = "".join(self.printed), []
        return printed

    # For worker groups.

    async def register(self, group: int, node: str, actor: Any) -> None:
        self.workers.setdefault(group, []).append((node, actor))

    async def deregister(self, group: int, printed: str) -> None:
        self.departures[group] += 1
        self.printed.append(printed)

    async def take(self, group: int) -> Assignment | Literal["wait", "quit"]:
        def unclaimed() -> _Channel | None:
            return next((c for c in self.channels.values() if c.group is None and not c.closed), None)

        self.ready.add(group)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: group in self.dismissed or bool(unclaimed())), _IDLE_SECONDS)
        if group in self.dismissed:
            return "quit"
        if channel := unclaimed():
            channel.group, channel.heard_at = group, time.monotonic()
        return channel.assignment if channel else "wait"

    async def post(self, number: int, report: Report | None, printed: str = "", has_worked: bool = False) -> None:
        if printed:
            self.printed.append(printed)
        if (channel := self.channels.get(number)) and (report or has_worked):
            channel.heard_at = time.monotonic()
        if report and channel and not channel.closed:
            self.reports.append((number, report))
            channel.closed = report.last
        self._notify()

    async def next_order(self, number: int) -> Order | None:
        """None once the assignment is over."""
        if (channel := self.channels.get(number)) is None:
            return None
        await self._until(lambda: channel.closed or bool(channel.orders))
        return None if channel.closed else channel.orders.pop(0)

    def _notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.changed.wait()
