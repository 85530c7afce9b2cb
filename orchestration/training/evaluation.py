"""Scores a model on a split. Each row counts once, in the same batch, on any number of ranks."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from orchestration.data import randomness
from orchestration.data.batches import load
from orchestration.data.order import Order, derive_seed
from orchestration.training.means import Means
from orchestration.training.run import Run
from orchestration.training.step import precision
from orchestration.training.trainable import Output, as_output


def evaluate(
    run: Run, split: str, most_batches: int | None = None, kernels: Callable[[], Any] = nullcontext
) -> dict[str, float]:
    """Leaves the global random generators changed; see `randomness.preserved`."""
    if split not in run.workload.splits.present():
        return {}
    ranks, trainer, fetcher = run.ranks, run.experiment.trainer, run.workload.fetcher(split, run.ranks.device)
    by_default = None if most_batches else run.trainable.val_batch_size
    batch_size = trainer.val_batch_size or by_default or -(-trainer.batch_size // trainer.micro_batches)
    # A capped validation takes a fixed random sample, since the first rows may all be of one class.
    order = Order(len(fetcher.dataset), batch_size, seed=0, shuffle=bool(most_batches))
    draws = order.draws(0, min(order.steps_per_epoch, most_batches or order.steps_per_epoch))
    own = ([draw] for draw in islice(draws, ranks.rank, None, ranks.size))
    model = run.trainable.evaluation_model(run.model)
    if ranks.size > 1:
        for buffer in model.buffers():  # batch-norm statistics, as the checkpoint has them
            dist.broadcast(buffer, 0)

    means, autocast = Means(), precision(run)
    randomness.seed_all(derive_seed("evaluation", ranks.rank))
    with torch.no_grad(), _evaluating(model):
        for [(batch, samples)] in load(fetcher, own, ranks.device, trainer.loader_workers):
            with autocast(), kernels():
                output = as_output(run.trainable.evaluate(model, batch))
            means.add_output(output, samples)
            # Metrics may raise on NaN, and the loss will end this run anyway.
            if run.metrics and (output.weight == 0 or math.isfinite(output.loss)):
                _update_metrics(run, output)
    scores = means.take(ranks)
    if math.isfinite(scores.get("loss", 0.0)):
        scores |= _compute_metrics(run)
    for metric in run.metrics.values():
        metric.reset()
    return {f"{split}/{name}": score for name, score in scores.items()}


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back: a frozen batch norm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _update_metrics(run: Run, output: Output) -> None:
    prediction = output.prediction
    if prediction is None:
        raise TypeError("For metrics, loss() should return orchestration.Output(loss, prediction, target).")
    if isinstance(prediction, torch.Tensor) and prediction.dtype in (torch.float16, torch.bfloat16):
        prediction = prediction.float()
    for metric in run.metrics.values():
        metric.update(*(prediction,) if output.target is None else (prediction, output.target))


def _compute_metrics(run: Run) -> dict[str, float]:
    def gather(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
        # torchmetrics' own gathering can hang when a rank has seen no rows.
        states = [part.to(state.device) for part in run.ranks.gather(state.cpu())]
        return [part for part in states if part.numel()] or states

    scores: dict[str, float] = {}
    for name, metric in run.metrics.items():
        for part in metric.modules():
            part.dist_sync_fn = gather  # type: ignore[assignment]
            part.distributed_available_fn = lambda: run.ranks.size > 1  # type: ignore[assignment]
        with warnings.catch_warnings(action="ignore") if run.ranks.rank else nullcontext():
            scores |= _named_numbers(name, metric.compute())
    return scores


def _named_numbers(name: str, value: Any) -> dict[str, float]:
    """A metric may give one number, one for each class, or a dict of either."""
    if isinstance(value, Mapping):
        parts = (_named_numbers(f"{name}/{key}".lstrip("/"), part) for key, part in value.items())
        return {key: number for part in parts for key, number in part.items()}
    numbers = torch.as_tensor(value).flatten().tolist()
    return {name if len(numbers) == 1 else f"{name}/{index}": float(n) for index, n in enumerate(numbers)}
