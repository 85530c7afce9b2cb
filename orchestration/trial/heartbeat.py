"""Counts the batches that this process has done, so that a backend can tell a hang from slow work."""


class Heartbeat:
    beats = 0

    def beat(self) -> None:
        self.beats += 1


heartbeat = Heartbeat()
