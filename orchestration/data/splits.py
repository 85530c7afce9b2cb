"""Seeded splits of rows into training, validation and test."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orchestration.config.values import DataSettings, Fold
from orchestration.data.row_hashes import Hashes, hash_rows
from orchestration.data.rules import Rules
from orchestration.data.rules import current as current_rules
from orchestration.data.seen_rows import SeenRows
from orchestration.errors import SettingError

Indices = NDArray[np.int64]

_NEAR_ENOUGH = 0.05  # of the rows asked for; a plain draw of groups that is off by more is replaced


class SplitRows(NamedTuple):
    train: Indices
    val: Indices
    test: Indices


class Population(NamedTuple):
    """All that a split depends on."""

    size: int
    classes: NDArray[Any] | None
    groups: NDArray[Any] | None
    settings: DataSettings
    given: SplitRows | None
    names: NDArray[Any] | None = None  # by which another source's same rows are known
    settled: SplitRows | None = None  # once it is drawn, or imposed by an earlier source
    hashes: Hashes | None = None  # of each row's contents
    seen_rows: SeenRows = SeenRows()  # of the model that the run starts from
    rules: Rules | None = None
    times: NDArray[Any] | None = None  # with these, the latest rows are held out
    is_for_refit: bool = False

    @property
    def rows(self) -> SplitRows:
        return self.settled or self.split()

    @property
    def is_redrawn(self) -> bool:
        """Whether the split had to change, to avoid rows that a pretrained model has seen."""
        return bool(self.seen_rows) and not all(
            map(np.array_equal, self.split(), self._replace(seen_rows=SeenRows()).split())
        )

    @property
    def seen(self) -> SeenRows:
        """The rows that a model on this split sees. A row that repeats within one group counts once."""
        if self.hashes is None:
            return SeenRows()
        used = self.rows[:2]
        if self.groups is not None:
            firsts = np.unique(hash_rows(self.size, [self.hashes, self.groups]), return_index=True)[1]
            used = np.intersect1d(used[0], firsts), np.intersect1d(used[1], firsts)
        return SeenRows(self.hashes[used[0]], self.hashes[used[1]])

    def split(self, **folds: Fold) -> SplitRows:
        none = np.arange(0)
        held_out = (self.given or SplitRows(np.arange(self.size), none, none))._asdict()
        rows, seed = held_out.pop("train"), self.settings.split_seed % 2**32
        size = len(rows)
        for name in [name for name in ("test", "val") if not len(held_out[name])]:
            part = folds.get(name, getattr(self.settings, name))
            if isinstance(part, Fold):
                held_out[name] = self._fold(rows, part, seed, f"data.{name}")
            elif isinstance(part, float) and part:
                held_out[name] = self._share(rows, max(1, round(part * size)), seed)
            held_out[name] = self._unseen(name, rows, held_out[name], seed, isinstance(part, Fold))
            rows = np.setdiff1d(rows, held_out[name], assume_unique=True)
            if self.times is not None and len(held_out[name]):
                rows = rows[self.times[rows] < self.times[held_out[name]].min()]
            if size and not len(rows):
                raise SettingError(f"data.{name}", f"leaves none of the {size} rows to train on.")
        if self.is_for_refit:
            return SplitRows(np.union1d(rows, held_out["val"]), none, held_out["test"])
        return SplitRows(rows, **held_out)

    def _unseen(self, name: str, rows: Indices, drawn: Indices, seed: int, is_fold: bool) -> Indices:
        """The drawn rows. If the pretrained model has seen them, as many others that it hasn't."""
        if not (self.seen_rows and len(drawn)) or self.hashes is None:
            return drawn
        is_met = self.seen_rows.unfit_for(name, self.hashes)
        if min(is_met[drawn].mean(), is_met[rows].mean()) <= self.seen_rows.share_by_chance:
            return drawn
        if self.groups is not None:
            is_met = np.isin(self.groups, self.groups[is_met])
        fresh = rows[~is_met[rows]]
        if is_fold or 2 * len(fresh) < len(drawn):
            problem = f"has met all but {len(fresh):,} of these {len(rows):,} rows, so"
            wanted = "folds" if is_fold else f"the {len(drawn):,} of data.{name}"
            fix = "Hold out new data; or if you accept that, export the weights as safetensors and name that file."
            raise SettingError("trainer.pretrained", f"{problem} {wanted} would score it on rows that it knows. {fix}")
        return self._share(fresh, len(drawn), seed) if len(fresh) > len(drawn) else fresh

    def _share(self, rows: Indices, size: int, seed: int) -> Indices:
        if self.times is not None:
            return _latest(rows, self.times[rows], size)
        classes = None if self.classes is None else self.classes[rows]
        if self.groups is None:
            return rows[_draw(len(rows), size, seed, classes)]
        _, firsts, group_of_row = np.unique(self.groups[rows], return_index=True, return_inverse=True)
        count = max(1, round(size / len(rows) * len(firsts)))
        sizes, strata = np.bincount(group_of_row), None if classes is None else classes[firsts]
        drawn = _draw(len(firsts), count, seed, strata)
        if (off := abs(sizes[drawn].sum() - size)) > _NEAR_ENOUGH * size:
            fitted = _groups_of_size(sizes, size, seed, strata, drawn)
            if abs(sizes[fitted].sum() - size) < off and (self.rules or Rules()).apply_latest():
                drawn = fitted
        return rows[np.isin(group_of_row, drawn)]

    def _fold(self, rows: Indices, fold: Fold, seed: int, key: str) -> Indices:
        if self.times is not None:
            return _period(rows, self.times[rows], fold, key)
        from sklearn import model_selection  # slow to import

        groups = None if self.groups is None else self.groups[rows]
        classes = None if self.classes is None else self.classes[rows]
        units = len(rows) if groups is None else len(np.unique(groups))
        if units < fold.of:
            raise SettingError(key, f"can't make {fold.of} folds of {units} {'rows' if groups is None else 'groups'}.")
        kinds = [("Group" if groups is not None else "") + "KFold"]
        if classes is not None and np.unique(classes, return_counts=True)[1].max() >= fold.of:
            kinds.insert(0, f"Stratified{kinds[0]}")
        with warnings.catch_warnings(action="ignore"):  # a rare class can't be in every fold
            splitters = (getattr(model_selection, kind)(fold.of, shuffle=True, random_state=seed) for kind in kinds)
            partitions = ([held for _, held in splitter.split(rows, classes, groups)] for splitter in splitters)
            # Balancing the classes of a few large groups can leave a fold empty.
            return rows[next(folds for folds in partitions if all(map(len, folds)))[fold.fold]]


