"""Scores a model on a split. Each row counts once, in the same batch, on any number of ranks."""

import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from orchestration.config.experiment import Trainer
from orchestration.data import randomness
from orchestration.data.batches import Fetcher, Loader, load
from orchestration.data.datasets import shuffler_of
from orchestration.data.order import Order, derive_seed
from orchestration.ranks import Ranks
from orchestration.training.evaluation.latency import LATENCY, seconds_for_batch
from orchestration.training.evaluation.logits import MetricFeed
from orchestration.training.evaluation.means import Means
from orchestration.training.model.modes import evaluating
from orchestration.training.optim.optimizer_modes import evaluation_weights
from orchestration.training.run import Run
from orchestration.training.step import precision
from orchestration.training.trainable import Output, Trainable, as_output
from orchestration.trial.heartbeat import heartbeat


def evaluate(
    run: Run, split: str, most_batches: int | None = None, kernels: Callable[[], Any] = nullcontext
) -> dict[str, float]:
    """Leaves the global random generators changed; see `randomness.preserved`."""
    return _to_the_end(evaluate_by_batch(run, split, most_batches, kernels))


def evaluate_by_batch(
    run: Run, split: str, most_batches: int | None = None, kernels: Callable[[], Any] = nullcontext
) -> Generator[None, None, dict[str, float]]:
    """Yields after each batch, so that runs can take turns."""
    if not (sources := run.workload.sources_with(split)):
        return {}
    model, trainer = run.trainable.evaluation_model(run.model), run.experiment.trainer
    scores, goals = {}, run.experiment.objective.goals
    for name, source in sources.items():
        metrics = run.select_source(name)
        if run.ranks.size > 1:
            for buffer in model.buffers():  # batch-norm statistics, as the checkpoint has them
                dist.broadcast(buffer, 0)
        fetcher = source.fetcher(split, run.ranks.device)
        batches = batches_of(fetcher, run.trainable, trainer, run.ranks, most_batches, run.load_batches)
        with run.gathered():
            with evaluation_weights(run.optimizers.values()):
                scores[name] = yield from _score(
                    run.trainable, model, metrics, batches, run.ranks, precision(run), kernels
                )
            if LATENCY not in scores[name] and f"{split}/{LATENCY}" in {goal.metric for goal in goals}:
                scores[name][LATENCY] = _latency(run, model, fetcher)
    return named_scores(split, scores)


def evaluate_baseline(run: Run) -> dict[str, float]:
    """The scores of the trainable's `baseline`, if it has one, on the same held-out rows as the run's."""
    trainer, device = run.experiment.trainer, run.ranks.device
    if (model := run.trainable.baseline(run.workload.splits)) is None:
        return {}
    scores: dict[str, float] = {}
    for split, most in (("val", trainer.val_batches), ("test", None)):
        by_source = {}
        for name, source in run.workload.sources_with(split).items():
            batches = batches_of(source.fetcher(split, device), run.trainable, trainer, run.ranks, most)
            by_source[name] = score(run.trainable, model.to(device), run.metrics, batches, run.ranks, nullcontext)
        scores |= named_scores(split, by_source)
    return scores


