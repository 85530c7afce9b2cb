"""A folder of each subject's connectivity matrices, edge lists or time series, with a sheet of labels."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from orchestration import InputError, SettingError, files, is_table
from trainables.graphs.collection import SPLITS, Collection, some, tidy_edges
from trainables.graphs.reading.plain import read_grid, read_ids
from trainables.graphs.reading.scans import EDGE_LISTS, Scan, find_scans, subject_key, subject_of
from trainables.graphs.reading.sheets import Sheet
from trainables.graphs.settings import FileSettings

MOST_NODES = 10_000
_SKIP = "Set data.skip_incomplete to go on without them."


def read_subjects(settings: FileSettings, labelled: bool, is_new: bool) -> Collection:
    shown = files.without_credentials(settings.path)
    if labelled:
        own_sheet = _sheet_in(settings.path) if is_new or not settings.labels else None
        settings = settings.model_copy(update={"labels": own_sheet or settings.labels})
    scans, channels = find_scans(settings)
    patterns = [*channels, *filter(None, [settings.timeseries])]
    found = Collection(shown, "graph", np.zeros(0), reader={"channels": channels})
    if labelled:
        scans = _labelled(found, scans, settings, is_new)
    for scan in scans:
        for pattern, matches in zip(patterns, scan.matches, strict=True):
            if len(matches) != 1:
                count = f"{len(matches)} files ({some(map(files.name_of, matches))})" if matches else "no file"
                fix = "Give data.channels a pattern for each channel." if matches else _SKIP * labelled
                raise InputError(f"{shown}: {scan.name} has {count} like '{pattern.removeprefix('*/')}'. {fix}")

    grids = [[read_grid(location) for [location] in scan.matches] for scan in scans]
    for scan_grids, scan in zip(grids, scans, strict=True) if settings.timeseries else ():
        scan_grids[-1] = _correlations(scan_grids[-1], scan.matches[-1][0])
    size = settings.nodes or _usual_size(scans, grids)
    stacked = np.empty((len(scans), len(patterns), size, size), np.float32)
    for scan, scan_grids, matrices in zip(scans, grids, stacked, strict=True):
        for [location], grid, matrix in zip(scan.matches, scan_grids, matrices, strict=True):
            matrix[:] = _as_matrix(grid, size, location, scan.name, settings.directed)
    if settings.timeseries and channels:
        found.numbers, stacked = stacked[:, -1].reshape(-1, size), stacked[:, :-1]
    found.matrices, found.sizes, found.reader["nodes"] = stacked, np.full(len(scans), size), size
    found.ids = pa.array([scan.name for scan in scans])
    return found


def _sheet_in(folder: str) -> str | None:
    names = [entry.base_name for entry in files.listing(folder) if entry.is_file and entry.base_name[0] not in ".~"]
    tables = [name for name in names if is_table(name) and not name.lower().endswith((".txt", ".dat", ".json"))]
    likely = [name for name in tables if re.search("participant|label|phenotyp|subjects", name.lower())] or tables
    return files.join(folder, likely[0]) if len(likely) == 1 else None


def _labelled(found: Collection, scans: list[Scan], settings: FileSettings, is_new: bool) -> list[Scan]:
    """The scans to use. Their labels go into the collection."""
    if not settings.labels:
        raise SettingError("data.labels", f"is needed, since no one table in {found.source} is clearly the labels.")
    sheet = Sheet(settings.labels, settings, "subject")
    names = sheet.ids(sheet.find("id", settings.id, "subject") or sheet.table.column_names[0]).to_pylist()
    rows: dict[str, int] = {}
    for row, name in enumerate(names):
        if rows.setdefault(subject_key(name), row) != row:
            raise InputError(f"{sheet.shown}: has subject {name} twice.")
    has_label = sheet.table[sheet.need("target", settings.target, "target")].is_valid().to_pylist()

    wanted = {} if is_new else {key: names[row] for key, row in rows.items() if has_label[row]}
    if settings.train:  # the lists choose the subjects
        lists = (getattr(settings, name) for name in SPLITS)
        wanted = {subject_key(name): name for listed in lists if isinstance(listed, str) for name in read_ids(listed)}
        scans = [scan for scan in scans if subject_of(scan.name, rows.keys() | wanted.keys()) in wanted]
    subjects = {scan.name: subject_of(scan.name, rows) or "" for scan in scans}
    unlabelled = [name for name, key in subjects.items() if not (key and has_label[rows[key]])]
    absent = [name for key, name in wanted.items() if key not in set(subjects.values())]
    if settings.skip_incomplete:
        scans = [scan for scan in scans if scan.name not in unlabelled and all(scan.matches)]
    elif unlabelled:
        raise InputError(f"{sheet.shown}: has no label for {some(unlabelled)}. {_SKIP}")
    elif absent:
        raise InputError(f"{found.source}: has no matrix for {some(absent)}. {_SKIP}")
    if not scans:
        raise InputError(f"{found.source}: no file's name begins with an id from {sheet.shown}, such as {names[0]}.")

    found.subjects = [subjects[scan.name] for scan in scans]
    counts = Counter(found.subjects)
    for scan in scans if found.reader["channels"] == ["*"] and settings.channels is None else ():
        if counts[subjects[scan.name]] > 1 and not re.search("ses|run|scan|visit", scan.name.lower()):
            fix = "Give a pattern for each channel, such as ['*_cov.txt', '*_incov.txt'], or '*' if each is a scan."
            raise SettingError("data.channels", f"is needed, since {scan.name}'s subject has several files. {fix}")
    found.groups = np.array(found.subjects) if len(counts) < len(scans) else None
    sheet.describe(found, np.array([rows[key] for key in found.subjects]))
    return scans


def _correlations(series: np.ndarray, location: str) -> np.ndarray:
    """A region with no signal correlates with nothing."""
    if len(series) < 3 or series.shape[1] > MOST_NODES:
        problem = f"should have a row for each time and a column for each region, but is {_shape(series)}"
        raise InputError(f"{files.without_credentials(location)}: {problem}.")
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.corrcoef(series.T))


def _is_edge_list(grid: np.ndarray, location: str) -> bool:
    is_named_so = files.name_of(location).lower().endswith(EDGE_LISTS)
    return grid.shape[1] in (2, 3) and (is_named_so or (len(grid) != grid.shape[1] and not (grid[:, :2] % 1).any()))


def _usual_size(scans: list[Scan], grids: list[list[np.ndarray]]) -> int:
    """That of most matrices. Edge lists that mostly agree decide too; others get as many nodes as any needs."""
    sizes, needs = Counter[int](), []
    for scan, scan_grids in zip(scans, grids, strict=True):
        for [location], grid in zip(scan.matches, scan_grids, strict=True):
            if _is_edge_list(grid, location):
                needs.append((int(grid[:, :2].max()) + 1, scan.name))
            else:
                sizes[grid.shape[1]] += 1
    if sizes:
        return sizes.most_common(1)[0][0]
    (most, name), [(usual, count)] = max(needs), Counter(size for size, _ in needs).most_common(1)
    if most > MOST_NODES:
        fix = "Number the regions from 0; for larger graphs, use tables of nodes and edges."
        raise InputError(f"{name} has a node {most - 1:,}, and the limit is {MOST_NODES:,}. {fix}")
    if most > usual and 2 * count > len(needs):
        raise InputError(f"{name} has {most} nodes, and most have {usual}. If that is right, set data.nodes to {most}.")
    return most


def _as_matrix(grid: np.ndarray, size: int, location: str, scan: str, directed: bool) -> np.ndarray:
    where = f"{scan}: {files.without_credentials(location)}"
    if not _is_edge_list(grid, location):
        if grid.shape != (size, size):
            raise InputError(f"{where} is {_shape(grid)}, and should be {size} x {size}.")
        return grid
    if not (is_valid := np.isin(grid[:, :2], np.arange(size)).all(1)).all():
        raise InputError(f"{where}, row {is_valid.argmin() + 1}, should begin with two nodes from 0 to {size - 1}.")
    edges, weights = tidy_edges(grid[:, :2].T.astype(np.int64), grid[:, 2:] if grid.shape[1] > 2 else None, directed)
    matrix = np.zeros((size, size), np.float32)
    matrix[edges[0], edges[1]] = weights[:, 0]
    return matrix


def _shape(grid: np.ndarray) -> str:
    return " x ".join(map(str, grid.shape))