_watched: ContextVar[tuple[list[Population], SplitRows | None]] = ContextVar("watched")
_seen_rows: ContextVar[SeenRows] = ContextVar("exposure")
refitting: ContextVar[bool] = ContextVar("refitting", default=False)  # validation rows are trained on


def split_rows(
    count: int,
    settings: DataSettings,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    ids: ArrayLike | None = None,
    copies: ArrayLike | None = None,
    contents: Iterable[Any] = (),
    times: ArrayLike | None = None,
) -> SplitRows:
    """Holds out the shares or folds in `settings.val` and `settings.test`; a split given as a file stays empty.

    With a class for each row, the splits are stratified. With a group for each, such as its subject, no group is
    in two splits. The test rows don't depend on the validation setting.

    `given` has the rows of a split that comes with the data. Its `val` and `test` stay as they are, and one that
    it lacks is drawn from its `train`. A row whose group or id an earlier source has, goes to the same split.
    `copies` takes the place of `groups` where rows only repeat: it means nothing to other sources.

    `contents` are columns by which a later run knows these rows: tensors, arrays or lists, before any fitting. Rows
    that a `pretrained` model has trained on aren't held out.

    With a time for each row, the latest rows are held out, whatever their classes and groups, and every training row
    is earlier. In a refit, `val` is empty, and its rows are in `train`.
    """
    groups, names = (copies, ids) if groups is None else (groups, groups)
    columns = [None if column is None else np.asarray(column) for column in (classes, groups, names, times)]
    if any(column is not None and column.shape != (count,) for column in columns):
        raise ValueError(f"Classes, groups, ids and times need one entry for each of the {count} rows.")
    chosen = SplitRows(*(np.asarray(given.get(name, ()), np.int64) for name in SplitRows._fields)) if given else None
    found, imposed = _watched.get(([], None))
    population = Population(count, columns[0], columns[1], settings, chosen, columns[2], None if found else imposed)
    hashes = hash_rows(count, contents) if (contents := list(contents)) else None
    population = population._replace(hashes=hashes, seen_rows=_seen_rows.get(SeenRows()), rules=current_rules())
    population = population._replace(times=columns[3], is_for_refit=refitting.get())
    found.append(population._replace(settled=population.rows))
    return found[-1].rows


