"""Progress while an experiment runs: plain lines in a log, bars and a leaderboard in a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestration.console import text
from orchestration.console.terminal import printable
from orchestration.credentials import redacted
from orchestration.records.ledger import Ledger
from orchestration.records.trials import Trial
from orchestration.trial.messages import RunReport

_QUIET_SECONDS = 30.0
_REDRAW_SECONDS = 0.25
_MOST_TIME_ON_DRAWING = 0.05
_MOST_BARS = 6


class Progress:
    """Plain lines."""

    def __init__(self) -> None:
        self.said: set[str] = set()
        self.spoke_at = time.monotonic()
        self.is_sweep = False
        # While Ray runs, sys.stdout and sys.stderr lead to its log.
        self.out, self.err = sys.stdout, sys.stderr

    @contextmanager
    def watching(self, ledger: Ledger, is_sweep: bool, time_budget: float | None) -> Iterator[None]:
        self.ledger, self.is_sweep, self.time_budget = ledger, is_sweep, time_budget
        self.began: tuple[float, float] | None = None
        yield

    def say(self, line: str) -> None:
        self.relay(printable(line) + "\n")
        self.spoke_at = time.monotonic()

    def say_once(self, line: str) -> None:
        if line not in self.said:
            self.said.add(line)
            self.say(line)

    def warn(self, line: str) -> None:
        _write(self.err, printable(redacted(line)) + "\n")

    def show(self, table: Table) -> None:
        text.show(table)

    def relay(self, printed: str) -> None:
        _write(self.out, redacted(printed))

    def tell(self, run_report: RunReport) -> None:
        if run_report.started and not self.began:
            self.began = time.time(), self._share_done()
        is_one_of_several = self.ledger.design.count > 1 or run_report.run.replicate
        which = f"{run_report.run.label.replace('-', ' ')}, " if is_one_of_several else ""
        for row in () if self.is_sweep else run_report.rows:
            total = self.ledger[run_report.run].facts.get("total_steps")
            place = f"epoch {row.epoch}, step {row.step}/{total}" if total else f"step {row.step}"
            self.say(f"{which}{place}: {text.pairs(text.overall(row.metrics))}")

    def tell_ending(self, trial: Trial) -> None:
        metric = self.ledger.objective.metric
        score = {} if trial.cost is None else {metric: trial.best_metrics[metric]}
        if self.is_sweep:
            line = f"trial {trial.number} {trial.state} at step {trial.step}: {text.pairs(score | trial.params)}"
            self.say(line + (self._spent() if trial.state == "finished" else ""))

    def tick(self) -> None:
        if time.monotonic() - self.spoke_at > _QUIET_SECONDS:
            self.say(self._status())

    def _share_done(self) -> float:
        by_time = self.ledger.seconds_at(time.time()) / self.time_budget if self.time_budget else 0
        return min(1.0, max(self.ledger.share_done, by_time))

    def _status(self) -> str:
        if not self.began:
            return "waiting for workers"
        share = self._share_done()
        gained, elapsed = share - self.began[1], time.time() - self.began[0]
        eta = text.clock(elapsed / gained * (1 - share)) if gained > 0 else "-:--:--"
        return f"{share:.0%}, ETA {eta}" + (f"; {text.tally(self.ledger)}" if self.is_sweep else "") + self._spent()

    def _spent(self) -> str:
        if not self.ledger.budget:
            return ""
        metric, best = self.ledger.objective.metric, self.ledger.best
        return f"; {text.spent(self.ledger)}" + (f", best {text.value(best.best_metrics[metric])}" if best else "")


class TerminalProgress(Progress):
    """Draws only when asked to, and never from a thread, so it is silent while a debugger waits."""

    draw_at = 0.0
    live: Live | None = None

    @contextmanager
    def watching(self, ledger: Ledger, is_sweep: bool, time_budget: float | None) -> Iterator[None]:
        debugger = sys.breakpointhook

        def make_way(*args: Any, **kwargs: Any) -> None:
            live.stop()
            if debugger is not sys.__breakpointhook__:
                return debugger(*args, **kwargs)
            import pdb

            return pdb.Pdb().set_trace(sys._getframe(1))

        self.live = live = Live(console=Console(file=self.out), auto_refresh=False, transient=True)
        with super().watching(ledger, is_sweep, time_budget), live:
            sys.breakpointhook = make_way
            try:
                yield
            finally:
                sys.breakpointhook = debugger

    def relay(self, printed: str) -> None:
        if not (self.live and self.live.is_started):
            super().relay(printed)
        elif printed:
            self.live.console.print(Text.from_ansi(printed.removesuffix("\n")), soft_wrap=True)

    def warn(self, line: str) -> None:
        (self.say if self.err.isatty() else super().warn)(line)

    def tell_ending(self, trial: Trial) -> None:
        """The leaderboard shows it."""

    def tick(self) -> None:
        if (began := time.monotonic()) > self.draw_at and self.live and self.live.is_started:
            self.live.update(self._picture(), refresh=True)
            self.draw_at = began + max(_REDRAW_SECONDS, (time.monotonic() - began) / _MOST_TIME_ON_DRAWING)

    def _picture(self) -> RenderableType:
        bars = Table.grid(padding=(0, 1))
        running = (trial for trial in self.ledger.trials.values() if trial.state == "running" and self.began)
        for trial in islice(running, _MOST_BARS * self.is_sweep):
            total = max(replicate.facts.get("total_steps", 0) for replicate in trial.replicates)
            bars.add_row(
                f"trial {trial.number}", ProgressBar(1, trial.share_done, 24), f"step {trial.step}/{total or '?'}"
            )
        bars.add_row("sweep" if self.is_sweep else "run", ProgressBar(1, self._share_done(), 24), Text(self._status()))
        return Group(text.leaderboard(self.ledger, 5), "", bars) if self.is_sweep and self.ledger.best else bars


def _write(stream: TextIO, content: str) -> None:
    """Training goes on when nobody is reading any more."""
    with suppress(OSError):
        stream.write(content)
        stream.flush()


def choose_progress(plain: bool) -> Progress:
    if "ipykernel" in type(sys.stdout).__module__:
        from orchestration.console.notebook import NotebookProgress

        return NotebookProgress()
    return TerminalProgress() if sys.stdout.isatty() and not plain else Progress()
