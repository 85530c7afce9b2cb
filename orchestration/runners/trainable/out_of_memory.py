"""Running out of memory: smaller micro-batches where they give the same result, and otherwise advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestration.errors import InputError
from orchestration.training.run import Run

# The CPU's allocator, and CUDA's libraries, raise errors of no particular class.
_OUT_OF_MEMORY = re.compile("can't allocate memory|CUDA error: out of memory|_STATUS_ALLOC_FAILED")


class SplitTheBatch(Exception):
    """The run should go on from its checkpoint with twice as many micro-batches."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_memory(run: Run) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        trainer = run.experiment.trainer
        order = run.stages.at(run.progress.step + 1).order
        rows = -(-min(order.batch_size, order.samples) // (trainer.micro_batches * run.ranks.size))
        smaller = "Lower trainer.batch_size or trainer.val_batch_size"
        if rows == 1:
            advice = "One sample at a time doesn't fit. Use a smaller model or input, or trainer.precision: bf16."
        elif run.has_batch_norm:
            advice = f"{smaller}. Splitting the batch (trainer.micro_batches) would change what batch norm computes."
        elif not run.can_halve_batches:
            advice = f"{smaller}, or raise trainer.micro_batches."
        elif not run.trainable.loss_is_per_sample:
            declare = "set loss_is_per_sample = True on the trainable, and batches are split as needed"
            advice = f"{smaller}; or, if no sample affects another's loss, {declare}."
        else:
            raise SplitTheBatch from None
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"Out of memory at step {run.progress.step} ({cause}). {advice}") from None