def note_as_trained_on(count: int, contents: Iterable[Any]) -> None:
    """For rows that a refit adds, so that a run which starts from it doesn't hold them out."""
    split_rows(count, DataSettings(val=0.0), contents=contents)


@contextmanager
def watching_splits(imposed: SplitRows | None = None) -> Iterator[list[Population]]:
    """Collects what is split inside, which shows whether a trainable's own code has followed the settings.

    `imposed` takes the place of the first split.
    """
    token = _watched.set((found := list[Population](), imposed))
    try:
        yield found
    finally:
        _watched.reset(token)


@contextmanager
def avoiding(seen_rows: SeenRows) -> Iterator[None]:
    token = _seen_rows.set(seen_rows)
    try:
        yield
    finally:
        _seen_rows.reset(token)


def _latest(rows: Indices, times: NDArray[Any], size: int) -> Indices:
    """As near to so many of the latest rows as can be, while rows of one time stay together."""
    distinct, counts = np.unique(times, return_counts=True)
    from_each_on = counts[::-1].cumsum()[::-1]
    first = 1 + np.abs(from_each_on[1:] - size).argmin() if len(distinct) > 1 else 0
    return rows[times >= distinct[first]]


def _period(rows: Indices, times: NDArray[Any], fold: Fold, key: str) -> Indices:
    """There is one period more than there are folds, since the first is only trained on."""
    if len(distinct := np.unique(times)) <= fold.of:
        raise SettingError(key, f"can't make {fold.of} folds of {len(distinct)} different times.")
    return rows[np.isin(times, np.array_split(distinct, fold.of + 1)[fold.fold + 1])]


def _groups_of_size(sizes: Indices, wanted: int, seed: int, classes: NDArray[Any] | None, drawn: Indices) -> Indices:
    """Groups in a random order, each taken if it fits: first within its class's share of the rows, then overall."""
    order = np.random.RandomState(seed).permutation(len(sizes))
    codes = np.zeros(len(sizes), np.int64) if classes is None else np.unique(classes, return_inverse=True)[1]
    room = np.bincount(codes, sizes) * wanted / sizes.sum()
    at_home = np.bincount(codes)  # each class keeps a group in training
    is_taken = np.zeros(len(sizes), bool)

    def take(group: int) -> None:
        is_taken[group] = True
        room[codes[group]] -= sizes[group]
        at_home[codes[group]] -= 1

    for group in order:
        if sizes[group] <= room[codes[group]] and at_home[codes[group]] > 1:
            take(group)
    for code in np.setdiff1d(codes[drawn], codes[is_taken]):  # a rare class is still scored
        take(min(order[codes[order] == code], key=sizes.__getitem__))
    missing = wanted - sizes[is_taken].sum()
    for slack in (1, 2):  # at last, one that overshoots by less than is missing
        for group in order[~is_taken[order] & (sizes[order] <= slack * missing)]:
            if sizes[group] <= slack * missing - (slack - 1) and at_home[codes[group]] > 1:
                take(group)
                missing -= sizes[group]
    return np.flatnonzero(is_taken)


def _draw(count: int, size: int, seed: int, classes: NDArray[Any] | None) -> Indices:
    places = np.arange(count)
    if classes is not None:
        _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        shared = counts[codes] > 1  # a class of one row stays in training
        if (counts > 1).sum() <= min(size, int(shared.sum()) - size) and shared.any():
            from sklearn.model_selection import train_test_split  # slow to import

            return np.sort(
                train_test_split(places[shared], test_size=size, random_state=seed, stratify=codes[shared])[1]
            )
    return np.sort(np.random.RandomState(seed).permutation(places)[:size])
