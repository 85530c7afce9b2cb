"""The usual source of batches: this rank's share of each step's rows, in micro-batches."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestration.data.order import Draw

if TYPE_CHECKING:
    from orchestration.training.run import Run

MicroBatches = list[tuple[tuple[Any, int], float]]  # each batch with its number of samples, and its share of the loss


def data_batches(run: Run) -> Iterator[MicroBatches]:
    shares: deque[list[float]] = deque()  # the loader draws ahead of the step
    device, draws = run.ranks.device, _draws_of_rank(run, run.progress.step, shares)
    loaded = run.load_batches(
        run.workload.fetcher("train", device), draws, device, run.experiment.trainer.loader_workers
    )
    return (list(zip(batches, shares.popleft(), strict=True)) for batches in loaded)


def _draws_of_rank(run: Run, step: int, shares: deque[list[float]]) -> Iterator[list[Draw]]:
    """Each micro-batch's share of the loss is appended to `shares`. DDP then averages over the ranks."""
    ranks, pieces = run.ranks, run.experiment.trainer.micro_batches
    for draw in run.stages.draws(step, run.timeline.total):
        if ranks.size == pieces == 1:
            shares.append([1.0])
            yield [draw]
            continue
        of_rank = draw.pieces(ranks.size)[ranks.rank]
        # Batch norm needs two rows in all, and exchanges statistics, so every rank makes the same number of passes.
        fewest = 2 if run.has_batch_norm and ranks.size == 1 else 1
        parts = of_rank.pieces(max(1, min(pieces, len(draw.rows) // ranks.size // fewest)))
        shares.append([len(part.rows) * ranks.size / len(draw.rows) for part in parts])
        if len(of_rank.rows) < fewest:
            # A rank with no rows still has to take part; copies weigh nothing more.
            parts = [Draw((of_rank if len(of_rank.rows) else draw).rows[:1].repeat(fewest), of_rank.seed)]
        yield parts
