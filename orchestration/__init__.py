"""Experiment orchestration for PyTorch on Ray."""

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestration.api import run, sweep
    from orchestration.config.source import resolve
    from orchestration.config.values import (
        Argument,
        DataSettings,
        Fold,
        Location,
        Named,
        NameOrFolder,
        Settings,
        ShareOrFile,
    )
    from orchestration.contract import check_all
    from orchestration.data import files
    from orchestration.data.datasets import Splits, Tasks
    from orchestration.data.files import drafting, locate
    from orchestration.data.fingerprints import cache_folder, digest, fingerprint
    from orchestration.data.imbalance import ClassWeights
    from orchestration.data.splits import split_rows
    from orchestration.data.streams.blocks import Block
    from orchestration.data.streams.stream import Stream, stream
    from orchestration.data.tables import find_column, find_columns, is_table, read_table
    from orchestration.errors import InputError, SettingError, how_to_install, suggest
    from orchestration.figures import Figure, Heatmap, Picture, confusion_matrix
    from orchestration.records.summary import Result
    from orchestration.reporting.comparison import compare
    from orchestration.reporting.page import report
    from orchestration.serving.evaluating import evaluate
    from orchestration.serving.exporting import export
    from orchestration.serving.predicting import predict
    from orchestration.training.acting.actor import Actor
    from orchestration.training.artifacts import log_artifact
    from orchestration.training.prediction import class_columns
    from orchestration.training.trainable import File, Graph, Multitask, Output, Trainable, Update

__all__ = [
    "Actor",
    "Argument",
    "Block",
    "ClassWeights",
    "DataSettings",
    "Figure",
    "File",
    "Fold",
    "Graph",
    "Heatmap",
    "InputError",
    "Location",
    "Multitask",
    "NameOrFolder",
    "Named",
    "Output",
    "Picture",
    "Result",
    "SettingError",
    "Settings",
    "ShareOrFile",
    "Splits",
    "Stream",
    "Tasks",
    "Trainable",
    "Update",
    "cache_folder",
    "check_all",
    "class_columns",
    "compare",
    "confusion_matrix",
    "digest",
    "drafting",
    "evaluate",
    "export",
    "files",
    "find_column",
    "find_columns",
    "fingerprint",
    "how_to_install",
    "is_table",
    "locate",
    "log_artifact",
    "predict",
    "read_table",
    "report",
    "resolve",
    "run",
    "split_rows",
    "stream",
    "suggest",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that `--help` and `status` don't wait for torch. The imports above say from where."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    imports = (node for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(node, ast.ImportFrom))
    home = next(node.module for node in imports if name in (alias.name for alias in node.names))
    return globals().setdefault(name, getattr(__import__(str(home), fromlist=[name]), name))
