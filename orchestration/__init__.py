"""Experiment orchestration for PyTorch on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestration.api import run, sweep
    from orchestration.config.values import DataSettings, Location, Settings
    from orchestration.data.datasets import Splits
    from orchestration.data.splits import split_rows
    from orchestration.data.tables import find_column, read_table
    from orchestration.errors import InputError, SettingError
    from orchestration.records.summary import Result
    from orchestration.training.trainable import Output, Trainable, Update

__all__ = [
    "DataSettings",
    "InputError",
    "Location",
    "Output",
    "Result",
    "SettingError",
    "Settings",
    "Splits",
    "Trainable",
    "Update",
    "find_column",
    "read_table",
    "run",
    "split_rows",
    "sweep",
]

# Names load on first use, so that `--help` and `status` don't wait for torch.
_MODULES = (
    "errors",
    "config.values",
    "data.tables",
    "records.summary",
    "api",
    "data.splits",
    "data.datasets",
    "training.trainable",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
