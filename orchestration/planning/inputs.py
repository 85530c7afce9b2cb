"""What decides a result beyond a folder's name: installed packages, a notebook's code, and data that no setting names.

A folder's manifest has a record of these, and the folder is carried on only while that record holds.
"""

import hashlib
import importlib.metadata
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from orchestration import credentials
from orchestration.data import hub, opened
from orchestration.data.evidence import SECONDS_FOR_ALL_ITEMS, DataEvidence
from orchestration.data.fingerprints import digest, fingerprint
from orchestration.data.rules import LATEST, Rules
from orchestration.planning import packages
from orchestration.planning.project import Project
from orchestration.records.folder import Folder
from orchestration.records.identity import INPUTS, identity_of
from orchestration.records.journal import DamagedJournal, JournalReader

OF_THE_DATA = ("the data's items", "what the data set holds")
OTHER_RULES = "how the data is read or split"
OTHER_REVISION = "the revision of"
_HIDDEN = "a setting that is hidden as a possible secret"
_OUR_CODE = "orchestration's code"


class Inputs:
    def __init__(
        self,
        project: Project,
        evidence: dict[str, DataEvidence],
        read: Iterable[str],
        known: Iterable[str],
        settings: dict[str, Any],
        storage: str,
        rules: Rules,
    ) -> None:
        """`evidence` is by source. Files in the `known` files and folders count already."""
        self.project, self.settings, self.storage = project, settings, storage
        self.evidence = {name: source for name, source in evidence.items() if source.datasets}
        self.rules = rules
        self._commit_of = cache(hub.commit_of)
        self.base = project.source.base
        self._read, self._known = set(read), {*known, *project.source.originals.values()}
        if not Path(self.base).is_relative_to(storage):  # which would make the project's own files count as results
            self._known.add(storage)
        self.models: dict[str, list[str]] = {}  # the commits of those from the Hub that the settings name
        for (name, revision), commit in project.commits.items():
            self.models[name] = sorted({*self.models.get(name, ()), commit or revision or hub.MAIN})
        likely = credentials.likely_secrets(settings)
        # A slow hash, in case one is a password that could be guessed.
        self.unsure = likely and hashlib.scrypt(repr(likely).encode(), salt=b"settings", n=2**15, r=4, p=1).hex()[:16]

    def record(self) -> dict[str, Any]:
        return {
            "time": time.time(),
            "code": self.project.other_code,
            "files": self._files,
            "data": {
                name: ({} if name in self._partly_read else {"items": source.all_items(SECONDS_FOR_ALL_ITEMS)})
                | ({"held": source.held} if name in self._partly_shown else {})
                for name, source in self.evidence.items()
            },
            "hidden_settings": self.unsure or None,
            "libraries": self._libraries,
            "models": self.models,
        }

    def changes(self, folder: Folder) -> list[str]:
        """What has changed since the folder's results were made. For a folder from release 0.1.0, see `doubts`."""
        if self.rules.have_mattered and self.rules.version != folder.data_rules:
            return [OTHER_RULES]
        if not (then := folder.manifest.get(INPUTS)):
            return []
        code = self.project.other_code
        found = [f"the code ({name})" for name in then["code"] | code if then["code"].get(name) != code.get(name)]
        found += [_HIDDEN] if then["hidden_settings"] != (self.unsure or None) else []
        data = [(self.evidence[name], recorded) for name, recorded in then["data"].items() if name in self.evidence]
        if any("items" in recorded and recorded["items"] != now.all_items() for now, recorded in data):
            found.append(OF_THE_DATA[0])
        if any("held" in recorded and recorded["held"] != now.held for now, recorded in data):
            found.append(OF_THE_DATA[1])
        for name, commits in then.get("models", {}).items():
            found += [_revised(name, commits, self.models[name])] if self.models.get(name, commits) != commits else []
        is_all_ours = self.project.is_ours and not self.project.source.files
        by_workers = set() if is_all_ours else _read_by_workers(folder, then["time"])
        for place, before in sorted(by_workers | set(then["files"].items())):
            if model := hub.model_at(place):
                commit = self._commit_of(*model) or before
                found += [_revised(model[0], [before], [commit])] if commit != before else []
                continue
            now = opened.digest_at(place, self.base, self.storage)
            is_a_nodes_own = os.path.isabs(place) and place not in then["files"]
            is_moved = now is None and (
                is_a_nodes_own or all("items" in recorded for _, recorded in data) or before in self._files.values()
            )
            found += [f"the file {place}"] if now != before and not is_moved else []
        return list(dict.fromkeys(found))

    def doubts(self, folder: Folder) -> list[str]:
        """What may have changed unnoticed in a folder from release 0.1.0, which has no record."""
        if INPUTS in folder.manifest:
            return []
        created = folder.manifest["created"]
        # Where all data is in columns, their hash shows what any file did to it.
        places = [place.removeprefix(f"{self.base}/") for place in self._places] if self.evidence else []
        found = [f"the file {place}" for place in sorted(places) if opened.last_change(place, self.base) > created]
        found += [f"the code ({name})" for name in self.project.other_code if not _is_from_an_index(name)]
        found += ["the data set with a generator of its own"] if identity_of(folder).samples is None else []
        ours, hide = credentials.scrubbed(self.settings), credentials.scrubbed_as_in_format_1
        found += [key for key in ours if ours[key] != hide(ours[key])]
        if credentials.likely_secrets(folder.manifest["identity"]["settings"]) != credentials.likely_secrets(
            self.settings
        ):
            found.append(_HIDDEN)
        return found

    def changed_in_place(self) -> list[str]:
        """The attributes of data sets that fetching some items has changed."""
        return [name for source in self.evidence.values() for name in source.digested.changed_arrays()]

    def unseen(self) -> str | None:
        """Why an equal record can't show that the data is the same, if that is so."""
        if any(self.evidence[name].fetching.has_connected for name in self._partly_read):
            return "its items come over the network, and are too many to compare"
        return None

    def notes(self, folder: Folder) -> Iterator[str]:
        """Warnings about ways in which a folder's earlier results may differ from this command's."""
        if self.rules.have_mattered and self.rules.version < LATEST:
            yield "The data is read and split as release 0.1.0 did it for this folder. For today's way, pass --fresh."
        then = folder.manifest.get(INPUTS, {})
        libraries, now = then.get("libraries", {"torch": folder.manifest["versions"]["torch"]}), self._libraries
        if other := [name for name in now if libraries.get(name, now[name]) != now[name]]:
            named = (
                "an earlier state of " + name if name == _OUR_CODE else f"{name} {libraries[name]}" for name in other
            )
            yield f"Results so far were made with {', '.join(named)}. To train them again, pass --fresh."
        if not then and (self.evidence or self.project.other_code or self._places):
            which = ", ".join(self.doubts(folder)) or "installed packages, or data that no setting names"
            yield f"Release 0.1.0 made this folder, and kept no record of {which}. If that has changed, pass --fresh."
        elif any("items" not in recorded for recorded in then.get("data", {}).values()):
            yield (
                "Not every item of the data could be compared with before: only some, with the data set's arrays and "
                "files. If it has changed in another way, pass --fresh."
            )

    @cached_property
    def _partly_read(self) -> list[str]:
        seconds = SECONDS_FOR_ALL_ITEMS / max(1, len(self.evidence))
        return [name for name, source in self.evidence.items() if not source.all_items(seconds)]

    @cached_property
    def _partly_shown(self) -> list[str]:
        """The sources whose items don't show all of their data. A random crop, say, hides the rest of its file."""
        return [name for name, source in self.evidence.items() if name in self._partly_read or source.is_random]

    @cached_property
    def _places(self) -> set[str]:
        places = self._read.union(*(source.places(self.storage) for source in self.evidence.values()))
        return opened.outside(self._known, places)

    @cached_property
    def _files(self) -> dict[str, str]:
        places = self._read.union(*(self.evidence[name].places(self.storage) for name in self._partly_shown))
        return opened.digests_of(opened.outside(self._known, places), self.base, self.storage)

    @cached_property
    def _libraries(self) -> dict[str, str]:
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages.VERSIONS_NOTED}
        home = Path(__file__).parents[2]
        ours = digest([fingerprint(str(home / name)) for name in ("orchestration", "trainables")])[:16]
        return {name: str(version) for name, version in versions.items() if version} | {_OUR_CODE: ours}


def _revised(name: str, before: list[str], now: list[str]) -> str:
    return f"{OTHER_REVISION} {name}, {' and '.join(before)} -> {' and '.join(now)}"


def _read_by_workers(folder: Folder, since: float) -> set[tuple[str, str]]:
    found: set[tuple[str, str]] = set()
    with suppress(DamagedJournal):  # what comes after the damage is trained again
        for event in JournalReader(folder.location):
            if event["event"] == "read" and event["time"] > since:
                found.update(event["files"].items())
    return found


def _is_from_an_index(module: str) -> bool:
    names = importlib.metadata.packages_distributions().get(module, [])
    return bool(names) and not any(importlib.metadata.distribution(name).read_text("direct_url.json") for name in names)
