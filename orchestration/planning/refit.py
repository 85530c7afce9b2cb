"""Finds out before the search whether the data allows a refit after it."""

from typing import Any

import torch
from torch.utils.data import ConcatDataset

from orchestration.config.refit import refit_settings
from orchestration.config.validation import typed_experiment
from orchestration.data.layout import layout_of
from orchestration.data.order import Draw
from orchestration.data.samples import sampled_rows
from orchestration.errors import SettingError
from orchestration.planning.project import Project
from orchestration.training.loading.cache import assemble
from orchestration.training.loading.workload import Workload


def require_data_to_refit(project: Project, workload: Workload) -> None:
    if not workload.sources_with("val"):
        raise SettingError("refit", "has nothing to add, since there is no validation data. Set data.val.")
    experiment = typed_experiment(refit_settings(project.settings_of({}, 0), 1.0), project.trainable)
    whole = assemble(project.trainable, experiment, [])
    for name, source in workload.sources_with("val").items():
        refit = whole.tasks.get(name, whole)
        if isinstance(refit.splits.train, ConcatDataset) and not _has_one_kind_of_sample(source):
            problem = "can't train on the validation data, whose samples are of another kind than the training data's."
            raise SettingError("refit", f"{problem} Make data.val a share, or choose it with orchestration.split_rows.")


def _has_one_kind_of_sample(source: Workload) -> bool:
    def kind_of(split: str) -> Any:
        fetcher = source.fetcher(split, torch.device("cpu"))
        rows = sampled_rows(fetcher.dataset, len(fetcher.dataset))
        layout = layout_of(map(fetcher.fetch, Draw(rows, 0).pieces(len(rows))))
        # `collate` can join samples of different sizes.
        return layout and [
            (name, tensor["dtype"], len(tensor["shape"]) if fetcher.collate else tensor["shape"])
            for name, tensor in layout["tensors"].items()
        ]

    train, val = kind_of("train"), kind_of("val")
    return bool(train == val and (train or not source.overrides("evaluate")))
