"""`orchestration.load`: an experiment's best model, in this process."""

import os
from typing import Any

from torch import nn

from orchestration.devices import best_device
from orchestration.serving.pyfunc import ServedModel
from orchestration.serving.saved import Choice, Saved


class LoadedModel(ServedModel):
    """`predict` takes a DataFrame of raw columns, or an array, and gives a DataFrame."""

    @property
    def module(self) -> nn.Module:
        """In eval mode. With several tasks it is a ModuleDict, with a whole model for each."""
        modules = {task: model.module for task, model in self.models.items()}
        return next(iter(modules.values())) if len(modules) == 1 else nn.ModuleDict(modules).eval()


def load(folder: str | os.PathLike[str], **choice: Any) -> LoadedModel:
    """Runs the folder's saved code. The keywords are those of `Choice`."""
    saved = Saved(folder, Choice(**choice))
    return LoadedModel(saved.models(saved.lead, best_device()))
