"""Finds out before the search whether the data allows a refit after it."""

from typing import Any

import torch
from torch.utils.data import ConcatDataset

from orchestration.config.refit import refit_settings
from orchestration.config.validation import typed_experiment
from orchestration.data.layout import layout_of
from orchestration.data.order import Draw
from orchestration.data.overlap import share_trained_on
from orchestration.data.samples import items_digest, sampled_rows
from orchestration.data.seen_rows import SHARE_BY_CHANCE
from orchestration.errors import InputError, SettingError, describe
from orchestration.planning.project import Project
from orchestration.training.loading.cache import assemble
from orchestration.training.loading.workload import Workload


def require_data_to_refit(project: Project, workload: Workload) -> None:
    if not workload.sources_with("val"):
        raise SettingError("refit", "has nothing to add, since there is no validation data. Set data.val.")
    experiment = typed_experiment(refit_settings(project.settings_of({}, 0), 1.0), project.trainable)
    try:
        whole = assemble(project.trainable, experiment, [])
    except InputError:
        raise
    except Exception as error:
        problem = "needs a data() that also works where split_rows gives no validation rows."
        raise SettingError("refit", f"{problem}\n{describe(error)}") from None
    if _test_rows(whole) != _test_rows(workload):
        fix = "Take the training, validation and test rows from one call of split_rows."
        raise SettingError("refit", f"would get other test rows than the winner. {fix}")
    is_val_drawn = any(len(population.rows.val) for population in workload.populations)
    for name, source in workload.sources_with("val").items():
        refit = whole.tasks.get(name, whole)
        if not is_val_drawn and (share := _share_of_test_in_val(source)) > SHARE_BY_CHANCE:
            raise SettingError("refit", f"would train on {share:.0%} of the test data, which is validation data too.")
        if isinstance(refit.splits.train, ConcatDataset) and not _has_one_kind_of_sample(source):
            problem = "can't train on the validation data, whose samples are of another kind than the training data's."
            raise SettingError("refit", f"{problem} Make data.val a share, or choose it with orchestration.split_rows.")


def _test_rows(workload: Workload) -> list[list[int]]:
    return [rows.tolist() for population in workload.populations if len(rows := population.rows.test)]


def _share_of_test_in_val(source: Workload) -> float:
    """Exact for tensors and tables. Other data sets are compared by a sample of their items."""
    val, test, keys = source.splits.val, source.splits.test, source.input_keys
    if test is None:
        return 0.0
    if {"val", "test"} <= keys.keys():
        return share_trained_on(keys, "test", {"train": keys["val"]})
    return float(items_digest(val, len(val)) == items_digest(test, len(test)))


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
