from . import integrations
from .api import run, sweep
from .config.experiment import Experiment
from .config.source import resolve
from .config.values import (
    Argument,
    DataSettings,
    Fold,
    Location,
    Named,
    NameOrFolder,
    Settings,
    ShareOrFile,
)
from .control import add, clean, stop
from .data import files
from .data.datasets import Splits, Tasks
from .data.files import drafting, locate
from .data.fingerprints import cache_folder, digest, fingerprint
from .data.imbalance import ClassWeights
from .data.splits import split_rows
from .data.streams.blocks import Block
from .data.streams.stream import Stream, stream
from .data.tables import find_column, find_columns, is_table, read_table
from .errors import InputError, SettingError, how_to_install, suggest
from .feature_check import check_all
from .figures import Figure, Heatmap, Picture, confusion_matrix
from .records.summary import Result
from .reporting.comparison import compare
from .reporting.page import report
from .reporting.results import result
from .serving.evaluating import evaluate
from .serving.exporting import export
from .serving.loading import load
from .serving.predicting import predict
from .training.actor_learner.actor import Actor
from .training.artifacts import log_artifact
from .training.evaluation.prediction import class_columns
from .training.multitask.model import Multitask
from .training.trainable import File, Graph, Output, Trainable, Update
from .trial.current import TrialStopped, current_trial

__all__ = [
    "Actor",
    "Argument",
    "Block",
    "ClassWeights",
    "DataSettings",
    "Experiment",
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
    "TrialStopped",
    "Update",
    "add",
    "cache_folder",
    "check_all",
    "class_columns",
    "clean",
    "compare",
    "confusion_matrix",
    "current_trial",
    "digest",
    "drafting",
    "evaluate",
    "export",
    "files",
    "find_column",
    "find_columns",
    "fingerprint",
    "how_to_install",
    "integrations",
    "is_table",
    "load",
    "locate",
    "log_artifact",
    "predict",
    "read_table",
    "report",
    "resolve",
    "result",
    "run",
    "split_rows",
    "stop",
    "stream",
    "suggest",
    "sweep",
]
