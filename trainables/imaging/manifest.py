"""A manifest's columns and rows."""

import posixpath
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow import fs

from orchestration import InputError, find_column, locate, read_table
from trainables.imaging.images import ENDINGS, Source
from trainables.imaging.settings import Columns

_MASK = "label|mask|segmentation|ground_?truth"
_CHANNEL = "channel|modality|image"
_SUBJECT = "subject|patient|participant|pid|^sub_id"
_FIX = "Rename the columns, or say what they hold in data.columns."


@dataclass(slots=True)
class Case:
    """One row."""

    where: str  # for messages
    subject: str
    channels: list[Source | None]
    mask: Source | None = None
    values: list[Any] = field(default_factory=list)
    name: str = ""  # for files: unique within its manifest


@dataclass(frozen=True)
class Manifest:
    cases: list[Case]
    columns: Columns  # under the manifest's own spelling
    unused: list[str]


def read_manifest(location: str, declared: Columns, trained: Columns | None = None) -> Manifest:
    """With the training manifest's columns, this one has to have the same, though in any order."""
    filesystem, path = locate(location)
    name = posixpath.basename(path)
    headers = read_table(location, text=True)
    try:
        columns = _like(headers, trained) if trained else _roles(headers, declared)
    except LookupError as error:
        raise InputError(f"{name} {error.args[0]}") from None
    channels, values = columns.channels or [], columns.values or []
    table = read_table(location, text=set(headers.column_names) - set(values)) if values else headers
    cells = table.to_pydict()
    relative = [cell for cell in cells[channels[0]] if cell and not posixpath.isabs(cell)]
    folder = _base_folder(filesystem, posixpath.dirname(path), relative)

    def source(column: str | None, row: int) -> Source | None:
        if not column or not (cell := cells[column][row]):
            return None
        cell_filesystem, place = locate(cell) if "://" in cell else (filesystem, _joined(folder, cell))
        return Source(place, cell_filesystem)

    cases = [
        Case(
            f"{name}, row {row + 1}" + (f" ({subject})" if subject else ""),
            unicodedata.normalize("NFC", subject or ""),
            [source(column, row) for column in channels],
            source(columns.mask, row),
            [cells[column][row] for column in values],
        )
        for row, subject in enumerate(cells[columns.subject] if columns.subject else [""] * table.num_rows)
    ]
    used = {columns.subject, columns.mask, *channels, *values}
    return Manifest(named(cases), columns, [column for column in table.column_names if column not in used])


def manifest_of_files(location: str, trained: Columns) -> Manifest:
    """One image, or every image in a folder."""
    filesystem, path = locate(location)
    if len(trained.channels or ()) > 1:
        raise InputError(f"The model takes {', '.join(trained.channels or ())}, so it needs a manifest of those.")
    paths = [path]
    if not filesystem.get_file_info(path).is_file:
        entries = filesystem.get_file_info(fs.FileSelector(path))
        paths = sorted(e.path for e in entries if e.path.lower().endswith(ENDINGS) and e.base_name[0] != ".")
    return Manifest(
        named([Case(posixpath.basename(path), "", [Source(path, filesystem)]) for path in paths]), trained, []
    )


def named(cases: list[Case]) -> list[Case]:
    for case in cases:
        first = case.channels[0]
        case.name = re.sub(r"[^\w.-]+|^[.-]", "_", case.subject or (first.stem if first else ""))[:60]
    counts = Counter(case.name.casefold() for case in cases)
    for row, case in enumerate(cases, start=1):
        case.name += f"~{row}" if counts[case.name.casefold()] > 1 else ""
    return cases


