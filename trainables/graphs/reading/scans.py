"""Which files of a folder make up each subject's graph."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from orchestration import InputError, SettingError, files
from trainables.graphs.collection import some
from trainables.graphs.settings import FileSettings

EDGE_LISTS = (".edgelist", ".edges", ".el")
_ENDINGS = ("", ".txt", ".csv", ".tsv", ".ssv", ".1d", ".dat", ".npy", *EDGE_LISTS)
_OTHER_FILES = (
    r"(readme|licen[sc]e|changes|notes|participants|labels|phenotyp|train|val|test|thumbs)(?![a-z])|phenotypic"
)


class Scan(NamedTuple):
    name: str  # the subject's id comes first in one of its parts
    matches: list[list[str]]  # for each pattern, the files that fit it


def subject_key(name: str) -> str:
    """The same for sub-0050, SUB_50 and 50."""
    words = [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name.casefold())]
    return " ".join(words[1:] if words[1:] and words[0] in ("sub", "subj", "subject") else words)


def subject_of(scan: str, known: Collection[str]) -> str | None:
    """The longest known id with which a part of the scan's name begins."""
    found = set()
    for part in scan.split("/"):
        starts = [part, *(part[: gap.start()] for gap in reversed(list(re.finditer(r"[\W_]", part))))]
        found |= set([key for key in map(subject_key, starts) if key in known][:1])
    if len(found) > 1:
        raise InputError(f"{scan} could belong to either of the subjects {some(sorted(found))}. Rename it.")
    return next(iter(found), None)


def find_scans(settings: FileSettings) -> tuple[list[Scan], list[str]]:
    """With them come the channels' patterns. The pattern of the time series, if any, is last in each scan."""
    names, series = _data_files(settings), [settings.timeseries] if settings.timeseries else []
    channels = settings.channels
    is_flat = len({name.parent for name in names}) == 1 and not (channels and channels[0].startswith("*/"))
    if channels is None:
        channels = [] if series else ["*"] if is_flat else _channels_of_folders(names)
    patterns = [pattern.removeprefix("*/") for pattern in [*channels, *series]]
    if not patterns:
        raise SettingError("data.channels", "should name at least one pattern of files.")
    scans: dict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in patterns])
    for name in names:
        if not is_flat:
            scans[str(name.parent)]  # a subject with none of the files is to be named too
        for place, pattern in enumerate(patterns):
            if fnmatchcase(name.name, pattern):
                scan = _without_channel(name, pattern) if is_flat else str(name.parent)
                scans[scan][place].append(files.join(settings.path, str(name)))
    for place, pattern in enumerate(patterns):
        if not any(matches[place] for matches in scans.values()):
            key = "data.channels" if place < len(channels) else "data.timeseries"
            raise SettingError(key, f"'{pattern}' fits none of the files, which are {some(names, 4)}.")
    # The mark lets new data hold one subject's folder alone.
    marked = [f"*/{pattern}" if not is_flat else pattern for pattern in patterns[: len(channels)]]
    return [Scan(name, matches) for name, matches in sorted(scans.items())], marked


def _data_files(settings: FileSettings) -> list[PurePosixPath]:
    root = files.locate(settings.path)[1].rstrip("/")
    named = (settings.labels, settings.train, settings.val, settings.test)
    taken = {files.locate(location)[1] for location in named if isinstance(location, str)}
    entries = (entry for entry in files.listing(settings.path, recursive=True) if entry.is_file)
    names = [
        name
        for name in (PurePosixPath(entry.path).relative_to(root) for entry in entries if entry.path not in taken)
        if name.suffix.lower() in _ENDINGS
        and not any(part.startswith((".", "__MACOSX")) for part in name.parts)
        and not (re.match(_OTHER_FILES, name.name.lower()) and not re.match(r"[a-z]+[-_]?\d{2}", name.name.lower()))
    ]
    if not names:
        forms = "an .npz file, tables named nodes and edges, the TU format, or each subject's matrices"
        raise InputError(f"{files.without_credentials(settings.path)}: should hold {forms}.")
    below = [name for name in names if len(name.parts) > 1]
    return below if 2 * len(below) >= len(names) else [name for name in names if len(name.parts) == 1]


def _channels_of_folders(names: list[PurePosixPath]) -> list[str]:
    """A channel for each file that most folders have, in the order of their names."""
    matrices = [name for name in names if "matrix" in name.name]
    counts = Counter(name.parent for name in matrices or names)
    if max(counts.values()) == 1:
        return ["*matrix*" if matrices else "*"]
    patterns: Counter[str] = Counter()
    for name in matrices or names:
        pattern = glob.escape(name.name)
        for folder in name.parent.parts:
            pattern = re.sub(rf"(?<![^\W_]){re.escape(glob.escape(folder))}(?=[-_.])", "*", pattern, count=1)
        patterns[pattern] += 1
    if not (usual := sorted(pattern for pattern, count in patterns.items() if 2 * count >= len(counts))):
        raise SettingError("data.channels", "is needed, since the subjects' files have different names.")
    return usual


def _without_channel(name: PurePosixPath, pattern: str) -> str:
    """50003_cov.txt is scan 50003 under the pattern *_cov.txt."""
    literal = re.search(r"\*([^*?[]+)", pattern)
    start = name.name.rpartition(literal[1])[0].rstrip("_-. ") if literal else ""
    return start or name.stem
