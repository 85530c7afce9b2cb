"""`orchestrate evaluate`."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from orchestration.config.document import Overrides, absolute
from orchestration.data import files
from orchestration.data.fingerprints import fingerprint
from orchestration.devices import best_device
from orchestration.errors import InputError
from orchestration.records.intervals import Sample
from orchestration.records.standings import selected
from orchestration.records.summary import finite
from orchestration.records.trials import RunRecord, mean_metrics
from orchestration.serving.inputs import NewData
from orchestration.serving.model import TrainedModel, trained_models
from orchestration.serving.saved import Choice, Saved
from orchestration.training.evaluation.scoring import named_scores
from orchestration.training.model.modes import torch_settings


class Evaluation(BaseModel):
    trial: int
    checkpoints: list[str]
    rows: int  # scored by each checkpoint, on average
    metrics: dict[str, float | None]  # means over the checkpoints; None where one isn't finite
    intervals: dict[str, tuple[float, float]]
    recorded: dict[str, float | None]  # what the experiment logged for the same checkpoints and data


def evaluate(
    folder: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    data: str | os.PathLike[str] | None = None,
    split: str = "val",
    **choice: Any,
) -> Evaluation:
    """Scores a trial's replicates on a split of their own data, or on new labelled data.

    `overrides` say where the experiment's data is now. The other keywords are those of `Choice`.
    """
    saved = Saved(folder, Choice(**choice), overrides)
    location = None if data is None else absolute(os.fspath(data))
    replicates = saved.replicates
    if saved.lead is saved.trial.refit and (location or split != "val"):  # the refit has trained on `val`
        _require_held_out(saved, location)
        replicates = [saved.lead]
    elif split == "test" and not location and saved.choice.trial is None and replicates is saved.trial.replicates:
        replicates = selected(saved.ledger)  # the overall winner was picked on the other test folds' validation rows
    scored = [_score(saved, replicate, location, split) for replicate in replicates]
    each = [metrics for metrics, _ in scored]
    means, logged = mean_metrics(each), []
    for replicate in replicates:
        rows = (row.metrics for row in replicate.all_rows if row.step == saved.checkpoint(replicate)[0])
        logged.append(
            {
                name: value
                for metrics in rows
                for name, value in metrics.items()
                if name in means and (name.count("/") > 1 or not saved.choice.task)
            }
        )
    has_all = len(each) == saved.ledger.design.count
    intervals = {
        name: Sample.of([scores[name] for scores in each], saved.ledger.design).interval_of(name)
        for name in means
        if has_all
    }
    return Evaluation(
        trial=saved.trial.number,
        checkpoints=[saved.folder.shown(saved.checkpoint(replicate)[1]) for replicate in replicates],
        rows=round(sum(rows for _, rows in scored) / len(scored)),
        metrics=finite(means),
        intervals={name: interval for name, interval in intervals.items() if interval},
        recorded=finite(mean_metrics(logged)),
    )


def _score(saved: Saved, replicate: RunRecord, location: str | None, split: str) -> tuple[dict[str, float], int]:
    blueprint = saved.blueprint(replicate)
    experiment = saved.experiment(replicate, blueprint.trainable)
    sizes: list[int] = []

    def scored(model: TrainedModel, datasets: Iterable[Any], most: int | None = None) -> dict[str, float]:
        def batches() -> Iterator[tuple[Any, int]]:
            for dataset in datasets:
                for batch in model.batches(dataset, most):
                    sizes.append(batch[1])
                    yield batch

        return model.score(batches())

    scores = {}
    with torch_settings(experiment):
        if location:
            for task, model in saved.models(replicate, best_device()).items():
                new = NewData(model, location, experiment.data, labelled=True)
                datasets = filter(len, (new.dataset(piece)[0] for piece in new.pieces()))
                if (first := next(datasets, None)) is not None:  # a task may have no labels in this file
                    scores[task] = scored(model, itertools.chain([first], datasets))
            if not scores:
                raise InputError(f"{files.without_credentials(location)}: has no labels to score against.")
            return named_scores("data", scores), sum(sizes)

        workload = saved.workload(replicate, blueprint)
        if split not in ("train", "val", "test") or not (sources := workload.sources_with(split)):
            raise InputError(f"The experiment has no {split} data, only {' and '.join(workload.splits.present())}.")
        if split == "train" and workload.iterables:
            raise InputError("Iterable training data has no end, so it can't be scored.")
        models, most = trained_models(blueprint, best_device(), workload), experiment.trainer.val_batches
        for name, source in sources.items():
            if task_model := models.get(name if workload.tasks else ""):
                scores[name] = scored(task_model, [getattr(source.splits, split)], most if split == "val" else None)
        return named_scores(split, scores), sum(sizes)


def _require_held_out(saved: Saved, location: str | None) -> None:
    known = saved.folder.manifest["identity"]["data"].get("data.val", ())
    if location and known and files.exists(location) and fingerprint(location) in known:
        problem = f"{files.without_credentials(location)} is the validation data, which the refit has trained on."
        raise InputError(f"{problem} To score the winner from before the refit, add --trial {saved.trial.number}.")
