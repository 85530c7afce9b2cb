"""`orchestrate stop`, `add` and `clean`. They work from any machine that sees the storage."""

import os
import time
from typing import Any, NamedTuple

from orchestration.config import keys
from orchestration.config.document import Overrides, parse_overrides
from orchestration.config.space import Range
from orchestration.data import files
from orchestration.errors import ExperimentError, InputError, suggest
from orchestration.records import lock, requests
from orchestration.records.folder import Folder, all_folders, find_folder, storage_root
from orchestration.records.identity import is_readable
from orchestration.records.journal import JournalReader
from orchestration.records.recorder import Recorder
from orchestration.records.requests import Request
from orchestration.records.retention import Retention
from orchestration.records.trials import Trial

_MOST_SECONDS_TO_WAIT = 30.0
_POLL_SECONDS = 0.3


class Answer(NamedTuple):
    text: str
    trial: int | None = None  # the one that was stopped or added; None while the request waits


class Cleaned(NamedTuple):
    files: dict[str, int]  # each one's bytes, by its name in the folder
    is_done: bool


def stop(folder: str | os.PathLike[str], trial: int | None = None, *, storage: str | None = None) -> Answer:
    """Stops one trial for good; or the whole experiment, which the same command carries on later."""
    found = find_folder(os.fspath(folder), storage_root(storage))
    if trial is None and not lock.is_held(found):
        raise InputError(f"{found} isn't running.")
    if trial is not None and (record := _require_trial(found, trial)).has_ended:
        return Answer(f"Trial {trial} has already ended: it is {record.state}.", trial)
    return _ask(found, Request(action="stop", trial=trial))


def add(
    folder: str | os.PathLike[str],
    settings: Overrides = (),
    *,
    from_trial: int | None = None,
    storage: str | None = None,
) -> Answer:
    """Adds a trial to a sweep. Searched keys that `settings` leaves out are those of `from_trial`, or of the best."""
    found = find_folder(os.fspath(folder), storage_root(storage))
    if not (space := found.read_space()):
        raise InputError(f"{found} is a single run, and trials can be added only to a sweep.")
    if not (params := parse_overrides(settings)) and from_trial is None:
        raise InputError(f"Give the new trial a value, as in {next(iter(space))}=..., or name a trial to start from.")
    for key, value in params.items():
        if key not in space:
            hint = suggest(key, space)
            raise InputError(f"{key} isn't searched, and the trials of a sweep differ only in searched keys. {hint}")
        _require_kind(key, value, space[key])
    if from_trial is not None:
        if found.runner != "trainable":
            raise InputError(
                f"Only a Trainable can start from another trial's weights, and {found} ran a {found.runner}."
            )
        _require_trial(found, from_trial)
    return _ask(found, Request(action="add", trial=from_trial, params=params))


def clean(folder: str | os.PathLike[str], *, yes: bool = False, storage: str | None = None) -> Cleaned:
    """Lists the checkpoints and logs that nothing needs any more, and with `yes` deletes them."""
    found = find_folder(os.fspath(folder), root := storage_root(storage))
    if lock.is_held(found):
        raise InputError(f"{found} is running. Wait for it, or use `orchestrate stop`.")
    storages = {root, files.parent(files.parent(found.location))}
    needed_elsewhere = {name for place in storages for other in all_folders(place) for name in _starts_in(found, other)}

    def surplus(retention: Retention) -> dict[str, int]:
        retention.pinned = lambda: needed_elsewhere | _awaited_checkpoints(retention)
        logs = [f"logs/{entry.base_name}" for entry in files.listing(found / "logs") if entry.is_file]
        return {
            name: files.info(found / name).size for name in [*sorted(retention.surplus()), *logs] if found.holds(name)
        }

    ledger = found.read_ledger()  # raises if the journal is damaged, where a recorder would cut it back
    if not yes:
        return Cleaned(surplus(Retention(found, ledger, keep=1)), is_done=False)
    with lock.hold(found) as require_lock, files.storage_errors():
        recorder = Recorder(found, 1, require_lock)
        sizes = surplus(recorder.retention)
        for name in sizes:
            files.remove(found / name)
        recorder.retention.prune()
        recorder.publish_tables()
    return Cleaned(sizes, is_done=True)


def _starts_in(folder: Folder, other: Folder) -> list[str]:
    """The checkpoints of `folder` that the other experiment starts from. The storage may have moved since."""
    settings = other.read_settings() if is_readable(other) and other.holds("experiment.yaml") else {}
    starts = (str(keys.value_at(settings, key)) for key in ("trainer.pretrained", "trainer.resume_from"))
    own = f"/{files.name_of(folder.location)}/"
    return [start.rpartition(own)[2].partition("?")[0] for start in starts if own in start]


def _awaited_checkpoints(retention: Retention) -> set[str]:
    """Those of trials that a waiting request starts from."""
    numbers = {request.trial for _, request in requests.pending(retention.folder)}
    donors = (trial for number, trial in retention.ledger.trials.items() if number in numbers)
    return {run.best.checkpoint for donor in donors for run in donor.replicates if run.best}


def _require_kind(key: str, value: Any, values: Range) -> None:
    """A number may lie beyond its range, since that is where a better one often is."""
    if values.choice:
        if value not in values.choice:
            raise InputError(f"{key} is searched among {values.choice}, so it has to be one of those.")
    elif type(value) not in ((int,) if values.is_whole else (int, float)) or not abs(value) < float("inf"):
        raise InputError(f"{key} should be a {'whole ' if values.is_whole else ''}number, but is {value!r}.")
    elif values.is_log and value <= 0:
        raise InputError(f"{key} is searched on a logarithmic scale, so it has to be above 0.")


def _require_trial(folder: Folder, number: int) -> Trial:
    if (trial := folder.read_ledger().trials.get(number)) is None:
        raise InputError(f"{folder} has no trial {number}.")
    return trial


def _ask(folder: Folder, request: Request) -> Answer:
    history = JournalReader(folder.location)
    try:
        name, deadline = requests.submit(folder, request), time.monotonic() + _MOST_SECONDS_TO_WAIT
    except OSError as error:
        raise ExperimentError(files.without_credentials(f"Can't write to {folder}: {error}")) from None
    while True:
        is_running = lock.is_held(folder)  # before the journal is read, or a last answer could be missed
        for event in history:
            if event.get("request") == name and event["is_refusal"]:
                raise InputError(event["text"])
            if event.get("request") == name:
                return Answer(event["text"], event["number"])
        if not is_running:
            later = "" if request == Request(action="stop") else " The request waits until you repeat its command."
            return Answer(f"The experiment isn't running.{later}")
        if time.monotonic() > deadline:
            return Answer("The experiment hasn't answered yet. The request waits, and `orchestrate status` shows it.")
        time.sleep(_POLL_SECONDS)
