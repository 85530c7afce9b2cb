"""Which folder a command works in: an earlier one only if its results came from the same code and data."""

from collections.abc import Iterator

from orchestration.data import files
from orchestration.errors import InputError
from orchestration.planning.inputs import OF_THE_DATA
from orchestration.planning.plan import Plan
from orchestration.records.folder import Folder, find_folder
from orchestration.records.identity import choose_folder, require_resumable


def folder_for(plan: Plan, resume: str | None = None, fresh: bool = False) -> tuple[Folder, list[str]]:
    """With the lines to say about it."""
    if resume:
        folder = find_folder(resume, plan.storage)
        require_resumable(folder, plan.identity, _changed_data(plan, folder))
        return folder, []
    folder, why_new = choose_folder(
        files.join(plan.storage, plan.experiment.name), plan.identity, fresh, plan.inputs.changes
    )
    if not folder.exists():
        return folder, [why_new] if why_new else []
    # An experiment that was interrupted goes on, with a note. One that has finished would be a stale answer.
    if folder.read_json("summary.json").get("state") == "finished":
        for doubt in _doubts(plan, folder):
            fix = f"If nothing has changed, add --resume {folder}. To train again, add --fresh."
            raise InputError(f"{folder} has finished, but {doubt}. {fix}")
    return folder, list(plan.inputs.notes(folder))


def _changed_data(plan: Plan, folder: Folder) -> list[str]:
    """A fix to the code may change the items. With a changed file, or the same code, it is the data that has."""
    changes = plan.inputs.changes(folder)
    has_new_code = plan.identity.code != folder.manifest["identity"]["code"] or any(
        change.startswith("the code") for change in changes
    )
    has_new_files = any(change.startswith("the file") for change in changes)
    return changes if OF_THE_DATA[0] in changes and (has_new_files or not has_new_code) else []


def _doubts(plan: Plan, folder: Folder) -> Iterator[str]:
    if doubts := plan.inputs.doubts(folder):
        yield f"is from release 0.1.0, and can't show that these are the same: {'; '.join(doubts)}"
    if unseen := plan.inputs.unseen():
        yield f"its data can't be shown to be the same: {unseen}"
