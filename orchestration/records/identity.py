"""Which folder a question belongs to: the one whose hash covers the same settings, data and code."""

import itertools
from dataclasses import asdict, dataclass
from typing import Any

from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.errors import InputError
from orchestration.records.folder import Folder, folders_in

RESUMED_AS = "resumed_as"  # in a manifest: the name that the folder would have under its present code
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
    return Identity(**folder.manifest["identity"])


def answers(folder: Folder, identity: Identity) -> bool:
    return str(folder.manifest.get(RESUMED_AS, files.name_of(folder.location))).startswith(identity.folder_name)


def choose_folder(home: str, identity: Identity, fresh: bool) -> tuple[Folder, str | None]:
    """The folder below `STORAGE/NAME` to use, and if it is new, what sets it apart from the last."""
    names = (identity.folder_name + (f"-{copy}" if copy > 1 else "") for copy in itertools.count(1))
    used = []
    for folder in (Folder(files.join(home, name)) for name in names):
        if not folder.exists():
            break
        used.append(folder)
    if fresh and used:
        return folder, None
    if used := [own for own in used if answers(own, identity)]:
        return used[-1], None
    earlier = [other for other in folders_in(home) if files.name_of(other.location).startswith(identity.kind)]
    if not fresh and (resumed := [own for own in earlier if own.manifest.get(RESUMED_AS) == identity.folder_name]):
        return resumed[-1], None
    if not earlier or not (differences := identity.differences(identity_of(earlier[-1]))):
        return folder, None
    return (
        folder,
        f"A new folder, since this differs from {files.name_of(earlier[-1].location)}: {'; '.join(differences)}.",
    )


def require_resumable(folder: Folder, identity: Identity) -> None:
    if differences := identity.differences(identity_of(folder), beyond_code=True):
        raise InputError(
            f"--resume allows only the code to have changed, but {folder} differs: {'; '.join(differences)}. "
            "To continue its training under other settings, use trainer.resume_from."
        )
