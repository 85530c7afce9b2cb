"""Runs that take each step in turn, so that a batch or a frozen module's output is at hand when the next needs it."""

import bdb
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext

import torch

from orchestration.data import randomness
from orchestration.errors import ExperimentError
from orchestration.training.python_state import PythonState
from orchestration.training.reuse.batches import CannotShare, roots_of
from orchestration.training.reuse.cache import ResultCache
from orchestration.training.run import Run
from orchestration.training.step import SingleStepper
from orchestration.trial.messages import RunId


class MemberFailed(Exception):
    """The cause is the member's own error. It has to run alone to fail, and the others go on together."""

    def __init__(self, run: RunId) -> None:
        self.run = run


@contextmanager
def blaming(run: RunId) -> Iterator[None]:
    try:
        yield
    except CannotShare, ExperimentError, bdb.BdbQuit:
        raise
    except (Exception, SystemExit) as error:
        raise MemberFailed(run) from error


@contextmanager
def unseen_by(run: Run) -> Iterator[None]:
    """Goes around the building or stepping of other runs. Each has to be as if it were alone in the process."""
    roots = run.trainable, run.model, *roots_of(run.workload.fetcher("train", run.ranks.device))
    before = PythonState(*roots)
    yield
    if changed := PythonState(*roots).first_change(before):
        raise CannotShare(f"they share the Python attribute '{changed}', and change it")


class LockstepStepper:
    def __init__(self, runs: list[Run], cache: ResultCache) -> None:
        self.cache = cache
        self.steppers = [SingleStepper(run, may_use_graph=False) for run in runs]  # each graph has memory of its own
        self.is_checked = False

    def take_step(self) -> None:
        first, *others = self.steppers
        with self.cache.one_step():
            self._step(first)
            with nullcontext() if self.is_checked else unseen_by(first.run):
                for stepper in others:
                    self._step(stepper)
        self.is_checked = True

    def sync_means(self) -> None:
        """Each run adds to its means directly."""

    def sync_state(self) -> None:
        """Each run's random state is noted after every step."""

    def _step(self, stepper: SingleStepper) -> None:
        run = stepper.run
        with blaming(run.id):
            randomness.restore(run.random, run.ranks.device)
            stepper.take_step()
            stepper.sync_state()


def in_turn[T](work: dict[Run, Generator[None, None, T]], cache: ResultCache) -> dict[Run, T]:
    """Advances each run's validation by one batch at a time, with random generators of its own."""
    results: dict[Run, T] = {}
    states: dict[Run, dict[str, torch.Tensor]] = {}
    # Each turns gradients off and on again, and they don't end in the reverse order of their starts.
    with torch.no_grad(), ExitStack() as stack:
        for batches in work.values():
            stack.enter_context(closing(batches))
        while unfinished := [run for run in work if run not in results]:
            with cache.one_step():
                for run in unfinished:
                    if run in states:
                        randomness.restore(states[run], run.ranks.device)
                    with blaming(run.id):
                        try:
                            next(work[run])
                        except StopIteration as end:
                            results[run] = end.value
                    states[run] = randomness.capture(run.ranks.device)
    return results
