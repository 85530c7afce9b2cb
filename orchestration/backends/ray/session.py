"""A session on a Ray worker. A thread writes the checkpoints and sends the reports, so training waits for neither."""

import contextlib
import queue
import threading
from typing import Any

import ray

from orchestration.backends.ray.prints import PrintCapture
from orchestration.trial.heartbeat import heartbeat
from orchestration.trial.messages import Assignment, Report, RunId
from orchestration.trial.session import Files, Session

_PRINT_SECONDS = 0.5


class RaySession(Session):
    def __init__(
        self, assignment: Assignment, folder: str, broker: Any, prints: PrintCapture, is_first_rank: bool
    ) -> None:
        super().__init__(assignment, folder)
        self._broker, self._prints = broker, prints
        self._stop_requested = False
        self._beats = heartbeat.beats
        self._unsent: queue.Queue[tuple[Report, Files] | None] = queue.Queue(maxsize=1)
        self._decisions: queue.Queue[list[RunId]] = queue.Queue()
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()
        if is_first_rank:
            threading.Thread(target=self._listen, daemon=True).start()

    def close(self) -> None:
        self._unsent.put(None)
        self._sender.join()

    def _is_told_to_stop(self) -> bool:
        return self._stop_requested

    def _deliver(self, report: Report, saved: Files) -> list[RunId]:
        self._unsent.put((report, saved))
        return self._decisions.get() if report.awaits_decision else []

    def _send_all(self) -> None:
        while True:
            try:
                item = self._unsent.get(timeout=_PRINT_SECONDS)
            except queue.Empty:
                self._post(None)
                continue
            if item is None:
                self._post(None)
                return
            report, saved = item
            try:
                self._store(saved)
            except Exception as error:
                report = Report(last=True, fatal=str(error))
            self._post(report)

    def _post(self, report: Report | None) -> None:
        printed, earlier_beats, self._beats = self._prints.take(), self._beats, heartbeat.beats
        if (has_worked := earlier_beats != self._beats) or report or printed:
            with contextlib.suppress(ray.exceptions.RayActorError):  # the driver is gone, and Ray will end us
                ray.get(self._broker.post.remote(self.assignment.number, report, printed, has_worked))

    def _listen(self) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            while (order := ray.get(self._broker.next_order.remote(self.assignment.number))) is not None:
                if order == "stop":
                    self._stop_requested = True
                else:
                    self._decisions.put(order)
        self._stop_requested = True
        self._decisions.put([])