def _to_the_end[T](work: Generator[None, None, T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


def _latency(run: Run, model: nn.Module, fetcher: Fetcher) -> float:
    """The first rank's, so that all ranks make the same decisions."""
    alone = Ranks(run.ranks.device)
    [(batch, _)] = batches_of(fetcher, run.trainable, run.experiment.for_dry_run().trainer, alone, 1)
    return run.ranks.from_first(seconds_for_batch(run.trainable, model, batch, alone.device, precision(run)))


def named_scores(split: str, by_source: dict[str, dict[str, float]]) -> dict[str, float]:
    """`val/loss` is the mean over the sources or tasks that have it, and `val/NAME/loss` is one's own."""
    each = {
        f"{source}/{name}": value for source, scores in by_source.items() if source for name, value in scores.items()
    }
    names = dict.fromkeys(name for scores in by_source.values() for name in scores)
    values = {name: [scores[name] for scores in by_source.values() if name in scores] for name in names}
    means = {name: sum(values[name]) / len(values[name]) for name in names}
    return {f"{split}/{name}": value for name, value in (means | each).items()}


def batches_of(
    fetcher: Fetcher,
    trainable: Trainable,
    trainer: Trainer,
    ranks: Ranks,
    most: int | None = None,
    loader: Loader = load,
) -> Iterator[tuple[Any, int]]:
    """This rank's batches, each with its number of samples."""
    by_default = None if most else trainable.val_batch_size
    batch_size = trainer.val_batch_size or by_default or -(-trainer.batch_size // trainer.micro_batches)
    # A capped validation takes a fixed random sample, since the first rows may all be of one class.
    order = Order(len(fetcher.dataset), batch_size, seed=0, shuffle=bool(most), shuffler=shuffler_of(fetcher.dataset))
    count = min(order.steps_per_epoch, most or order.steps_per_epoch)
    of_rank = ([draw] for draw in islice(order.draws(0, count), ranks.rank, None, ranks.size))
    for [batch] in loader(fetcher, of_rank, ranks.device, trainer.loader_workers):
        heartbeat.beat()
        yield batch
    if trainer.strategy == "fsdp" and 0 < count % ranks.size <= ranks.rank:
        # The others need this rank's weights for their last batch, so it runs one that doesn't count.
        [[(batch, _)]] = load(fetcher, [list(order.draws(0, 1))], ranks.device)
        yield batch, 0


def score(
    trainable: Trainable,
    model: nn.Module,
    metrics: Mapping[str, Any],
    batches: Iterable[tuple[Any, int]],
    ranks: Ranks,
    autocast: Callable[[], Any],
) -> dict[str, float]:
    return _to_the_end(_score(trainable, model, metrics, batches, ranks, autocast, nullcontext))


def _score(
    trainable: Trainable,
    model: nn.Module,
    metrics: Mapping[str, Any],
    batches: Iterable[tuple[Any, int]],
    ranks: Ranks,
    autocast: Callable[[], Any],
    kernels: Callable[[], Any],
) -> Generator[None, None, dict[str, float]]:
    means, feed = Means(), MetricFeed(metrics.values())
    randomness.seed_all(derive_seed("evaluation", ranks.rank))
    with evaluating(model):
        for batch, samples in batches:
            with autocast(), kernels():
                output = as_output(trainable.evaluate(model, batch))
            if not samples:
                continue
            means.add_output(output, samples)
            # Metrics may raise on NaN, and the loss will end this run anyway.
            if metrics and (output.prediction is not None if output.weight == 0 else math.isfinite(output.loss)):
                _update_metrics(feed, output)
            yield
        feed.finish(ranks)

    scores = means.take(ranks)
    if math.isfinite(scores.get("loss", 0.0)):
        scores |= _compute_metrics(metrics, ranks)
    for metric in metrics.values():
        metric.reset()
    return scores


def _update_metrics(feed: MetricFeed, output: Output) -> None:
    prediction = output.prediction
    if prediction is None:
        raise TypeError("For metrics, loss() should return orchestration.Output(loss, prediction, target).")
    if isinstance(prediction, torch.Tensor) and prediction.dtype in (torch.float16, torch.bfloat16):
        prediction = prediction.float()
    feed.update(prediction, output.target)


def _compute_metrics(metrics: Mapping[str, Any], ranks: Ranks) -> dict[str, float]:
    def gather(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
        # torchmetrics' own gathering can hang when a rank has seen no rows.
        states = [part.to(state.device) for part in ranks.gather(state.cpu())]
        return [part for part in states if part.numel()] or states

    scores: dict[str, float] = {}
    for name, metric in metrics.items():
        for part in metric.modules():
            part.dist_sync_fn = gather
            part.distributed_available_fn = lambda: ranks.size > 1
        with warnings.catch_warnings(action="ignore") if ranks.rank else nullcontext():
            scores |= _named_numbers(name, metric.compute())
    return scores


def _named_numbers(name: str, value: Any) -> dict[str, float]:
    """A metric may give one number, one for each class, or a dict of either."""
    if isinstance(value, Mapping):
        parts = (_named_numbers(f"{name}/{key}".strip("/"), part) for key, part in value.items())
        return {key: number for part in parts for key, number in part.items()}
    numbers = torch.as_tensor(value).flatten().tolist()
    return {name if len(numbers) == 1 else f"{name}/{index}": float(n) for index, n in enumerate(numbers)}
