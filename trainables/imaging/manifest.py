"""A manifest's columns and rows."""

import functools
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow import fs

from orchestration import InputError, find_column, locate, read_table
from trainables.imaging.images import needing_the_extra
from trainables.imaging.settings import Columns
from trainables.imaging.sources import Source, listing

_MASK = "label|mask|segmentation|ground_?truth"
_CHANNEL = "channel|modality|image"
_SUBJECT = "subject|patient|participant|pid|^sub_id"
_ROWS_TRIED = 20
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
    holds_files = functools.partial(_holds_files, headers, filesystem, posixpath.dirname(path))
    try:
        columns = _like(headers, trained) if trained else _roles(headers, declared, holds_files)
    except LookupError as error:
        raise InputError(f"{name} {error.args[0]}") from None
    channels, values = columns.channels or [], columns.values or []
    table = read_table(location, text=set(headers.column_names) - set(values)) if values else headers
    cells = table.to_pydict()
    relative = [cell for cell in cells[channels[0]] if cell and not posixpath.isabs(cell)]
    folder = _base_folder(filesystem, posixpath.dirname(path), relative)

    def source(column: str | None, row: int) -> Source | None:
        return _source(cell, filesystem, folder) if column and (cell := cells[column][row]) else None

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


def manifest_of_files(location: str, trained: Columns, dimensions: int) -> Manifest:
    """One image, or every image in a folder."""
    filesystem, path = locate(location)
    if len(trained.channels or ()) > 1:
        raise InputError(f"The model takes {', '.join(trained.channels or ())}, so it needs a manifest of those.")
    given = Source(path.rstrip("/"), filesystem)
    sources = _images_in(given, dimensions) if given.is_folder() else [given]
    return Manifest(named([Case(posixpath.basename(source.path), "", [source]) for source in sources]), trained, [])


def _images_in(folder: Source, dimensions: int) -> list[Source]:
    """For a model of volumes, a folder of DICOM slices is one image: this folder, or any just below it."""
    assert folder.filesystem
    images, dicom_files = [], []
    for entry in listing(folder.filesystem, folder.path):
        source = Source(entry.path, folder.filesystem)
        if not entry.is_file:
            images += [source] if dimensions == 3 and source.holds_dicom() else []
        elif source.is_dicom():
            dicom_files += [source] if entry.base_name.upper() != "DICOMDIR" else []
        elif source.ending:
            images.append(source)
    if dimensions == 3 and dicom_files:
        with needing_the_extra():
            from trainables.imaging import dicom
        dicom_files = [folder] if dicom.is_slice(dicom_files[0]) else dicom_files
    return sorted([*images, *dicom_files], key=lambda source: source.path)


def named(cases: list[Case]) -> list[Case]:
    for case in cases:
        first = case.channels[0]
        case.name = re.sub(r"[^\w.-]+|^[.-]", "_", case.subject or (first.stem if first else ""))[:60]
    counts = Counter(case.name.casefold() for case in cases)
    for row, case in enumerate(cases, start=1):
        case.name += f"~{row}" if counts[case.name.casefold()] > 1 else ""
    return cases


def _source(cell: str, filesystem: fs.FileSystem, folder: str) -> Source:
    filesystem, path = locate(cell) if "://" in cell else (filesystem, _joined(folder, cell))
    return Source(path.rstrip("/"), filesystem)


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


def _holds_files(table: pa.Table, filesystem: fs.FileSystem, folder: str, header: str) -> bool:
    """By the cells' endings; or since DICOM often has none, by what they name."""
    cells = list(filter(None, table[header].to_pylist()))
    if any(re.search(r"\.[A-Za-z][A-Za-z0-9]{1,4}$", cell) for cell in cells):
        return True
    if re.search(r"(?i)id$", header):
        return False
    rows = [row for row in table.slice(0, _ROWS_TRIED).to_pylist() if row[header]]
    # A class or a modality may be the name of the folder that the row's images are in.
    paths = [row[header] for row in rows if not any(_is_below(cell, row[header]) for cell in row.values())]
    folder = _base_folder(filesystem, folder, [path for path in paths if not posixpath.isabs(path)])
    return any(_source(path, filesystem, folder).holds_dicom() for path in paths)


def _is_below(path: str | None, folder: str) -> bool:
    return f"/{folder.strip('/')}/" in f"/{path or ''}".replace("\\", "/").rstrip("/")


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


def _roles(table: pa.Table, declared: Columns, holds_files: Callable[[str], bool]) -> Columns:
    given = _spelt(table, declared)
    taken = {given.subject, given.mask, *(given.channels or ()), *(given.values or ())}
    free = [header for header in table.column_names if header not in taken]

    def having(role: str, files: bool) -> list[str]:
        return [header for header in free if _role(header) == role and holds_files(header) == files]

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
