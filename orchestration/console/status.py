"""`orchestrate status`: the leaderboard, what each unfinished trial is doing, and the time to finish."""

import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestration.config.search import Search
from orchestration.console import text
from orchestration.console.terminal import echo, printable
from orchestration.records import requests
from orchestration.records.folder import Folder
from orchestration.records.journal import JournalReader
from orchestration.records.ledger import Ledger
from orchestration.records.lock import is_held
from orchestration.records.summary import summarise
from orchestration.records.trials import RunRecord, Trial

_MOST_TRIALS = 10
_LEAST_SHARE_FOR_AN_ESTIMATE = 0.05
_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_BETWEEN_PRINTS = 30.0  # in a log


def show_status(folder: Folder, ledger: Ledger) -> None:
    boards, lines = _status(folder, ledger)
    for board in boards:
        text.show(board)
    echo(lines)  # not wrapped, so that a path can be copied


def watch_status(folder: Folder) -> None:
    """Until the experiment's command has ended. It reads only the journal's new lines."""
    history, ledger, printed_at = JournalReader(folder.location), folder.new_ledger(), -_SECONDS_BETWEEN_PRINTS
    with Live(console=Console(force_jupyter=False), auto_refresh=False, transient=True) as live:
        while is_held(folder):
            for event in history:
                ledger.apply(event)
            if sys.stdout.isatty():
                boards, lines = _status(folder, ledger)
                live.update(Group(*boards, Text(printable(lines))), refresh=True)
            elif time.monotonic() - printed_at > _SECONDS_BETWEEN_PRINTS:
                printed_at = time.monotonic()
                show_status(folder, ledger)
                sys.stdout.flush()
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _status(folder: Folder, ledger: Ledger) -> tuple[list[Table], str]:
    result = summarise(folder, ledger)
    lines = [text.conclusion(result, ledger, folder.read_space()), *_requests(folder)]
    if ledger.state == "running":
        lines += [*_unfinished(ledger), f"Time left:  {time_left(folder, ledger)}"]
    return [text.leaderboard(ledger, _MOST_TRIALS)] if result.best else [], "\n".join(lines)


def _requests(folder: Folder) -> Iterator[str]:
    for _, request in requests.pending(folder):
        trial = "" if request.trial is None else f" {'from ' if request.action == 'add' else ''}trial {request.trial}"
        yield f"Request:    {request.action}{trial} {text.pairs(request.params)}".rstrip() + ", not yet taken"


def _unfinished(ledger: Ledger) -> Iterator[str]:
    trials = [trial for trial in ledger.trials.values() if not all(run.has_ended for run in _open_runs(trial))]
    for trial in sorted(trials, key=lambda trial: trial.state == "paused")[:_MOST_TRIALS]:
        yield f"{f'Trial {trial.number}:':<12}{_activity(trial)}"
    if len(trials) > _MOST_TRIALS:
        yield f"{'':<12}and {len(trials) - _MOST_TRIALS:,} more"


def _open_runs(trial: Trial) -> list[RunRecord]:
    return trial.runs_after_search if trial.has_ended else trial.replicates


def _activity(trial: Trial) -> str:
    if trial.has_ended:
        return "is trained again, " + (
            "for the refit" if trial.refit and not trial.refit.has_ended else "on fresh seeds"
        )
    if trial.state == "paused":
        return f"paused by the scheduler after validation {trial.last_rung}; it goes on if it is among the best there"
    unfinished = [run for run in trial.replicates if not run.has_ended]
    if not (on_workers := [run for run in unfinished if run.is_on_worker]):
        return "waits for a free worker" + (f", to go on from step {trial.step}" if trial.step else "")
    total = on_workers[0].facts.get("total_steps")
    others = len(unfinished) - len(on_workers)
    waiting = f"; {others} of its replicates wait for a worker, or for the slowest" if others else ""
    return f"trains, last heard of at step {trial.step}" + (f" of {total}" if total else "") + waiting


def time_left(folder: Folder, ledger: Ledger) -> str:
    """By the pace of the present command, since an earlier one may have had other workers."""
    limit = Search.model_validate(folder.read_settings()["search"] or {}).time
    most = limit and max(0.0, limit.amount - ledger.seconds_at(time.time()))
    (began_at, share_then), share = ledger.opened_at, ledger.share_done
    if share >= 1:
        return "only the winner's last runs and scores"
    if share - share_then < _LEAST_SHARE_FOR_AN_ESTIMATE:
        return "too early to tell" if most is None else f"{text.clock(most)} at most, by search.time"
    seconds = (ledger.seconds - began_at) * (1 - share) / (share - share_then)
    seconds = seconds if most is None else min(seconds, most)
    return f"about {text.clock(seconds)}, if the rest goes as the {share:.0%} so far"