def _joined(folder: str, cell: str) -> str:
    """macOS writes an accent apart from its letter, and other systems join them."""
    path = posixpath.expanduser(cell.replace("\\", "/"))
    forms = [] if path.isascii() else [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    return next(
        filter(posixpath.exists, (posixpath.join(folder, form) for form in forms)), posixpath.join(folder, path)
    )


def _base_folder(filesystem: fs.FileSystem, manifest_path: str, cells: list[str]) -> str:
    """The manifest's folder. Paths that were written for a working folder above it are found too."""
    for folder in (
        [manifest_path, *map(str, PurePosixPath(manifest_path).parents)]
        if isinstance(filesystem, fs.LocalFileSystem)
        else ()
    ):
        if any(posixpath.exists(_joined(folder, cell)) for cell in cells):
            return folder
    return manifest_path


def _role(header: str) -> str | None:
    """By words that it contains, as in GaNDLF; but there, `ImageID` and `Label_image` would be inputs."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header)).lower()
    if "valuetopredict" in words.replace("_", ""):
        return "values"
    if re.match("channel|modality", words):
        return "channels"
    if re.search(rf"(?<![a-z])({_MASK})s?(?![a-z])", words):
        return "mask"
    patterns = {"channels": _CHANNEL, "subject": _SUBJECT, "mask": _MASK}
    return next((role for role, pattern in patterns.items() if re.search(pattern, words)), None)


def _holds_files(column: pa.ChunkedArray) -> bool:
    return any(re.search(r"\.[A-Za-z][A-Za-z0-9]{1,4}$", cell or "") for cell in column.to_pylist())


def _subject(headers: list[str]) -> str | None:
    """Not `PatientAge`, say. The plainest name wins, and an image's identifier serves if there is no other."""
    suffix = r"s?[\W_]*(u?id|identifier|name|no|num|number|code|key)"
    for pattern in (rf"({_SUBJECT})({suffix})?", rf".*({_SUBJECT}){suffix}", r"(image|case)?[\W_]*u?id"):
        found = [header for header in headers if re.fullmatch(pattern, header, re.IGNORECASE)]
        if len(found) > 1:
            raise LookupError(f"has both '{found[0]}' and '{found[1]}'. Name the subject in data.columns.subject.")
        if found:
            return found[0]
    return None


def _roles(table: pa.Table, declared: Columns) -> Columns:
    given = _spelt(table, declared)
    taken = {given.subject, given.mask, *(given.channels or ()), *(given.values or ())}
    free = [header for header in table.column_names if header not in taken]

    def having(role: str, files: bool) -> list[str]:
        return [header for header in free if _role(header) == role and _holds_files(table[header]) == files]

    # `Modality` may just say "MR", but a `Channel_1` without files is a mistake to report.
    inputs = [h for h in free if h in having("channels", files=True) or h.lower().startswith("channel")]
    mask = given.mask or next(iter(having("mask", files=True)), None)
    values = given.values or [header for header in free if _role(header) == "values"]
    if not (channels := given.channels or inputs):
        raise LookupError(f"has no column of image files with 'channel', 'modality' or 'image' in its name. {_FIX}")
    if not mask and not values and not (values := having("mask", files=False)[:1]):
        raise LookupError(f"has neither a column of masks, such as 'Label', nor a 'ValueToPredict'. {_FIX}")
    subject = given.subject or _subject([header for header in free if header not in (*channels, mask)])
    if not subject and (unclear := having("subject", files=False)):  # to ignore it might split a subject
        raise LookupError(f"has '{unclear[0]}', which may or may not be the subject. {_FIX}")
    return Columns(
        subject=subject,
        channels=channels,
        mask=None if given.values else mask,
        values=None if given.mask else values or None,
    )


def _like(table: pa.Table, trained: Columns) -> Columns:
    try:
        found = _spelt(table, trained.model_copy(update={"subject": None}))
    except LookupError as error:
        raise LookupError(f"{error.args[0]} It needs the training manifest's columns.") from None
    same = [header for header in table.column_names if header.casefold() == (trained.subject or "").casefold()]
    return found.model_copy(update={"subject": next(iter(same), None) or _subject(table.column_names)})


def _spelt(table: pa.Table, columns: Columns) -> Columns:
    def spelt(names: Any) -> Any:
        return [find_column(table, name) for name in names] if isinstance(names, list) else find_column(table, names)

    return Columns(**{role: spelt(names) for role, names in columns if names})
