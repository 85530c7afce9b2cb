"""Which folder a question belongs to: the one whose hash covers the same settings, data and code."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from orchestration import credentials
from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.errors import InputError
from orchestration.records.folder import Folder, folders_in

RESUMED_AS = "resumed_as"  # in a manifest: the name that the folder would have under its present code
INPUTS = "inputs"  # in a manifest: a record of what else decides its results
SECTIONS_KEPT = "search.sections_kept"  # among the settings: searched keys that leave the rest of a section as it is


@dataclass(frozen=True)
class Identity:
    """The hash must stay the same in later releases, so nothing may be added here that isn't empty by default."""

    kind: str  # run or sweep
    settings: dict[str, Any]  # by dotted key; only those that aren't at their default
    data: dict[str, Any]  # fingerprints of files, by the key that names them; the sizes of the splits
    samples: str | None  # of what the user's code makes of the data
    code: dict[str, str]

    @property
    def folder_name(self) -> str:
        return f"{self.kind}-{digest(asdict(self))[:12]}"

    def beyond_search(self) -> tuple[Any, ...]:
        """All that decides a trial's result, besides the settings that the search gives it."""
        settings = {key: value for key, value in self.settings.items() if not key.startswith("search.")}
        return (
            settings,
            {key: found for key, found in self.data.items() if not key.startswith("search.")},
            self.samples,
            self.code,
        )

    def differences(self, earlier: Identity, beyond_code: bool = False) -> list[str]:
        def changed(part: str) -> list[str]:
            old, new = getattr(earlier, part), getattr(self, part)
            return [key for key in {**old, **new} if old.get(key) != new.get(key)]

        found = [f"it is a {earlier.kind}"] if earlier.kind != self.kind else []
        found += [
            f"{key} {earlier.settings.get(key, 'default')} -> {self.settings.get(key, 'default')}"
            for key in changed("settings")
        ]
        found += [f"the data ({key})" for key in changed("data")]
        if not beyond_code:
            found += [f"the code ({name})" for name in changed("code")]
        return found or (["the data's items"] if earlier.samples != self.samples and not beyond_code else [])


def identity_of(folder: Folder) -> Identity:
    stored = folder.manifest["identity"]
    return Identity(**stored | {"settings": credentials.scrubbed(stored["settings"])})


def as_known_to(folder: Folder, identity: Identity) -> Identity:
    """The identity with its secrets hidden as the folder's release hid them, if only that differs."""
    theirs, hide = identity_of(folder).settings, credentials.scrubbed_as_in_format_1
    is_alike = INPUTS not in folder.manifest and hide(theirs) == hide(identity.settings)
    return replace(identity, settings=theirs) if is_alike else identity


def answers(folder: Folder, identity: Identity) -> bool:
    return str(folder.manifest.get(RESUMED_AS, files.name_of(folder.location))).startswith(identity.folder_name)


def choose_folder(
    home: str, identity: Identity, fresh: bool, changes: Callable[[Folder], list[str]]
) -> tuple[Folder, str | None]:
    """The folder below `STORAGE/NAME` to use, and if it is new, what sets it apart from the last.

    `changes` tells what else has changed since a folder with the same identity was made.
    """
    names = (identity.folder_name + (f"-{copy}" if copy > 1 else "") for copy in itertools.count(1))
    new = next(folder for name in names if not (folder := Folder(files.join(home, name))).exists())
    earlier = [
        folder
        for folder in folders_in(home)
        if files.name_of(folder.location).startswith(identity.kind)
        and (is_readable(folder) or (not fresh and files.name_of(folder.location).startswith(identity.folder_name)))
    ]
    alike = [
        candidate for candidate in earlier if answers(candidate, identity) or _is_alike_in_format_1(candidate, identity)
    ]
    if fresh and alike:
        return new, None
    changed = {}
    for folder in sorted(alike, key=lambda candidate: candidate.manifest["created"], reverse=True):
        if not (found := changes(folder)):
            return folder, None
        changed[folder] = found
    if not (last := next(iter(changed), None) or next(reversed(earlier), None)):
        return new, None
    if not (differences := changed.get(last) or as_known_to(last, identity).differences(identity_of(last))):
        return new, None
    why = f"A new folder, since this differs from {files.name_of(last.location)}: {'; '.join(differences)}."
    may_resume = all(one.startswith(("the code", "the file", "what the data set holds")) for one in differences)
    return new, why + (" To carry on there all the same, name it in --resume." if may_resume else "")


def is_readable(folder: Folder) -> bool:
    with contextlib.suppress(InputError):
        return bool(folder.manifest)
    return False


def _is_alike_in_format_1(folder: Folder, identity: Identity) -> bool:
    is_in_place = answers(folder, Identity(**folder.manifest["identity"]))
    return INPUTS not in folder.manifest and is_in_place and as_known_to(folder, identity) == identity_of(folder)


def require_resumable(folder: Folder, identity: Identity, other_data: list[str]) -> None:
    if differences := as_known_to(folder, identity).differences(identity_of(folder), beyond_code=True) or other_data:
        raise InputError(
            f"--resume allows only the code to have changed, but {folder} differs: {'; '.join(differences)}. "
            "To continue its training under other settings, use trainer.resume_from."
        )
