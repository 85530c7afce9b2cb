"""Ctrl-C, SIGTERM and SIGHUP ask for a checkpoint and a clean stop. A second Ctrl-C doesn't wait."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class StopSignal:
    number: int | None = None
    was_requested = False  # by `orchestrate stop`, so that no signal is to be passed on

    def request(self) -> None:
        self.was_requested, self.number = not self.number, self.number or signal.SIGTERM

    def __enter__(self) -> Self:
        self._earlier = self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def listen(self) -> dict[int, Any]:
        """Takes over the signals; again, after a library has installed its own handlers."""
        if threading.current_thread() is not threading.main_thread():
            return {}
        hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []  # unless under nohup
        return {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number
