"""An earlier experiment's `Result`, and any `Result` as DataFrames and as HTML."""

import html
import os
from typing import TYPE_CHECKING

from orchestration.console import text
from orchestration.records import tables
from orchestration.records.folder import Folder, find_folder, storage_root
from orchestration.records.summary import Result, inspect, inspect_for_damage, summarise

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 10


def result(folder: str | os.PathLike[str], *, storage: str | None = None) -> Result:
    """By its folder, or by an experiment's name for its latest. It may still be running."""
    found = find_folder(os.fspath(folder), storage_root(storage))
    return summarise(found, inspect_for_damage(found))


def leaderboard(folder: str) -> pd.DataFrame:
    ledger = inspect(_find(folder))
    ranks = {trial.number: rank for rank, trial in enumerate(ledger.ranked())}
    frame = tables.trials_table(ledger, None).to_pandas()
    return frame.sort_values("trial", key=lambda numbers: numbers.map(ranks), kind="stable", ignore_index=True)


def curves(folder: str) -> pd.DataFrame:
    points = tables.metrics_table(inspect(_find(folder))).to_pandas()
    wide = points.pivot_table("value", ["trial", "replicate", "step", "epoch"], "metric", "last", sort=False)
    return wide.rename_axis(columns=None).rename(columns=_apart_from_index).reset_index()


def _find(folder: str) -> Folder:
    """That of `--debug`, for one, is gone."""
    return find_folder(folder, storage_root(None))


def _apart_from_index(metric: str) -> str:
    return f"reported_{metric}" if metric in ("trial", "replicate", "step", "epoch") else metric


def as_html(result: Result, folder: Folder) -> str:
    ledger = inspect(folder)
    board = text.as_html(*text.board(ledger, _ROWS_SHOWN)) if ledger.best else ""
    return f"{board}<pre>{html.escape(text.conclusion(result, ledger, folder.read_space()))}</pre>"
