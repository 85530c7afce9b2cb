"""Which folder a command works in: an earlier one only if its results came from the same code and data."""

import contextlib
from collections.abc import Iterator

from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.data import files
from orchestration.data.rules import LATEST
from orchestration.errors import InputError
from orchestration.planning.base_plan import BasePlan
from orchestration.planning.code_plan import CodePlan
from orchestration.planning.inputs import OF_THE_DATA, OTHER_REVISION
from orchestration.planning.plan import Plan, make_plan
from orchestration.records.folder import Folder, find_folder, folders_in, storage_root
from orchestration.records.identity import choose_folder, is_readable, require_resumable
from orchestration.records.journal import SUMMARY


def plan_for(
    document: Document, outline: Experiment, resume: str | None = None, fresh: bool = False
) -> Plan | CodePlan:
    """Makes the plan under the latest rules for data, unless it carries on in a folder that has older ones."""
    storage = storage_root(outline.storage, document.origin("storage").folder)
    if resume:
        return make_plan(document, outline, find_folder(resume, storage).data_rules)
    home = files.join(storage, outline.name)
    with files.storage_errors():
        versions = {folder.data_rules for folder in filter(is_readable, [] if fresh else folders_in(home))}
    for version in sorted(versions, reverse=True) if versions - {LATEST} else ():
        with contextlib.suppress(InputError):  # data that one version refuses may have been trained under another
            plan = make_plan(document, outline, version)
            if choose_folder(home, plan.identity, False, plan.inputs.changes)[0].exists():
                return plan
    return make_plan(document, outline)


def folder_for(plan: BasePlan, resume: str | None = None, fresh: bool = False) -> tuple[Folder, list[str]]:
    """The folder to work in, and the lines to print about it."""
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
    if _may_have_finished(folder):
        for doubt in _doubts(plan, folder):
            fix = f"If nothing has changed, add --resume {folder}. To train again, add --fresh."
            raise InputError(f"{folder} has finished, but {doubt}. {fix}")
    return folder, list(plan.inputs.notes(folder))


def _may_have_finished(folder: Folder) -> bool:
    with contextlib.suppress(InputError):  # a damaged summary is written again from the journal
        return folder.read_json(SUMMARY).get("state") == "finished"
    return True


def _changed_data(plan: BasePlan, folder: Folder) -> list[str]:
    """A fix to the code may change the items. With a changed file, or the same code, it is the data that has."""
    changes = plan.inputs.changes(folder)
    for change in (change for change in changes if change.startswith(OTHER_REVISION)):
        raise InputError(
            f"{folder} was trained from another model: {change}. To carry on there, name the earlier revision."
        )
    has_new_code = plan.identity.code != folder.manifest["identity"]["code"] or any(
        change.startswith("the code") for change in changes
    )
    has_new_files = any(change.startswith("the file") for change in changes)
    return changes if OF_THE_DATA[0] in changes and (has_new_files or not has_new_code) else []


def _doubts(plan: BasePlan, folder: Folder) -> Iterator[str]:
    if doubts := plan.inputs.doubts(folder):
        yield f"is from release 0.1.0, and can't show that these are the same: {'; '.join(doubts)}"
    if unseen := plan.inputs.unseen():
        yield f"its data can't be shown to be the same: {unseen}"
