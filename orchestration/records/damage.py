"""Finds what a folder has lost, so that it is named and trained again, and never claimed."""

import time
import zipfile
import zlib

from orchestration.data import files
from orchestration.records import standings
from orchestration.records.folder import Folder
from orchestration.records.journal import DamagedJournal, JournalReader, cut_back
from orchestration.records.ledger import Ledger
from orchestration.records.trials import RunRecord

_MOST_CHECKED_BYTES = 2**28  # of a larger checkpoint, only the table of contents is read


def lost_checkpoints(folder: Folder, ledger: Ledger) -> list[tuple[RunRecord, str]]:
    """The runs of the result whose best checkpoint can't be loaded, each with the reason."""
    best = ledger.best
    of_winner = filter(None, [*best.replicates, best.finished_refit]) if best else ()
    needed = {one.id: one for one in [*of_winner, *standings.selected(ledger)]}
    lost = []
    for replicate in needed.values():
        names = ledger.files_of(replicate.best.checkpoint) if replicate.best and replicate.best.checkpoint else ()
        if problem := next(filter(None, (_problem(folder, name) for name in names)), None):
            lost.append((replicate, problem))
    return lost


def remove_damaged_frozen_file(folder: Folder, ledger: Ledger, replicate: RunRecord) -> None:
    """Workers write it only if it is missing."""
    if replicate.best and (name := ledger.frozen_file_of(replicate.best.checkpoint)) and _problem(folder, name):
        files.remove(folder / name)


def describe_loss(folder: Folder, ledger: Ledger) -> str | None:
    for replicate, problem in lost_checkpoints(folder, ledger):
        return f"{problem} Restore it, or repeat the experiment's command, which trains trial {replicate.id} again."
    return None


def _problem(folder: Folder, name: str) -> str | None:
    if not (entry := files.info(folder / name)).is_file:
        return f"{folder.shown(name)} is missing."
    try:
        with files.open_file(folder / name) as file, zipfile.ZipFile(file) as archive:
            is_sound = entry.size > _MOST_CHECKED_BYTES or not archive.testzip()
    except zipfile.BadZipFile, zlib.error, ValueError, EOFError, NotImplementedError:
        is_sound = False
    return None if is_sound else f"{folder.shown(name)} is damaged."


def open_history(folder: Folder) -> tuple[JournalReader, Ledger, str | None]:
    """Reads the journal, for the command that holds the lock. A damaged one is cut back to its sound part."""
    history = JournalReader(folder.location)
    try:
        return history, folder.new_ledger(history), None
    except DamagedJournal as damage:
        cut_back(history, aside := f"earlier/{time.strftime('%Y%m%d-%H%M%S')}")
        note = f"{damage.problem} What came after that is trained again; the old files are in {folder.shown(aside)}."
    history = JournalReader(folder.location)
    return history, folder.new_ledger(history), note
