"""Looks at a run's model without changing its training: predictions, embeddings, histograms and figures."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pyarrow as pa
import torch

from orchestration.data import randomness
from orchestration.data.outputs import as_parquet
from orchestration.errors import SettingError, suggest
from orchestration.figures import FIGURES
from orchestration.training.evaluation import batches_of, evaluating
from orchestration.training.prediction import as_table, capturing, predictor
from orchestration.training.ranks import Ranks
from orchestration.training.run import Run
from orchestration.training.step import precision

_BINS = 64


def observe(run: Run) -> dict[str, bytes]:
    """The files that are due at this step."""
    step, saved = run.progress.step, {}
    if step in run.timeline.histograms:
        saved[f"histograms/step-{step:07d}.parquet"] = as_parquet(pa.Table.from_pylist(list(_histograms(run))))
    if step in run.timeline.predictions:
        with randomness.preserved(run.ranks.device):
            saved[f"predictions/step-{step:07d}.parquet"] = as_parquet(pa.concat_tables(list(predictions(run))))
    return saved


def predictions(run: Run) -> Iterator[pa.Table]:
    inference, model = run.experiment.inference, run.trainable.evaluation_model(run.model)
    assert inference
    modules = dict(model.named_modules(remove_duplicate=False))
    if inference.embeddings and inference.embeddings not in modules:
        problem = f"is not a module of the model. {suggest(inference.embeddings, filter(None, modules))}"
        raise SettingError("inference.embeddings", problem)
    if inference.split not in run.workload.splits.present():
        raise SettingError("inference.split", "is val, and there is no validation data.")

    predict, done = predictor(run.trainable, model, run.workload.splits.info), 0
    for batch in _batches(run, inference.split):
        watching: Any = capturing(modules[inference.embeddings]) if inference.embeddings else nullcontext(())
        with evaluating(model), precision(run)(), watching as outputs:
            columns = dict(predict(batch))
        table = as_table(columns | ({"embedding": outputs[-1]} if outputs else {}), lambda file: file.content)
        yield table.add_column(0, "row", pa.array(range(done, done := done + table.num_rows), pa.int64()))


def figures(run: Run) -> bytes:
    model = run.trainable.evaluation_model(run.model)
    with evaluating(model), precision(run)():
        return FIGURES.dump_json(list(run.trainable.figures(model, run.workload.splits, _batches(run, "val"))))


def _batches(run: Run, split: str) -> Iterator[Any]:
    alone = Ranks(run.ranks.device)
    fetcher = run.workload.fetcher(split, alone.device)
    return (batch for batch, _ in batches_of(fetcher, run.trainable, run.experiment.trainer, alone))


def _histograms(run: Run) -> Iterator[dict[str, Any]]:
    for name, parameter in run.model.named_parameters():
        for kind, tensor in (("weight", parameter), ("gradient", parameter.grad)):
            if tensor is not None:
                values = tensor.detach().to_dense().float().cpu()
                counts, edges = torch.histogram(values[values.isfinite()], _BINS)
                yield {"parameter": name, "kind": kind, "counts": counts.long().tolist(), "edges": edges.tolist()}
