"""Looks at a run's model without changing its training: predictions, embeddings, histograms and figures."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from orchestration.data import randomness
from orchestration.data.order import derive_seed
from orchestration.data.outputs import as_parquet
from orchestration.errors import SettingError
from orchestration.figures import FIGURES
from orchestration.ranks import Ranks
from orchestration.training.evaluation.prediction import as_table, joined_batches, predictor
from orchestration.training.evaluation.scoring import batches_of
from orchestration.training.model.modes import evaluating
from orchestration.training.model.submodules import named_module
from orchestration.training.optim.optimizer_modes import evaluation_weights
from orchestration.training.run import Run
from orchestration.training.step import precision

_BINS = 64


def observe(run: Run) -> dict[str, bytes]:
    """The files that are due at this step."""
    step, saved = run.progress.step, {}
    if step in run.timeline.histograms:
        saved[f"histograms/step-{step:07d}.parquet"] = as_parquet(pa.Table.from_pylist(list(_histograms(run))))
    if step in run.timeline.predictions:
        with randomness.preserved(run.ranks.device), evaluation_weights(run.optimizers.values()):
            saved[f"predictions/step-{step:07d}.parquet"] = as_parquet(joined_batches(predictions(run)))
    return saved


def predictions(run: Run) -> Iterator[pa.Table]:
    inference, model = run.experiment.inference, run.trainable.evaluation_model(run.model)
    assert inference
    watched = named_module("inference.embeddings", model, inference.embeddings) if inference.embeddings else None
    if inference.split not in run.workload.splits.present():
        raise SettingError("inference.split", "is val, and there is no validation data.")

    predict, done = predictor(run.trainable, model, run.workload.splits.info), 0
    randomness.seed_all(derive_seed("evaluation", 0))  # as for a validation
    for batch in _batches(run, inference.split):
        watching: Any = _copying(watched) if watched is not None else nullcontext()
        with evaluating(model), precision(run)(), watching as outputs:
            columns = dict(predict(batch))
        if inference.embeddings:
            columns["embedding"] = _embedding(outputs, len(next(iter(columns.values()))))
        table = as_table(columns, lambda file: file.content)
        table = table.cast(pa.schema(field.with_type(_of_any_length(field.type)) for field in table.schema))
        yield table.add_column(0, "row", pa.array(range(done, done := done + table.num_rows), pa.int64()))


@contextmanager
def _copying(module: nn.Module) -> Iterator[list[Any]]:
    """Copies, since a later layer may work in place. Of several outputs, as a GRU has, the first is kept."""
    outputs: list[Any] = []

    def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
        first = next(iter(output.values())) if isinstance(output, dict) else output
        first = first[0] if isinstance(first, tuple | list) else first
        outputs.append(first.clone() if isinstance(first, Tensor) else first)

    with module.register_forward_hook(keep):
        yield outputs


def _embedding(outputs: list[Any], rows: int) -> Tensor:
    if not outputs:
        raise SettingError("inference.embeddings", "is never called when the model predicts. Name another module.")
    last = outputs[-1]
    if not isinstance(last, Tensor) or last.shape[:1] != (rows,):
        found = f"has shape {list(last.shape)}" if isinstance(last, Tensor) else f"is a {type(last).__name__}"
        raise SettingError("inference.embeddings", f"its output {found}, for {rows} predictions. It needs a row each.")
    return last


def _of_any_length(kind: pa.DataType) -> pa.DataType:
    """Batches may be padded to different lengths."""
    return pa.list_(_of_any_length(kind.value_type)) if pa.types.is_fixed_size_list(kind) else kind


def figures(run: Run) -> bytes:
    model = run.trainable.evaluation_model(run.model)
    with run.gathered(), evaluation_weights(run.optimizers.values()), evaluating(model), precision(run)():
        return FIGURES.dump_json(list(run.trainable.figures(model, run.workload.splits, _batches(run, "val"))))


def _batches(run: Run, split: str) -> Iterator[Any]:
    alone = Ranks(run.ranks.device)
    fetcher = run.workload.fetcher(split, alone.device)
    return (batch for batch, _ in batches_of(fetcher, run.trainable, run.experiment.trainer, alone))


def _histograms(run: Run) -> Iterator[dict[str, Any]]:
    for name, parameter in run.model.named_parameters():
        for kind, tensor in (("weight", parameter), ("gradient", parameter.grad)):
            if tensor is not None:
                values = tensor.detach().to_dense().cpu()
                values = values.abs() if values.is_complex() else values
                counts, edges = torch.histogram(values[values.isfinite()].double(), _BINS)
                bins = {"counts": counts.long().tolist(), "edges": edges.tolist()}
                yield {"parameter": name, "kind": kind, **bins, "not_finite": values.numel() - int(counts.sum())}
